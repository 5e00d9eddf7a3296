"""`RowCache`, which trains the hot rows of leased tables in the trainer's memory.

Three kinds of thread meet here. The training thread reads and updates rows. Another may reserve
the rows of later batches. The client's event loop fetches, writes back and answers recalls. No
thread waits for the loop while it holds a lock that the loop takes.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from shardwell.cache.arena import RowArena
from shardwell.cache.fetching import Fetcher, ReadRows
from shardwell.cache.stats import CacheStats
from shardwell.cache.updates import CachedPush, RowUpdate
from shardwell.cache.write_back import WriteBack
from shardwell.protocol import full_rows
from shardwell.protocol.bundles import Floats
from shardwell.protocol.errors import ClusterError, InvalidInputError, ShardwellError
from shardwell.protocol.layout import DENSE_BLOCK
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.plans import PLANNED_TABLES_MAX, Plan
from shardwell.protocol.specs import DenseSpec, SparseSpec, Spec
from shardwell.runtime.cache import BoundedCache
from shardwell.runtime.jit import Ints, Keys
from shardwell.runtime.sizes import parse_size
from shardwell.tables.lease import TableLease
from shardwell.tables.planner import Planner
from shardwell.tables.routing import Routing
from shardwell.transport.http import HttpLink

_SIZE_BYTES_MAX = 64 << 30
BATCHES_AHEAD_MAX = 16
_PART_BYTES_MIN, _PART_BYTES_MAX = 1 << 20, 4 << 20  # of one fetch or write
# A fetch and a write each have two copies and a routing, in pooled buffers of several sizes.
_PARTS_IN_BUFFERS = 12
_NO_OFFSETS = np.empty(0, np.int64)


class ClientLoop(Protocol):
    """The client's event loop, as other threads reach it."""

    def start(self, coroutine: Coroutine[Any, Any, None]) -> Future[None]: ...


def checked_size(size: int | str, planner: Planner) -> int:
    """Return a cache's size in bytes, or raise if this client cannot have such a cache."""
    try:
        size_bytes = parse_size(str(size))
    except ValueError:
        size_bytes = 0
    if not 0 < size_bytes <= _SIZE_BYTES_MAX:
        raise InvalidInputError(
            f"cache must be bytes or a size such as '2Gi', up to 64Gi, not {size!r}"
        )
    link = planner.connection.cluster.peers[0].link
    if isinstance(link, HttpLink) and link.transfer != "float32":
        raise InvalidInputError("a cache keeps exact rows, so it needs transfer='float32'")
    return size_bytes


@dataclass(slots=True)
class _Selection:
    """What is derived from a list of the cache's tables."""

    numbers: NDArray[np.int64]
    specs: list[SparseSpec]
    hides: NDArray[np.int64] | None  # by table, whether a key with no stored row reads as zeros
    update: RowUpdate | None = None
    optimizers: Sequence[Optimizer] = ()  # the lease's, when `update` was made


class Reservation:
    """The keys of one lookup or step, and where their rows are. Table `n` has the next `sizes[n]`.

    Its rows are pinned until the first update after they were read, or until it is freed. If it is
    used after that, or after the cache was emptied, they are found again.
    """

    def __init__(self, plan: Plan, sizes: Ints, keys: Keys) -> None:
        self.plan = plan
        self.sizes = sizes
        self.keys = keys
        self.offsets = _NO_OFFSETS
        self.misses = 0
        self.fetch_number = 0  # it has its rows once the fetcher has loaded this batch
        self.stamp = 0
        self.pins: set[int] = set()  # those of the arena that `offsets` refer to

    @staticmethod
    def of(routing: Routing) -> "Reservation":
        """Return one for a routing's keys. It takes them by table, and not by shard."""
        keys = routing.keys[routing.places[: routing.keys.size]]
        return Reservation(routing.plan, routing.sizes.sum(0), keys)

    def __del__(self) -> None:
        self.pins.discard(self.stamp)

    def is_in(self, arena: RowArena) -> bool:
        return self.pins is arena.pins and self.stamp in self.pins


