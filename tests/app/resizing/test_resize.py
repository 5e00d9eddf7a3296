"""Real shards that are resized while they are used."""

import itertools
import json
import re
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import shardwell as sw
import shardwell.paddle as swp
from shardwell.protocol.specs import GeoSpec
from shardwell_server.shard.resource_limits import memory_bytes
from support import needs
from support.errors import raises_code
from support.faults import KEYS, Durable, add_ones, in_lockstep, lockstep_alone, sequential
from support.golden import GOLDEN, recorded
from support.groups import in_group, new_name
from support.shards import Forked, Shards, free_ports, http, run, status_of, wait_for

ONES = sw.SparseSpec("t", 8, sw.Sum(), sw.Zeros())
COUNTS = (3, 4, 1, 2)


@pytest.fixture
def cluster(tmp_path):
    with Durable(tmp_path, 2, spares=2, has_wires=False) as cluster:
        yield cluster


@pytest.fixture
def ps(cluster):
    with sw.connect_sync(cluster.urls[0]) as ps:
        yield ps


@contextmanager
def resized_meanwhile(cluster, counts=COUNTS, is_busy=lambda: True):
    """Resize to each count in a thread. Yield a function that is true until the last has ended."""

    def resize():
        with sw.connect_sync(cluster.urls[0]) as ps:
            for count in counts:
                wait_for(is_busy)
                time.sleep(0.3)
                ps.resize(cluster.all_urls[:count])
            time.sleep(0.1)

    with ThreadPoolExecutor(1) as pool:
        resizing = pool.submit(resize)
        yield lambda *_: not resizing.done()
        resizing.result()


def filled(ps, rows=20_000):
    table = ps.create_table(ONES)
    table.push(np.arange(rows), np.ones((rows, 8)))
    return table


def state(ps):
    return {
        name: (ps.table(name).digest(), stats.optimizer, stats.rows, stats.waiting)
        for name, stats in ps.tables().items()
    }


def stage_of(url):
    return (http.get(f"{url}/v1/shard").json()["resizing"] or {}).get("stage")


def test_every_kind_of_table_keeps_its_rows_and_each_key_goes_to_its_remainder(cluster, ps, rng):
    config = recorded("checkpoints/ctr/expected.json")["tables"]["emb_a"]["config"]
    ps.import_table("paddle", GOLDEN / "checkpoints/ctr/mode0/000", config=config)
    keys = rng.integers(2**64, size=5000, dtype=np.uint64)
    for spec in (
        sw.SparseSpec("adam", 5, sw.Adam()),
        sw.SparseSpec("half", 4, dtype="float16"),
        sw.SparseSpec("counted", 4, counts=sw.Counts(), admission=sw.AdmitByCount(2)),
        GeoSpec("geo", 3),
    ):
        for batch in (keys, keys[:2000]):
            ps.create_table(spec).push(batch, rng.random((batch.size, spec.dim)))
    for size in (1, 1000):
        ps.create_table(sw.DenseSpec(f"d{size}", (size,), sw.Adam())).push(rng.random(size))
    ps.table("adam").configure(lr=0.5)
    before = state(ps)
    for count in COUNTS:
        ps.resize(cluster.all_urls[:count])
        assert (ps.num_shards, state(ps)) == (count, before)
        homes = np.bincount((keys % count).astype(int))
        assert ps.table("adam").stats().rows_per_shard == homes.tolist()
        cluster.restart()  # with the flags that they had
        assert state(ps) == before
    assert ps.table("paddle").spec == swp.table_spec("paddle", config)


