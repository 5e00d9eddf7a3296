"""Table handles: the objects through which a training loop pulls and pushes."""

from collections.abc import AsyncIterator, Iterable
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwell.cluster.state import table_digest
from shardwell.protocol.arrays import as_keys, as_values
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.counts import CLICKS, SHOWS
from shardwell.protocol.description import Description
from shardwell.protocol.errors import ClusterError, InvalidInputError, ShardwellError
from shardwell.protocol.limits import KEYS_PER_REQUEST_MAX
from shardwell.protocol.model import new_read_id
from shardwell.protocol.replies import TableStats
from shardwell.protocol.requests import (
    Clear,
    Configure,
    DescribeRows,
    Missing,
    Scan,
    Select,
    Shrink,
)
from shardwell.protocol.retrieval import Metric, Search
from shardwell.protocol.specs import DenseSpec, SparseSpec
from shardwell.tables import inputs, retrieval
from shardwell.tables.planner import Fetch, Planner
from shardwell.tables.ranking import Ranking
from shardwell.tables.retrieval import Sample, SampleOptions
from shardwell.tables.scanning import scan_all
from shardwell.tables.show_click_counts import ShowClickCounts

S = TypeVar("S", SparseSpec, DenseSpec)


class OptimizerSettings(TypedDict, total=False):
    """The keyword arguments of `configure`."""

    lr: float
    weight_decay: float
    clip_value: float | None


class EvictionSettings(TypedDict, total=False):
    """The keyword arguments of `shrink`."""

    decay: float
    min_score: float | None
    max_idle: int | None


class ScanOptions(TypedDict, total=False):
    """The keyword arguments of `scan`."""

    since: str | None
    keys_only: bool
    rank: int
    size: int


class _PageFields(NamedTuple):
    keys: NDArray[np.uint64]
    rows: NDArray[np.float32]
    shows: NDArray[np.float64] | None
    clicks: NDArray[np.float64] | None


class Page(_PageFields):
    """One page of a `scan`. `shows` and `clicks` are None if the table keeps no counts."""

    deleted: NDArray[np.uint64] = np.empty(0, np.uint64)  # no field, so a page unpacks into four


class _TableHandle(Generic[S]):
    _kind: type[S]

    def __init__(self, planner: Planner, name: str) -> None:
        self.planner = planner
        self._connection = planner.connection
        self.name = name

    def __repr__(self) -> str:
        try:
            summary = f"{self.spec.layout}, {type(self.spec.optimizer).__name__}"
        except ShardwellError:
            summary = "dropped"
        return f"<{type(self).__name__} {self.name!r}: {summary}>"

    @property
    def spec(self) -> S:
        """The spec as it was created."""
        spec = self._connection.opened_table(self.name).spec
        if not isinstance(spec, self._kind):
            raise ClusterError(f"table {self.name!r} is now {spec.layout}", "table_replaced")
        return spec

    async def stats(self) -> TableStats:
        """Return its size and current settings."""
        return self._connection.healthy_table(
            self.name, await self._connection.describe_cluster(self.name)
        )

    async def digest(self) -> str:
        """Return a hash of all keys, weights and optimizer state, whatever the shard count."""
        generation = self._connection.generation(self.name)
        return await table_digest(self._connection.cluster, self.name, generation)

    async def describe(self, *, seconds: float = 2) -> Description:
        """Summarize the rows, or a sample of them if that takes over `seconds`."""
        cluster = self._connection.cluster
        parts = await cluster.retry_across_resizes(
            lambda: cluster.call_all(DescribeRows(**self._request_fields(), seconds=seconds))
        )
        return Description.sum(parts)

    async def configure(self, **settings: Unpack[OptimizerSettings]) -> None:
        """Change the optimizer for every client. A later `create_table` does not undo it."""
        await self._connection.call_coordinator(Configure(**self._request_fields(), **settings))

    async def clear(self) -> None:
        """Reset the table's contents, but not its settings."""
        await self._connection.call_coordinator(Clear(**self._request_fields()))

    # `chunks` and `read` are internal to the package.

    async def chunks(self, rows: int, *, state: bool) -> AsyncIterator[Chunk]:
        """Internal: yield all stored rows in raw form, with optimizer state if `state` is set."""
        async for chunk, _ in scan_all(self._connection, Scan(self.name, rows=rows, state=state)):
            yield chunk

    async def read(
        self,
        keys: ArrayLike | None,
        fetch: Fetch,
        select: Select = "weights",
        missing: Missing = "initial",
    ) -> NDArray[np.float32]:
        """Internal: pull through `fetch`, which is the planner's or a communicator's."""
        wanted = inputs.pull_input(self.spec, keys)
        plan = self._connection.plan((self.name,), select, missing)
        return (await self.planner.pull(plan, [wanted], fetch))[0]

    def _request_fields(self) -> dict[str, Any]:
        return {"table": self.name, "generation": self._connection.generation(self.name)}

    async def _push(self, given: inputs.PushInput) -> None:
        plan = self._connection.plan((self.name,))
        await self.planner.push(await self.planner.prepare_write(plan, [given]))

    async def _set(self, given: inputs.PushInput) -> None:
        plan = self._connection.plan((self.name,))
        await self.planner.set(await self.planner.prepare_write(plan, [given], add=False))


