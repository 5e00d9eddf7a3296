"""Rows as JSON and version 1 frames give them, a table at a time, to and from bundles."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.arrays import require_shape
from shardwell.protocol.bundles import COUNT_COLUMNS, Bundle, Floats, PushBundle, SetBundle
from shardwell.protocol.counts import NO_SLOT, no_counts
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.layout import DENSE_BLOCK
from shardwell.protocol.plans import plan_of, planned
from shardwell.protocol.requests import Pull, Push, Pushes, Record, RowWrite, Set
from shardwell.protocol.specs import DenseSpec
from shardwell_server.shard.shard import Shard
from shardwell_server.tables.table import Table


class Asked:
    """A pull as a bundle, and the way from that bundle's rows to the pull's answer."""

    def __init__(self, shard: Shard, pull: Pull) -> None:
        table = shard.to_pull(pull.table, pull.generation)
        if isinstance(table.spec, DenseSpec):
            if pull.select != "weights":
                raise _no_keys(pull.table)
            span = _span(table, table.spec, pull, pull.stop)
            keys, self._shape = _blocks_in(span), (len(span),)
        else:
            keys = _flat_keys(pull)
        wanted = planned(table.spec, pull.generation, pull.select, pull.missing)
        self._is_flags = pull.select == "exists"
        if not wanted.blocks:
            self._shape = (keys.size,) if self._is_flags else (keys.size, wanted.width)  # type: ignore[assignment]
        plan = plan_of((wanted,))
        self.bundle = Bundle(plan, np.array([keys.size]), keys, keys.size * wanted.width)
        self.answer_bytes = int(np.prod(self._shape)) * (1 if self._is_flags else 4)

    def answer(self, rows: Floats) -> NDArray[Any]:
        return rows > 0 if self._is_flags else rows[: self.answer_bytes // 4].reshape(self._shape)


def as_bundle(shard: Shard, write: RowWrite) -> Bundle:
    table, values = shard.current(write.table, write.generation), write.values
    wanted = planned(table.spec, write.generation)
    if isinstance(table.spec, DenseSpec):
        stop = None if write.start is None else write.start + values.size
        span = _span(table, table.spec, write, stop)
        if len(span) != values.size:
            raise InvalidInputError(
                f"this shard holds {len(span)} values of table {write.table!r}, not {values.size}"
            )
        keys, padding = _blocks_in(span), -values.size % DENSE_BLOCK
        values = np.pad(values.reshape(-1), (0, padding)) if padding else values
    else:
        keys = _flat_keys(write)
        require_shape(values, (keys.size, wanted.width), write.table)
    bundle = Bundle(
        plan_of((wanted,)), np.array([keys.size]), keys, values.size, values.reshape(-1)
    )
    if isinstance(write, Push):
        bundle.rates = None if write.lr is None else np.array([write.lr])
        bundle.counts = None if write.counts is None else _counts(table, write.counts, keys.size)
    return bundle


def as_record(shard: Shard, write: PushBundle | SetBundle) -> Record[Any] | None:
    """The same write as the first release's log has it, or None if that has no such record."""
    bundle, writes = write.bundle, list[dict[str, Any]]()
    assert bundle.values is not None
    for number, (wanted, run, words) in enumerate(bundle.spans()):
        table, keys = shard.find(wanted.table, wanted.generation), bundle.keys[run]
        if not keys.size:
            continue
        own: dict[str, Any] = {"table": wanted.table, "generation": wanted.generation}
        if not isinstance(table.spec, DenseSpec):
            own |= {"keys": keys, "values": bundle.values[words].reshape(-1, wanted.width)}
        elif np.array_equal(keys, np.arange(keys.size, dtype=np.uint64) + keys[0]):
            start = int(keys[0]) * DENSE_BLOCK
            own["values"] = bundle.values[words][: table.spec.size - start]
            if keys.size != len(table.place.blocks_of(wanted.blocks)):
                own["start"] = start
        else:
            return None
        if isinstance(write, PushBundle):
            has_counts = bundle.counts is not None and table.spec.count_columns
            own["counts"] = bundle.counts[run] if has_counts and bundle.counts is not None else None
            own["lr"] = bundle.rate_of(number)
        writes.append(own)
    if len(writes) == 1:
        return Push(**writes[0]) if isinstance(write, PushBundle) else Set(**writes[0])
    if isinstance(write, SetBundle) or any("start" in each for each in writes):
        return None
    return Pushes.of([Push(**each) for each in writes])


def _flat_keys(request: Pull | RowWrite) -> NDArray[np.uint64]:
    if request.keys is None or request.keys.ndim != 1 or request.start is not None:
        raise InvalidInputError(
            f"table {request.table!r} is sparse: it takes a flat list of keys, and no range"
        )
    return request.keys


def _counts(table: Table, given: Floats, rows: int) -> Floats:
    if not table.spec.count_columns:
        raise no_counts(table.spec.name)
    if rows and given.shape not in ((rows, 2), (rows, COUNT_COLUMNS)):
        raise InvalidInputError("counts must be [shows, clicks] for each key, or with a slot")
    counts = np.full((rows, COUNT_COLUMNS), NO_SLOT, np.float32)
    if rows:
        counts[:, : given.shape[1]] = given
    return counts


def _span(table: Table, spec: DenseSpec, request: Pull | RowWrite, stop: int | None) -> range:
    """The flat positions that a request names: by default, all that this shard holds."""
    if request.keys is not None:
        raise _no_keys(spec.name)
    blocks = table.place.blocks_of(spec.blocks)
    first, end = (min(spec.size, edge * DENSE_BLOCK) for edge in (blocks.start, blocks.stop))
    start = first if request.start is None else request.start
    stop = end if stop is None else stop
    if not first <= start <= stop <= end:
        raise InvalidInputError(
            f"this shard holds positions {first}:{end} of table {spec.name!r}, not {start}:{stop}",
            "wrong_shard",
        )
    if any(edge % DENSE_BLOCK and edge != end for edge in (start, stop)):
        raise InvalidInputError(f"a range must be cut at multiples of {DENSE_BLOCK}")
    return range(start, stop)


def _blocks_in(span: range) -> NDArray[np.uint64]:
    first, end = (-(-edge // DENSE_BLOCK) for edge in (span.start, span.stop))
    return np.arange(first, end, dtype=np.uint64)


def _no_keys(name: str) -> InvalidInputError:
    return InvalidInputError(f"table {name!r} is dense: it has no keys")
