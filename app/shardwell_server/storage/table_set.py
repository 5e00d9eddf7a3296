"""`TableSet`, which serves a pull or a write that spans several tables.

A *plan* lists tables, and a *bundle* has the keys and values for each of them, concatenated. Plain
tables (see `RowTable.is_plain`) are served together, by one kernel call. The others are served one
by one.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.arrays import is_finite, require_finite
from shardwell.protocol.bundles import Bundle, Floats
from shardwell.protocol.counts import no_counts_error
from shardwell.protocol.errors import ClusterError, InvalidInputError
from shardwell.protocol.layout import ONE_SHARD, ShardPlace
from shardwell.protocol.optimizers import RATE_MAX, checked_rate, least_rate
from shardwell.protocol.plans import Plan, plan_table
from shardwell.runtime import buffers
from shardwell.tables.routed_push import merge
from shardwell.tables.routing import has_repeats
from shardwell_server.storage.quantized import QuantizedTable
from shardwell_server.storage.row_table import RowTable
from shardwell_server.storage.rows.full_rows import FullRows
from shardwell_server.storage.rows.plain_segments import PlainSegments, recent_lookups
from shardwell_server.storage.table import Apply, ReserveMemory, Table

_COUNT_MAX = 1e15


Lookup = tuple[NDArray[np.int64], int]  # each key's row number or ABSENT, and how many are absent


class TableSet:
    """A plan's tables on this shard. It is valid until one of them is replaced or reconfigured."""

    def __init__(self, plan: Plan, tables: Sequence[Table], place: ShardPlace) -> None:
        for planned, table in zip(plan.tables, tables, strict=True):
            if planned.select == "counted" and not table.spec.count_columns:
                raise no_counts_error(planned.table)
            actual = plan_table(
                table.spec, planned.generation, planned.select, planned.missing, planned.token
            )
            if actual != planned:
                detail = f"table {planned.table!r} is {table.spec.layout}, not as the plan says"
                raise ClusterError(detail, "table_replaced")
        self.plan = plan
        self._tables = tables
        self._place = place
        members = [
            (table.full_segment, table.optimizer)
            if isinstance(table, RowTable) and table.is_plain and planned.select == "weights"
            else None
            for planned, table in zip(plan.tables, tables, strict=True)
        ]
        self._plain = PlainSegments(plan, members) if any(members) else None
        self._non_plain = {number for number, member in enumerate(members) if member is None}
        self._full_rows = _full_rows_of(plan, tables) if plan.is_full else None
        self._subscribers = [table.feed.subscribers for table in tables]
        self._is_writable = len(plan.names) == len(tables) and all(
            planned.select == "weights" for planned in plan.tables
        )
        self._least_rates = np.array([least_rate(table.spec.applied_optimizer) for table in tables])
        self._validated_rates = b""  # most pushes repeat the rates of the previous one
        self._cost_factor = 4 if any(table.spec.count_columns for table in tables) else 1
        self._keys_served = np.zeros(len(tables), np.int64)
        self._seconds = defaultdict[str, float](float)

    def work_bytes(self, bundle: Bundle) -> int:
        """Estimate the cost of a pull or a push, as the size of a copy that takes as long."""
        return self._cost_factor * (160 * bundle.keys.size + 8 * bundle.words)

    def check_keys(self, bundle: Bundle) -> None:
        """Raise if any key belongs to another shard."""
        place, keys = self._place, bundle.keys
        if (foreign := place.first_foreign_key(keys, bundle.sizes, self.plan.blocks)) >= 0:
            table = self.plan.tables[np.searchsorted(bundle.sizes.cumsum(), foreign, "right")]
            owner = place.layout.owners(keys[foreign : foreign + 1], table.blocks)[0]
            raise InvalidInputError(
                f"key {keys[foreign]} of table {table.table!r} belongs to shard {owner} of "
                f"{place.layout.count}, not {place.shard}",
                "wrong_shard",
            )

    def check_write(self, bundle: Bundle) -> None:
        """Raise if a push or a set is invalid. This reads no rows, so it needs no lock."""
        assert bundle.values is not None
        if not self._is_writable:
            raise InvalidInputError("a write must name each table once, and select its weights")
        self.check_keys(bundle)
        if not is_finite(bundle.values):
            for table, _, word_span in bundle.spans():
                require_finite(bundle.values[word_span], table.table)
        if (counts := bundle.counts) is not None and not (
            (counts[:, :2] >= 0).all() and (np.abs(counts) < _COUNT_MAX).all()
        ):
            raise InvalidInputError("shows and clicks must be from 0 to 1e15")
        if (rates := bundle.rates) is not None and rates.tobytes() != self._validated_rates:
            for number in np.flatnonzero((rates < self._least_rates) | (rates > RATE_MAX)).tolist():
                spec = self._tables[number].spec
                checked_rate(spec.applied_optimizer, rates[number], spec.name)
            self._validated_rates = rates.tobytes()

    def read(self, bundle: Bundle, out: Floats | None) -> Floats:
        """Return the bundle's rows, in `out` if that is given. The caller holds the read lock."""
        return self._finish_read(bundle, *self._begin_read(bundle, out))

    def _begin_read(self, bundle: Bundle, out: Floats | None) -> tuple[Floats, Lookup | None]:
        """Look up the plain tables' keys, and copy the rows that are found."""
        self.check_keys(bundle)
        if out is None:
            out = buffers.flat(bundle.words, np.float32)
        assert out.size == bundle.words, "the kernel would write beyond the buffer"
        return out, self._plain.find(bundle, out) if self._plain else None

    def _finish_read(self, bundle: Bundle, out: Floats, lookup: Lookup | None) -> Floats:
        """Fill in the plain tables' absent keys, and read the other tables."""
        if self._full_rows:
            return self._full_rows.read(bundle.sizes, bundle.keys, out)
        if self._plain and lookup:
            self._plain.finish_read(bundle, *lookup, out)
        for number, (planned, keys, word_span) in enumerate(
            bundle.spans() if self._non_plain else ()
        ):
            if number in self._non_plain and keys.start < keys.stop:
                rows = self._tables[number].read(bundle.keys[keys], planned.select, planned.missing)
                out[word_span] = rows.reshape(-1)
        return out

    async def load_for_write(self, bundle: Bundle) -> None:
        """Make the bundle's rows resident. It must come before `prepare`, under the same lock."""

    def prepare(self, bundle: Bundle, is_push: bool, reserve_memory: ReserveMemory) -> Apply:
        """Prepare a push or a set, which applies atomically to all tables.

        If a key is repeated, a push sums its gradients, and a set takes its last value.
        """
        if self._full_rows and not is_push:
            return self._prepare_write_back(self._full_rows, bundle, reserve_memory)
        self.check_write(bundle)
        if has_repeats(bundle.sizes, bundle.keys):
            merged = merge([bundle], self.plan, ONE_SHARD, add=is_push, first_rate=True)
            merged.require_finite()
            ((_, bundle, _),) = merged.bundles()
        values = bundle.values
        steps: list[Apply] = []
        assert values is not None
        has_subscribers = any(self._subscribers)
        if is_push and self._plain is not None:
            steps.append(self._plain.prepare_push(bundle, values, reserve_memory))
            if not (self._non_plain or has_subscribers):
                return steps[0]
        for number, (planned, key_span, word_span) in enumerate(bundle.spans()):
            table, keys = self._tables[number], bundle.keys[key_span]
            rows = values[word_span].reshape(-1, planned.width)
            if keys.size and not is_push:
                steps.append(table.prepare_set(keys, rows, reserve_memory))
            elif keys.size and number in self._non_plain:
                counts = None if bundle.counts is None else bundle.counts[key_span]
                steps.append(
                    table.prepare_push(keys, rows, counts, bundle.rate_of(number), reserve_memory)
                )
            if keys.size and has_subscribers:
                steps.append(table.feed.prepare_publish(keys, reserve_memory))
        return partial(_apply_all, steps)

    def _prepare_write_back(
        self, full_rows: FullRows, bundle: Bundle, reserve_memory: ReserveMemory
    ) -> Apply:
        """Prepare a set of full rows. They are stored bit for bit, even if they are not finite."""
        assert bundle.values is not None
        self.check_keys(bundle)
        if len(self.plan.names) < len(self._tables) or has_repeats(bundle.sizes, bundle.keys):
            raise InvalidInputError("a write of full rows must name each table and key once")
        steps = [full_rows.prepare_write(bundle.sizes, bundle.keys, bundle.values, reserve_memory)]
        if any(self._subscribers):
            steps += [
                table.feed.prepare_publish(bundle.keys[key_span], reserve_memory)
                for table, (_, key_span, _) in zip(self._tables, bundle.spans(), strict=True)
            ]
        return partial(_apply_all, steps)

    def record_timing(self, bundle: Bundle, phase: str, seconds: float, waited_s: float) -> None:
        self._seconds[phase] += seconds
        self._seconds["queue"] += waited_s
        if len(self._tables) > 1:
            self._keys_served += bundle.sizes

    def flush_timings(self) -> None:
        """Divide the recorded time among the tables, in proportion to their keys."""
        if self._seconds:
            total = self._keys_served.sum()
            shares = self._keys_served / total if total else np.ones(len(self._tables))
            for table, share in zip(self._tables, shares.tolist(), strict=True):
                for phase, seconds in self._seconds.items():
                    table.seconds[phase] += share * seconds
            self._seconds.clear()
            self._keys_served[:] = 0


def _apply_all(steps: Sequence[Apply]) -> None:
    for step in steps:
        step()


def _full_rows_of(plan: Plan, tables: Sequence[Table]) -> FullRows:
    if any(planned.select != "full" for planned in plan.tables):
        raise InvalidInputError("a plan must select the full rows of all its tables, or of none")
    if any(isinstance(table, QuantizedTable) for table in tables):
        raise InvalidInputError("a quantized table has no full rows")
    return FullRows([table.segments for table in tables if isinstance(table, RowTable)])


def clear_lookup_cache() -> None:
    recent_lookups.clear()
