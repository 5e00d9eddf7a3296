"""Publishing, rolling back and pruning, and real shards that serve a channel."""

import asyncio
import json
import subprocess
import threading
from unittest import mock

import numpy as np
import pytest

import shardwell as sw
from shardwell.runtime import checksummed_json
from shardwell_server.checkpoints.reader import CheckpointReader
from support import needs
from support.nodes import in_process
from support.shards import Shards, http, run, wait_for

SPEC = sw.SparseSpec("t", 1, sw.Sum(), sw.Zeros())
KEYS = np.arange(60)
TOKENS = {scope: f"{scope}-token-0123456789" for scope in ("read", "write", "admin")}


@pytest.fixture
def ps(tmp_path):
    with sw.connect_sync("local", checkpoints=tmp_path) as ps:
        ps.create_table(SPEC)
        yield ps


def save(ps, *names, publish=False, base=None):
    for name in names:
        ps.table("t").push(KEYS, np.ones((KEYS.size, 1)))
        ps.save(name, base=base)
        if publish:
            ps.publish(name)


def names(listed):
    return [each.name for each in listed]


def start_anew(ps):
    ps.drop_table("t")
    ps.create_table(SPEC)


def test_releases_are_listed_and_withdrawn_in_order(ps):
    assert ps.releases() == []
    save(ps, "a", "b", "c", publish=True)
    ps.publish("c")
    ps.publish("a", channel="canary")
    assert names(ps.releases()) == ["a", "b", "c"] and names(ps.releases("canary")) == ["a"]
    assert [ps.rollback().name, ps.rollback().name] == ["b", "a"]
    with pytest.raises(sw.NotFoundError, match="no earlier release"):
        ps.rollback()
    assert names(ps.releases()) == ["a"]


def test_only_a_whole_checkpoint_is_published(ps, tmp_path):
    save(ps, "a", publish=True)
    save(ps, "b")
    save(ps, "c", base="b")
    piece = next(tmp_path.glob("b/*/*.rows"))
    piece.write_bytes(piece.read_bytes()[:-1] + b"?")
    with pytest.raises(sw.CheckpointError, match="does not match its checksum"):
        ps.publish("c")
    with pytest.raises(sw.NotFoundError, match="no checkpoint 'd'"):
        ps.publish("d")
    assert names(ps.releases()) == ["a"]


def test_the_last_two_releases_cannot_be_deleted_pruned_or_replaced(ps):
    save(ps, "a", publish=True)
    save(ps, "b", "c", publish=True, base="a")
    for name in "bc":
        for attempt in (ps.delete_checkpoint, ps.save, lambda name: ps.save(name, base=name)):
            with pytest.raises(sw.ConflictError, match="last two releases of channel 'prod'"):
                attempt(name)
    assert ps.prune("*", keep=0) == ["a"]
    assert ps.rollback().name == "b"
    ps.delete_checkpoint("c")
    ps.load("b")  # whose base is gone
    assert (ps.table("t").pull(KEYS) == 2).all()


@pytest.mark.parametrize("spoil", [sw.SyncClient.delete_checkpoint, sw.SyncClient.save])
def test_a_rollback_never_goes_to_other_rows_than_were_published(ps, spoil):
    save(ps, "a", "b", "c", publish=True)
    spoil(ps, "a")
    ps.rollback()
    with pytest.raises(sw.NotFoundError, match="'a', has been deleted, replaced"):
        ps.rollback()
    assert names(ps.releases()) == ["a", "b"]


@pytest.mark.parametrize("content", [b"", b"[]", b'{"version": 1, "releases": 3}'])
def test_a_damaged_channel_stops_deleting_but_not_saving(ps, tmp_path, content):
    save(ps, "a", publish=True)
    (tmp_path / ".channels/prod").write_bytes(content)
    save(ps, "b", "b")
    for attempt in (lambda: ps.delete_checkpoint("a"), lambda: ps.prune("*", keep=1), ps.rollback):
        with pytest.raises(sw.CheckpointError, match=r"delete \.channels/prod in the store"):
            attempt()
    assert names(ps.checkpoints()) == ["a", "b"]


def test_a_newer_release_s_channel_is_left_alone(ps, tmp_path):
    save(ps, "a", publish=True)
    (tmp_path / ".channels/prod").write_bytes(checksummed_json.encode({"version": 3}))
    for attempt in (ps.publish, ps.save, ps.delete_checkpoint):
        with pytest.raises(sw.CheckpointError, match="newer Shardwell"):
            attempt("a")


def test_prune_goes_by_pattern_and_age(ps):
    save(ps, "day-9", "other", "day-10", "Day-11", "day-2", "day-1")
    assert ps.prune("day-*", keep=2, dry_run=True) == ["day-9", "day-10"]
    assert ps.prune("day-?", keep=5) == ps.prune("night-*", keep=0) == []
    assert ps.prune("day-*", keep=2) == ["day-9", "day-10"]
    assert names(ps.checkpoints()) == ["other", "Day-11", "day-2", "day-1"]
    with pytest.raises(sw.InvalidInputError, match="keep"):
        ps.prune("*", keep=-1)


