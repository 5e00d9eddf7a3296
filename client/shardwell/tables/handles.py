"""Handles to tables: what a training loop calls."""

from collections.abc import AsyncIterator
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwell.cluster.catalog import table_digest
from shardwell.protocol.arrays import as_keys
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.counts import CLICKS, SHOWS
from shardwell.protocol.description import Description
from shardwell.protocol.errors import ClusterError, InvalidInputError, ShardwellError
from shardwell.protocol.limits import KEYS_PER_REQUEST_MAX
from shardwell.protocol.replies import TableStats
from shardwell.protocol.requests import (
    Clear,
    Configure,
    DescribeRows,
    Missing,
    Select,
    Shrink,
)
from shardwell.protocol.specs import DenseSpec, SparseSpec
from shardwell.tables import inputs
from shardwell.tables.planner import Fetch, Planner
from shardwell.tables.scanning import scan_all
from shardwell.tables.sightings import Sightings

S = TypeVar("S", SparseSpec, DenseSpec)


class Settings(TypedDict, total=False):
    lr: float
    weight_decay: float
    clip_value: float | None


class Eviction(TypedDict, total=False):
    decay: float
    min_score: float | None
    max_idle: int | None


class Page(NamedTuple):
    """`shows` and `clicks` are None for a table that keeps no counts."""

    keys: NDArray[np.uint64]
    rows: NDArray[np.float32]
    shows: NDArray[np.float64] | None
    clicks: NDArray[np.float64] | None


class _Table(Generic[S]):
    _kind: type[S]

    def __init__(self, planner: Planner, name: str) -> None:
        self.planner = planner
        self._connection = planner.connection
        self.name = name

    def __repr__(self) -> str:
        try:
            facts = f"{self.spec.layout}, {type(self.spec.optimizer).__name__}"
        except ShardwellError:
            facts = "dropped"
        return f"<{type(self).__name__} {self.name!r}: {facts}>"

    @property
    def spec(self) -> S:
        """The spec that the table was created with."""
        spec = self._connection.opened(self.name).spec
        if not isinstance(spec, self._kind):
            raise ClusterError(f"table {self.name!r} is now {spec.layout}", "table_replaced")
        return spec

    async def stats(self) -> TableStats:
        """Rows, bytes and the settings in force, over all shards."""
        return self._connection.checked(self.name, await self._connection.survey(self.name))

    async def digest(self) -> str:
        """A fingerprint of every key, weight and optimizer state, on any number of shards."""
        generation = self._connection.generation(self.name)
        return await table_digest(self._connection.cluster, self.name, generation)

    async def describe(self, *, seconds: float = 2) -> Description:
        """What the rows are like: norms, idle periods, the most shown keys, and missing ones.

        The shards work for about `seconds` at most, and examine a sample of a larger table.
        """
        cluster = self._connection.cluster
        parts = await cluster.across_resizes(
            lambda: cluster.ask_all(DescribeRows(**self._address(), seconds=seconds))
        )
        return Description.sum(parts)

    async def configure(self, **settings: Unpack[Settings]) -> None:
        """Change `lr`, `weight_decay` or `clip_value` for every client's later pushes.

        It is safe to repeat, and `create_table` still takes the original spec.
        """
        await self._connection.coordinate(Configure(**self._address(), **settings))

    async def clear(self) -> None:
        """Make the table as it was when it was created. Its settings stay."""
        await self._connection.coordinate(Clear(**self._address()))

    # The next two serve the rest of the package, and are not public.

    async def chunks(self, rows: int, *, state: bool) -> AsyncIterator[Chunk]:
        async for chunk in scan_all(self._connection, self.name, rows, state=state):
            yield chunk

    async def read(
        self,
        keys: ArrayLike | None,
        fetch: Fetch,
        select: Select = "weights",
        missing: Missing = "initial",
    ) -> NDArray[np.float32]:
        wanted = inputs.wanted(self.spec, keys)
        plan = self._connection.plan((self.name,), select, missing)
        return (await self.planner.pull(plan, [wanted], fetch))[0]

    def _address(self) -> dict[str, Any]:
        return {"table": self.name, "generation": self._connection.generation(self.name)}

    async def _push(self, given: inputs.Given) -> None:
        plan = self._connection.plan((self.name,))
        await self.planner.push(await self.planner.prepared(plan, [given]))

    async def _set(self, given: inputs.Given) -> None:
        plan = self._connection.plan((self.name,))
        await self.planner.set(await self.planner.prepared(plan, [given], add=False))


