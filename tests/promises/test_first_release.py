"""What the first release offered keeps working, and what it stored opens."""

import json
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import shardwell as sw
from support import needs, releases
from support.faults import Durable
from support.releases import Release
from support.shards import ROOT, Shards, http, run, wait_for

pytestmark = pytest.mark.slow
PROGRAMS = Path(__file__).with_name("programs")


@pytest.fixture(scope="module")
def first(pytestconfig):
    return releases.installed(releases.FIRST, pytestconfig.cache.mkdir("releases"))


@pytest.fixture(scope="module")
def stored(first, tmp_path_factory):
    """A folder with all that the first release stored in a run, and its digests by stage."""
    folder = tmp_path_factory.mktemp("first")
    with Durable(folder, flags=["--snapshot-after=100kB"], release=first) as cluster:
        stages = json.loads(first.run(PROGRAMS / "trainer.py", cluster.urls[0], folder))
    assert list(folder.glob("data-0-0/snapshot-*")) and len(stages["end"]) == 17
    return folder, stages


def digests(ps):
    return {name: ps.table(name).digest() for name in ps.tables()}


@pytest.mark.parametrize("client", ["first", "this"])
def test_either_client_trains_these_shards_to_the_first_release_s_bits(
    first, stored, tmp_path, client
):
    release = first if client == "first" else Release()
    with Durable(tmp_path) as cluster:
        stages = json.loads(release.run(PROGRAMS / "trainer.py", cluster.urls[0], tmp_path))
        assert stages == stored[1]
        cluster.restart()
        with sw.connect_sync(cluster.urls) as ps:
            assert digests(ps) == stages["end"]


def test_its_data_folders_open(stored, tmp_path):
    folder, stages = stored
    with (
        Durable(shutil.copytree(folder, tmp_path / "copy")) as cluster,
        sw.connect_sync(cluster.urls) as ps,
    ):
        assert digests(ps) == stages["end"]
        ps.table("plain").push([1, 2], np.ones((2, 5)))
        trained = digests(ps)
        cluster.restart()
        assert digests(ps) == trained != stages["end"]