def test_prune_keeps_the_last_checkpoint_of_the_model_before(ps):
    save(ps, "m-1", "m-2")
    start_anew(ps)
    save(ps, "m-3", "m-4", "m-5")
    assert ps.prune("m-*", keep=2) == ["m-1", "m-3"]


def test_prune_thins_out_models_that_are_each_trained_from_nothing(ps):
    for day in range(6):
        start_anew(ps)
        save(ps, f"day-{day}")
        ps.prune("day-*", keep=3)
    assert names(ps.checkpoints()) == ["day-3", "day-4", "day-5"]


def test_the_commands_work_on_a_store_alone(ps, tmp_path):
    def shardwell(*arguments, check=True):
        return run(*arguments, "--checkpoints", tmp_path, check=check)

    save(ps, "a", "b", "c", "d")
    for name in "bc":
        assert shardwell("publish", name, "--channel", "live").stdout == f"live now has {name}\n"
    assert shardwell("prune", "*", "--keep=1", "--dry-run").stdout == "would delete a\n"
    assert shardwell("prune", "*", "--keep=1").stdout == "deleted a\n"
    assert shardwell("rollback", "--channel=live").stdout == "live is back at b\n"
    current, withdrawn = shardwell("releases", "--channel=live").stdout.splitlines()
    assert current.endswith("UTC  b  (current)") and "UTC  c  (rolled back 20" in withdrawn
    listed = json.loads(shardwell("releases", "--channel=live", "--json").stdout)["releases"]
    assert [each["name"] for each in listed] == ["b"]
    assert [each["name"] for each in listed[0]["withdrawn"]] == ["c"]
    refused = shardwell("checkpoints", "delete", "b", check=False)
    assert refused.returncode == 1 and "channel 'live'" in refused.stderr


def test_curl_publishes_with_the_admin_token_and_releases_outlive_a_crash(ps, tmp_path):
    def curl(scope, path, *more):
        command = [needs.program("curl"), "-s", "--noproxy", "*", *more]
        command += ["-H", f"Authorization: Bearer {TOKENS[scope]}"]
        return json.loads(subprocess.check_output([*command, f"{shards.urls[1]}/v1{path}"]))

    save(ps, "a", "b")
    (tokens := tmp_path / ".tokens").mkdir()
    for scope, token in TOKENS.items():
        (tokens / scope).write_text(token)
    with Shards(2, tmp_path, [f"--tokens={tokens}"]) as shards:
        for name in "ab":
            body = json.dumps({"name": name})
            assert curl("write", "/channels/prod/publish", "-d", body)["code"] == "forbidden"
            assert curl("admin", "/channels/prod/publish", "-d", body)["name"] == name
        assert curl("write", "/prune", "-d", '{"pattern": "*", "keep": 0}')["code"] == "forbidden"
        assert curl("write", "/channels/prod/rollback", "-X", "POST")["code"] == "forbidden"
        shards.restart(0, 1)
        assert curl("admin", "/checkpoints/b", "-X", "DELETE")["code"] == "published"
        assert curl("admin", "/channels/prod/rollback", "-X", "POST")["name"] == "a"
        shards.restart(0, 1)
        channel = curl("read", "/channels/prod")
    assert [each["name"] for each in channel["releases"]] == ["a"] and channel["is_held"]


def test_real_shards_serve_a_channel_in_one_version_through_a_kill(ps, tmp_path):
    other = ps.create_table(SPEC.with_changes({"name": "u"}))
    seen, faults, is_over = [], [], threading.Event()

    def release(number, base=None):
        for table in (ps.table("t"), other):
            table.set(KEYS, np.full((KEYS.size, 1), number))
        ps.save(f"v{number}", base=base)
        ps.publish(f"v{number}")

    def look_up():
        while not is_over.wait(0.005):
            try:
                rows = reader.pull({"t": KEYS, "u": KEYS[::3]})
                (value,) = np.unique(np.concatenate(list(rows.values())))
                assert reader.version == f"v{value:.0f}"
                seen.append(value)
            except Exception as error:
                faults.append(error)

    def until_served(number):
        seen.clear()
        wait_for(lambda: faults or number in seen)
        assert not faults

    release(1)
    with (
        Shards(3, tmp_path, ["--read-only", "--channel=prod"]) as serving,
        sw.connect_sync(serving.url) as reader,
    ):
        (thread := threading.Thread(target=look_up)).start()
        try:
            until_served(1)
            release(2, base="v1")
            until_served(2)
            ps.save("experiment", base="v2")
            release(3)
            until_served(3)
            ps.rollback()
            serving.restart(1)
            until_served(2)
        finally:
            is_over.set()
            thread.join()
        assert "shardwell_serving_in_step 1.0" in http.get(f"{serving.url}/metrics").text
        with pytest.raises(sw.ConflictError, match="only serves"):
            reader.rollback()

        (tmp_path / ".channels/prod").write_text("?")
        wait_for(lambda: all(each.standing.problem for each in reader.shards()))
        assert "channel 'prod' is damaged" in run("status", "--url", serving.url).stdout
        assert "shardwell_serving_in_step 0.0" in http.get(f"{serving.url}/metrics").text
        assert reader.table("t").pull([0]).size == 1


