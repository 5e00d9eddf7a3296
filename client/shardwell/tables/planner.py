"""Executes pulls, pushes, sets and deletes as a scatter-gather over the shards.

The planner deduplicates the keys, groups them by shard, splits each shard's bundle to fit the
request size limit, sends the requests, and puts the replies back in the caller's order. Table
handles, communicators and the PyTorch modules all go through it, for one table or many.

A failed request is retried on the same shard, which alone knows whether it was applied. Only when
that shard rejects it for good, because a resize has moved its keys, is it routed again.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwell.cluster.connection import ClusterConnection
from shardwell.cluster.versions import common_version
from shardwell.protocol.arrays import require_finite
from shardwell.protocol.bundle_frames import overhead_bytes
from shardwell.protocol.bundles import (
    COUNT_COLUMNS,
    KEY_BYTES,
    Bundle,
    Floats,
    PullBundle,
    PushBundle,
    SetBundle,
)
from shardwell.protocol.counts import ONE_SHOW
from shardwell.protocol.errors import (
    RELOCATED_CODES,
    ClusterError,
    PartialWriteError,
    ShardwellError,
)
from shardwell.protocol.layout import ShardLayout
from shardwell.protocol.limits import FRAME_BYTES_MAX, KEYS_PER_REQUEST_MAX
from shardwell.protocol.plans import Plan, PlannedTable
from shardwell.protocol.replies import RowCountReply
from shardwell.protocol.requests import Delete, Request, Write
from shardwell.runtime import buffers
from shardwell.runtime.recent import KEYS_MIN, RecentBatches
from shardwell.runtime.threads import run_by_size
from shardwell.tables.inputs import Keys, PullInput, PushInput
from shardwell.tables.routed_push import RoutedPush, merge, tables_in
from shardwell.tables.routing import Routing, flat_runs, route, runs_of
from shardwell.transport.fan_out import FanOut, gather_replies
from shardwell.transport.link import NetworkLink
from shardwell.transport.peer import Peer

Fetch = Callable[[Routing], Awaitable[Floats]]  # returns the flat rows of the distinct keys
Versions = set[str | None]
VersionedRead = Callable[[str | None], Awaitable[Versions]]  # returns the versions that it read
Queues = dict[int, list[Request[Any]]]  # by shard

KEY_WORK_BYTES = 64  # routing one key takes about as long as copying this many bytes
# These two apply while the shards of a read-only cluster are switching to a new version.
_SWITCH_POLL_S = 0.05
_VERSION_PIN_S = 0.25
# A blocking pull reads the shards' replies one after another, which is slow for large ones.
_BLOCKING_BYTES_MAX = 2 << 20
_BLOCKING_TIMEOUT_FRACTION = 0.1  # of a normal attempt's timeout, since a normal one may follow
_NO_ROWS = np.empty(0, np.float32)

# The default for the `version` of `Planner.fetch`, for callers that cannot pass an argument, such
# as the forward pass of a served model. Blocking calls carry it to the event loop's thread.
pinned_version = ContextVar[str | None]("pinned_version", default=None)


class Planner:
    def __init__(self, connection: ClusterConnection) -> None:
        self.connection = connection
        self._cluster = connection.cluster
        self.version: str | None = None  # the version id of the last pull from a read-only cluster
        # Until this time pulls ask for `self.version`. During a version switch, that avoids
        # fetching every batch twice because its first replies were of mixed versions.
        self._pinned_until = 0.0
        self._recent_routings = RecentBatches[Routing]()

    def route(self, plan: Plan, keys: Sequence[Keys]) -> Routing:
        """Route one flat array of keys for each table of the plan."""
        sizes = [table_keys.size for table_keys in keys]
        if len(keys) == 1:
            return self._route_cached(plan, sizes, keys[0])
        joined = np.concatenate(keys, out=buffers.flat(sum(sizes), np.uint64))
        return self._route_cached(plan, sizes, joined)

    def _route_cached(self, plan: Plan, sizes: list[int], keys: Keys) -> Routing:
        """Route concatenated keys, with a cache: a push usually repeats a recent pull's keys."""
        if keys.size < KEYS_MIN:
            return self.route_uncached(plan, sizes, keys)
        cache_key = self._recent_routings.cache_key(keys, (plan, self._cluster.layout.epoch, sizes))
        if (routing := self._recent_routings.get(cache_key)) is None:
            self._recent_routings.put(cache_key, routing := self.route_uncached(plan, sizes, keys))
        return routing

    def route_uncached(self, plan: Plan, sizes: list[int], keys: Keys) -> Routing:
        """Route concatenated keys without the cache. Table `n` has the next `sizes[n]` of them."""
        return route(plan, np.array(sizes, np.int64), keys, self._cluster.layout)

    def is_current(self, routing: Routing) -> bool:
        """Return whether a push can be sent as it was routed.

        It cannot after a resize, after one of its tables was replaced, or if it has a table twice.
        """
        plan = routing.plan
        has_same_tables = self.connection.plan(plan.order).addresses == plan.addresses
        return (
            has_same_tables
            and len(plan.names) == len(plan.order)
            and routing.layout is self._cluster.layout
        )

    def route_write(
        self, plan: Plan, given: Sequence[PushInput], *, add: bool = True
    ) -> RoutedPush:
        """Validate, route and copy the rows of a write, given for each table of the plan.

        With `add`, the rows of a repeated key are summed, as gradients. Otherwise the last wins.
        """
        keys, values, counts, rates = zip(*given, strict=True)
        routing = self.route(plan, keys)
        routed_push = RoutedPush(routing, *routing.combine(runs_of(values), add=add))
        routed_push.require_finite()
        if not routed_push.is_checked:  # the bad value is in a row that a later one overwrote
            for table, rows in zip(plan.tables, values, strict=True):
                require_finite(rows, table.table)
        if any(table_counts is not None for table_counts in counts):
            filled = [
                np.broadcast_to(ONE_SHOW, (table_keys.size, COUNT_COLUMNS))
                if table_counts is None
                else table_counts
                for table_keys, table_counts in zip(keys, counts, strict=True)
            ]
            routed_push.counts = routing.combine_counts(np.concatenate(filled))
        if not all(map(math.isnan, rates)):
            routed_push.rates = np.array(rates)
        return routed_push

    async def prepare_write(
        self, plan: Plan, given: Sequence[PushInput], *, add: bool = True
    ) -> RoutedPush:
        """Call `route_write`, in a thread if the write is large."""
        work_bytes = sum([rows.values.nbytes + KEY_WORK_BYTES * rows.keys.size for rows in given])
        return await run_by_size(work_bytes, lambda: self.route_write(plan, given, add=add))

    def merge_pushes(self, pushes: Sequence[RoutedPush]) -> RoutedPush | None:
        """Sum pushes into one for the current tables and layout. Return None if they are empty.

        Each table takes the learning rate of the last push that has keys for it.
        """
        if len(pushes) == 1 and self.is_current(pushes[0].routing):
            return pushes[0]
        if not (bundles := [bundle for push in pushes for _, bundle, _ in push.bundles()]):
            return None
        plan, layout = self.connection.plan(tables_in(bundles)), self._cluster.layout
        merged = merge(bundles, plan, layout, first_rate=False)
        merged.require_finite()
        return merged

    async def pull(self, plan: Plan, wanted: Sequence[PullInput], fetch: Fetch) -> list[Floats]:
        """Return each table's rows in the caller's order and shape, reading them with `fetch`."""
        keys = [table_input.keys for table_input in wanted]
        items = sum(map(len, keys))
        routing = await run_by_size(KEY_WORK_BYTES * items, self.route, plan, keys)
        rows = await fetch(routing)
        work_bytes = rows.nbytes * items // (routing.keys.size or 1)
        return await run_by_size(work_bytes, _assemble, routing, rows, wanted)

    async def fetch(
        self,
        routing: Routing,
        on_version: Callable[[str | None], None] | None = None,
        *,
        version: str | None = None,
    ) -> Floats:
        """Return the flat rows of a routing's distinct keys.

        A read-only cluster answers from a single version: the one whose id is `version`, or by
        default the newest that all its shards hold. `on_version` is called with the id used.
        """
        rows = buffers.flat(routing.words, np.float32)
        version = await self.read_one_version(
            partial(self._fetch_version, routing, rows),
            lambda: [self._cluster.peers[shard] for shard, _, _ in routing.bundles()],
            version,
        )
        if on_version is not None:
            on_version(version)
        return rows

    async def read_one_version(
        self, read: VersionedRead, get_peers: Callable[[], Sequence[Peer]], version: str | None
    ) -> str | None:
        """Repeat a read until all its replies are from one version, and return that version's id.

        `get_peers` returns the shards that it reads. Those of a training cluster have no versions.
        """
        version = version or pinned_version.get()
        if version is None and time.monotonic() < self._pinned_until:
            versions = await self._read_common_version(read, get_peers())
        elif len(versions := await read(version)) > 1:
            versions = await self._read_common_version(read, get_peers())
            self._pinned_until = time.monotonic() + _VERSION_PIN_S
        if versions:
            self.version = versions.pop()
        return self.version

    async def _fetch_version(self, routing: Routing, rows: Floats, version: str | None) -> Versions:
        """Fill `rows`, and return the versions that the shards answered from."""
        queues: Queues = {}
        pulls: list[PullBundle] = []
        for shard, bundle, words in routing.bundles():
            shard_pulls = self._pull_requests(bundle, rows[words], version)
            pulls += shard_pulls
            queues[shard] = list(shard_pulls)
        await self._send(routing.layout, queues)
        return {pull.version for pull in pulls}

    async def _read_common_version(self, read: VersionedRead, owners: Sequence[Peer]) -> Versions:
        """Read from one version, while the shards are switching to a new one.

        Shards that have switched still hold the previous version, so that is tried first.
        """
        deadline, candidate = time.monotonic() + self._cluster.retry_policy.deadline_s, self.version
        while owners:
            try:
                return await read(candidate or await common_version(owners))
            except ClusterError as error:
                if error.code != "version_gone" or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0 if candidate else _SWITCH_POLL_S)
            candidate = None
        return set()

    def try_fetch_blocking(self, routing: Routing) -> Floats | None:
        """Try once to `fetch` on the calling thread, which blocks; see `transport.blocking`.

        Return None if that fails for any reason. The caller must then use `fetch`.
        """
        cluster, rows, waits = self._cluster, buffers.flat(routing.words, np.float32), []
        peers = cluster.peers
        pulls: list[PullBundle] = []
        if routing.layout is not cluster.layout or rows.nbytes > _BLOCKING_BYTES_MAX:
            return None
        pinned = self.version if time.monotonic() < self._pinned_until else None
        version = pinned_version.get() or pinned
        try:
            for shard, bundle, words in routing.bundles():
                peer, request = peers[shard], PullBundle(bundle, rows[words], version)
                pulls.append(request)
                link, bytes_max = peer.link, self.connection.request_bytes_max
                if bundle.nbytes > bytes_max or not isinstance(link, NetworkLink):
                    return None
                timeout_s = peer.first_timeout_s * _BLOCKING_TIMEOUT_FRACTION
                if (wait := link.start_blocking_pull(request, timeout_s)) is None:
                    return None
                waits.append(wait)
            for wait, pull in zip(waits, pulls, strict=True):
                if not wait() or pull.version != pulls[0].version:
                    return None
        except OSError:
            return None
        if pulls:
            self.version = pulls[0].version
        return rows

    async def fetch_in_order(self, plan: Plan, sizes: NDArray[np.int64], keys: Keys) -> Floats:
        """Return flat rows for concatenated keys, in the order of the keys and with any repeats."""
        out = buffers.flat(int(sizes @ plan.widths), np.float32)
        work_bytes = KEY_WORK_BYTES * keys.size
        routing = await run_by_size(work_bytes, self._route_cached, plan, sizes.tolist(), keys)
        rows = await self.fetch(routing)
        await run_by_size(
            out.nbytes, routing.scatter_rows, rows, flat_runs(out, sizes, plan.widths)
        )
        return out

    async def push(self, routed_push: RoutedPush, then: Routing | None = None) -> Floats:
        """Apply a push. With `then`, also return those keys' flat rows as of after the push."""
        queues: Queues = {}
        for shard, bundle, _ in routed_push.bundles():
            queues[shard] = [PushBundle(piece) for piece in self.split_bundle(bundle)]
        layout = routed_push.routing.layout
        if then is None:
            await self._send(layout, queues)
            return _NO_ROWS
        rows = buffers.flat(then.words, np.float32)
        for shard, bundle, words in then.bundles():
            queue = queues.setdefault(shard, [])
            if (
                queue
                and isinstance(last := queue[-1], PushBundle)
                and self._fit_one_request(last, bundle)
            ):
                last.then_pull, last.into = bundle, rows[words]
            else:
                queue += self._pull_requests(bundle, rows[words])
        # If either the push or the pull was routed before a resize, both are routed again.
        await self._send(then.layout if layout is self._cluster.layout else layout, queues)
        return rows

    async def set(self, routed_push: RoutedPush) -> None:
        queues: Queues = {}
        for shard, bundle, _ in routed_push.bundles():
            queues[shard] = [SetBundle(piece) for piece in self.split_bundle(bundle)]
        await self._send(routed_push.routing.layout, queues)

    async def delete(self, name: str, keys: Keys) -> int:
        """Delete keys from a table, and return how many of them existed."""
        plan, queues = self.connection.plan((name,), "exists"), Queues()
        routing = await run_by_size(KEY_WORK_BYTES * keys.size, self.route, plan, [keys])
        generation = routing.layout.with_epoch(self.connection.generation(name))
        for shard, bundle, _ in routing.bundles():
            queues[shard] = [
                Delete(name, piece.keys, generation=generation)
                for piece in self.split_bundle(bundle)
            ]
        return sum(reply.rows for reply in await self._send(routing.layout, queues))

    def split_bundle(self, bundle: Bundle) -> list[Bundle]:
        """Split a bundle into as few pieces as the limits on a request allow."""
        bytes_max = self.connection.request_bytes_max
        if bundle.nbytes > bytes_max // 2 or bundle.keys.size > KEYS_PER_REQUEST_MAX:
            bytes_max = min(bytes_max, FRAME_BYTES_MAX - overhead_bytes(bundle.plan))
            return list(bundle.split(KEYS_PER_REQUEST_MAX, bytes_max))
        return [bundle]

    def _pull_requests(
        self, bundle: Bundle, into: Floats, version: str | None = None
    ) -> list[PullBundle]:
        if len(pieces := self.split_bundle(bundle)) == 1:
            return [PullBundle(bundle, into, version)]
        pulls = []
        for piece in pieces:
            pulls.append(PullBundle(piece, into[: piece.words], version))
            into = into[piece.words :]
        return pulls

    def _fit_one_request(self, push: PushBundle, pull: Bundle) -> bool:
        """Return whether a push and a pull fit in one request."""
        sent = push.bundle.nbytes + KEY_BYTES * pull.keys.size
        overhead = overhead_bytes(push.bundle.plan) + overhead_bytes(pull.plan)
        bytes_max = min(self.connection.request_bytes_max, FRAME_BYTES_MAX - overhead)
        keys = push.bundle.keys.size + pull.keys.size
        return max(sent, pull.nbytes) <= bytes_max and keys <= KEYS_PER_REQUEST_MAX

    async def _send(self, layout: ShardLayout, queues: Queues) -> list[Any]:
        """Send requests that were routed by `layout`, and return the replies in no order.

        Requests that a resize has made stale are routed again. If the call fails after any write
        was applied, the error is a `PartialWriteError`.
        """
        if layout is not self._cluster.layout:
            return await self._reroute(layout, queues, has_written=False)
        first_writes = {
            shard: queue[0] for shard, queue in queues.items() if isinstance(queue[0], Write)
        }
        fan_out = FanOut(queues)
        if not (failed := await fan_out.run(self._cluster.peers)):
            return fan_out.replies
        # "pull_moved" means that a push was applied, but the pull that it carried must be repeated.
        for shard in [shard for shard, error in failed.items() if error.code == "pull_moved"]:
            pushed = queues[shard][0]
            assert isinstance(pushed, PushBundle) and pushed.then_pull is not None
            queues[shard][0] = PullBundle(pushed.then_pull, pushed.into)
            del failed[shard]
        has_written = any(
            not queues[shard] or queues[shard][0] is not write
            for shard, write in first_writes.items()
        )
        if not (
            fatal := {n: error for n, error in failed.items() if error.code not in RELOCATED_CODES}
        ):
            return fan_out.replies + await self._reroute(layout, queues, has_written=has_written)
        for error in fatal.values():
            self.connection.record_lost_table(error)
        applied, failed = [n for n in first_writes if n not in failed], fatal | failed
        if has_written:
            raise PartialWriteError.of(applied, failed)
        if any(isinstance(error, PartialWriteError) for error in failed.values()):
            raise PartialWriteError.of([], failed)
        raise next(iter(failed.values()))

    async def _reroute(self, stale: ShardLayout, queues: Queues, *, has_written: bool) -> list[Any]:
        """Resend what remains in the queues under the new layout: writes first, then pulls."""
        remaining = [request for queue in queues.values() for request in queue]
        writes = [request for request in remaining if isinstance(request, Write)]
        try:
            await self._cluster.wait_for_new_layout(stale)
            replies = await self._reroute_writes(writes) if writes else []
            has_written |= bool(writes)
            await gather_replies(dict(enumerate(map(self._reroute_pull, remaining))))
        except ShardwellError as error:
            if has_written or isinstance(error, PartialWriteError):
                raise _partial_write_across_resize(error) from error
            raise
        return replies

    async def _reroute_writes(self, writes: Sequence[Any]) -> list[RowCountReply]:
        """Route again the pieces of one write, which are of one kind and have distinct keys."""
        first = writes[0]
        if isinstance(first, Delete):
            keys = np.concatenate([write.keys for write in writes])
            return [RowCountReply(await self.delete(first.table, keys))]
        bundles, layout = [write.bundle for write in writes], self._cluster.layout
        merging = partial(merge, bundles, first.bundle.plan, layout, first_rate=True)
        rerouted = await run_by_size(2 * sum(bundle.nbytes for bundle in bundles), merging)
        await (self.set(rerouted) if isinstance(first, SetBundle) else self.push(rerouted))
        return []

    async def _reroute_pull(self, request: Request[Any]) -> None:
        if isinstance(request, PullBundle | PushBundle) and request.into is not None:
            pull = request.bundle if isinstance(request, PullBundle) else request.then_pull
            assert pull is not None
            request.into[:] = await self.fetch_in_order(pull.plan, pull.sizes, pull.keys)


