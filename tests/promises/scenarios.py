"""Has an earlier release store each fixture. `generate.py` runs this with that release's code.

A scenario fills the working directory, and returns what the release itself reports about it. The
directory becomes `stored/RELEASE/NAME.tar.xz`, with the report in `expected.json`.
"""

import json
import lzma
import os
import shutil
import socket
import struct
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path

import numpy as np

import shardwell as sw
from promises import workload
from promises.cluster import FolderCluster, fixed_ports_lock, http
from promises.old_shard import CRASH_FILE, OldProcess
from promises.workload import connect, observe, train
from shardwell.protocol import frames

PROMISES, HERE = Path(__file__).parent, Path()
# A resize logs the shards' URLs, so tests start such folders on these ports again. They are below
# the range of `support.shards.free_ports`.
PORTS = [14_470, 14_471, 14_472]
_FIRST_RECORDS = {
    *("Push", "Pushes", "Set", "Delete", "Restore", "AddPart", "DropPart", "ConfigurePart"),
    *("ClearPart", "ShrinkRange", "LoadRows", "StageImport", "CommitLoad", "DiscardLoad", "Note"),
}
RECORDS = {"0.1": _FIRST_RECORDS, "0.2": _FIRST_RECORDS | {"PushBundle", "SetBundle", "MergeRange"}}


def cluster_of(processes, shard_count=None, flags=(), folder=HERE):
    return FolderCluster(OldProcess, folder, PORTS[:processes], shard_count, flags)


def record_kinds(pattern):
    """Return the kinds of the entries in these files, which are read as docs/formats.md says."""
    kinds = set()
    for path in HERE.glob(pattern):
        data, start = path.read_bytes(), 0
        first = int(path.name[-20:]) if path.name.startswith("log") else -1
        while data[start : start + 4] == b"SWL1":
            json_bytes, size, number = struct.unpack_from("<IQQ", data, start + 4)
            if number <= first:  # an older entry of a reused file
                break
            kinds.add(json.loads(data[start + 64 : start + 64 + json_bytes])["kind"])
            start += size + -size % 64
    return kinds


def take_snapshot(cluster, shard_count):
    """Lengthen the logs until every shard has a new snapshot. It needs `--snapshot-after`."""
    before = set(HERE.glob("shard-*/snapshot-*"))
    with connect(cluster.url) as ps:
        filler = ps.create_table(sw.SparseSpec("filler", 4096, sw.Sum(), sw.Zeros()))
        waiting = list(range(shard_count))
        while waiting:
            keys = [shard + shard_count * row for shard in waiting for row in range(8)]
            filler.push(keys, np.zeros((len(keys), 4096)))
            time.sleep(0.05)
            waiting = [n for n in waiting if set(HERE.glob(f"shard-{n}/snapshot-*")) <= before]
        ps.drop_table("filler")