@pytest.mark.slow
@pytest.mark.parametrize("has_log", [False, True])
def test_trainers_end_with_the_bits_of_a_run_that_was_never_resized(tmp_path, has_log):
    steps, group = [], new_name()
    with (
        Durable(tmp_path, 2, spares=2, has_log=has_log, has_wires=False) as cluster,
        sw.connect_sync(cluster.urls) as ps,
        resized_meanwhile(cluster, is_busy=lambda: steps) as is_resizing,
        ThreadPoolExecutor(5) as pool,
    ):
        target = cluster.urls[0]
        alone = pool.submit(sequential, ps, lambda step: steps.append(step) or is_resizing(), True)
        ranks = [pool.submit(in_lockstep, target, rank, group, is_resizing) for rank in range(2)]
        adders = [pool.submit(add_ones, target, rank, is_resizing) for rank in range(2)]
        added, digests, (synced, digest) = (
            sum(adder.result() for adder in adders),
            alone.result(),
            ranks[0].result(),
        )
        assert ps.table("totals").pull(range(KEYS))[:, 0].tolist() == added.tolist()
    with sw.connect_sync("local") as ps:
        assert digests == sequential(ps, lambda step: step < steps[-1], False)
        assert digest == lockstep_alone(ps, synced)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["async", "half-async", "geo"])
def test_no_mode_loses_or_doubles_a_gradient(cluster, ps, mode):
    spec = sw.SparseSpec("t", 1, sw.SGD(1), sw.Zeros())

    def work(ps, member):
        added = np.zeros(KEYS)
        with member.communicator(mode, deltas="sum") as communicator:
            table = communicator.create_table(spec)
            for step in itertools.count():
                if step % 5 == 0 and member.sum(is_resizing()) < 2:
                    break
                keys = np.random.default_rng([member.rank, step]).integers(KEYS, size=50)
                table.pull(keys), table.push(keys, -np.ones((50, 1)))
                np.add.at(added, keys, 1)
                communicator.step()
            communicator.barrier()
            seen = table.pull(range(KEYS))[:, 0]
        return added, seen

    with resized_meanwhile(cluster) as is_resizing:
        added, seen = zip(*in_group(cluster.urls[0], 2, work), strict=True)
    for rows in (ps.table("t").pull(range(KEYS))[:, 0], *seen):
        assert rows.tolist() == sum(added).tolist()


@pytest.mark.slow
def test_messages_arrive_once_and_in_order(cluster):
    def work(ps, member):
        received, after = [], (member.rank + 1) % 4
        for step in itertools.count():
            for number in range(3):
                member.send(after, "note", b"%d" % (3 * step + number))
            is_over = member.sum(is_resizing()) < 4
            time.sleep(0.01)  # so that some are on their way at each switch
            received += [int(member.receive("note").data) for _ in range(3)]
            if is_over:
                break
        return received

    with resized_meanwhile(cluster) as is_resizing:
        for received in in_group(cluster.urls[0], 4, work):
            assert received == list(range(len(received)))


@pytest.mark.slow
def test_a_scan_gives_each_row_once(cluster, ps):
    counts, seen = iter(COUNTS), []
    for number, page in enumerate(filled(ps).scan(900)):
        seen += page.keys.tolist()
        if number % 3 == 2 and (count := next(counts, None)):
            with sw.connect_sync(cluster.urls[0]) as operator:
                operator.resize(cluster.all_urls[:count])
    assert sorted(seen) == list(range(20_000)) and next(counts, None) is None


@pytest.mark.slow
def test_an_exact_prefetcher_keeps_its_bits(cluster, ps):
    torch, swt = needs.module("torch"), needs.module("shardwell.torch")

    def train(ps, is_resizing):
        module = swt.Embedding(ps.create_table(sw.SparseSpec("t", 4, sw.AdaGrad(0.1))))
        optimizer, steps = (
            swt.TableOptimizer(module),
            itertools.takewhile(is_resizing, range(10**9)),
        )
        batches = (torch.tensor(np.random.default_rng(n).integers(300, size=99)) for n in steps)
        count = 0
        for ids in swt.Prefetcher(batches, lambda ids: {module: ids}, exact=True):
            (module(ids) - 1).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()
            count += 1
        return count, module.table.digest()

    with resized_meanwhile(cluster) as is_resizing:
        count, digest = train(ps, is_resizing)
    with sw.connect_sync("local") as local:
        assert train(local, lambda step: step < count) == (count, digest)