class SparseTable(_Table[SparseSpec]):
    """Rows by 64-bit key. Keys are integers of any shape."""

    _kind = SparseSpec

    async def pull(
        self,
        keys: ArrayLike,
        *,
        missing: Missing = "initial",
        counts: bool = False,
    ) -> NDArray[np.float32]:
        """Rows of shape `keys.shape + (dim,)`. An unseen key is answered without being stored.

        It gets its first value, or zeros with `missing="zeros"`. The array is yours to keep.
        With `counts`, two more columns come first: the key's shows and clicks.
        """
        select: Select = "counted" if counts else "weights"
        return await self.read(keys, self.planner.fetch, select, inputs.checked_missing(missing))

    async def contains(self, keys: ArrayLike) -> NDArray[np.bool_]:
        """Which keys have a stored row."""
        return (await self.read(keys, self.planner.fetch, "exists"))[..., 0].astype(np.bool_)

    async def warm(self, keys: ArrayLike) -> None:
        """A hint: have shards that run with `--spill` bring these keys' rows in from disk."""
        await self.contains(keys)

    async def push(
        self,
        keys: ArrayLike,
        grads: ArrayLike,
        *,
        lr: float | None = None,
        **seen: Unpack[Sightings],
    ) -> None:
        """Apply gradients once. A repeated key's are summed. `lr` holds for this push alone.

        A table with counts adds `shows` (by default 1 per occurrence) and `clicks` (0) to them.
        """
        spec = self.spec
        rate = inputs.rate_for(spec.applied_optimizer, lr, self.name)
        await self._push(inputs.sparse_rows(spec, keys, grads, rate, seen))

    async def set(self, keys: ArrayLike, rows: ArrayLike) -> None:
        """Overwrite weights and keep optimizer state. A repeated key's last row wins."""
        await self._set(inputs.sparse_rows(self.spec, keys, rows))

    async def delete(self, keys: ArrayLike) -> int:
        """Forget keys, with their state and counts. Returns how many there were."""
        return await self.planner.delete(self.spec.name, as_keys(keys).reshape(-1))

    async def shrink(self, **settings: Unpack[Eviction]) -> int:
        """Decay counts, then evict, as the spec's `counts` say. Returns how many keys went.

        A setting that is given holds for this call alone.
        """
        return (await self._connection.coordinate(Shrink(**self._address(), **settings))).rows

    async def scan(self, page_rows: int = 65_536) -> AsyncIterator[Page]:
        """The stored rows, in no order, in pages of at most `page_rows`.

        Training may go on: a row that is there throughout comes exactly once.
        """
        if page_rows < 1:
            raise InvalidInputError(f"page_rows must be at least 1, not {page_rows}")
        async for chunk in self.chunks(min(page_rows, KEYS_PER_REQUEST_MAX), state=False):
            for start in range(0, chunk.keys.size if chunk.weights.size else 0, page_rows):
                page = chunk.take(slice(start, start + page_rows))
                shows, clicks = page.counts.T[[SHOWS, CLICKS]] if page.counts.size else (None, None)
                yield Page(page.keys, page.widened(self.spec.dim), shows, clicks)


class DenseTable(_Table[DenseSpec]):
    """One array, read and written whole."""

    _kind = DenseSpec

    async def pull(self) -> NDArray[np.float32]:
        """The weights, in the spec's shape."""
        return await self.read(None, self.planner.fetch)

    async def push(self, grads: ArrayLike, *, lr: float | None = None) -> None:
        """Apply a gradient once. `lr` holds for this push alone."""
        rate = inputs.rate_for(self.spec.optimizer, lr, self.name)
        await self._push(inputs.dense_rows(self.spec, grads, rate))

    async def set(self, weights: ArrayLike) -> None:
        """Overwrite the weights and keep optimizer state."""
        await self._set(inputs.dense_rows(self.spec, weights))
