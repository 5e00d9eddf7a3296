"""Rules of the structure that imports do not show. `make lint` checks the direction of those."""

import ast
import re

from support.shards import ROOT

SOURCES = [*(ROOT / "app").rglob("*.py"), *(ROOT / "client").rglob("*.py")]


def nodes(kind, but):
    for path in SOURCES:
        if not re.search(but, path.as_posix()):
            found = ast.walk(ast.parse(path.read_text()))
            yield from ((path.name, each) for each in found if isinstance(each, kind))


def test_only_tables_know_how_rows_are_kept():
    inside = {"segments", "slab", "descriptors"}
    attributes = nodes(ast.Attribute, but="shardwell_server/storage/")
    assert [(file, each.attr) for file, each in attributes if each.attr in inside] == []


def test_only_the_storage_engine_knows_whether_rows_spill():
    engine = r"shardwell_server/(storage/|shard/(engine|spill|row_loader|"
    engine += r"maintenance|wiring))"
    modules = r"shardwell_server\.(storage\.(spilled|spilled_set|lsm\.(?!folder|record).*)|"
    modules += r"shard\.(spill|row_loader|maintenance\..*))"
    imported = [
        (file, node.module)
        for file, node in nodes(ast.ImportFrom, but=engine)
        if re.fullmatch(modules, node.module or "")
    ]
    used = [
        (file, node.attr)
        for file, node in nodes(ast.Attribute, but=f"{engine}|client/")
        if node.attr in {"caches", "lsm_version", "misses", "maintenance", "backing"}
    ]
    assert imported == used == []


def test_only_the_layout_counts_shards_or_places_anything():
    counted = [
        (file, text)
        for file, call in nodes(ast.Call, but="protocol/layout.py")
        if re.fullmatch(r"len\(.*peers\)", text := ast.unparse(call))
    ]
    placed = [
        (file, ast.unparse(each))
        for file, each in nodes(
            ast.BinOp, but="protocol/layout.py|launcher.py"
        )  # it shares out memory
        if isinstance(each.op, ast.Mod | ast.FloorDiv)
        and re.search(r"shards|peers|layout\.count", ast.unparse(each.right))
    ]
    assert counted == placed == []