@pytest.mark.slow
def test_a_serving_cluster_follows_the_saves_of_every_layout(cluster, ps):
    table = filled(ps)
    ps.save("0"), ps.publish("0")
    with (
        Shards(2, cluster.folder / "store", ["--read-only", "--channel=prod"]) as serving,
        sw.connect_sync(serving.url) as reader,
    ):
        for day, count in enumerate(COUNTS, 1):
            ps.resize(cluster.all_urls[:count])
            table.push(range(day * 50), np.ones((day * 50, 8)))
            ps.save(f"{day}", base=f"{day - 1}"), ps.publish(f"{day}")
            wait_for(lambda day=day: reader.pull({"t": range(9)}) and reader.version == f"{day}")
            assert (reader.table("t").pull(range(300)) == table.pull(range(300))).all()


@pytest.mark.slow
def test_replicas_are_resized_and_their_backups_take_over(shared_plane, tmp_path):
    flags = ["--lease-seconds=2"]
    with (
        Durable(tmp_path, 1, shared_plane.environment, flags, spares=2, has_wires=False) as cluster,
        sw.connect_sync(cluster.urls[0]) as ps,
    ):
        added = 0
        for count in (3, 2):
            with resized_meanwhile(cluster, [count]) as is_resizing:
                added += add_ones(cluster.urls[0], 0, is_resizing)
            for place in [cluster.with_role(shard, "primary") for shard in range(count)]:
                cluster.stop(place)
                shutil.rmtree(cluster.data(place))
                cluster.start(place)
            cluster.wait_until_whole()
            assert ps.table("totals").pull(range(KEYS))[:, 0].tolist() == added.tolist()
            assert ps.num_shards == count


def test_incremental_saves_continue(cluster, ps):
    table = filled(ps)
    full = ps.save("0")
    for day, count in enumerate(COUNTS, 1):
        table.push([day, 30_000 + day], np.ones((2, 8))), table.delete([100 + day])
        ps.resize(cluster.all_urls[:count])
        table.push([200 + day], np.ones((1, 8)))
        ps.save(f"{day}", base=f"{day - 1}")
        table.push([300 + day], np.ones((1, 8)))
        assert ps.save(f"{day}", base=f"{day}").bytes < full.bytes / 20
        with sw.connect_sync("local", checkpoints=cluster.folder / "store") as other:
            other.load(f"{day}")
            assert other.table("t").digest() == table.digest()


def test_a_rest_request_is_served_only_for_keys_that_the_shard_now_owns(cluster, ps):
    filled(ps)
    for count in (3, 1):
        ps.resize(cluster.all_urls[:count])
        for shard, key in itertools.product(range(3), range(6)):
            url, body = f"{cluster.all_urls[shard]}/v1/tables/t", {"keys": [key]}
            replies = [
                http.post(f"{url}/pull", json=body),
                http.post(f"{url}/push", json=body | {"values": [[0] * 8]}),
            ]
            assert {reply.is_success for reply in replies} == {key % count == shard}
            assert http.post(f"{url}/lookup", json=body).json().get("found") in ([True], None)


def test_what_cannot_work_is_refused_with_nothing_changed(tmp_path, cluster, ps):
    filled(ps)
    before, (a, b, c, d) = state(ps), cluster.all_urls
    with Durable(tmp_path / "other", 1, spares=2, has_wires=False) as other:
        for target, code, cause in (
            ([a, b, other.urls[0]], "resize_refused", "not a spare"),
            ([a, b, other.all_urls[2]], "resize_refused", "not a spare"),
            ([a, b, d], "resize_refused", "shard 3, not 2"),
            ([a, b, b], "resize_refused", "twice"),
            ([b, a, c], "resize_refused", f"{a}, not {b}"),
            (3, "resize_refused", "--peers"),
            (0, "invalid_input", "shards.* 1"),
            ([a, b, "ftp://c"], "invalid_input", "ftp://c"),
        ):
            with raises_code(code, match=cause):
                ps.resize(target)
    assert (ps.num_shards, state(ps)) == (2, before)
    with sw.connect_sync("local") as local, raises_code("resize_refused", match="local"):
        local.resize(2)


