"""Whatever is damaged, lost or left behind, the store keeps a checkpoint that loads."""

import os
import shutil
import subprocess
import sys
import time
from datetime import datetime, timedelta

import numpy as np
import pytest

import shardwell as sw
from shardwell_server.coordinator import manifest_assembly, releases, saves, schedule
from shardwell_server.coordinator.schedule import SaveSchedule
from shardwell_server.stores.folder import FolderStore
from support import needs
from support.errors import raises_code
from support.faults import Durable
from support.nodes import in_process
from support.shards import Shards, http, run, wait_for

SPEC = sw.SparseSpec("t", 8, sw.Sum(), sw.Zeros())
KEYS, ONES = np.arange(2000), np.ones((2000, 8))


@pytest.fixture
def local(tmp_path):
    with sw.connect_sync("local", checkpoints=tmp_path) as ps:
        ps.create_table(SPEC).push(KEYS, ONES)
        yield ps


def flip(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


async def scheduled(node, times=1, keep=3):
    for _ in range(times):
        assert await SaveSchedule(1, "auto", keep).save_all(node.cluster) == []


async def loadable(ps):
    """The digests of the checkpoints that load, oldest first."""
    digests = []
    for each in await ps.checkpoints():
        try:
            digests.append(await (await ps.load_table("t", each.name, into="copy")).digest())
            await ps.drop_table("copy")
        except sw.CheckpointError as error:
            assert error.code == "checkpoint_damaged"
    return digests


@pytest.mark.anyio
@pytest.mark.parametrize("keep", [1, 2, 3])
async def test_the_schedule_keeps_its_latest_saves_whatever_the_clock_does(
    tmp_path, monkeypatch, rng, keep
):
    class WrongClock(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(days=days_ahead)

    for module in (manifest_assembly, schedule):
        monkeypatch.setattr(module, "datetime", WrongClock)
    async with in_process(tmp_path / "data", tmp_path / "store") as (ps, node):
        table = await ps.create_table(SPEC)
        for pushes, days in enumerate([400, 400, 400, 0, *rng.integers(-500, 500, 6)], 1):
            days_ahead = int(days)
            await table.push([0], ONES[:1])
            await scheduled(node, keep=keep)
            saved_pushes = []
            for name in sorted(each.name for each in await ps.checkpoints()):
                copy = await ps.load_table("t", name, into="copy")
                saved_pushes.append((await copy.pull([0]))[0, 0])
                await ps.drop_table("copy")
            assert saved_pushes == list(range(1, pushes + 1))[-keep:]


@pytest.mark.anyio
@pytest.mark.parametrize("keep", [2, pytest.param(3, marks=pytest.mark.slow)])
async def test_no_one_file_is_needed_by_all_scheduled_saves(tmp_path, keep):
    async with in_process(tmp_path / "data", store := tmp_path / "store") as (ps, node):
        table, digests = await ps.create_table(SPEC), []
        await table.push(KEYS, ONES)
        for step in range(7):
            await table.push([step], ONES[:1])
            await scheduled(node, keep=keep)
            digests.append(await table.digest())
        kept = await ps.checkpoints()
        assert len(kept) == keep and all(each.bytes < 1000 for each in kept)
        shutil.copytree(store, whole := tmp_path / "whole")
        for file in [each.relative_to(whole) for each in whole.glob("auto-*/**/*.*")]:
            flip(store / file)
            assert set(await loadable(ps)) & set(digests[-2:]), file
            shutil.copy(whole / file, store / file)


def test_old_pieces_are_checked_and_the_save_after_damage_is_whole(tmp_path):
    def damage_found():
        return 'code="checkpoint_damaged"} 0.0' not in http.get(f"{shards.url}/metrics").text

    with Shards(2, tmp_path) as shards, sw.connect_sync(shards.url) as ps:
        table = ps.create_table(SPEC)
        table.push(KEYS, ONES)
        whole = ps.save("model").bytes
        flip(next(tmp_path.glob("model/*/*.rows")))
        assert ps.save("model", base="model").bytes == 0
        wait_for(damage_found, pause_s=0.1)
        assert ps.save("model", base="model").bytes == whole
        assert ps.load_table("t", "model", into="copy").digest() == table.digest()
        assert len(list(tmp_path.glob("model/save-*"))) == 1


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("first/*/*.rows", os.unlink),
        ("first/*/*.rows", cut),
        ("first/*/index.json", os.unlink),
        ("first/save-*", shutil.rmtree),
        ("second/*/*.rows", os.unlink),
        ("second/*/index.json", flip),
        ("second/manifest.json", flip),
        ("second/manifest.json", cut),
    ],
)
@pytest.mark.parametrize("target", ["second", "third"])
def test_a_save_over_a_bad_base_is_whole(local, tmp_path, pattern, damage, target):
    whole, table = local.save("first").bytes, local.table("t")
    table.push([1], ONES[:1])
    local.save("second", base="first")
    damage(next(tmp_path.glob(pattern)))
    assert local.save(target, base="second").bytes == whole
    assert local.load_table("t", target, into="copy").digest() == table.digest()
    assert local.save(target, tables=["t"], base=target).bytes == 0


