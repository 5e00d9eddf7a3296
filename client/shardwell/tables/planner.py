"""Carries rows between a caller and the shards: it routes, cuts, sends, retries and assembles.

It is the only way there, for one table or many, and for handles, communicators and PyTorch alike.
A shard's share is retried at that shard, which alone knows if it was applied. Once the shard says
that it never will be, because the cluster was resized, the share is routed anew.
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

from shardwell.cluster.connection import Connection
from shardwell.cluster.versions import common_version
from shardwell.network.fan_out import FanOut, read_all, write_error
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
from shardwell.protocol.errors import MOVED, ClusterError, PartialWriteError, ShardwellError
from shardwell.protocol.layout import Layout
from shardwell.protocol.limits import FRAME_BYTES_MAX, KEYS_PER_REQUEST_MAX
from shardwell.protocol.plans import Plan, PlannedTable
from shardwell.protocol.replies import Removed
from shardwell.protocol.requests import Delete, Request, Write
from shardwell.runtime import buffers
from shardwell.runtime.recent import KEYS_MIN, RecentBatches
from shardwell.runtime.threads import by_size
from shardwell.tables.inputs import Given, Keys, Wanted
from shardwell.tables.outgoing import Outgoing, merge, tables_in
from shardwell.tables.routing import Routing, flat_runs, route, runs_of

Fetch = Callable[[Routing], Awaitable[Floats]]
Versions = set[str | None]
Queues = dict[int, list[Request[Any]]]

KEY_WORK_BYTES = 64  # routing a key costs about as much as copying this much
_SWITCH_POLL_S = 0.05
_SWITCH_STAY_S = 0.25
_HERE_BYTES_MAX = 2 << 20  # beyond this, one shard's answer should not wait for another's
_HERE_SHARE_OF_TIMEOUT = 0.1
_NO_ROWS = np.empty(0, np.float32)


# The version that pulls ask for. A call from another thread takes its context along.
held_version = ContextVar[str | None]("held_version", default=None)


class Planner:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._cluster = connection.cluster
        self.version: str | None = None  # on a read-only cluster, the id of the last answer's
        self._stays_until = 0.0  # at that version, so that few pulls of a switch are sent twice
        self._recent = RecentBatches[Routing]()

    def route(self, plan: Plan, keys: Sequence[Keys]) -> Routing:
        """From each table's flat keys."""
        sizes = [each.size for each in keys]
        if len(keys) == 1:
            return self.route_flat(plan, sizes, keys[0])
        joined = np.concatenate(keys, out=buffers.flat(sum(sizes), np.uint64))
        return self.route_flat(plan, sizes, joined)

    def route_flat(self, plan: Plan, sizes: list[int], keys: Keys) -> Routing:
        """A push usually has the keys of a recent pull, whose routing it then reuses."""
        if keys.size < KEYS_MIN:
            return self.route_anew(plan, sizes, keys)
        name = self._recent.name(keys, (plan, self._cluster.layout.epoch, sizes))
        if (routing := self._recent.get(name)) is None:
            self._recent.put(name, routing := self.route_anew(plan, sizes, keys))
        return routing

    def route_anew(self, plan: Plan, sizes: list[int], keys: Keys) -> Routing:
        return route(plan, np.array(sizes, np.int64), keys, self._cluster.layout)

    def is_current(self, routing: Routing) -> bool:
        """Whether a push can go as it was routed: to distinct tables that are as they were."""
        plan = routing.plan
        is_same = self.connection.plan(plan.order).addresses == plan.addresses
        return (
            is_same
            and len(plan.names) == len(plan.order)
            and routing.layout is self._cluster.layout
        )

    def outgoing(self, plan: Plan, given: Sequence[Given], *, add: bool = True) -> Outgoing:
        """A checked copy of each table's rows: gradients to `add` up, or weights to set."""
        keys, values, counts, rates = zip(*given, strict=True)
        routing = self.route(plan, keys)
        outgoing = Outgoing(routing, *routing.combine(runs_of(values), add=add))
        outgoing.require_finite()
        if not outgoing.is_checked:  # as in a row that a later one replaces
            for table, rows in zip(plan.tables, values, strict=True):
                require_finite(rows, table.table)
        if any(each is not None for each in counts):
            filled = [
                np.broadcast_to(ONE_SHOW, (own.size, COUNT_COLUMNS)) if each is None else each
                for own, each in zip(keys, counts, strict=True)
            ]
            outgoing.counts = routing.combine_counts(np.concatenate(filled))
        if not all(map(math.isnan, rates)):
            outgoing.rates = np.array(rates)
        return outgoing

    async def prepared(self, plan: Plan, given: Sequence[Given], *, add: bool = True) -> Outgoing:
        """As `outgoing`, off the event loop if it is large."""
        work_bytes = sum([each.values.nbytes + KEY_WORK_BYTES * each.keys.size for each in given])
        return await by_size(work_bytes, lambda: self.outgoing(plan, given, add=add))

    def merged(self, pushes: Sequence[Outgoing]) -> Outgoing | None:
        """Several pushes as one, to the tables that now have their names. The last rate holds."""
        if len(pushes) == 1 and self.is_current(pushes[0].routing):
            return pushes[0]
        if not (bundles := [bundle for each in pushes for _, bundle, _ in each.bundles()]):
            return None
        plan, layout = self.connection.plan(tables_in(bundles)), self._cluster.layout
        merged = merge(bundles, plan, layout, first_rate=False)
        merged.require_finite()
        return merged

    async def pull(self, plan: Plan, wanted: Sequence[Wanted], fetch: Fetch) -> list[Floats]:
        """Each table's rows, in the caller's order and shape. `fetch` gets the distinct ones."""
        keys = [each.keys for each in wanted]
        items = sum(map(len, keys))
        routing = await by_size(KEY_WORK_BYTES * items, self.route, plan, keys)
        rows = await fetch(routing)
        work_bytes = rows.nbytes * items // (routing.keys.size or 1)
        return await by_size(work_bytes, _assemble, routing, rows, wanted)

    async def fetch(
        self, routing: Routing, on_version: Callable[[str | None], None] | None = None
    ) -> Floats:
        """The flat rows of a routing's keys. From a read-only cluster, they are of one version."""
        rows = buffers.flat(routing.words, np.float32)
        held = held_version.get()
        if held is None and time.monotonic() < self._stays_until:
            versions = await self._fetch_as_one(routing, rows)
        elif len(versions := await self._fetch_at(held, routing, rows)) > 1:
            versions = await self._fetch_as_one(routing, rows)
            self._stays_until = time.monotonic() + _SWITCH_STAY_S
        version = versions.pop() if versions else self.version
        self.version = version
        if on_version is not None:
            on_version(version)
        return rows

    async def _fetch_at(self, version: str | None, routing: Routing, rows: Floats) -> Versions:
        queues, pulls = Queues(), list[PullBundle]()
        for shard, bundle, words in routing.bundles():
            pulls += (own := self._pulls(bundle, rows[words], version))
            queues[shard] = list(own)
        await self._deliver(routing.layout, queues)
        return {pull.version for pull in pulls}

    async def _fetch_as_one(self, routing: Routing, rows: Floats) -> Versions:
        """The shards are switching. Those that are ahead still hold the version before."""
        owners = [self._cluster.peers[shard] for shard, _, _ in routing.bundles()]
        deadline, guess = time.monotonic() + self._cluster.patience.deadline_s, self.version
        while owners:
            try:
                return await self._fetch_at(guess or await common_version(owners), routing, rows)
            except ClusterError as error:
                if error.code != "version_gone" or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0 if guess else _SWITCH_POLL_S)
            guess = None
        return set()

    def fetch_here(self, routing: Routing) -> Floats | None:
        """One blocking attempt at `fetch`, for a thread with no event loop. None if it fails."""
        cluster, rows, waits = self._cluster, buffers.flat(routing.words, np.float32), []
        peers, pulls = cluster.peers, list[PullBundle]()
        if routing.layout is not cluster.layout or rows.nbytes > _HERE_BYTES_MAX:
            return None
        asked = (
            held_version.get() or (time.monotonic() < self._stays_until and self.version) or None
        )
        try:
            for shard, bundle, words in routing.bundles():
                peer, request = peers[shard], PullBundle(bundle, rows[words], asked)
                pulls.append(request)
                if bundle.nbytes > self.connection.request_bytes_max:
                    return None
                timeout_s = peer.first_timeout_s * _HERE_SHARE_OF_TIMEOUT
                if (wait := peer.link.pull_here(request, timeout_s)) is None:
                    return None
                waits.append(wait)
            if not all(wait() for wait in waits) or len({pull.version for pull in pulls}) != 1:
                return None
        except OSError:
            return None
        self.version = pulls[0].version
        return rows

    async def fetch_in_order(self, plan: Plan, sizes: NDArray[np.int64], keys: Keys) -> Floats:
        """Flat rows, one for each of the flat keys."""
        out = buffers.flat(int(sizes @ plan.widths), np.float32)
        work_bytes = KEY_WORK_BYTES * keys.size
        routing = await by_size(work_bytes, self.route_flat, plan, sizes.tolist(), keys)
        rows = await self.fetch(routing)
        await by_size(out.nbytes, routing.spread, rows, flat_runs(out, sizes, plan.widths))
        return out

    async def push(self, outgoing: Outgoing, then: Routing | None = None) -> Floats:
        """With `then`, it returns those keys' flat rows as they are after the push."""
        queues: Queues = {}
        for shard, bundle, _ in outgoing.bundles():
            queues[shard] = [PushBundle(piece) for piece in self.cut(bundle)]
        layout = outgoing.routing.layout
        if then is None:
            await self._deliver(layout, queues)
            return _NO_ROWS
        rows = buffers.flat(then.words, np.float32)
        for shard, bundle, words in then.bundles():
            queue = queues.setdefault(shard, [])
            if queue and isinstance(last := queue[-1], PushBundle) and self._fit(last, bundle):
                last.then_pull, last.into = bundle, rows[words]
            else:
                queue += self._pulls(bundle, rows[words])
        # If either was routed before a resize, both are routed anew.
        await self._deliver(then.layout if layout is self._cluster.layout else layout, queues)
        return rows

    async def set(self, outgoing: Outgoing) -> None:
        queues: Queues = {}
        for shard, bundle, _ in outgoing.bundles():
            queues[shard] = [SetBundle(piece) for piece in self.cut(bundle)]
        await self._deliver(outgoing.routing.layout, queues)

    async def delete(self, name: str, keys: Keys) -> int:
        plan, queues = self.connection.plan((name,), "exists"), Queues()
        routing = await by_size(KEY_WORK_BYTES * keys.size, self.route, plan, [keys])
        generation = routing.layout.stamped(self.connection.generation(name))
        for shard, bundle, _ in routing.bundles():
            queues[shard] = [
                Delete(name, piece.keys, generation=generation) for piece in self.cut(bundle)
            ]
        return sum(reply.rows for reply in await self._deliver(routing.layout, queues))

    def cut(self, bundle: Bundle) -> list[Bundle]:
        """Into as few pieces as the limits on a request allow."""
        bytes_max = self.connection.request_bytes_max
        if bundle.nbytes > bytes_max // 2 or bundle.keys.size > KEYS_PER_REQUEST_MAX:
            bytes_max = min(bytes_max, FRAME_BYTES_MAX - overhead_bytes(bundle.plan))
            return list(bundle.cut(KEYS_PER_REQUEST_MAX, bytes_max))
        return [bundle]

    def _pulls(self, bundle: Bundle, into: Floats, version: str | None = None) -> list[PullBundle]:
        pulls = []
        for piece in self.cut(bundle):
            pulls.append(PullBundle(piece, into[: piece.words], version))
            into = into[piece.words :]
        return pulls

    def _fit(self, push: PushBundle, pull: Bundle) -> bool:
        """Whether one request can carry both."""
        sent = push.bundle.nbytes + KEY_BYTES * pull.keys.size
        overhead = overhead_bytes(push.bundle.plan) + overhead_bytes(pull.plan)
        bytes_max = min(self.connection.request_bytes_max, FRAME_BYTES_MAX - overhead)
        keys = push.bundle.keys.size + pull.keys.size
        return max(sent, pull.nbytes) <= bytes_max and keys <= KEYS_PER_REQUEST_MAX

    async def _deliver(self, layout: Layout, queues: Queues) -> list[Any]:
        """The replies, in no order. `layout` is what the requests were routed by."""
        if layout is not self._cluster.layout:
            return await self._route_anew(layout, queues, has_written=False)
        firsts = {shard: queue[0] for shard, queue in queues.items() if isinstance(queue[0], Write)}
        fan_out = FanOut(queues)
        if not (failed := await fan_out.run(self._cluster.peers)):
            return fan_out.replies
        for shard in [shard for shard, error in failed.items() if error.code == "pull_moved"]:
            pushed = queues[shard][0]
            assert isinstance(pushed, PushBundle) and pushed.then_pull is not None
            queues[shard][0] = PullBundle(pushed.then_pull, pushed.into)
            del failed[shard]
        has_written = any(not queues[n] or queues[n][0] is not own for n, own in firsts.items())
        if not (faults := {n: error for n, error in failed.items() if error.code not in MOVED}):
            return fan_out.replies + await self._route_anew(layout, queues, has_written=has_written)
        for error in faults.values():
            self.connection.note(error)
        applied, failed = [n for n in firsts if n not in failed], faults | failed
        raise PartialWriteError.of(applied, failed) if has_written else write_error([], failed)

    async def _route_anew(self, stale: Layout, queues: Queues, *, has_written: bool) -> list[Any]:
        """What is left in the queues after a resize: all of their writes, and then their pulls."""
        left = [request for queue in queues.values() for request in queue]
        writes = [each for each in left if isinstance(each, Write)]
        try:
            await self._cluster.relocate(stale)
            replies = await self._write_again(writes) if writes else []
            has_written |= bool(writes)
            await read_all(dict(enumerate(map(self._pull_again, left))))
        except ShardwellError as error:
            if has_written or isinstance(error, PartialWriteError):
                raise _cut_off_by(error) from error
            raise
        return replies

    async def _write_again(self, writes: Sequence[Any]) -> list[Removed]:
        """They are the pieces of one write, so they are of one kind and have distinct keys."""
        first = writes[0]
        if isinstance(first, Delete):
            keys = np.concatenate([each.keys for each in writes])
            return [Removed(await self.delete(first.table, keys))]
        bundles, layout = [each.bundle for each in writes], self._cluster.layout
        merging = partial(merge, bundles, first.bundle.plan, layout, first_rate=True)
        again = await by_size(2 * sum(each.nbytes for each in bundles), merging)
        await (self.set(again) if isinstance(first, SetBundle) else self.push(again))
        return []

    async def _pull_again(self, request: Request[Any]) -> None:
        if isinstance(request, PullBundle | PushBundle) and request.into is not None:
            pull = request.bundle if isinstance(request, PullBundle) else request.then_pull
            assert pull is not None
            request.into[:] = await self.fetch_in_order(pull.plan, pull.sizes, pull.keys)


