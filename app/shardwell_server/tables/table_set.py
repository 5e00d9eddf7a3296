"""A plan's tables on this shard, which check, answer and prepare its bundles as one."""

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.arrays import is_finite, require_finite
from shardwell.protocol.bundles import Bundle, Floats
from shardwell.protocol.counts import no_counts
from shardwell.protocol.errors import ClusterError, InvalidInputError
from shardwell.protocol.layout import ONE_SHARD, Place
from shardwell.protocol.optimizers import RATE_MAX, checked_rate, least_rate
from shardwell.protocol.plans import Plan, planned
from shardwell.runtime import buffers
from shardwell.runtime.threads import by_size
from shardwell.tables.outgoing import merge
from shardwell.tables.routing import has_repeats
from shardwell_server.tables.row_table import RowTable
from shardwell_server.tables.rows.index import ABSENT
from shardwell_server.tables.rows.plain_shelves import PlainShelves, recent_lookups
from shardwell_server.tables.spill.cache import Miss, NotInMemoryError, touch
from shardwell_server.tables.spilled import SpilledTable
from shardwell_server.tables.table import Apply, Claim, Table

_COUNT_MAX = 1e15


class Attempt(Enum):
    """At a pull, on a shard that spills. Only the first counts as a use of the rows."""

    FIRST = auto()
    AGAIN = auto()
    LAST = auto()