@pytest.mark.parametrize("is_needed_by_another", [False, True])
def test_a_save_whose_base_another_cluster_deletes_meanwhile_loads_or_fails(
    local, tmp_path, monkeypatch, is_needed_by_another
):
    table, reopened = local.table("t"), saves._reopened
    earlier = table.digest()
    local.save("model"), local.save("base")
    if is_needed_by_another:
        local.save("branch", base="base")
    table.push([1], ONES[:1])

    def delete_first(base):
        releases.delete(FolderStore(tmp_path), "base")
        return reopened(base)

    monkeypatch.setattr(saves, "_reopened", delete_first)
    if is_needed_by_another:
        local.save("model", base="base")
    else:
        with raises_code("store_failed", sw.CheckpointError, match="base 'base' was deleted"):
            local.save("model", base="base")
    expected = table.digest() if is_needed_by_another else earlier
    assert local.load_table("t", "model", into="copy").digest() == expected
    assert len(list(tmp_path.glob("model/save-*"))) == 1


def test_a_base_that_never_existed_is_an_error(local):
    with raises_code("checkpoint_not_found", sw.NotFoundError, match="'typo'"):
        local.save("model", base="typo")


async def created_again(ps):
    await ps.drop_table("t")
    await (await ps.create_table(SPEC)).push(KEYS, 2 * ONES)


async def cleared(ps):
    await (table := await ps.table("t")).clear()
    await table.push(KEYS, 2 * ONES)


async def nearly_emptied(ps):
    await (await ps.table("t")).delete(KEYS[100:])


@pytest.mark.anyio
@pytest.mark.parametrize("loss", [created_again, cleared, nearly_emptied])
async def test_scheduled_saves_keep_the_last_of_a_model_that_was_lost(tmp_path, loss):
    async with in_process(tmp_path / "data", tmp_path / "store") as (ps, node):
        table = await ps.create_table(SPEC)
        for _ in range(4):
            await table.push(KEYS, ONES)
            await scheduled(node)
        trained = await table.digest()
        await loss(ps)
        await scheduled(node, 6)
        assert await loadable(ps) == [trained, *[await (await ps.table("t")).digest()] * 3]

        await ps.load((await ps.checkpoints())[0].name)  # once it goes on, it needs no keeping
        await (table := await ps.table("t")).push(KEYS, ONES)
        await scheduled(node, 4)
        assert trained not in await loadable(ps)


def test_a_model_from_nothing_replaces_another_and_says_where_that_is_kept(local, tmp_path, caplog):
    assert local.save("model").warning is None and local.save("model").warning is None
    local.table("t").clear()
    local.table("t").push(KEYS, ONES)
    saved = local.save("model", base="model")
    assert saved.kept_as in saved.warning and saved.warning in caplog.text
    assert local.save("model").warning is None


