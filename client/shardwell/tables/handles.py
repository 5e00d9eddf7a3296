"""Handles to tables: what a training loop calls."""

import math
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, Literal, NamedTuple, TypedDict, TypeVar, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwell.cluster.catalog import table_digest
from shardwell.cluster.connection import Connection
from shardwell.network.cluster import read_all, write_all
from shardwell.protocol.arrays import (
    as_keys,
    as_values,
    require_finite,
    require_shape,
)
from shardwell.protocol.chunks import Chunk
from shardwell.protocol.counts import CLICKS, SHOWS
from shardwell.protocol.errors import (
    ClusterError,
    InvalidInputError,
    PartialWriteError,
    ShardwellError,
)
from shardwell.protocol.layout import DENSE_BLOCK, Place, dense_range
from shardwell.protocol.limits import KEYS_PER_REQUEST_MAX
from shardwell.protocol.replies import TableStats
from shardwell.protocol.requests import (
    Clear,
    Configure,
    DataWrite,
    Delete,
    Pull,
    Push,
    R,
    RowWrite,
    Scan,
    Set,
    Shrink,
)
from shardwell.protocol.specs import DenseSpec, SparseSpec
from shardwell.runtime import buffers
from shardwell.runtime.threads import by_size
from shardwell.tables.routing import Routing
from shardwell.tables.sightings import Sightings, counts_of

S = TypeVar("S", SparseSpec, DenseSpec)