def _cut_off_by(cause: ShardwellError) -> PartialWriteError:
    """Its shares were those of two layouts, so it names no shard as having all of its part."""
    detail = f"a part of the write was applied across a resize, and then: {cause}"
    error = PartialWriteError(detail, None, cause.shard, cause.url)
    error.failed = (
        cause.failed if isinstance(cause, PartialWriteError) else {cause.shard or 0: cause}
    )
    return error


def _assemble(routing: Routing, rows: Floats, wanted: Sequence[Wanted]) -> list[Floats]:
    tables = routing.plan.tables
    if len(tables) > 1:
        words = [each.keys.size * table.width for each, table in zip(wanted, tables, strict=True)]
        out, ends = buffers.flat(sum(words), np.float32), accumulate(words)
        matrices = [
            out[end - count : end].reshape(-1, table.width)
            for end, count, table in zip(ends, words, tables, strict=True)
        ]
    elif tables[0].blocks:  # which are in order already
        return [_shaped(rows, wanted[0], tables[0])]
    else:
        matrices = [buffers.empty((wanted[0].keys.size, tables[0].width), np.float32)]
    routing.spread(rows, runs_of(matrices))
    return list(map(_shaped, matrices, wanted, tables))


def _shaped(rows: Floats, wanted: Wanted, table: PlannedTable) -> Floats:
    if table.blocks:
        return rows.reshape(-1)[: math.prod(wanted.shape)].reshape(wanted.shape)
    return rows.reshape(*wanted.shape, table.width)