def test_too_little_memory_is_refused_with_a_count_that_fits(tmp_path):
    with (
        Durable(tmp_path, 4, flags=["--max-memory=450Mi"], has_log=False) as cluster,
        sw.connect_sync(cluster.urls) as ps,
    ):
        table = ps.create_table(sw.SparseSpec("t", 256, sw.SGD()))
        free_bytes = min(shard.limit_bytes - shard.resident_bytes for shard in ps.shards())
        for keys in np.array_split(np.arange(int(4 * 0.3 * free_bytes / 1024)), 40):
            table.set(keys, np.ones((keys.size, 256)))
        with raises_code("out_of_memory", sw.MemoryLimitError, match="memory.* [23] shards"):
            ps.resize(1)
        assert ps.num_shards == 4


def test_it_reports_progress_refuses_a_second_and_can_be_cancelled(cluster, ps):
    table, reports = filled(ps), []
    digest = table.digest()
    with ThreadPoolExecutor() as pool, sw.connect_sync(cluster.urls[0]) as operator:
        slow = pool.submit(
            operator.resize,
            cluster.all_urls[:3],
            rows_per_second=1000,
            progress=lambda *report: reports.append(report),
        )
        wait_for(lambda: len(reports) > 2 or slow.done())
        assert 0 < reports[-1][0] < 1 and 3 < reports[-1][1] < 100
        assert (table.digest(), table.stats().rows) == (digest, 20_000)
        shown = run("status", "--url", cluster.urls[0], env={"COLUMNS": "200"}).stdout
        assert "to 3 shards" in shown and "spare" in shown
        with raises_code("resize_refused", sw.ConflictError, match="another"):
            ps.resize(1)
        ps.cancel_resize()
        with raises_code("resize_failed", sw.ConflictError, match="cancelled"):
            slow.result()
    with raises_code("resize_refused", sw.ConflictError):
        ps.cancel_resize()
    assert (ps.num_shards, table.digest()) == (2, digest)
    assert http.get(f"{cluster.all_urls[2]}/v1/shard").json()["tables"] == {}
    assert "from 2 to 1 shards" in run("resize", 1, "--url", cluster.urls[0]).stdout
    (retired,) = json.loads(run("status", "--json", "--url", cluster.urls[0]).stdout)["others"]
    assert (retired["url"], retired["place"], retired["rows"]) == (cluster.urls[1], "retired", 0)


@pytest.mark.parametrize("victim", [0, 1, 2, "command"])
def test_a_kill_during_the_copy_leaves_one_consistent_layout(cluster, ps, victim):
    digest, peers = filled(ps, 6000).digest(), ",".join(cluster.all_urls[:3])
    flags = ["--peers", peers, "--rows-per-second=2000", "--url", cluster.urls[0]]
    command = Forked(["resize", *flags])
    wait_for(lambda: stage_of(cluster.all_urls[2]) == "copying")
    command.kill() if victim == "command" else cluster.restart((victim, 0))
    command.wait()
    cluster.wait_until_whole()
    wait_for(lambda: not any(map(stage_of, cluster.all_urls)))
    assert ps.table("t").digest() == digest and ps.table("t").stats().rows == 6000
    assert victim != "command" or ps.num_shards == 3
    ps.resize(cluster.all_urls)
    assert ps.table("t").digest() == digest


def test_a_retired_shard_is_taken_back_after_shard_0_has_restarted(cluster, ps):
    digest = filled(ps).digest()
    cluster.restart((0, 0))
    ps.resize(cluster.all_urls[:1])
    cluster.restart((0, 0))  # only the retired shard now knows of the term before
    ps.resize(cluster.all_urls[:2])
    assert ps.num_shards == 2 and ps.table("t").digest() == digest


def test_new_flags_are_taken_and_a_count_that_it_never_had_is_refused(cluster, ps):
    digest = filled(ps).digest()
    ps.resize(cluster.all_urls[:3])
    cluster.shards = 3
    cluster.restart()
    assert ps.table("t").digest() == digest
    cluster.stop((0, 0))
    flags = [
        "--port=0",
        f"--data-dir={cluster.data((0, 0))}",
        "--peers",
        ",".join(cluster.all_urls),
    ]
    assert "shard 0 of 3, not 0 of 4" in run("serve", *flags, check=False).stderr


def test_a_spare_with_another_store_is_refused(cluster, ps, tmp_path):
    cluster.flags = [*cluster.flags, f"--checkpoints={tmp_path}/stroe"]
    cluster.restart((2, 0))
    with raises_code("resize_refused", sw.ConflictError, match="--checkpoints"):
        ps.resize(cluster.all_urls[:3])


