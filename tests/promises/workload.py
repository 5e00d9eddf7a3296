"""Programs that both an earlier release and today's code run, so that their results compare.

The fixtures hold what these programs returned, so a change here needs new fixtures. They may use
only the calls and routes that the releases documented.
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

import shardwell as sw
import shardwell.paddle as swp
from promises.cluster import http

NAMESPACE = "team"
ATTACHMENTS = {"vocabulary": b"jazz,pop", "empty": b"", "bytes": bytes(range(256))}
_SPARSE_OPTIMIZERS = (
    *("SGD", "AdaGrad", "RowWiseAdaGrad", "Adam", "AdamW", "Ftrl", "Sum", "PaddleSGD"),
    *("PaddleAdaGrad", "PaddleAdaGradV2", "PaddleStdAdaGrad", "PaddleAdam", "PaddleSharedAdam"),
)
_DENSE_OPTIMIZERS = ("SGD", "AdaGrad", "PaddleDenseAdam", "PaddleD2SumAdam", "PaddleSummary")
_PADDLE_RULE = {"name": "SparseAdaGradSGDRule"}
_PADDLE_CONFIG = {
    "accessor_class": "CtrCommonAccessor",
    "embedx_dim": 2,
    "embedx_threshold": 1,
    "shard_num": 2,
    "embed_sgd_param": _PADDLE_RULE,
    "embedx_sgd_param": _PADDLE_RULE,
}
_LARGE_KEYS = np.array([2**63, 2**64 - 1], np.uint64)


def table_kinds():
    """Return a spec for every way in which rows are stored."""
    counts = sw.Counts(0.9, max_idle=1)
    return [
        sw.SparseSpec("plain", 3, sw.Adam(0.1), sw.Normal()),
        sw.SparseSpec("float16", 3, sw.SGD(0.1), dtype="float16"),
        sw.SparseSpec("bfloat16", 2, sw.RowWiseAdaGrad(0.1), dtype="bfloat16"),
        sw.SparseSpec("counted", 2, sw.Ftrl(), counts=counts),
        sw.SparseSpec("by-chance", 2, sw.AdaGrad(0.1), admission=sw.AdmitByProbability(0.3)),
        sw.SparseSpec("by-count", 2, sw.SGD(0.1), admission=sw.AdmitByCount(3)),
        sw.SparseSpec("by-score", 2, sw.SGD(0.1), admission=sw.AdmitByScore(1.5)),
        swp.PaddleSpec("paddle", 3, embedx_threshold=1),
        sw.DenseSpec("dense", (13, 7), sw.Adam(), sw.Uniform()),
    ]


def optimizer_kinds(is_first_release):
    """Return a spec for every optimizer of the release."""
    names = [name for name in _SPARSE_OPTIMIZERS if not (is_first_release and name == "AdamW")]
    sparse = [sw.SparseSpec(f"sparse-{name}", 2, getattr(sw, name)()) for name in names]
    dense = [sw.DenseSpec(f"dense-{name}", (5,), getattr(sw, name)()) for name in _DENSE_OPTIMIZERS]
    return sparse + dense


def connect(url, namespace=""):
    return sw.connect_sync(url, **({"namespace": namespace} if namespace else {}))


def observe(url, namespaces=("",)):
    """Return the settings and contents of every table, by namespace and name."""
    state = {}
    for namespace in namespaces:
        with connect(url, namespace) as ps:
            state |= {f"{namespace}/{name}": _observe_table(ps.table(name)) for name in ps.tables()}
    return state


def _observe_table(table):
    stats, contents = table.stats(), hashlib.sha256()
    if isinstance(table.spec, sw.DenseSpec):
        contents.update(table.pull().tobytes())
    else:
        keys = sorted(key for page in table.scan() for key in page.keys.tolist())
        keys = np.array([*keys, 123_456_789], np.uint64)  # the last has only its initial value
        contents.update(keys.tobytes() + table.pull(keys, counts=bool(table.spec.counts)).tobytes())
    return {
        "spec": stats.spec.model_dump(mode="json"),
        "optimizer": stats.optimizer.model_dump(mode="json"),
        "rows": [stats.rows, stats.waiting, stats.short_rows],
        "digest": table.digest(),
        "sha256": contents.hexdigest(),
    }


def train(tables, step, key_count=40, batch_size=24):
    """Push gradients that depend on the rows, so that a lost or repeated write changes the bits."""
    # Keys come from arithmetic, because NumPy does not promise stable random streams.
    numbers = np.arange(step * batch_size, (step + 1) * batch_size, dtype=np.uint64)
    keys = np.concatenate([(numbers**3 + numbers // 2) % key_count, _LARGE_KEYS])
    for table in tables:
        if isinstance(table.spec, sw.DenseSpec):
            table.push(table.pull() - 1)
        else:
            clicks = {"clicks": keys % 2} if table.spec.counts else {}
            table.push(keys, table.pull(keys) - (keys[:, None] % 3).astype("f4"), **clicks)


def resume(url):
    """Train, shrink, save and reload the tables, which shows that their hidden state is intact."""
    with connect(url) as ps:
        tables = [ps.table(name) for name in sorted(ps.tables())]
        train(tables, step=100)
        for table in tables:
            if getattr(table.spec, "counts", None):
                table.shrink()
        ps.save("resumed")
        ps.load("resumed")
        train([ps.table(name) for name in sorted(ps.tables())], step=101)


def import_file(ps, path):
    """Import an export as the table `imported`. Paddle's text parts need their table's settings."""
    ps.import_table("imported", path, **({"config": _PADDLE_CONFIG} if path.is_dir() else {}))


def send(urls, request):
    """Send a JSON request that carries a write id until it has an answer, and return that."""
    shard, path, body, write_id = request
    headers = {"Shardwell-Write-Id": write_id}
    while (answer := http.post(urls[shard] + path, json=body, headers=headers)).status_code == 202:
        pass
    return answer.raise_for_status().json()


class Workload:
    """Makes every kind of write on a cluster of two shards, before and after a snapshot.

    Afterwards `checkpoints` has the state that was saved under each name, and `writes` has the
    requests that carried a write id, with their answers.
    """

    def __init__(self, release, urls, folder):
        self.namespaces = [""] if release == "0.1" else ["", NAMESPACE]
        self.checkpoints = {}
        self.writes = []
        self._is_first_release = release == "0.1"
        self._urls = urls
        self._folder = folder

    def run(self, take_snapshot=lambda: None):
        with connect(self._urls[0]) as ps:
            specs = table_kinds() + optimizer_kinds(self._is_first_release)
            tables = [ps.create_table(spec) for spec in specs]
            self._make_writes(ps, tables, "early")
            self._save(ps, "whole")
            take_snapshot()
            self._make_writes(ps, tables, "late")
            self._save(ps, "changes", base="whole")
            self._save_a_line(ps, tables[:4])
            self._load_and_import(ps)
            train([ps.table(table.spec.name) for table in tables], step=9)

    def _make_writes(self, ps, tables, phase):
        first_step = 0 if phase == "early" else 3
        for step in (first_step, first_step + 1):
            train(tables, step)
        plain, counted, dense = ps.table("plain"), ps.table("counted"), ps.table("dense")
        plain.set([1, 2], np.full((2, 3), first_step))
        plain.delete(range(10 + first_step, 20))
        plain.configure(lr=0.01 * (1 + first_step))
        dense.set(dense.pull() / 2)
        dense.push(dense.pull() - 1, lr=0.2)
        counted.push([4, 5], np.ones((2, 2)), shows=[3, 4], clicks=[1, 0], lr=0.5)
        counted.shrink()
        ps.table("paddle").push([4, 5], np.ones((2, 3)), clicks=[1, 0], slots=[7, 8])
        ps.table("paddle").shrink(decay=0.5)
        if not self._is_first_release:
            grads = {"plain": ([3, 4], np.ones((2, 3))), "dense": np.ones((13, 7))}
            ps.push(grads, then_pull={"plain": [3]}, lr={"plain": 0.3})
        cleared = ps.create_table(sw.SparseSpec(f"cleared-{phase}", 1))
        train([cleared], step=0)
        cleared.clear()
        cleared.push([1], [[1]])
        train([ps.create_table(sw.SparseSpec("dropped", 1))], step=0)
        ps.drop_table("dropped")
        for transfer in ("float16", "bfloat16"):
            with sw.connect_sync(self._urls[0], transfer=transfer) as halves:
                train([halves.table("plain"), halves.table("counted")], step=first_step + 2)
        self._write_as_json(phase)
        with ThreadPoolExecutor() as pool:
            for mode in ("sync", "half-async", "async", "geo"):
                list(pool.map(self._train_in_group, range(2), [mode] * 2, [phase] * 2))
        if not self._is_first_release:
            with connect(self._urls[0], NAMESPACE) as team:
                train([team.create_table(sw.SparseSpec("plain", 2))], first_step)
                team.save("whole")
            self.checkpoints[f"{NAMESPACE}/whole"] = observe(self._urls[0], [NAMESPACE])

    def _write_as_json(self, phase):
        client = f"client-{phase}"
        several = {
            "pushes": [{"table": "plain"}, {"table": "float16", "lr": 0.5}],
            "arrays": {
                "0.keys": [5],
                "0.values": [[1, 2, 3]],
                "1.keys": [7],
                "1.values": [[1] * 3],
            },
        }
        requests = [
            (0, "/v1/tables/plain/push", {"keys": [0, 2, 2], "values": [[1, 2, 3]] * 3, "lr": 0.2}),
            (0, "/v1/tables/plain/set", {"keys": [4, 500], "values": [[4, 5, 6]] * 2}),
            (0, "/v1/tables/plain/push", {"keys": [4], "values": [[1, 1, 1]]}),
            (0, "/v1/tables/plain/delete", {"keys": [500, 502]}),
            (0, "/v1/tables/dense/push", {"values": [0.5] * 64}),
            (1, "/v1/tables/dense/set", {"values": [0.25] * 27, "start": 64}),
            (1, "/v1/tables/counted/push", {"keys": [1], "values": [[1, 2]], "counts": [[2, 1]]}),
            (1, "/v1/push", several),
        ]
        if not self._is_first_release:  # which did not log the outcome of a cluster-wide write
            requests.append((0, "/v1/tables/paddle/shrink", {"decay": 0.5}))
        for url in self._urls:
            http.put(f"{url}/v1/clients/{client}").raise_for_status()
        for number, (shard, path, body) in enumerate(requests):
            request = [shard, path, body, f"{client}:{number}:0"]
            self.writes.append({"request": request, "answer": send(self._urls, request)})

    def _train_in_group(self, rank, mode, phase):
        with (
            connect(self._urls[0]) as ps,
            sw.SyncMember(ps, f"{mode}-{phase}", rank, 2) as member,
            member.communicator(mode) as communicator,
        ):
            # Sums of small integers do not depend on the order in which the ranks' pushes arrive.
            rows = communicator.create_table(sw.SparseSpec(mode, 2, sw.SGD(1), sw.Zeros()))
            totals = communicator.create_table(sw.DenseSpec(f"{mode}-dense", (70,), sw.SGD(1)))
            for step in range(2):
                rows.push([step, rank, 9], np.ones((3, 2)))
                totals.push(np.ones(70))
                communicator.step()
            communicator.barrier()
            member.send(1 - rank, "note", b"%d" % rank)
            assert member.receive("note").data == b"%d" % (1 - rank)
            assert member.sum(rank + 1) == 3

    def _save(self, ps, name, **options):
        if not self._is_first_release:
            options["attachments"] = ATTACHMENTS
        ps.save(name, metadata={"name": name, "nested": [1, {"é": None}]}, **options)
        self.checkpoints[f"/{name}"] = observe(self._urls[0])

    def _save_a_line(self, ps, tables):
        """Save increments on increments, delete one in the middle, and roll a release back."""
        for step, (name, base) in enumerate([("middle", "changes"), ("last", "middle")], 6):
            train(tables, step)
            ps.table("counted").shrink()
            ps.table("plain").delete([step])
            self._save(ps, name, base=base)
        ps.delete_checkpoint("middle")
        del self.checkpoints["/middle"]
        if not self._is_first_release:
            for name in ("whole", "changes", "last"):
                ps.publish(name)
            ps.rollback()

    def _load_and_import(self, ps):
        for suffix in ("safetensors", "parquet"):
            ps.export_table("plain", self._folder / f"plain.{suffix}")
        ps.export_table("dense", self._folder / "dense.safetensors")
        ps.export_table("paddle", self._folder / "paddle", config=_PADDLE_CONFIG)
        ps.import_table("imported", self._folder / "plain.safetensors")
        ps.import_table("imported", self._folder / "plain.parquet", merge=True)
        ps.load("whole", tables=["plain", "by-chance"], merge=True)
        ps.load("last", tables=["counted", "dense", "bfloat16"])
        ps.load_table("float16", "whole", into="copy", optimizer=sw.Adam())
        ps.load_table("by-count", "whole", weights_only=True, merge=True)
        # A load that fails after it was staged is undone, which is a kind of record too.
        ps.save("damaged", tables=["plain"])
        piece = max((self._folder / "store/damaged").rglob("*shard1*.rows"))
        piece.write_bytes(piece.read_bytes()[::-1])
        with suppress(sw.CheckpointError):
            ps.load("damaged")
        ps.delete_checkpoint("damaged")