class RowCache:
    """Rows of the tables `names`, in at most `size_bytes`, for as long as one lease lasts.

    The tables must be open, and `full_rows` must support them. A reservation's plan may list any of
    them, in any order, and each entry's keys must be distinct.
    """

    def __init__(
        self,
        thread: ClientLoop,
        planner: Planner,
        names: Sequence[str],
        size_bytes: int,
        stats: CacheStats,
        job: str | None = None,
    ) -> None:
        self._thread = thread
        self._numbers = {name: number for number, name in enumerate(names)}
        self._specs = [_as_sparse(planner.connection.opened_table(name).spec) for name in names]
        self._row_words = np.array([full_rows.width(spec) for spec in self._specs], np.int64)
        self._size_bytes = size_bytes
        # A part is about a 64th of the cache, and a power of two, as pooled buffers are.
        part_bytes = 2 ** size_bytes.bit_length() // 128
        self._part_bytes = min(max(part_bytes, _PART_BYTES_MIN), _PART_BYTES_MAX)
        self._arena_bytes = size_bytes - min(_PARTS_IN_BUFFERS * self._part_bytes, size_bytes // 5)
        self._stats = stats
        self._selections = BoundedCache[Plan, _Selection](PLANNED_TABLES_MAX)
        self._reserving = threading.Lock()
        self._updating = threading.Lock()  # the loop holds it to keep the rows as of one step
        self._emptying = asyncio.Lock()
        self._read_stamps: set[int] = set()
        self._admitted_rows = 0  # since room was last made
        self._batch_bytes = size_bytes  # what the last batch ahead took
        self._has_reported_end = False
        self.lease = TableLease(planner, names, self._write_everything, job=job)
        self._fetcher = self._new_fetcher()
        self._write_back = self._new_write_back()
        self._wait_for(self.lease.acquire())
        self._writing = thread.start(self._write_back.run())

    @property
    def steps(self) -> int:
        return self._write_back.steps

    @property
    def has_unwritten_steps(self) -> bool:
        return self._write_back.written_steps < self._write_back.steps

    @property
    def batches_ahead(self) -> int:
        """How many batches like the last can be reserved early, and leave room for eviction."""
        return min(max(1, self._arena_bytes // self._batch_bytes - 2), BATCHES_AHEAD_MAX)

    def usage(self) -> tuple[int, int]:
        """Return how many rows it holds, and the bytes that they take."""
        return self._fetcher.arena.row_count, self._fetcher.arena.used_bytes

    def fits(self, reservation: Reservation) -> bool:
        arena = self._fetcher.arena
        return reservation.is_in(arena) or self._bytes_of(reservation) <= arena.size_bytes

    def prefetch(self, reservation: Reservation) -> None:
        """Find slots for a later batch if there is room, and have its misses fetched meanwhile."""
        self._batch_bytes = max(1, self._bytes_of(reservation))
        with self._reserving:
            if not self.fits(reservation) or not self._reserve_after_writes(reservation):
                return
            fetcher = self._fetcher
            # Several batches share a request, which still leaves most of their lead for the reply.
            if fetcher.queued - max(fetcher.loaded, fetcher.requested) > self.batches_ahead // 3:
                fetcher.requested = fetcher.queued
                self._thread.start(fetcher.load_through(fetcher.queued))

    def is_ready(self, reservation: Reservation) -> bool:
        """Reserve slots without waiting. Return whether `read` and an update would not wait either.

        The client's loop may then call those itself, until it next yields.
        """
        if self._updating.locked() or self._write_back.is_behind or not self.fits(reservation):
            return False
        with self._reserving:
            return self._reserve(reservation) and self._fetcher.loaded >= reservation.fetch_number

    def read(self, reservation: Reservation) -> tuple[Floats, NDArray[np.int64]]:
        """Return flat memory, and where each key's weights start in it, until the next update."""
        with self._reporting():
            arena, selection = self._resolve(reservation), self._selection(reservation.plan)
        self._read_stamps.add(reservation.stamp)
        self._read_stamps &= arena.pins
        self._stats.misses += reservation.misses
        self._stats.hits += reservation.keys.size - reservation.misses
        offsets, reservation.misses = reservation.offsets, 0
        if (hides := selection.hides) is not None:
            offsets = arena.hide_unstored(selection.numbers, reservation.sizes, hides, offsets)
        return arena.values, offsets

    def prepare_update(self, reservation: Reservation, push: CachedPush) -> Callable[[], None]:
        """Check a step, and return the function that applies it, or raises and changes nothing.

        The push has the reservation's keys, and its plan lists each table only once.
        """
        selection = self._selection(reservation.plan)
        self._require_fit(reservation)
        with self._reporting():
            self.lease.check()
        push = self._update_of(selection).prepare(push)

        def try_to_update(arena: RowArena) -> bool:
            with self._updating, arena.rows_lock:
                if not reservation.is_in(self._fetcher.arena):  # a recall has just emptied it
                    return False
                self._write_back.steps += 1
                arena.mark_dirty(reservation.offsets)
                self._update_of(selection).apply(push, arena, reservation.offsets)
            self._finish_update(arena, reservation)
            return True

        def update() -> None:
            with self._reporting():
                if self._write_back.is_behind:
                    self._wait_for_writes(self._write_back.catch_up())
                self._update(reservation, try_to_update)

        return update

    def flush(self) -> None:
        """Return once the shards have every step so far."""
        if self.has_unwritten_steps:
            with self._reporting():
                self._wait_for_writes(self._write_back.flush())

    def settle(self) -> None:
        """Flush, unless the lease has ended and the caller has been told of that."""
        if not self._has_reported_end:
            self.flush()

    def close(self) -> None:
        """Settle, and give up the lease and the memory."""
        try:
            self.settle()
        finally:
            self._writing.cancel()
            self._wait_for(self.lease.release())
            self._replace_arena()

    def _update(self, reservation: Reservation, try_to_update: Callable[[RowArena], bool]) -> None:
        """Apply a step. If a recall takes its rows away first, fetch them again."""
        while not try_to_update(self._resolve(reservation)):
            pass

    def _new_fetcher(self) -> Fetcher:
        arena = RowArena(self._row_words, self._arena_bytes)
        return Fetcher(arena, self._new_reader(), self._part_bytes, self._stats)

    def _new_reader(self) -> ReadRows:
        return self.lease.read

    def _new_write_back(self) -> WriteBack:
        return WriteBack(self._fetcher.arena, self.lease.write, self._part_bytes, self._stats)

    def _replace_arena(self) -> None:
        """Forget every row. Whoever is reading the old arena's memory can still finish."""
        self._fetcher = self._new_fetcher()
        self._write_back.arena = self._fetcher.arena

    async def _write_everything(self, forget: bool) -> None:
        """Write back every row as of one step, and perhaps empty the cache."""
        async with self._emptying:
            with self._updating:
                await self._write_back.flush()
                if forget:
                    self._replace_arena()

    def _resolve(self, reservation: Reservation) -> RowArena:
        """Return the arena in which the reservation has all its rows, waiting for them if need be.

        If other pins, or slots of other sizes, leave no room for them, the cache starts afresh.
        """
        while True:
            self.lease.check()
            fetcher = self._fetcher
            if not reservation.is_in(fetcher.arena):
                self._require_fit(reservation)
                with self._reserving:
                    while not (
                        reservation.is_in(self._fetcher.arena)
                        or self._reserve_after_writes(reservation)
                    ):
                        self._wait_for(self._write_everything(True))
            elif fetcher.loaded < reservation.fetch_number:
                self._wait_for(fetcher.load_through(reservation.fetch_number))
            else:
                return fetcher.arena

    def _reserve_after_writes(self, reservation: Reservation) -> bool:
        """Reserve slots, writing back any dirty rows in the way. Return whether it could."""
        reservation.misses = 0
        for make_room in (self._write_back.make_room, self._write_back.flush):
            if self._reserve(reservation):
                return True
            self._load_queued()
            self._wait_for_writes(make_room())
        if not (is_reserved := self._reserve(reservation)):
            self._load_queued()
        return is_reserved

    def _load_queued(self) -> None:
        """Load the slots of a reservation that failed, which could otherwise never be evicted."""
        self._wait_for(self._fetcher.load_through(self._fetcher.queued))

    def _reserve(self, reservation: Reservation) -> bool:
        fetcher, numbers = self._fetcher, self._selection(reservation.plan).numbers
        placement = fetcher.arena.reserve(numbers, reservation.sizes, reservation.keys)
        if placement.admitted.size:
            fetcher.add(placement.admitted)
            reservation.misses = min(
                reservation.misses + placement.admitted.size, reservation.keys.size
            )
            self._admitted_rows += placement.admitted.size
        if placement.offsets is None:
            fetcher.arena.pins.discard(placement.stamp)
            return False
        reservation.offsets, reservation.stamp = placement.offsets, placement.stamp
        reservation.fetch_number = fetcher.queued if placement.is_loading else 0
        reservation.pins = fetcher.arena.pins
        return True

    def _finish_update(self, arena: RowArena, reservation: Reservation) -> None:
        """Unpin the step's rows. In a full cache, have cold rows written before they must go."""
        arena.pins.difference_update((reservation.stamp,), self._read_stamps)
        self._read_stamps.clear()
        if self._admitted_rows > arena.row_count // 8:
            self._admitted_rows = 0
            if 4 * arena.used_bytes > 3 * arena.size_bytes:
                self._thread.start(self._write_back.make_room_soon())

    def _selection(self, plan: Plan) -> _Selection:
        if (selection := self._selections.get(plan)) is None:
            numbers = [self._numbers[name] for name in plan.order]
            specs = [self._specs[number] for number in numbers]
            for table, spec in zip(plan.tables, specs, strict=True):
                if table.width != spec.dim:
                    raise ClusterError(
                        f"table {spec.name!r} is now {spec.layout}", "table_replaced"
                    )
            hides = [
                table.missing == "zeros" or spec.admission is not None
                for table, spec in zip(plan.tables, specs, strict=True)
            ]
            selection = _Selection(
                np.array(numbers, np.int64),
                specs,
                np.array(hides, np.int64) if any(hides) else None,
            )
            self._selections.put(plan, selection, len(numbers))
        return selection

    def _update_of(self, selection: _Selection) -> RowUpdate:
        optimizers = self.lease.optimizers
        if selection.update is None or selection.optimizers is not optimizers:
            chosen = [optimizers[number] for number in selection.numbers]
            selection.update, selection.optimizers = RowUpdate(selection.specs, chosen), optimizers
        return selection.update

    def _bytes_of(self, reservation: Reservation) -> int:
        numbers = self._selection(reservation.plan).numbers
        return int(reservation.sizes @ self._fetcher.arena.row_bytes[numbers])

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Mark a block whose errors reach the user, unlike those of work in the background."""
        try:
            yield
        except ShardwellError:
            self._has_reported_end = self.lease.error is not None
            raise

    def _require_fit(self, reservation: Reservation) -> None:
        if not self.fits(reservation):
            needed = (
                self._bytes_of(reservation) * self._size_bytes // self._fetcher.arena.size_bytes
            )
            raise InvalidInputError(
                f"the cache of {self._size_bytes:,} bytes is too small for one step, whose "
                f"{reservation.keys.size:,} distinct keys take about {needed:,} bytes with their "
                "optimizer state. Give cache= several times that",
                "too_large",
            )

    def _wait_for_writes(self, work: Coroutine[Any, Any, None]) -> None:
        """Wait for a write-back. A rank that does not write overrides this, to ask for one."""
        self._wait_for(work)

    def _wait_for(self, work: Coroutine[Any, Any, None]) -> None:
        self._thread.start(work).result()


def _as_sparse(spec: Spec) -> SparseSpec:
    """Describe a dense table as the sparse one whose rows are its blocks."""
    if isinstance(spec, DenseSpec):
        return SparseSpec(spec.name, DENSE_BLOCK, spec.optimizer)
    assert isinstance(spec, SparseSpec), "no other kind has full rows"
    return spec