@pytest.mark.slow
@pytest.mark.parametrize("loads_alone", [False, True])
def test_rows_are_refused_once_shard_0_has_forgotten_them_and_a_resize(tmp_path, loads_alone):
    def look_up():
        return http.post(f"{cluster.all_urls[1]}/v1/tables/t/lookup", json={"keys": [1]})

    with Durable(tmp_path, 1, spares=1, has_log=False, has_wires=False) as cluster:
        with sw.connect_sync(cluster.urls[0]) as ps:
            filled(ps, 10), ps.save("before")
            ps.resize(cluster.all_urls)
        cluster.processes[1, 0].send_signal(signal.SIGSTOP)
        cluster.restart((0, 0))
        with sw.connect_sync(cluster.urls[0]) as ps:
            loads_alone and ps.load("before")
        cluster.processes[1, 0].send_signal(signal.SIGCONT)
        wait_for(lambda: look_up().status_code == 409)
        problem = look_up().json()
        assert problem["code"] == "shards_disagree"
        assert ("--shards 1" if loads_alone else "restarted empty") in problem["detail"]


def test_a_shard_that_is_removed_too_early_is_named(cluster, ps):
    filled(ps)
    cluster.stop((1, 0))
    done = run("status", "--url", cluster.urls[0], check=False)
    assert done.returncode == 1 and "shard 1" in done.stdout


@pytest.mark.slow
def test_up_starts_and_stops_its_own_shards(tmp_path):
    ports = free_ports(4)
    urls = [f"http://127.0.0.1:{port}" for port in ports]

    @contextmanager
    def up():
        flags = [f"--port={ports[0]}", f"--data-dir={tmp_path}", f"--checkpoints={tmp_path}/store"]
        process = Forked(["up", *flags])
        try:
            yield
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait()

    def running():
        return [status_of(f"{url}/healthz") is not None for url in urls]

    def divide_the_machine(count):
        def limit_of(url):
            text = http.get(f"{url}/metrics").text
            return float(re.search(r"^shardwell_memory_limit_bytes (\S+)", text, re.M)[1])

        return [limit_of(url) for url in urls[:count]] == [memory_bytes() // count] * count

    with up(), sw.connect_sync(urls[0]) as ps:
        digest = filled(ps).digest()
        assert divide_the_machine(2)
        run("resize", 3, "--url", urls[0])
        assert running() == [True, True, True, False]
        wait_for(lambda: divide_the_machine(3))
    with up(), sw.connect_sync(urls[0]) as ps:
        assert (ps.num_shards, ps.table("t").digest()) == (3, digest)
        wait_for(lambda: None not in [status_of(f"{url}/metrics") for url in urls[:3]])
        assert divide_the_machine(3)
        ps.resize(1)
        wait_for(lambda: running() == [True, False, False, False] and divide_the_machine(1))
        assert ps.table("t").digest() == digest


@pytest.mark.slow
def test_up_says_at_once_that_a_new_shard_s_port_is_taken(tmp_path):
    ports = free_ports(2)
    process = Forked(["up", "--shards=1", f"--port={ports[0]}"], folder=tmp_path)
    try:
        with sw.connect_sync(f"http://127.0.0.1:{ports[0]}") as ps:
            digest = filled(ps, 10).digest()
            with (
                socket.create_server(("127.0.0.1", ports[1])),
                raises_code("resize_refused", sw.ConflictError, match=f"port {ports[1]}.* in use"),
            ):
                ps.resize(2)
            ps.resize(2)
            assert (ps.num_shards, ps.table("t").digest()) == (2, digest)
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait()


def test_a_read_only_cluster_says_what_to_do_instead(tmp_path):
    with sw.connect_sync("local", checkpoints=tmp_path) as ps:
        filled(ps, 10)
        ps.save("model")
    with (
        Shards(1, tmp_path, ["--read-only", "--follow=model"]) as serving,
        sw.connect_sync(serving.url) as ps,
        raises_code("read_only", sw.ConflictError, match="shard count"),
    ):
        ps.resize(2)