_KEY_WORK_BYTES = 64  # routing a key costs about as much as copying this much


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

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        self.name = name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    @property
    def spec(self) -> S:
        """The spec that the table was created with."""
        spec = self._connection.opened(self.name).spec
        if not isinstance(spec, self._kind):
            raise ClusterError(f"table {self.name!r} is now {spec.layout}", "table_replaced")
        return spec

    async def stats(self) -> TableStats:
        """Rows, bytes and the settings in force, over all shards."""
        return self._connection.checked(self.name, await self._connection.survey())

    async def digest(self) -> str:
        """A fingerprint of every key, weight and optimizer state, on any number of shards."""
        generation = self._connection.generation(self.name)
        return await table_digest(self._connection.cluster, self.name, generation)

    async def configure(self, **settings: Unpack[Settings]) -> None:
        """Change `lr`, `weight_decay` or `clip_value` for every client's later pushes.

        It is safe to repeat, and `create_table` still takes the original spec.
        """
        await self._connection.coordinate(Configure(**self._address(), **settings))

    async def clear(self) -> None:
        """Make the table as it was when it was created. Its settings stay."""
        await self._connection.coordinate(Clear(**self._address()))

    async def _scan(self, rows: int, *, state: bool) -> AsyncIterator[Chunk]:
        address = self._address()
        for shard in range(len(self._connection.cluster.peers)):
            cursor: int | None = 0
            while cursor is not None:
                request = Scan(**address, cursor=cursor, rows=rows, state=state)
                page = await self._connection.call(shard, request)
                for number in range(len(page.arrays) // len(Chunk._fields)):
                    yield Chunk(*(page.arrays[f"{number}.{name}"] for name in Chunk._fields))
                cursor = page.cursor

    def _address(self) -> dict[str, Any]:
        return {"table": self.name, "generation": self._connection.generation(self.name)}

    def _items_per_request(self, item_bytes: int) -> int:
        return min(max(1, self._connection.request_bytes_max // item_bytes), KEYS_PER_REQUEST_MAX)

    def _chunks(self, whole: range, item_bytes: int, unit: int = 1) -> list[slice]:
        """Cut one shard's items into requests of whole units."""
        step = unit * self._items_per_request(item_bytes * unit)
        return [slice(start, min(start + step, whole.stop)) for start in whole[::step]]

    async def _pull(self, shard: int, request: Pull, shape: tuple[int, ...]) -> NDArray[Any]:
        reply = await self._connection.call(shard, request)
        return self._connection.shaped(shard, reply.values, shape)

    async def _write(self, requests: Mapping[int, Sequence[DataWrite[R]]]) -> list[R]:
        calls = {shard: self._write_in_order(shard, each) for shard, each in requests.items()}
        return [reply for replies in await write_all(calls) for reply in replies]

    async def _write_in_order(self, shard: int, requests: Sequence[DataWrite[R]]) -> list[R]:
        replies = []
        for done, request in enumerate(requests):
            try:
                replies.append(await self._connection.call(shard, request))
            except ShardwellError as error:
                if not done:
                    raise
                detail = f"{error}, after {done} of its {len(requests)} requests were applied"
                raise PartialWriteError(detail, None, shard, error.url) from error
        return replies


class SparseTable(_Table[SparseSpec]):
    """Rows by 64-bit key. Keys are integers of any shape."""

    _kind = SparseSpec

    async def pull(
        self,
        keys: ArrayLike,
        *,
        missing: Literal["initial", "zeros"] = "initial",
        counts: bool = False,
    ) -> NDArray[np.float32]:
        """Rows of shape `keys.shape + (dim,)`. An unseen key is answered without being stored.

        It gets its first value, or zeros with `missing="zeros"`. The array is yours to keep.
        With `counts`, two more columns come first: the key's shows and clicks.
        """
        if missing not in ("initial", "zeros"):
            raise InvalidInputError(f"missing must be 'initial' or 'zeros', not {missing!r}")
        keys, dim = as_keys(keys), self.spec.dim + (2 if counts else 0)
        options = {"missing": missing, "select": "counted" if counts else "weights"}
        routing = await self._split(keys)
        answers = await self._read_all(routing, (dim,), options)
        rows = await by_size(keys.size * 4 * dim, routing.spread, answers, dim)
        return rows.reshape(*keys.shape, dim)

    async def contains(self, keys: ArrayLike) -> NDArray[np.bool_]:
        """Which keys have a stored row."""
        keys = as_keys(keys)
        routing = await self._split(keys)
        answers = await self._read_all(routing, (), {"select": "exists"})
        columns = {shard: each.astype(np.float32)[:, None] for shard, each in answers.items()}
        return routing.spread(columns, 1).reshape(keys.shape).astype(np.bool_)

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
        keys = as_keys(keys)
        await self._send(Push, keys, grads, lr=lr, counts=counts_of(self.spec, keys, seen))

    async def set(self, keys: ArrayLike, rows: ArrayLike) -> None:
        """Overwrite weights and keep optimizer state. A repeated key's last row wins."""
        await self._send(Set, keys, rows)

    async def delete(self, keys: ArrayLike) -> int:
        """Forget keys, with their state and counts. Returns how many there were."""
        routing = await self._split(as_keys(keys))
        requests = {
            shard: [
                Delete(**self._address(), keys=routing.keys[chunk])
                for chunk in self._chunks(range(run.start, run.stop), 8)
            ]
            for shard, run in routing.runs.items()
        }
        return sum(reply.rows for reply in await self._write(requests))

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
        async for chunk in self._scan(min(page_rows, KEYS_PER_REQUEST_MAX), state=False):
            for start in range(0, chunk.keys.size if chunk.weights.size else 0, page_rows):
                page = chunk.take(slice(start, start + page_rows))
                shows, clicks = page.counts.T[[SHOWS, CLICKS]] if page.counts.size else (None, None)
                yield Page(page.keys, page.widened(self.spec.dim), shows, clicks)

    async def _split(self, keys: NDArray[np.uint64]) -> Routing:
        return await by_size(
            keys.size * _KEY_WORK_BYTES, self._connection.router.split, keys.reshape(-1)
        )

    def _read_all(
        self, routing: Routing, row_shape: tuple[int, ...], options: dict[str, Any]
    ) -> Awaitable[dict[int, NDArray[Any]]]:
        keys, runs = routing.keys, routing.runs.items()
        return read_all(
            {shard: self._read(shard, keys[run], row_shape, options) for shard, run in runs}
        )

    async def _read(
        self,
        shard: int,
        keys: NDArray[np.uint64],
        row_shape: tuple[int, ...],
        options: dict[str, Any],
    ) -> NDArray[Any]:
        if keys.size <= (most := self._items_per_request(8 + 4 * math.prod(row_shape))):
            request = Pull(**self._address(), keys=keys, **options)
            return await self._pull(shard, request, (keys.size, *row_shape))
        answers = [
            await self._read(shard, keys[start : start + most], row_shape, options)
            for start in range(0, keys.size, most)
        ]
        answers = list(map(as_values, answers)) if row_shape else answers  # some may be halves
        return await by_size(sum(each.nbytes for each in answers), np.concatenate, answers)

    async def _send(
        self, kind: type[RowWrite], keys: ArrayLike, values: ArrayLike, **options: Any
    ) -> None:
        keys, values = as_keys(keys), as_values(values)
        # All of it is checked before any of it is sent.
        work = partial(self._writes, keys, values, kind, **options)
        wholes = await by_size(values.nbytes + _KEY_WORK_BYTES * keys.size, work)
        await self._write({shard: self._cut(whole) for shard, whole in wholes.items()})

    def _cut(self, write: RowWrite) -> list[RowWrite]:
        chunks = self._chunks(range(len(write.values)), 20 + 4 * write.values.shape[1])
        return [write] if len(chunks) == 1 else [_part_of(write, chunk) for chunk in chunks]

    def _writes(
        self,
        keys: NDArray[np.uint64],
        values: NDArray[np.float32],
        kind: type[RowWrite] = Push,
        counts: NDArray[np.float32] | None = None,
        **options: Any,
    ) -> dict[int, RowWrite]:
        """Each shard's whole share of a write."""
        dim = self.spec.dim
        require_shape(values, (*keys.shape, dim), self.name)
        rows, fields = values.reshape(-1, dim), self._address() | options
        if kind is Set:
            require_finite(rows)  # also in rows that a later one replaces
        routing, writes = self._connection.router.split(keys.reshape(-1)), {}
        rows = routing.combine(rows, add=kind is Push)
        counts = None if counts is None else routing.combine_counts(counts)
        for shard, run in routing.runs.items():
            if counts is not None:
                fields["counts"] = counts[run]
            writes[shard] = kind(keys=routing.keys[run], values=rows[run], **fields)
        return writes


class DenseTable(_Table[DenseSpec]):
    """One array, read and written whole."""

    _kind = DenseSpec

    async def pull(self) -> NDArray[np.float32]:
        """The weights, in the spec's shape."""
        out = buffers.empty((self.spec.size,), np.float32)

        async def fetch(shard: int, chunks: list[slice]) -> None:
            for chunk in chunks:
                request = Pull(**self._address(), start=chunk.start, stop=chunk.stop)
                values = await self._pull(shard, request, out[chunk].shape)
                await by_size(values.nbytes, np.copyto, out[chunk], values)

        await read_all({shard: fetch(shard, chunks) for shard, chunks in self._ranges().items()})
        return out.reshape(self.spec.shape)

    async def push(self, grads: ArrayLike, *, lr: float | None = None) -> None:
        """Apply a gradient once. `lr` holds for this push alone."""
        await self._send(Push, grads, lr=lr)

    async def set(self, weights: ArrayLike) -> None:
        """Overwrite the weights and keep optimizer state."""
        await self._send(Set, weights)

    def _ranges(self) -> dict[int, list[slice]]:
        size, shards = self.spec.size, len(self._connection.cluster.peers)
        return {
            shard: self._chunks(held, 4, unit=DENSE_BLOCK)
            for shard in range(shards)
            if (held := dense_range(size, Place(shard, shards)))
        }

    async def _send(self, kind: type[RowWrite], values: ArrayLike, **options: Any) -> None:
        values = as_values(values)
        require_shape(values, self.spec.shape, self.name)
        flat, fields = values.reshape(-1), self._address() | options
        await by_size(flat.nbytes, require_finite, flat)
        requests = {
            shard: [kind(start=chunk.start, values=flat[chunk], **fields) for chunk in chunks]
            for shard, chunks in self._ranges().items()
        }
        await self._write(requests)

    def _writes(self, values: NDArray[np.float32], **options: Any) -> dict[int, RowWrite]:
        """Each shard's whole share of a push."""
        flat = values.reshape(-1)
        require_finite(flat)
        return {
            shard: Push(values=flat[chunks[0].start : chunks[-1].stop], **self._address() | options)
            for shard, chunks in self._ranges().items()
        }


def _part_of(write: RowWrite, rows: slice) -> RowWrite:
    arrays = {name: each[rows] for name, each in write if isinstance(each, np.ndarray)}
    return write.model_copy(update=arrays)