def test_scheduled_saves_publish_themselves_until_a_rollback_or_a_new_model(tmp_path):
    def newest():
        return names(ps.checkpoints())[-1]

    flags = ["--save-every=0.1", "--keep=1", "--publish=prod"]
    with Shards(1, tmp_path, flags) as shards, sw.connect_sync(shards.url) as ps:
        ps.create_table(SPEC).set([1], [[1]])
        wait_for(lambda: len(ps.releases()) >= 3)
        good = ps.rollback().name
        for _ in range(3):
            last = newest()
            wait_for(lambda last=last: newest() != last)
        assert ps.releases()[-1].name == good and good in names(ps.checkpoints())
        assert "shardwell_failed_saves_total 0.0" in http.get(f"{shards.url}/metrics").text
        ps.publish(good)
        wait_for(lambda: ps.releases()[-1].name > last)
        assert len(ps.checkpoints()) <= 4

        start_anew(ps)
        last = newest()
        wait_for(lambda: "failed_saves_total 0.0" not in http.get(f"{shards.url}/metrics").text)
        assert ps.releases()[-1].name <= last
        ps.save("new-model")
        ps.publish("new-model", force=True)  # its table is still empty
        wait_for(lambda: ps.releases()[-1].name.startswith("auto-"))


@pytest.mark.anyio
@pytest.mark.parametrize("next_release", [None, "b"])
async def test_a_publish_neither_waits_for_a_save_nor_undoes_a_rollback(tmp_path, next_release):
    is_verifying, may_end = threading.Event(), threading.Event()

    def slowly(*_):
        is_verifying.set()
        assert may_end.wait(60)

    async with in_process(tmp_path / "data", tmp_path / "store") as (ps, node):
        await ps.create_table(SPEC)
        for name in "abc":
            await ps.save(name)
        async with node.coordinator._lock, asyncio.timeout(60):  # as a save or a resize holds it
            await ps.publish("a"), await ps.publish("b")
        with mock.patch.object(CheckpointReader, "verify", slowly):
            publishing = asyncio.create_task(ps.publish("c"))
            await asyncio.to_thread(is_verifying.wait, 60)
        await ps.rollback()
        if next_release:
            await ps.publish(next_release)
        may_end.set()
        with pytest.raises(sw.ConflictError, match="rolled back while 'c' was verified"):
            await publishing
        assert names(await ps.releases())[-1] == (next_release or "a")
        assert (await ps.publish("c")).name == "c"


@pytest.mark.anyio
async def test_a_publish_does_not_spoil_the_save_that_replaces_its_checkpoint(tmp_path):
    async with in_process(tmp_path / "data", tmp_path / "store") as (ps, node):
        await ps.create_table(SPEC)
        await ps.save("latest")
        async with node.shard.locks.write_lock(None):  # for which the save waits
            saving = asyncio.create_task(ps.save("latest"))
            while not node.coordinator._checkpoint_being_saved:
                await asyncio.sleep(0.01)
            with pytest.raises(sw.CheckpointError, match="is being replaced"):
                await ps.publish("latest")
        await saving
        assert (await ps.publish("latest")).name == "latest"


def test_status_fails_for_shards_that_have_no_version_in_common(ps, tmp_path):
    save(ps, "a", "b")
    ps.publish("a"), ps.publish("b", "staging")
    with Shards(2, tmp_path, ["--read-only", "--channel=prod"]) as serving:
        serving.flags = ["--read-only", "--channel=staging"]
        serving.restart(1)
        done = run("status", "--url", serving.url, check=False)
    assert done.returncode == 1 and "no version in common" in done.stdout


@pytest.mark.anyio
async def test_a_rollback_does_not_wait_for_a_long_save(tmp_path):
    async with in_process(tmp_path / "data", tmp_path / "store") as (ps, node):
        await ps.create_table(SPEC)
        for name in "abc":
            await ps.save(name)
            await ps.publish(name)
        async with node.shard.locks.write_lock(None):  # for which the save waits
            saving = asyncio.create_task(ps.save("a"))
            while not node.coordinator._save_lock.locked():
                await asyncio.sleep(0.01)
            assert (await asyncio.wait_for(ps.rollback(), 60)).name == "b"
        with pytest.raises(sw.ConflictError, match="'a' cannot be replaced"):  # it is next in line
            await saving
