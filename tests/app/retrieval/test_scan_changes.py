"""Scans for changes, for keys alone, and by several workers, against a dictionary of rows."""

import numpy as np
import pytest

import shardwell as sw
from support.errors import raises_code
from support.shards import Shards
from support.spill import evict_all, spilling


def joined(pages):
    rows, deleted = {}, []
    for page in pages:
        assert rows.keys().isdisjoint(page.keys.tolist())
        rows |= zip(page.keys.tolist(), page.rows.tolist(), strict=True)
        deleted += page.deleted.tolist()
    return rows, sorted(deleted)


def change(table, rng):
    """Write and delete some of the keys below 3000, and add some above."""
    keys = rng.permutation(3000)
    table.push(keys[:200], rng.normal(size=(200, 3)))
    table.set(3000 + keys[:50], rng.normal(size=(50, 3)))
    table.delete(keys[150:300])


def difference(before, after):
    changed = {key: row for key, row in after.items() if before.get(key) != row}
    return changed, sorted(before.keys() - after.keys())


def saved_table(ps, name, rng, **fields):
    table = ps.create_table(sw.SparseSpec("items", 3, sw.SGD(0.5), **fields))
    table.set(np.arange(3000), rng.normal(size=(3000, 3)))
    ps.save(name)
    return table, joined(table.scan())[0]


@pytest.mark.parametrize("fields", [{}, {"counts": sw.Counts()}, {"dtype": "float16"}], ids=str)
@pytest.mark.parametrize("is_reloaded", [False, True])
def test_a_scan_has_what_changed_since_a_checkpoint(ps, name, rng, fields, is_reloaded):
    table, before = saved_table(ps, name, rng, **fields)
    assert joined(table.scan(since=name)) == ({}, [])
    change(table, rng)
    ps.save(f"{name}-next", base=name)
    middle = joined(table.scan())[0]
    table.push(list(middle)[:20], np.ones((20, 3)))
    table.delete(list(middle)[20:30])
    if is_reloaded:  # which leaves the change feed empty
        ps.save(f"{name}-last")
        ps.load(f"{name}-last")
        table = ps.table("items")
    after = joined(table.scan())[0]
    assert joined(table.scan(40, since=f"{name}-next")) == difference(middle, after)
    rows, deleted = joined(table.scan(40, since=name))
    assert (rows, [key for key in deleted if key in before]) == difference(before, after)
    assert after.keys().isdisjoint(deleted)


def test_evicted_keys_are_deleted_even_if_they_wait_again(ps, name):
    spec = sw.SparseSpec("items", 3, counts=sw.Counts(), admission=sw.AdmitByCount(2))
    table = ps.create_table(spec)
    table.push([1, 2, 3], np.ones((3, 3)), shows=[2, 2, 50])
    ps.save(name)
    assert table.shrink(decay=0.5, min_score=1) == 2
    table.push([2, 4], np.ones((2, 3)))
    assert joined(table.scan(since=name)) == ({}, [1, 2])
    assert joined(table.scan(keys_only=True)) == ({3: []}, [])


@pytest.mark.parametrize("size", [1, 3, 7])
def test_workers_divide_a_scan(ps, name, rng, size):
    table, before = saved_table(ps, name, rng)
    change(table, rng)
    after = joined(table.scan())[0]
    for since, expected in (None, (after, [])), (name, difference(before, after)):
        shares = [list(table.scan(90, since=since, rank=rank, size=size)) for rank in range(size)]
        assert joined(page for pages in shares for page in pages) == expected
        rows = [sum(page.keys.size for page in pages) for pages in shares]
        assert max(rows) < 2 * len(expected[0]) / size


def test_keys_alone_take_no_rows_over_the_network(connect, name, rng):
    ps = connect(2)
    table = ps.create_table(sw.SparseSpec("items", 64, counts=sw.Counts()))
    table.push(np.arange(1000), np.ones((1000, 64)), shows=3)
    received = ps.traffic[1]
    pages = list(table.scan(keys_only=True))
    assert joined(pages)[0] == {key: [] for key in range(1000)}
    assert ps.traffic[1] - received < 50 * 1000
    _, _, shows, _ = pages[0]
    assert (shows == 3).all()


def test_bad_input_is_refused_with_its_cause(ps, name, rng):
    saved_table(ps, name, rng)
    later = ps.create_table(sw.SparseSpec("later", 3))
    ps.drop_table("items")
    with raises_code("invalid_input", match="scan it in full"):
        list(ps.create_table(sw.SparseSpec("items", 2)).scan(since=name))
    for options, code, cause in [
        ({"since": "never-saved"}, "checkpoint_not_found", "never-saved"),
        ({"since": name}, "table_not_found", "no table 'later'"),
        ({"rank": 2, "size": 2}, "invalid_input", "below size"),
    ]:
        with raises_code(code, match=cause):
            list(later.scan(**options))


def test_abandoned_scans_give_way_to_new_ones(connect, name, rng, monkeypatch):
    monkeypatch.setattr("shardwell_server.service.polled_reads._READS_MAX", 3)
    table, before = saved_table(connect("local"), name, rng)
    change(table, rng)
    scans = [table.scan(50, since=name) for _ in range(6)]
    first_pages = list(map(next, scans))
    assert joined([first_pages[0], *scans[0]]) == difference(before, joined(table.scan())[0])


def test_the_checkpoint_is_of_the_clients_namespace(connect, name, rng):
    saved_table(connect(2), name, rng)
    table, before = saved_table(connect(2, namespace="other"), name, rng)
    change(table, rng)
    assert joined(table.scan(since=name)) == difference(before, joined(table.scan())[0])


@pytest.mark.anyio
async def test_changes_to_rows_on_disk(tmp_path, rng):
    async with spilling(tmp_path / "data", tmp_path / "store") as (ps, node):
        table = await ps.create_table(sw.SparseSpec("items", 1))
        await table.set(np.arange(3000), np.zeros((3000, 1)))
        await ps.save("first")
        await evict_all(node)
        await table.set([5, 4000], [[1], [2]])
        await table.delete([6])
        await evict_all(node)
        pages = [page async for page in table.scan(since="first")]
        assert joined(pages) == ({5: [1], 4000: [2]}, [6])


@pytest.mark.slow
def test_a_scan_for_changes_continues_across_a_resize(tmp_path, rng):
    with Shards(3, tmp_path) as shards, sw.connect_sync(shards.url) as ps:
        table, before = saved_table(ps, "first", rng)
        change(table, rng)
        expected, scan = difference(before, joined(table.scan())[0]), table.scan(20, since="first")
        pages = [next(scan) for _ in range(9)]
        ps.resize(shards.urls[:2])
        assert joined([*pages, *scan]) == expected