def after_recovery(processes, shard_count=None, namespaces=("",), flags=(), settle=None):
    """Restart the release on a copy of the folders. Return the state, and that after training."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(HERE, Path(scratch, "copy"))
        with cluster_of(processes, shard_count, flags, copy) as cluster:
            if settle:
                settle(cluster)
            recovered = observe(cluster.url, namespaces)
            shards = http.get(f"{cluster.url}/v1/cluster").json()["shards"]
            workload.resume(cluster.url)
            resumed = observe(cluster.url, namespaces)
    return {"namespaces": namespaces, "shards": shards, "recovered": recovered, "resumed": resumed}


def everything(release):
    """Two data folders with every kind of record, their checkpoint store, and exports."""
    with cluster_of(2, flags=["--snapshot-after=2MB"]) as cluster:
        program = workload.Workload(release, cluster.urls, HERE)
        program.run(partial(take_snapshot, cluster, 2))
        before_kill = observe(cluster.url, program.namespaces)
        paths = ["/v1/checkpoints"] + ["/v1/channels/prod"] * (release != "0.1")
        answers = {path: http.get(cluster.url + path).raise_for_status().json() for path in paths}
    assert not (missing := RECORDS[release] - record_kinds("shard-*/log-*")), missing
    assert {"AddPart", "LoadRows", "Note"} <= record_kinds("shard-*/snapshot-*")
    expected = after_recovery(2, namespaces=program.namespaces)
    assert expected["recovered"] == before_kill
    imports = {}
    with (
        tempfile.TemporaryDirectory() as scratch,
        cluster_of(1, folder=Path(scratch)) as cluster,
        connect(cluster.url) as ps,
    ):
        for file in ("plain.safetensors", "plain.parquet", "dense.safetensors", "paddle"):
            workload.import_file(ps, HERE / file)
            imports[file] = observe(cluster.url)
            ps.drop_table("imported")
    stored = {"checkpoints": program.checkpoints, "imports": imports, "answers": answers}
    return expected | stored | {"writes": program.writes}


def fill(cluster, steps=2):
    with connect(cluster.url) as ps:
        tables = [ps.create_table(spec) for spec in workload.table_kinds()]
        for step in range(steps):
            train(tables, step)


def resized(before, after, has_snapshot):
    with cluster_of(3, before, ["--snapshot-after=1MB"]) as cluster:
        fill(cluster)
        with connect(cluster.url) as ps:
            ps.resize(cluster.urls[:after])
        if has_snapshot:
            take_snapshot(cluster, after)
        fill(cluster, steps=3)
        before_kill = observe(cluster.url)
    in_files = {"Placement"} if has_snapshot else {"Placement", "CleanRange", "LoadRows"}
    assert in_files <= record_kinds("shard-*/snapshot-*" if has_snapshot else "shard-*/log-*")
    expected = after_recovery(3, before)
    assert expected["recovered"] == before_kill
    return expected | {"ports": PORTS, "flagged_shards": before}


def spilled():
    """Rows in runs on disk. Deleted keys have tombstones in runs, in a snapshot and in the log."""
    flags = ["--spill", "--cache-bytes=12000", "--snapshot-after=1MB"]
    with cluster_of(1, flags=flags) as cluster, connect(cluster.url) as ps:
        tables = [ps.create_table(spec) for spec in workload.table_kinds()]
        for step in range(6):
            train(tables, step, key_count=251, batch_size=100)
            if step == 2:
                ps.table("counted").shrink()
            for table in tables[:-1]:
                table.delete(range(step, 251, 17))
            if step == 4:
                take_snapshot(cluster, 1)
        time.sleep(3)  # for the snapshot that follows compaction
        # So little that it causes no further snapshot, and stays in the log.
        tables[0].delete(range(100, 110))
        tables[0].push([1, 2], np.ones((2, 3)))
    assert "DiskRows" in record_kinds("shard-0/snapshot-*") and list(HERE.glob("shard-0/rows-*"))
    assert {"PushBundle", "Delete"} <= record_kinds("shard-0/log-*"), sorted(HERE.rglob("*"))
    return after_recovery(1, flags=["--spill"])


def pending(order, change, processes=2):
    """Folders of a cluster that was killed while shard 0 had sent `order` to itself alone."""
    with cluster_of(processes, 2, ["--crash"]) as cluster:
        fill(cluster)
        with sw.connect_sync(cluster.url, deadline_s=3) as ps:
            ps.save("earlier")
            ps.export_table("plain", "plain.safetensors")
            fill(cluster, steps=3)
            if change is import_rows:
                ps.table("plain").delete(range(8))
            Path(CRASH_FILE).write_text(order)
            with suppress(sw.ShardwellError):
                change(ps, cluster)
        assert cluster.processes[0].poll() is not None and not Path(CRASH_FILE).exists()

    def settle(cluster):
        # A resize first finishes every pending change. One to the current peers does no more.
        time.sleep(1)
        peers = http.get(f"{cluster.url}/v1/cluster").json()["peers"]
        http.post(f"{cluster.url}/v1/resize", json={"peers": peers}).raise_for_status()

    expected = after_recovery(processes, 2, settle=settle)
    return expected | ({"ports": PORTS, "flagged_shards": 2} if processes > 2 else {})


def import_rows(ps, _):
    ps.import_table("plain", "plain.safetensors", merge=True)


def grow(ps, cluster):
    ps.resize(cluster.urls)


def long_header():
    """Release 0.1 logged this push, and could then not read its own log."""
    arrays = {f"{n}.keys": [n] for n in range(500)} | {f"{n}.values": [[1]] for n in range(500)}
    with cluster_of(1) as cluster, connect(cluster.url) as ps:
        ps.create_table(sw.SparseSpec("t", 1, sw.Sum(), sw.Zeros()))
        body = {"pushes": [{"table": "t"}] * 500, "arrays": arrays}
        http.post(f"{cluster.url}/v1/push", json=body).raise_for_status()
    return {}


def large_last_push():
    """The log's last record needs 150 MB for its rows."""
    with cluster_of(1) as cluster, sw.connect_sync(cluster.url, request_bytes_max=60 << 20) as ps:
        table = ps.create_table(sw.SparseSpec("t", 8192, sw.Adam()))
        table.push([0], np.ones((1, 8192)))
        table.push(np.arange(1560), np.ones((1560, 8192)))
    return {}


def half_applied_push():
    """Release 0.1 could apply a push to one table and refuse the next. It logged the error too."""
    arrays = {"0.keys": np.ones(1, "u8"), "0.values": np.ones((1, 1), "f4")}
    arrays |= {"1.keys": np.arange(1560, dtype="u8"), "1.values": np.ones((1560, 8192), "f4")}
    frame = frames.encode({"pushes": [{"table": "small"}, {"table": "wide"}], "arrays": arrays})
    with cluster_of(1, flags=["--max-memory=350Mi"]) as cluster, connect(cluster.url) as ps:
        ps.create_table(sw.SparseSpec("small", 1))
        ps.create_table(sw.SparseSpec("wide", 8192, sw.Adam()))
        headers = {"content-type": "application/octet-stream"}
        answer = http.post(f"{cluster.url}/v1/push", content=b"".join(frame), headers=headers)
        assert answer.json().get("code") == "partial_write", answer.text
    assert b'"problem":{' in next(HERE.glob("shard-0/log-*")).read_bytes()
    return after_recovery(1)


