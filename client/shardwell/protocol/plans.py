"""A plan: a list of tables, worked out once, so that no request has to look at each of them."""

import functools
from collections.abc import Sequence
from itertools import takewhile
from typing import Annotated, NamedTuple

import numpy as np
import orjson
from pydantic import Field, TypeAdapter, ValidationError

from shardwell.protocol import frames
from shardwell.protocol.errors import InvalidInputError, explain
from shardwell.protocol.layout import DENSE_BLOCK
from shardwell.protocol.limits import DENSE_VALUES_MAX, DIM_MAX, PLAN_BYTES_MAX, TABLES_MAX
from shardwell.protocol.model import Name
from shardwell.protocol.requests import Missing, Select
from shardwell.protocol.specs import DenseSpec, Spec
from shardwell.runtime.cache import Cache

PLANNED_TABLES_MAX = 8 * TABLES_MAX  # in all the plans of one cache


class PlannedTable(NamedTuple):
    """A row has `width` floats. `blocks` are a dense table's. Writes ignore the last two."""

    table: Name
    generation: Name | None
    width: Annotated[int, Field(ge=1, le=DIM_MAX + 2)]
    blocks: Annotated[int, Field(ge=0, le=DENSE_VALUES_MAX // DENSE_BLOCK)] = 0
    select: Select = "weights"
    missing: Missing = "initial"


def planned(
    spec: Spec, generation: str | None, select: Select = "weights", missing: Missing = "initial"
) -> PlannedTable:
    if isinstance(spec, DenseSpec):
        return PlannedTable(spec.name, generation, DENSE_BLOCK, spec.blocks)
    width = {"weights": spec.dim, "counted": 2 + spec.dim, "exists": 1}[select]
    return PlannedTable(spec.name, generation, width, 0, select, missing)


class Plan:
    """`text` is its form in a frame. The first `halvable` tables may travel in half precision."""

    __slots__ = ("addresses", "blocks", "halvable", "names", "order", "tables", "text", "widths")

    def __init__(self, tables: Sequence[PlannedTable]) -> None:
        if len(tables) > TABLES_MAX:
            raise InvalidInputError(f"a call is limited to {TABLES_MAX} tables", "too_large")
        self.tables = tuple(tables)
        self.order = tuple(each.table for each in tables)
        self.names = frozenset(self.order)
        self.addresses = orjson.dumps([each[:2] for each in tables])  # names and generations
        text = orjson.dumps([tuple(each) for each in tables])
        self.text = text + b" " * (-len(text) % 8)
        self.widths = np.array([each.width for each in tables], np.int64)
        self.blocks = np.array([each.blocks for each in tables], np.int64)
        self.halvable = len(
            list(takewhile(lambda each: each.select == "weights" and not each.blocks, tables))
        )


_known = Cache[object, Plan](PLANNED_TABLES_MAX)


def plan_of(tables: tuple[PlannedTable, ...]) -> Plan:
    return _known.get(tables) or _known.keep(tables, Plan(tables), 1 + len(tables))


def read_plan(text: bytes) -> Plan:
    if (plan := _known.get(text)) is not None:
        return plan
    if len(text) > PLAN_BYTES_MAX:
        raise InvalidInputError(f"a plan is limited to {PLAN_BYTES_MAX} bytes", "too_large")
    try:
        plan = Plan(_reader().validate_json(text, strict=True))
    except ValidationError as error:
        raise frames.malformed(f"in its plan, {explain(error)}") from None
    return _known.keep(text, plan, 1 + len(text) // 32)


@functools.cache
def _reader() -> TypeAdapter[list[PlannedTable]]:
    return TypeAdapter(Annotated[list[PlannedTable], Field(fail_fast=True)])