def test_its_data_folders_are_resized_and_its_client_is_told_to_connect_again(
    first, stored, tmp_path
):
    folder, stages = stored
    with (
        Durable(shutil.copytree(folder, tmp_path / "copy"), spares=1) as cluster,
        sw.connect_sync(cluster.urls) as ps,
    ):
        program = PROGRAMS / "left_behind.py", cluster.urls[0]
        with first.start(*program, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
            assert client.stdout.readline() == "connected\n"
            ps.resize(cluster.all_urls)
            errors, digest = json.loads(client.communicate("resized\n")[0])
        assert errors.keys() == {"pull", "push", "scan", "digest", "delete"}
        assert all(re.search("resized|belongs? to", each) for each in errors.values()), errors
        assert digest == stages["end"]["plain"] and digests(ps) == stages["end"]


def test_a_folder_that_it_could_not_read_itself_opens(first, tmp_path):
    arrays = {f"{n}.keys": [n] for n in range(500)} | {f"{n}.values": [[1]] for n in range(500)}
    with Durable(tmp_path, 1, release=first) as cluster:
        spec = {"kind": "sparse", "dim": 1, "optimizer": {"kind": "sum"}}
        spec["initializer"] = {"kind": "zeros"}
        http.put(f"{cluster.urls[0]}/v1/tables/t", json=spec).raise_for_status()
        body = {"pushes": [{"table": "t"}] * 500, "arrays": arrays}
        http.post(f"{cluster.urls[0]}/v1/push", json=body).raise_for_status()
    with Durable(tmp_path, 1) as cluster, sw.connect_sync(cluster.urls) as ps:
        assert ps.table("t").pull(range(501))[:, 0].tolist() == [1] * 500 + [0]


def test_a_push_that_it_logged_and_was_about_to_refuse_is_dropped(first, tmp_path):
    code = """
import sys, numpy as np, shardwell as sw
with sw.connect_sync(sys.argv[1], request_bytes_max=60 << 20) as ps:
    table = ps.create_table(sw.SparseSpec("t", 64, sw.Adam()))
    table.push([0], np.ones((1, 64)))
    table.push(np.arange(200_000), np.ones((200_000, 64)))
"""
    with Durable(tmp_path, 1, release=first) as cluster:
        first.run("-c", code, cluster.urls[0])
    # With less memory, the last record is one that would have been refused.
    with (
        Durable(tmp_path, 1, flags=["--max-memory=350Mi"]) as cluster,
        sw.connect_sync(cluster.urls) as ps,
    ):
        assert ps.table("t").stats().rows == 1


def test_this_client_says_to_upgrade_its_shards_first(first, tmp_path):
    with Durable(tmp_path, 1, release=first) as cluster, sw.connect_sync(cluster.urls) as ps:
        table = ps.create_table(sw.SparseSpec("t", 1))
        for call in (lambda: table.pull([1]), lambda: table.push([1], [[1]])):
            with pytest.raises(sw.ClusterError, match="upgrade the shards first"):
                call()


@pytest.mark.parametrize("checkpoint", ["whole", "changes"])
def test_its_checkpoints_load(stored, checkpoint):
    folder, stages = stored
    with Shards(3, folder / "store") as shards, sw.connect_sync(shards.url) as ps:
        ps.load(checkpoint)
        assert digests(ps) == stages[checkpoint]


@pytest.mark.parametrize("suffix", ["safetensors", "parquet"])
def test_its_exports_are_imported(stored, suffix):
    folder, stages = stored
    with sw.connect_sync("local") as ps:
        ps.import_table("imported", folder / f"plain.{suffix}")
        assert digests(ps) == {"imported": stages["end"]["imported"]}


def test_its_model_scores_files_after_the_command_that_predict_advises(first, tmp_path):
    rows = [f"{n % 2},u{n % 14},{n % 5}.5\n" for n in range(200)]
    for name, some in (("all.csv", rows), ("held-out.csv", rows[160:])):
        (tmp_path / name).write_text("".join(["click,user,price\n", *some]))
    store, data = f"--checkpoints={tmp_path / 'store'}", f"--data={tmp_path / 'all.csv'}"
    flags = ["--name=old", "--shards=1", "--epochs=1", "--trainers=2", "--mode=geo", "--json"]
    trained = json.loads(first.run("-m", "shardwell_server", "train", store, data, *flags))
    predict = ["predict", store, tmp_path / "held-out.csv", "--json"]
    advice = run(*predict, check=False).stderr.split("`")[1]
    again = json.loads(run(*shlex.split(advice)[1:], store, data, "--shards=1", "--json").stdout)
    assert again["digests"] == trained["digests"]
    assert json.loads(run(*predict).stdout)["log_loss"] == pytest.approx(trained["log_loss"])


def test_its_pytorch_checkpoints_load(first, tmp_path):
    needs.module("torch")
    code = """
import sys, torch, shardwell as sw, shardwell.torch as swt
with sw.connect_sync("local", checkpoints=sys.argv[1]) as ps:
    torch.manual_seed(len(sys.argv))
    table = ps.create_table(sw.SparseSpec("t", 4, sw.Adam(0.1)))
    model = torch.nn.Sequential(swt.Embedding(table), torch.nn.Linear(4, 1))
    optimizer = swt.TableOptimizer(model, torch.optim.Adam(model.parameters(), 0.1))
    objects = {"model": model, "optimizer": optimizer}
    def step():
        optimizer.zero_grad()
        model(torch.arange(5)).square().sum().backward()
        optimizer.step()
    if sys.argv[2:]:
        swt.load(ps, "model", objects)
    else:
        step()
        swt.save(ps, "model", objects)
    step()
    print(table.digest(), model[1].weight.tolist())
"""
    assert first.run("-c", code, tmp_path) == Release().run("-c", code, tmp_path, "load")


def test_its_names_parameters_flags_and_routes_remain(first, tmp_path):
    needs.module("torch")
    reference, offers = tmp_path / "api.md", []
    show = ["git", "-C", ROOT, "show", f"{releases.FIRST}:docs/api.md"]
    reference.write_bytes(subprocess.check_output(show))
    modules = ["shardwell", "shardwell.torch", "shardwell.data", "shardwell.paddle"]
    for number, release in enumerate([first, Release()]):
        with Durable(tmp_path / str(number), 1, release=release) as cluster:
            listed = release.run(PROGRAMS / "surface.py", cluster.urls[0], reference, *modules)
        offers.append(set(json.loads(listed)))
    assert {
        "shardwell.SyncSparseTable.push(clicks=)",
        "shardwell.torch.EmbeddingBag(mode='mean')",
        "shardwell serve --fsync from SHARDWELL_FSYNC",
        "post /v1/tables/{table}/pull with missing",
        "code disk_full is 507",
    } <= offers[0]
    assert offers[0] - offers[1] == set()


def test_replicas_are_upgraded_one_at_a_time_under_load(first, shared_plane, tmp_path):
    progress = tmp_path / "progress"

    def steps():
        return len(progress.read_text().split())

    def replace(place, release, number=signal.SIGTERM):
        cluster.stop(place, number)
        cluster.start(place, release)
        cluster.wait_until_whole()
        before = steps()
        wait_for(lambda: steps() > before + 20 or trainer.poll() is not None)

    flags = ["--snapshot-after=2MB", "--lease-seconds=2"]
    with (
        Durable(tmp_path, 1, shared_plane.environment, flags, release=first) as cluster,
        progress.open("w") as output,
        first.start(
            PROGRAMS / "counter.py", cluster.urls[0], stdin=subprocess.PIPE, stdout=output
        ) as trainer,
    ):
        wait_for(steps)
        replace(upgraded := cluster.with_role(0, "backup"), Release())
        # Each release is in turn the other's backup, and takes over from it.
        replace(waiting := cluster.with_role(0, "primary"), first, signal.SIGKILL)
        assert cluster.with_role(0, "primary") == upgraded
        replace(upgraded, Release())
        assert cluster.with_role(0, "primary") == waiting
        replace(waiting, Release())
        trainer.stdin.close()
        assert trainer.wait() == 0
        with sw.connect_sync(cluster.urls) as ps:
            rows = [ps.table(name).pull(range(500)) for name in ("alone", "synced")]
            assert set(np.concatenate([*rows, ps.table("dense").pull()], None)) == {steps()}
