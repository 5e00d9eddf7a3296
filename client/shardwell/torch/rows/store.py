"""The interface between a training step and the place where its rows are kept."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.bundles import Floats
from shardwell.protocol.plans import Plan
from shardwell.tables.inputs import Keys
from shardwell.tables.routing import Runs


@dataclass(eq=False)
class Rows:
    """The rows of one lookup. Its distinct keys are numbered by table, and by first appearance.

    Id `i` has key number `inverse[i]`, and the row of number `n` starts at `values()[offsets[n]]`.
    `sizes` counts each table's distinct keys. `origin` is the routing or the cache's reservation
    that found the keys, which an update of the same keys uses again.
    """

    values: Callable[[], Floats]  # it raises if they have changed since the lookup
    offsets: NDArray[np.int64]
    inverse: NDArray[np.int64]
    sizes: NDArray[np.int64]
    find_keys: Callable[[], Keys]  # most steps never need them
    origin: object = None

    @cached_property
    def keys(self) -> Keys:
        return self.find_keys()


class PendingRows(Protocol):
    """The rows of a later batch, which a store has been asked for."""

    def catch_up(self) -> None:
        """Start to bring early rows up to date, now that the step before their batch has ended."""

    def result(self) -> Rows:
        """Wait for the rows. They are valid until the next update or other call of the client."""

    def cancel(self) -> None:
        """Give the rows up."""


@dataclass(slots=True)
class Gradients:
    """One step's gradient. Table `n` has the next `sizes[n]` keys, whose rows `runs[n]` locates.

    Usually the keys are exactly those of one lookup's `rows`, whose work can then be reused.
    Otherwise a table may come twice in a row, and the gradients of a key that both have add up.
    """

    tables: tuple[str, ...]
    sizes: NDArray[np.int64]
    runs: Runs
    rows: Rows | None
    keys: Callable[[], Keys]
    counts: Floats | None  # a row for each key, as in a push
    rates: NDArray[np.float64]  # for each table, or NaN if it has none
    memory: object  # what `runs` points to


class RowStore(Protocol):
    """The shards, or a cache in front of them."""

    @property
    def batches_ahead(self) -> int:
        """How early a `Prefetcher` requests rows."""

    @property
    def needs_all_keys(self) -> bool:
        """Whether each rank must be given the whole mean gradient, and not only its share."""

    def pull(self, plan: Plan, sizes: list[int], ids: Keys) -> Rows:
        """Return rows. Table `n` of the plan has the next `sizes[n]` ids, which it may keep."""

    def prefetch(self, plan: Plan, sizes: list[int], ids: Keys, *, exact: bool) -> PendingRows:
        """Ask for a later batch's rows. Unless `exact`, they may lack the last step before it."""

    def prepare(self, gradients: Gradients | None) -> Callable[[], None]:
        """Check a step's gradient, if it has one, and return the call that applies it."""

    def finish_step(self) -> None:
        """Wait until the step may end, and raise the error of a failed write."""