class TableSet:
    """It is good until one of its tables is replaced or configured.

    `prepare` is for a bundle that has no `misses`, as found within the same turn.
    """

    def __init__(self, plan: Plan, tables: Sequence[Table], place: Place) -> None:
        for wanted, table in zip(plan.tables, tables, strict=True):
            if wanted.select == "counted" and not table.spec.count_columns:
                raise no_counts(wanted.table)
            if planned(table.spec, wanted.generation, wanted.select, wanted.missing) != wanted:
                detail = f"table {wanted.table!r} is {table.spec.layout}, not as the plan says"
                raise ClusterError(detail, "table_replaced")
        self.plan = plan
        self._tables = tables
        self._place = place
        members = [
            (table.full, table.optimizer)
            if isinstance(table, RowTable) and table.is_plain and wanted.select == "weights"
            else None
            for wanted, table in zip(plan.tables, tables, strict=True)
        ]
        self._plain = PlainShelves(plan, members) if any(members) else None
        self._others = {number for number, member in enumerate(members) if member is None}
        self._spilled = {n: each for n, each in enumerate(tables) if isinstance(each, SpilledTable)}
        self._caches = [cache for table in tables for cache in table.caches]
        self._is_writable = len(plan.names) == len(tables) and all(
            each.select == "weights" for each in plan.tables
        )
        self._least_rates = np.array([least_rate(each.spec.applied_optimizer) for each in tables])
        self._good_rates = b""  # most pushes have those of the last
        self._cost = 4 if any(each.spec.count_columns for each in tables) else 1
        self._keys_served = np.zeros(len(tables), np.int64)
        self._seconds = defaultdict[str, float](float)

    def work_bytes(self, bundle: Bundle) -> int:
        """The size of a copy that takes about as long as a pull or a push."""
        return self._cost * (160 * bundle.keys.size + 8 * bundle.words)

    def check_keys(self, bundle: Bundle) -> None:
        place, keys = self._place, bundle.keys
        if (stray := place.first_stray(keys, bundle.sizes, self.plan.blocks)) >= 0:
            table = self.plan.tables[np.searchsorted(bundle.sizes.cumsum(), stray, "right")]
            owner = place.layout.owners(keys[stray : stray + 1], table.blocks)[0]
            raise InvalidInputError(
                f"key {keys[stray]} of table {table.table!r} belongs to shard {owner} of "
                f"{place.layout.count}, not {place.shard}",
                "wrong_shard",
            )

    def check_write(self, bundle: Bundle) -> None:
        """It reads no rows, so it needs no turn."""
        assert bundle.values is not None
        if not self._is_writable:
            raise InvalidInputError("a write names each table once, and selects its weights")
        self.check_keys(bundle)
        if not is_finite(bundle.values):
            for table, _, words in bundle.spans():
                require_finite(bundle.values[words], table.table)
        if (counts := bundle.counts) is not None and not (
            (counts[:, :2] >= 0).all() and (np.abs(counts) < _COUNT_MAX).all()
        ):
            raise InvalidInputError("shows and clicks must be from 0 to 1e15")
        if (rates := bundle.rates) is not None and rates.tobytes() != self._good_rates:
            for number in np.flatnonzero((rates < self._least_rates) | (rates > RATE_MAX)).tolist():
                spec = self._tables[number].spec
                checked_rate(spec.applied_optimizer, rates[number], spec.name)
            self._good_rates = rates.tobytes()

    def read(self, bundle: Bundle, out: Floats | None, attempt: Attempt) -> Floats:
        """It raises NotInMemoryError for rows on disk, but the last attempt blocks to read them."""
        self.check_keys(bundle)
        if out is None:
            out = buffers.flat(bundle.words, np.float32)
        assert out.size == bundle.words, "the kernel would write beyond it"
        # Rows are copied as they are found, in the hope that none is on disk.
        lookup = self._plain.find(bundle, out) if self._plain else None
        has_files = self._caches and self._has_files()
        may_fetch, heats = has_files and attempt is not Attempt.LAST, attempt is Attempt.FIRST
        if may_fetch and (misses := self._misses(bundle, heats, lookup)):
            raise NotInMemoryError(misses)
        if self._plain and lookup:
            self._plain.finish_read(bundle, *lookup, out)
        if has_files and attempt is Attempt.LAST:
            self._complete(bundle, out)
        for number, (wanted, keys, words) in enumerate(bundle.spans() if self._others else ()):
            if number in self._others and keys.start < keys.stop:
                rows = self._tables[number].read(bundle.keys[keys], wanted.select, wanted.missing)
                out[words] = rows.reshape(-1)
        return out

    async def misses(self, bundle: Bundle, *, heats: bool = False) -> list[Miss]:
        """The keys whose rows may be on disk. If it `heats`, the others count as used."""
        if not self._has_files():
            return []
        return await by_size(self.work_bytes(bundle) // 2, self._misses, bundle, heats)

    def _has_files(self) -> bool:
        return any(cache.tiers.files for cache in self._caches)

    def _complete(self, bundle: Bundle, out: Floats) -> None:
        for number, (wanted, run, words) in enumerate(bundle.spans()):
            if number in self._spilled and number not in self._others:
                rows = out[words].reshape(-1, wanted.width)
                self._spilled[number].complete(rows, bundle.keys[run], "weights", wanted.missing)

    def _misses(
        self, bundle: Bundle, heats: bool, lookup: tuple[NDArray[np.int64], int] | None = None
    ) -> list[Miss]:
        found, absent, misses = None, 0, list[Miss]()
        if self._plain is not None:
            found, absent = lookup or self._plain.find(bundle)
            if heats:
                touch(self._plain.cards, bundle.sizes, found)
        for number, (_, run, _) in enumerate(bundle.spans() if absent or self._others else ()):
            if (table := self._spilled.get(number)) and number in self._others:
                misses += table.misses(bundle.keys[run], heats=heats)
            elif table and absent and found is not None:
                miss = table.caches[0].miss_of(bundle.keys[run][found[run] == ABSENT])
                misses += [miss] if miss else []
        return misses

    def prepare(self, bundle: Bundle, is_push: bool, claim: Claim) -> Apply:
        """All of the write, or none. A repeated key's gradients are summed; else its last wins."""
        self.check_write(bundle)
        if has_repeats(bundle.sizes, bundle.keys):
            merged = merge([bundle], self.plan, ONE_SHARD, add=is_push, first_rate=True)
            merged.require_finite()
            ((_, bundle, _),) = merged.bundles()
        values, steps = bundle.values, list[Apply]()
        assert values is not None
        if is_push and self._plain is not None:
            steps.append(self._plain.prepare_push(bundle, values, claim))
            if not self._others:
                return steps[0]
        for number, (wanted, run, words) in enumerate(bundle.spans()):
            table, keys = self._tables[number], bundle.keys[run]
            rows = values[words].reshape(-1, wanted.width)
            if keys.size and not is_push:
                steps.append(table.prepare_set(keys, rows, claim))
            elif keys.size and number in self._others:
                counts = None if bundle.counts is None else bundle.counts[run]
                steps.append(table.prepare_push(keys, rows, counts, bundle.rate_of(number), claim))

        def apply() -> None:
            for step in steps:
                step()

        return apply

    def note(self, bundle: Bundle, phase: str, seconds: float, waited_s: float) -> None:
        self._seconds[phase] += seconds
        self._seconds["queue"] += waited_s
        if len(self._tables) > 1:
            self._keys_served += bundle.sizes

    def pass_on_seconds(self) -> None:
        """Share the time that was noted among the tables, by their numbers of keys."""
        if self._seconds:
            total = self._keys_served.sum()
            shares = self._keys_served / total if total else np.ones(len(self._tables))
            for table, share in zip(self._tables, shares.tolist(), strict=True):
                for phase, seconds in self._seconds.items():
                    table.seconds[phase] += share * seconds
            self._seconds.clear()
            self._keys_served[:] = 0


def forget_lookups() -> None:
    recent_lookups.clear()