def _partial_write_across_resize(cause: ShardwellError) -> PartialWriteError:
    """Return the error for a write that failed after part of it was applied before a resize.

    The write spans two layouts, so the error's `applied` cannot list any shard as complete.
    """
    detail = f"part of the write was applied during a resize, but the rest failed: {cause}"
    error = PartialWriteError(detail, None, cause.shard, cause.url)
    error.failed = (
        cause.failed if isinstance(cause, PartialWriteError) else {cause.shard or 0: cause}
    )
    return error


def _assemble(routing: Routing, rows: Floats, wanted: Sequence[PullInput]) -> list[Floats]:
    """Expand the distinct keys' rows into one array per table, in the caller's order and shape."""
    tables = routing.plan.tables
    if len(tables) > 1:
        words = [asked.keys.size * table.width for asked, table in zip(wanted, tables, strict=True)]
        out, ends = buffers.flat(sum(words), np.float32), accumulate(words)
        matrices = [
            out[end - count : end].reshape(-1, table.width)
            for end, count, table in zip(ends, words, tables, strict=True)
        ]
    elif tables[0].blocks:  # a dense table's blocks are already in order
        return [_reshape(rows, wanted[0], tables[0])]
    else:
        matrices = [buffers.empty((wanted[0].keys.size, tables[0].width), np.float32)]
    routing.scatter_rows(rows, runs_of(matrices))
    return list(map(_reshape, matrices, wanted, tables))


def _reshape(rows: Floats, wanted: PullInput, table: PlannedTable) -> Floats:
    if table.blocks:
        return rows.reshape(-1)[: math.prod(wanted.shape)].reshape(wanted.shape)
    return rows.reshape(*wanted.shape, table.width)
