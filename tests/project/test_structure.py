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
    inside = {"shelves", "history", "slab", "cards"}
    attributes = nodes(ast.Attribute, but="shardwell_server/tables/")
    assert [(file, each.attr) for file, each in attributes if each.attr in inside] == []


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
