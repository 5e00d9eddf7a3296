"""How ranks find their job, each other and their shards' folders, without starting any shard."""

import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwell as sw
from shardwell.launching.environment import default_identity, first_host, slurm_master
from shardwell.launching.rendezvous import StoreRendezvous
from shardwell.protocol.model import is_name
from shardwell.runtime import checksummed_json
from shardwell_server.cli.job.placement import follow_folders
from shardwell_server.cli.job.record import new_record, read_record, record_key, write_record
from shardwell_server.stores.folder import FolderStore
from support import needs


@pytest.fixture
def key_values():
    return needs.module("torch.distributed").HashStore()


def on_ranks(store, size, work, timeout_s=20):
    def run(rank):
        try:
            return work(StoreRendezvous(store, rank, size, None, timeout_s))
        except sw.GroupError as error:
            return error.code, str(error)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def test_an_attempt_reads_nothing_that_an_earlier_one_left_in_the_store(key_values):
    for attempt, size in enumerate([3, 3, 2, 4, 4]):

        def work(job, attempt=attempt):
            values = job.all_gather([attempt, job.rank])
            job.all_gather(None)
            return values, job

        results = on_ranks(key_values, size, work)
        assert [values for values, _ in results] == [[[attempt, n] for n in range(size)]] * size
        results[0][1].abort("killed")


def test_no_token_stays_in_the_store(key_values):
    on_ranks(key_values, 3, lambda job: job.all_gather("secret"))
    assert not any(b"secret" in key_values.get(key) for key in key_values.list_keys())


def test_ranks_learn_who_failed_or_is_late(key_values):
    def fail(job):
        return job.abort("ValueError: bad batch") if job.rank else job.all_gather(None)

    assert on_ranks(key_values, 2, fail)[0] == (
        "member_lost",
        "rank 1 failed: ValueError: bad batch",
    )
    code, message = on_ranks(key_values, 2, lambda job: job.rank or job.all_gather(None), 0.5)[0]
    assert code == "group_timeout" and "ranks [1]" in message


# The expected names are the first lines of `scontrol show hostnames`.
@pytest.mark.parametrize(
    ("node_list", "host"),
    [
        ("a", "a"),
        ("a,b", "a"),
        ("gpu[03-07,09],cpu1", "gpu03"),
        ("cpu1,gpu[3-7]", "cpu1"),
        ("rack[1,2]-node[08-10]", "rack1-node08"),
    ],
)
def test_the_first_host_of_a_slurm_list(node_list, host):
    assert first_host(node_list) == host


def test_a_slurm_batch_script_is_one_process(monkeypatch):
    for name, value in {"SLURM_JOB_ID": "9", "SLURM_PROCID": "0", "SLURM_NTASKS": "16"}.items():
        monkeypatch.setenv(name, value)
    assert slurm_master() is None


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0/"), min_size=1)))
def test_any_script_has_a_valid_name_and_any_argument_makes_another_job(words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", words or [""])
        name, command = default_identity()
        patch.setattr(sys, "argv", [*sys.argv, "--lr=1"])
        assert default_identity()[0] == name and default_identity()[1] != command
        patch.setenv("SLURM_ARRAY_TASK_ID", "3")
        assert default_identity()[0] != name
    assert is_name(name) and "@" not in name


@given(st.integers(1, 6), st.integers(1, 4), st.booleans(), st.randoms())
def test_shards_return_to_nodes_that_see_their_folders(nodes, per_node, is_shared, random):
    shards = random.sample(range(nodes * per_node), nodes * per_node)
    visible = [set(shards if is_shared else shards[node::nodes]) for node in range(nodes)]
    placement = follow_folders(len(shards), visible)
    assert all(shard in visible[node] for shard, node in enumerate(placement))
    assert Counter(placement) == dict.fromkeys(range(nodes), per_node)
    assert follow_folders(len(shards), [folders - {shards[0]} for folders in visible]) is None


def test_a_job_record_is_read_whole_or_refused(tmp_path):
    store, record = FolderStore(tmp_path), new_record("ctr", "ctr-", None)
    write_record(store, "ctr", record)
    assert read_record(store, "ctr") == record
    path = tmp_path / record_key("ctr")
    content = path.read_bytes()
    for position in range(len(content)):
        path.write_bytes(
            content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]
        )
        with pytest.raises(sw.CheckpointError, match="damaged"):
            read_record(store, "ctr")
    path.write_bytes(checksummed_json.encode({"version": 2, "novel": True}))
    with pytest.raises(sw.CheckpointError, match="newer Shardwell"):
        read_record(store, "ctr")