def test_a_model_stays_the_same_through_loads_merges_restarts_and_resizes(tmp_path):
    with (
        Durable(tmp_path, 1, spares=1, has_wires=False) as cluster,
        sw.connect_sync(cluster.urls) as ps,
    ):
        ps.create_table(SPEC).push(KEYS, ONES)
        ps.save("model")
        ps.export_table("t", tmp_path / "t.safetensors")
        for change in (
            lambda: ps.load("model"),
            lambda: ps.load_table("t", "model", into="other"),
            lambda: ps.import_table("third", tmp_path / "t.safetensors"),
            lambda: ps.import_table("t", tmp_path / "t.safetensors", merge=True),
            lambda: ps.load("model", merge=True),
            cluster.restart,
            lambda: ps.resize(cluster.all_urls),
        ):
            change()
            assert ps.save("model", tables=["t"]).warning is None
        ps.drop_table("t"), ps.drop_table("other")
        ps.create_table(SPEC).push(KEYS, ONES)
        said = run("save", "model", "--url", cluster.urls[0]).stderr
        kept, _ = ps.checkpoints()
        assert kept.name in said


def aged(folder):
    """As if its save had been two hours ago."""
    then = int(time.time()) - 7200
    for file in folder.parent.rglob("*"):
        os.utime(file, (then, then))
    return folder.rename(folder.with_name(f"save-{then}-{folder.name.split('-')[2]}"))


def test_crashed_saves_go_at_a_later_save_of_any_name_and_nothing_else_does(local, tmp_path):
    for name in ("crashed", "drafted", "recent"):
        local.save(name, attachments={"state": b"1"})
        (tmp_path / name / "manifest.json").unlink()
    (tmp_path / "drafted/.manifest.json.0badf00d").touch()
    for folder in [*tmp_path.glob("crashed/*"), *tmp_path.glob("drafted/save-*")]:
        aged(folder)
    (tmp_path / "notes/save-the-date").mkdir(parents=True)
    (tmp_path / "notes/manifest.json").write_text("[]")
    with sw.connect_sync("local", checkpoints=tmp_path) as later:
        later.create_table(SPEC)
        later.save("other")
    assert sorted(each.name for each in tmp_path.glob("[!.]*")) == ["notes", "other", "recent"]
    assert len(list(tmp_path.glob("notes/*"))) == len(list(tmp_path.glob("recent/*"))) == 2


def test_a_sweep_spares_old_saves_that_a_checkpoint_builds_on(local, tmp_path, monkeypatch):
    local.save("first", attachments={"state": b"1"})
    local.save("second", base="first", attachments={"state": b"2"})
    local.delete_checkpoint("first")
    digest, later = local.table("t").digest(), time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: later)
    with sw.connect_sync("local", checkpoints=tmp_path) as ps:
        ps.create_table(SPEC)
        ps.save("other")
        assert ps.load_table("t", "second").digest() == digest
        assert ps.attachment("second", "state") == b"2"
    assert len(list(tmp_path.glob("first/*"))) == 1


def test_replacing_a_checkpoint_over_one_base_leaves_no_copies(local, tmp_path):
    local.save("monday")
    for step in range(4):
        local.table("t").push([step], ONES[:1])
        local.save("latest", base="monday")
    assert len(list(tmp_path.glob("latest/save-*"))) == 1


@pytest.mark.slow
def test_folders_that_may_not_be_entered_are_passed_over(tmp_path):
    rights = "-dac_override,-dac_read_search"  # with which root enters any folder
    plain = [f"--bounding-set={rights}", f"--inh-caps={rights}"]
    prefix = [] if os.geteuid() else [needs.program("setpriv"), *plain]
    for name in ("lost+found", "private"):
        (tmp_path / name).mkdir(0o000)
    if subprocess.run([*prefix, sys.executable, "-c", ""], capture_output=True).returncode:
        needs.lacking("permission to give up root's rights")
    with Shards(1, tmp_path, prefix=prefix) as shards, sw.connect_sync(shards.url) as ps:
        ps.create_table(SPEC).push(KEYS, ONES)
        for _ in range(3):
            ps.save("model")
        assert [each.name for each in ps.checkpoints()] == ["model"]
        assert len(list(tmp_path.glob("model/save-*"))) == 1
        ps.delete_checkpoint("model")
    assert sorted(each.name for each in tmp_path.glob("[!.]*")) == ["lost+found", "private"]


