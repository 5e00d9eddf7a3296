"""Pulls and pushes of several tables, in one request per shard as far as they fit."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.network.cluster import read_all, settle, write_all
from shardwell.protocol.arrays import as_values
from shardwell.protocol.errors import PartialWriteError
from shardwell.protocol.layout import Place, dense_range
from shardwell.protocol.limits import KEYS_PER_REQUEST_MAX
from shardwell.protocol.requests import Pull, Pulls, Pushes, RowWrite, packed
from shardwell.runtime.threads import by_size
from shardwell.tables.gradients import Gradient
from shardwell.tables.routing import Routing

_TABLES_MAX = 128  # so that a frame's header can name them


class Wanted(NamedTuple):
    table: Any  # a SparseTable if there are keys, which are flat, else a DenseTable
    keys: NDArray[np.uint64] | None = None

    @property
    def arguments(self) -> tuple[NDArray[np.uint64], ...]:
        return () if self.keys is None else (self.keys,)


async def pull_all(wanted: Sequence[Wanted]) -> list[NDArray[np.float32]]:
    pulled = await read_all(
        {n: _trade((), wanted[some]) for n, some in enumerate(_bundles(wanted))}
    )
    return [rows for bundle in pulled.values() for rows in bundle]


async def push_all(gradients: Sequence[Gradient]) -> None:
    bundles = _bundles(gradients)
    done, failed = await settle({n: _trade(gradients[some], ()) for n, some in enumerate(bundles)})
    errors = sorted(failed.values(), key=lambda error: not isinstance(error, PartialWriteError))
    if errors and done:
        names = ", ".join(each.table.name for n in done for each in gradients[bundles[n]])
        detail = f"the push was applied to tables {names}, but not to all: {errors[0]}"
        raise PartialWriteError(detail, None, errors[0].shard, errors[0].url) from errors[0]
    if errors:
        raise errors[0]


async def push_then_pull(
    gradients: Sequence[Gradient], wanted: Sequence[Wanted]
) -> list[NDArray[np.float32]]:
    if len(_bundles([*gradients, *wanted])) == 1:
        return await _trade(gradients, wanted)
    await push_all(gradients)
    return await pull_all(wanted)


def _size_bytes(each: Wanted | Gradient) -> int:
    spec = each.table.spec
    return int(4 * spec.size if each.keys is None else each.keys.size * (20 + 4 * spec.dim))


def _bundles(items: Sequence[Wanted | Gradient]) -> list[slice]:
    bundles: list[slice] = []
    start = size_bytes = keys = 0
    for number, each in enumerate(items):
        connection, own_keys = each.table._connection, 0 if each.keys is None else each.keys.size
        shards = len(connection.cluster.peers)
        size_bytes, keys = size_bytes + _size_bytes(each), keys + own_keys
        # However the keys fall, no shard gets more than a frame can hold.
        is_full = size_bytes > min(shards, 3) * min(connection.request_bytes_max, 16 << 20)
        if number > start and (
            is_full or keys > KEYS_PER_REQUEST_MAX or number - start == _TABLES_MAX
        ):
            bundles.append(slice(start, number))
            start, size_bytes, keys = number, _size_bytes(each), own_keys
    return [*bundles, slice(start, None)] if items else []


async def _trade(
    gradients: Sequence[Gradient], wanted: Sequence[Wanted]
) -> list[NDArray[np.float32]]:
    items: list[Gradient | Wanted] = [*gradients, *wanted]
    if len(items) == 1 and wanted:  # which may need several requests
        return [await wanted[0].table.pull(*wanted[0].arguments)]
    if len(items) == 1:
        await gradients[0].push()
        return []
    connection, work_bytes = items[0].table._connection, sum(map(_size_bytes, items))
    peers, pushes = connection.cluster.peers, defaultdict[int, list[RowWrite]](list)
    # By shard: each pull, the number of what it is for, and the shape of its answer.
    asked = defaultdict[int, list[tuple[Pull, int, tuple[int, ...]]]](list)
    specs = [each.table.spec for each in wanted]  # the tables may be replaced meanwhile
    answer_bytes = sum(map(_size_bytes, wanted))
    routings: dict[int, Routing] = {}
    answers: list[dict[int, NDArray[Any]]] = [{} for _ in wanted]

    def route() -> None:
        for gradient in gradients:
            for shard, push in gradient.by_shard().items():
                pushes[shard].append(push)
        for number, (table, keys) in enumerate(wanted):
            if keys is None:
                for shard in range(len(peers)):
                    if held := dense_range(specs[number].size, Place(shard, len(peers))):
                        asked[shard].append((Pull(**table._address()), number, (len(held),)))
                continue
            routings[number] = routing = connection.router.split(keys)
            for shard, run in routing.runs.items():
                pull = Pull(**table._address(), keys=routing.keys[run])
                asked[shard].append((pull, number, (run.stop - run.start, specs[number].dim)))

    async def call(shard: int) -> None:
        pulls = [pull for pull, _, _ in asked[shard]]
        request = Pushes.of(pushes[shard], pulls) if shard in pushes else Pulls(*packed(pulls))
        arrays = (await connection.call(shard, request)).arrays
        for part, (_, number, shape) in enumerate(asked[shard]):
            answers[number][shard] = connection.shaped(shard, arrays.get(str(part)), shape)

    def assemble() -> list[NDArray[np.float32]]:
        return [
            routings[number].spread(parts, spec.dim)
            if number in routings
            else as_values(np.concatenate([parts[n] for n in sorted(parts)])).reshape(spec.shape)
            for number, (spec, parts) in enumerate(zip(specs, answers, strict=True))
        ]

    await by_size(work_bytes, route)
    calls = {shard: call(shard) for shard in sorted({*asked, *pushes})}
    await write_all(calls) if gradients else await read_all(calls)
    return await by_size(answer_bytes, assemble)
