"""Handles to tables: what a training loop calls."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Generic, Literal, TypedDict, TypeVar, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwell.catalog import table_digest
from shardwell.connection import Connection
from shardwell.network.cluster import read_all, write_all
from shardwell.protocol.arrays import as_keys, as_values, require_finite, require_shape
from shardwell.protocol.errors import (
    ClusterError,
    InvalidInputError,
    PartialWriteError,
    ShardwellError,
)
from shardwell.protocol.limits import KEYS_PER_REQUEST_MAX
from shardwell.protocol.placement import DENSE_BLOCK, Place, dense_range
from shardwell.protocol.replies import TableStats
from shardwell.protocol.requests import Configure, Pull, Push, RowWrite, Set
from shardwell.protocol.specs import DenseSpec, SparseSpec
from shardwell.routing import Share
from shardwell.runtime import buffers
from shardwell.runtime.threads import by_size

S = TypeVar("S", SparseSpec, DenseSpec)

_KEY_WORK_BYTES = 32  # routing a key costs about as much as copying this much


class Settings(TypedDict, total=False):
    lr: float
    weight_decay: float
    clip_value: float | None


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
        """Change `lr`, `weight_decay` or `clip_value` for every client's later pushes."""
        await self._connection.coordinate(Configure(**self._address(), **settings))

    def _address(self) -> dict[str, Any]:
        return {"table": self.name, "generation": self._connection.generation(self.name)}

    def _chunks(self, whole: range, item_bytes: int, unit: int = 1) -> list[slice]:
        """Cut one shard's items into requests of whole units."""
        units = self._connection.request_bytes_max // (item_bytes * unit)
        step = unit * min(max(1, units), KEYS_PER_REQUEST_MAX)
        return [slice(start, min(start + step, whole.stop)) for start in whole[::step]]

    async def _pull(self, shard: int, request: Pull, shape: tuple[int, ...]) -> NDArray[Any]:
        peer = self._connection.cluster.peers[shard]
        with self._connection.watching(self.name):
            values = (await peer.call(request)).values
        if values.shape != shape:  # kernels will trust it
            raise ClusterError(
                f"it answered with shape {values.shape}, not {shape}", None, shard, peer.link.url
            )
        return values

    async def _write(self, shard: int, requests: Sequence[RowWrite]) -> None:
        for done, request in enumerate(requests):
            try:
                with self._connection.watching(self.name):
                    await self._connection.cluster.peers[shard].call(request)
            except ShardwellError as error:
                if not done:
                    raise
                detail = f"{error}, after {done} of its {len(requests)} requests were applied"
                raise PartialWriteError(detail, None, shard, error.url) from error


class SparseTable(_Table[SparseSpec]):
    """Rows by 64-bit key. Keys are integers of any shape."""

    _kind = SparseSpec

    async def pull(
        self, keys: ArrayLike, *, missing: Literal["initial", "zeros"] = "initial"
    ) -> NDArray[np.float32]:
        """Rows of shape `keys.shape + (dim,)`. An unseen key is answered without being stored."""
        if missing not in ("initial", "zeros"):
            raise InvalidInputError(f"missing must be 'initial' or 'zeros', not {missing!r}")
        keys, dim = as_keys(keys), self.spec.dim
        out = buffers.empty((keys.size, dim), np.float32)

        async def fetch(shard: int, share: Share) -> None:
            rows = as_values(await self._read(shard, share, (dim,), missing=missing))
            await by_size(share.positions.size * 4 * dim, share.spread, rows, out)

        shares = await self._split(keys)
        await read_all({shard: fetch(shard, share) for shard, share in shares.items()})
        return out.reshape(*keys.shape, dim)

    async def contains(self, keys: ArrayLike) -> NDArray[np.bool_]:
        """Which keys have a stored row."""
        keys = as_keys(keys)
        shares = await self._split(keys)
        answers = await read_all(
            {shard: self._read(shard, each, (), select="exists") for shard, each in shares.items()}
        )
        out = np.empty(keys.size, np.bool_)
        for shard, share in shares.items():
            out[share.positions] = answers[shard][share.inverse]
        return out.reshape(keys.shape)

    async def push(self, keys: ArrayLike, grads: ArrayLike, *, lr: float | None = None) -> None:
        """Apply gradients once. A repeated key's are summed. `lr` holds for this push alone."""
        await self._send(Push, keys, grads, lr=lr)

    async def set(self, keys: ArrayLike, rows: ArrayLike) -> None:
        """Overwrite weights and keep optimizer state. A repeated key's last row wins."""
        await self._send(Set, keys, rows)

    async def _split(self, keys: NDArray[np.uint64]) -> dict[int, Share]:
        return await by_size(
            keys.size * _KEY_WORK_BYTES, self._connection.router.split, keys.reshape(-1)
        )

    async def _read(
        self, shard: int, share: Share, row_shape: tuple[int, ...], **options: Any
    ) -> NDArray[Any]:
        answers = []
        for chunk in self._chunks(range(share.keys.size), 8 + 4 * self.spec.dim):
            keys = share.keys[chunk]
            request = Pull(**self._address(), keys=keys, **options)
            answers.append(await self._pull(shard, request, (keys.size, *row_shape)))
        if len(answers) == 1:
            return answers[0]
        return await by_size(sum(each.nbytes for each in answers), np.concatenate, answers)

    async def _send(
        self, kind: type[RowWrite], keys: ArrayLike, values: ArrayLike, **options: Any
    ) -> None:
        keys, values = as_keys(keys), as_values(values)
        # All of it is checked before any of it is sent.
        work = partial(self._writes, keys, values, kind, **options)
        requests = {
            shard: [
                whole.model_copy(update={"keys": own[chunk], "values": whole.values[chunk]})
                for chunk in self._chunks(range(own.size), 8 + 4 * self.spec.dim)
            ]
            for shard, whole in (await by_size(values.nbytes + keys.nbytes, work)).items()
            if (own := whole.keys) is not None
        }
        await write_all({shard: self._write(shard, each) for shard, each in requests.items()})

    def _writes(
        self,
        keys: NDArray[np.uint64],
        values: NDArray[np.float32],
        kind: type[RowWrite] = Push,
        **options: Any,
    ) -> dict[int, RowWrite]:
        """Each shard's whole share of a write."""
        require_shape(values, (*keys.shape, self.spec.dim), self.name)
        rows, fields = values.reshape(-1, self.spec.dim), self._address() | options
        if kind is Set:
            require_finite(rows)  # also in rows that a later one replaces
        return {
            shard: kind(keys=share.keys, values=share.combine(rows, add=kind is Push), **fields)
            for shard, share in self._connection.router.split(keys.reshape(-1)).items()
        }


class DenseTable(_Table[DenseSpec]):
    """One array, read and written whole."""

    _kind = DenseSpec

    async def pull(self) -> NDArray[np.float32]:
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
        await write_all({shard: self._write(shard, each) for shard, each in requests.items()})

    def _writes(self, values: NDArray[np.float32]) -> dict[int, RowWrite]:
        """Each shard's whole share of a push."""
        flat = values.reshape(-1)
        return {
            shard: Push(values=flat[chunks[0].start : chunks[-1].stop], **self._address())
            for shard, chunks in self._ranges().items()
        }