@pytest.mark.parametrize("where", ["local", 2])
def test_a_shrink_that_evicts_little_leaves_the_next_save_small(connect, name, where):
    ps, other = connect(where), connect(3)
    counts = sw.Counts(decay=0.9, min_score=0.2)
    table = ps.create_table(sw.SparseSpec("t", 16, sw.Adam(), counts=counts))
    table.push(
        np.arange(20_000), np.ones((20_000, 16)), shows=np.where(np.arange(20_000) < 50, 1, 99)
    )
    whole = ps.save(name).bytes
    for day in range(3):
        table.push(np.arange(100, 120) + day, np.ones((20, 16)))
        assert table.shrink() == 50 * (day == 0)
        assert ps.save(name, base=name).bytes < whole / 100
        assert other.load_table("t", name).digest() == table.digest()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_any_mix_of_changes_restarts_and_bases_loads_as_it_was_saved(tmp_path, seed):
    rng, saved = np.random.default_rng(seed), {}
    counts = sw.Counts(0.8, max_idle=2)
    spec = sw.SparseSpec("t", 2, sw.Adam(), counts=counts, admission=sw.AdmitByCount(2))
    with (
        Durable(tmp_path, 2, has_wires=False) as cluster,
        sw.connect_sync(cluster.urls) as ps,
        sw.connect_sync("local", checkpoints=tmp_path / "store") as reader,
    ):
        table = ps.create_table(spec)
        for step in range(24):
            table.push(rng.integers(300, size=60), rng.random((60, 2)))
            table.delete(rng.integers(300, size=rng.integers(5)))
            for _ in range(rng.choice([0, 0, 1, 2])):
                table.shrink()
            if step == 12:
                cluster.restart((seed, 0))
            base = str(rng.choice(list(saved)[-3:])) if saved else None
            ps.save(name := f"save{rng.integers(6)}", base=base)
            saved.pop(name, None)
            saved[name] = table.digest()
            if len(saved) > 3:
                ps.delete_checkpoint(gone := str(rng.choice(list(saved))))
                del saved[gone]
            assert {each: reader.load_table("t", each).digest() for each in saved} == saved
        for name in saved:
            ps.delete_checkpoint(name)
    assert not list(tmp_path.glob("store/[!.]*"))


@pytest.mark.parametrize("size", [0, 1, (8 << 20) + 1])
def test_attachments_come_back_as_they_were_and_go_with_their_checkpoint(
    ps, store, name, rng, size
):
    ps.create_table(SPEC)
    content = rng.bytes(size)
    ps.save(name, attachments={"a": b"old", "b": b"old"})
    saved = ps.save(name, base=name, attachments={"a": content})
    assert saved.attachments == ["a"] and ps.attachment(saved.kept_as, "b") == b"old"
    ps.delete_checkpoint(saved.kept_as)
    assert ps.attachment(name, "a") == content
    with raises_code("not_found", sw.NotFoundError, match="'b'"):
        ps.attachment(name, "b")
    ps.delete_checkpoint(name)
    assert not (store / name).exists()


def test_a_damaged_attachment_is_refused(local, tmp_path):
    local.save("model", attachments={"state": b"0123456789"})
    flip(next(tmp_path.glob("model/*/attachment-*")))
    for read in (
        lambda: local.attachment("model", "state"),
        lambda: local.verify_checkpoint("model"),
    ):
        with raises_code("checkpoint_damaged", sw.CheckpointError, match="'model'"):
            read()