class SparseTable(_TableHandle[SparseSpec]):
    """A table with one row per 64-bit key. Its methods take integer keys of any shape."""

    _kind = SparseSpec

    async def pull(
        self,
        keys: ArrayLike,
        *,
        missing: Missing = "initial",
        counts: bool = False,
    ) -> NDArray[np.float32]:
        """Return the keys' rows, as a new array of shape `keys.shape + (dim,)`.

        `missing` says what a key with no row gives. With `counts`, each row starts with the key's
        shows and clicks.
        """
        select: Select = "counted" if counts else "weights"
        return await self.read(keys, self.planner.fetch, select, inputs.checked_missing(missing))

    async def contains(self, keys: ArrayLike) -> NDArray[np.bool_]:
        """Return whether each key has a stored row."""
        return (await self.read(keys, self.planner.fetch, "exists"))[..., 0].astype(np.bool_)

    async def warm(self, keys: ArrayLike) -> None:
        """Prefetch rows from disk, on shards with `--spill`."""
        await self.contains(keys)

    async def push(
        self,
        keys: ArrayLike,
        grads: ArrayLike,
        *,
        lr: float | None = None,
        **count_inputs: Unpack[ShowClickCounts],
    ) -> None:
        """Apply gradients once, summing those of a repeated key. `lr` is for this push only.

        By default each occurrence counts 1 show and 0 clicks.
        """
        spec = self.spec
        rate = inputs.rate_for(spec.applied_optimizer, lr, self.name)
        await self._push(inputs.sparse_rows(spec, keys, grads, rate, count_inputs))

    async def set(self, keys: ArrayLike, rows: ArrayLike) -> None:
        """Overwrite weights and keep optimizer state. A repeated key's last row wins."""
        await self._set(inputs.sparse_rows(self.spec, keys, rows))

    async def delete(self, keys: ArrayLike) -> int:
        """Delete keys, with their optimizer state and counts. Return how many existed."""
        return await self.planner.delete(self.spec.name, as_keys(keys).reshape(-1))

    async def shrink(self, **settings: Unpack[EvictionSettings]) -> int:
        """Decay counts, evict, and return the number evicted.

        An argument overrides the spec's `counts` for this call only.
        """
        return (
            await self._connection.call_coordinator(Shrink(**self._request_fields(), **settings))
        ).rows

    async def scan(
        self,
        page_rows: int = 65_536,
        *,
        since: str | None = None,
        keys_only: bool = False,
        rank: int = 0,
        size: int = 1,
    ) -> AsyncIterator[Page]:
        """Yield the stored rows, in no order, in pages of at most `page_rows`.

        A row that exists throughout is yielded exactly once, even during training. With `since`,
        pages have only the rows changed and the keys `deleted` after that checkpoint. With
        `keys_only`, `rows` has no columns. Worker `rank` of `size` gets its own share.
        """
        if page_rows < 1:
            raise InvalidInputError(f"page_rows must be at least 1, not {page_rows}")
        request = Scan(
            self.name,
            rows=min(page_rows, KEYS_PER_REQUEST_MAX),
            keys_only=keys_only,
            rank=rank,
            size=size,
            since=since,
            read_id=new_read_id(),
        )
        # A row may lack its last weight groups. With none, its key waits for admission.
        widths = {0, *accumulate(group.width for group in self.spec.weight_groups)}
        async for chunk, deleted in scan_all(self._connection, request):
            if (width := chunk.weights.shape[1]) not in widths:  # a new release has changed it
                detail = f"table {self.name!r} now has dim {width}. Open it again"
                raise ClusterError(detail, "table_replaced")
            if not (keys_only or chunk.weights.size):  # keys that wait for admission
                chunk = chunk.take(slice(0))
            for start in range(0, max(chunk.keys.size, deleted.size), page_rows):
                part = chunk.take(span := slice(start, start + page_rows))
                has_counts = self.spec.count_columns
                shows, clicks = part.counts.T[[SHOWS, CLICKS]] if has_counts else (None, None)
                page = Page(
                    part.keys, part.widened(0 if keys_only else self.spec.dim), shows, clicks
                )
                page.deleted = deleted[span]
                yield page

    async def search(
        self,
        queries: ArrayLike,
        k: int = 10,
        *,
        metric: Metric = "dot",
        exclude: Iterable[Iterable[int] | ArrayLike] | None = None,
        among: Iterable[int] | ArrayLike | None = None,
    ) -> Ranking:
        """Return the exact `k` best rows for each of `queries`, of shape `(n, dim)`.

        Equal scores are ranked by key. `exclude` has, for each query, keys to leave out. With
        `among`, only those keys count. A short answer is padded with the score `-inf`.
        """
        request = Search(
            self.name,
            as_values(queries),
            k,
            metric,
            None if among is None else _key_list(among),
            None if exclude is None else _key_lists(exclude),
        )
        generation = self._connection.generation(self.name)
        return (await retrieval.search(self.planner, request, generation))[0]

    async def sample(self, count: int, *, power: float = 0, seed: int | None = None) -> Sample:
        """Draw stored keys with replacement, in proportion to their shows to the `power`.

        With the same rows and shard count, a `seed` repeats the draw.
        """
        return await retrieval.sample(
            self._connection, self.name, SampleOptions(count, power, seed)
        )