def python_output(*arguments):
    return subprocess.check_output([sys.executable, *map(str, arguments)], text=True)


def click_model():
    """A model that `shardwell train` made from `all.csv`, whose last fifth it held out."""
    rows = [f"{n % 2},u{n % 14},{n % 5}.5\n" for n in range(200)]
    for name, lines in (("all.csv", rows), ("held-out.csv", rows[160:])):
        Path(name).write_text("".join(["click,user,price\n", *lines]))
    flags = ["--name=old", "--shards=1", "--epochs=1", "--trainers=2", "--mode=geo", "--json"]
    command = ["-m", "shardwell_server", "train", "--checkpoints=store", "--data=all.csv", *flags]
    report = json.loads(python_output(*command))
    return {"digests": report["digests"], "log_loss": report["log_loss"]}


def torch_state(*savers):
    with cluster_of(1) as cluster:
        program = PROMISES / "programs/torch_state.py"
        output = python_output(program, "save", cluster.url, HERE, *savers)
    shutil.rmtree("shard-0")
    return json.loads(output.splitlines()[-1])


def launched_jobs():
    """The records, saves and data folders of a job that ended, and of one that was interrupted."""
    rows = {"ended": [[1, 2], [3, 4]], "interrupted": [[5, 6], [7, 8]]}
    for name in rows:
        job = sw.launch(name=name, checkpoints="store", data_dir="jobs")
        with suppress(InterruptedError), job as ps:
            ps.create_table(sw.SparseSpec("rows", 2)).set([0, 1], rows[name])
            if name == "interrupted":
                raise InterruptedError
    return rows


def scenarios_of(release):
    if release == "0.3":
        return {"launched-jobs": launched_jobs}
    shared = {"everything": partial(everything, release), "click-model": click_model}
    if release == "0.1":
        return shared | {
            "half-applied-push": half_applied_push,
            "long-header": long_header,
            "large-last-push": large_last_push,
            "torch": partial(torch_state, "shardwell", "state_dict"),
        }
    changes = {
        "create": ("AddPart", lambda ps, _: ps.create_table(sw.SparseSpec("new", 2))),
        "drop": ("DropPart", lambda ps, _: ps.drop_table("plain")),
        "configure": ("ConfigurePart", lambda ps, _: ps.table("plain").configure(lr=0.5)),
        "clear": ("ClearPart", lambda ps, _: ps.table("plain").clear()),
        "shrink": ("ShrinkPart", lambda ps, _: ps.table("counted").shrink(min_score=2)),
        "load-staged": ("StageLoad", lambda ps, _: ps.load("earlier")),
        "load-committed": ("CommitLoad", lambda ps, _: ps.load("earlier")),
        "merge-committed": ("CommitLoad", lambda ps, _: ps.load("earlier", merge=True)),
        "import-staged": ("StageImport", import_rows),
        "import-committed": ("CommitLoad", import_rows),
        "resize-fenced": ("ConfirmResize", grow, 3),
        "resize-committed": ("EndResize", grow, 3),
    }
    return shared | {
        "torch": partial(torch_state, "shardwell", "state_dict", "lightning", "accelerate"),
        "spilled": spilled,
        "resized-2-to-3": partial(resized, 2, 3, has_snapshot=False),
        "resized-3-to-2": partial(resized, 3, 2, has_snapshot=True),
        **{f"pending-{name}": partial(pending, *change) for name, change in changes.items()},
    }


def write_archive(path):
    """Pack the working directory, without anything that identifies this machine."""
    private = [Path.cwd(), f"{Path.home()}/", sys.prefix, PROMISES]
    if len(host := socket.gethostname()) > 4:  # a shorter one would turn up by chance
        private.append(host)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:xz", preset=9 | lzma.PRESET_EXTREME) as archive:
        for file in sorted(filter(Path.is_file, HERE.rglob("*"))):
            data = file.read_bytes()
            for text in map(os.fsencode, private):
                assert text not in data, (file, data[max(0, data.find(text) - 80) :][:200])
            member = tarfile.TarInfo(str(file))
            member.size, member.mtime = len(data), int(file.stat().st_mtime)
            with file.open("rb") as contents:
                archive.addfile(member, contents)


def write_surface(source):
    with tempfile.TemporaryDirectory() as scratch, cluster_of(1, folder=Path(scratch)) as cluster:
        program = PROMISES / "programs/surface.py"
        for part in ("core", "torch"):
            listing = python_output(program, part, source / "docs", cluster.url)
            (PROMISES / f"surface/{part}.txt").write_text(listing)


def main(release, source, *names):
    assert Path(sw.__file__).is_relative_to(source), "this is not the release's code"
    scenarios = scenarios_of(release)
    for name in names or scenarios:
        if name == "surface":
            write_surface(Path(source))
            continue
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            Path("expected.json").write_text(json.dumps(scenarios[name]()))
            write_archive(archive := PROMISES / f"stored/{release}/{name}.tar.xz")
        print(f"{release}/{archive.name}: {archive.stat().st_size:,} bytes", flush=True)


if __name__ == "__main__":
    with fixed_ports_lock():
        main(*sys.argv[1:])
