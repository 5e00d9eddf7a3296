"""Plans: the list of tables that a request covers, with what is derived from it.

A training loop uses the same tables in every step. Plans are therefore cached, by client and shard
alike, so that a request costs no Python work per table.
"""

import functools
from collections.abc import Sequence
from itertools import takewhile
from typing import Annotated, NamedTuple

import numpy as np
import orjson
from pydantic import Field, TypeAdapter, ValidationError

from shardwell.protocol import frames, full_rows
from shardwell.protocol.errors import InvalidInputError, describe_errors
from shardwell.protocol.layout import DENSE_BLOCK
from shardwell.protocol.limits import DENSE_VALUES_MAX, DIM_MAX, PLAN_BYTES_MAX, TABLES_MAX
from shardwell.protocol.model import Name
from shardwell.protocol.requests import Missing, Select
from shardwell.protocol.specs import DenseSpec, Spec
from shardwell.runtime.cache import BoundedCache

PLANNED_TABLES_MAX = 8 * TABLES_MAX  # in all the plans of one cache


class PlannedTable(NamedTuple):
    """One table of a plan.

    `width` is the number of floats per row. `blocks` is a dense table's number of blocks, and 0 for
    a sparse one. `select` and `missing` apply only to pulls, except that a set may select
    "full" rows. `token` is given if the client holds the table's lease.
    """

    table: Name
    generation: Name | None
    width: Annotated[int, Field(ge=1, le=8 * DIM_MAX)]
    blocks: Annotated[int, Field(ge=0, le=DENSE_VALUES_MAX // DENSE_BLOCK)] = 0
    select: Select = "weights"
    missing: Missing = "initial"
    token: Name | None = None


def plan_table(
    spec: Spec,
    generation: str | None,
    select: Select = "weights",
    missing: Missing = "initial",
    token: str | None = None,
) -> PlannedTable:
    if select == "full":
        width, blocks = full_rows.width(spec), spec.blocks if isinstance(spec, DenseSpec) else 0
        return PlannedTable(spec.name, generation, width, blocks, select, missing, token)
    if isinstance(spec, DenseSpec):
        return PlannedTable(spec.name, generation, DENSE_BLOCK, spec.blocks)
    width = {"weights": spec.dim, "counted": 2 + spec.dim, "exists": 1}[select]
    return PlannedTable(spec.name, generation, width, 0, select, missing, token)


class Plan:
    """An immutable list of tables.

    `text` is its encoding in a frame. The first `halvable` tables may be sent in half precision.
    """

    __slots__ = (
        "addresses", "blocks", "halvable", "has_tokens", "is_full",
        "names", "order", "tables", "text", "widths",
    )  # fmt: skip

    def __init__(self, tables: Sequence[PlannedTable]) -> None:
        if len(tables) > TABLES_MAX:
            raise InvalidInputError(f"a call is limited to {TABLES_MAX} tables", "too_large")
        self.tables = tuple(tables)
        self.order = tuple(table.table for table in tables)
        self.names = frozenset(self.order)
        self.addresses = orjson.dumps([table[:2] for table in tables])  # names and generations
        self.has_tokens = any(table.token for table in tables)
        self.is_full = any(table.select == "full" for table in tables)
        text = orjson.dumps([tuple(table) if table.token else table[:-1] for table in tables])
        self.text = text + b" " * (-len(text) % 8)
        self.widths = np.array([table.width for table in tables], np.int64)
        self.blocks = np.array([table.blocks for table in tables], np.int64)
        self.halvable = len(
            list(takewhile(lambda table: table.select == "weights" and not table.blocks, tables))
        )


_plan_cache = BoundedCache[object, Plan](PLANNED_TABLES_MAX)


def plan_of(tables: tuple[PlannedTable, ...]) -> Plan:
    """Return the cached plan for these tables."""
    return _plan_cache.get(tables) or _plan_cache.put(tables, Plan(tables), 1 + len(tables))


def read_plan(text: bytes) -> Plan:
    """Return the cached plan for this encoding, parsing and validating it on first use."""
    if (plan := _plan_cache.get(text)) is not None:
        return plan
    if len(text) > PLAN_BYTES_MAX:
        raise InvalidInputError(f"a plan is limited to {PLAN_BYTES_MAX} bytes", "too_large")
    try:
        plan = Plan(_plan_parser().validate_json(text, strict=True))
    except ValidationError as error:
        raise frames.malformed(f"in its plan, {describe_errors(error)}") from None
    return _plan_cache.put(text, plan, 1 + len(text) // 32)


@functools.cache
def _plan_parser() -> TypeAdapter[list[PlannedTable]]:
    return TypeAdapter(Annotated[list[PlannedTable], Field(fail_fast=True)])