def _key_list(keys: object) -> NDArray[np.uint64]:
    is_array = hasattr(keys, "__array__")
    return as_keys(list(keys) if isinstance(keys, Iterable) and not is_array else keys)


def _key_lists(exclude: object) -> list[NDArray[np.uint64]]:
    key_lists = list(map(_key_list, exclude)) if isinstance(exclude, Iterable) else None
    if key_lists is None or any(keys.ndim != 1 for keys in key_lists):
        raise InvalidInputError("exclude must have a list of keys for each query, as in [[3, 7]]")
    return key_lists


class DenseTable(_TableHandle[DenseSpec]):
    """A table that is one array, read and written in full."""

    _kind = DenseSpec

    async def pull(self) -> NDArray[np.float32]:
        """Return the weights, in the spec's shape."""
        return await self.read(None, self.planner.fetch)

    async def push(self, grads: ArrayLike, *, lr: float | None = None) -> None:
        """Apply a gradient once. `lr` is for this push only."""
        rate = inputs.rate_for(self.spec.optimizer, lr, self.name)
        await self._push(inputs.dense_rows(self.spec, grads, rate))

    async def set(self, weights: ArrayLike) -> None:
        """Overwrite the weights and keep optimizer state."""
        await self._set(inputs.dense_rows(self.spec, weights))
