"""Shard 0's part in a resize, which is an intent whose trial has several rounds."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from shardwell.network.fan_out import read_all
from shardwell.network.http import check_url
from shardwell.protocol import resize_requests as requests
from shardwell.protocol.errors import ConflictError
from shardwell.protocol.layout import Layout
from shardwell.protocol.shard_requests import AddPart, DescribeShard
from shardwell_server.cluster.intents import LAYOUT, Intent, Intents, Outcome, stored
from shardwell_server.cluster.orders import Orders
from shardwell_server.resizing import checks
from shardwell_server.shard.shard import Shard

_LOOK_EVERY_S = 0.2


class Resizer:
    """`url_of` gives a shard's URL by its number, if the flags say it."""

    def __init__(
        self, shard: Shard, orders: Orders, intents: Intents, url_of: Callable[[int], str] | None
    ) -> None:
        self.on_need: Callable[[int], None] = lambda shards: None  # for a launcher, to run as many
        self._shard = shard
        self._orders = orders
        self._intents = intents
        self._url_of = url_of
        self._cancelled: asyncio.Event | None = None  # while one is asked for and can be cancelled
        self._is_asked_for = False
        self._refusal: str | None = None  # the launcher's

    def begin(self) -> None:
        """Before it waits for its turn."""
        if self._is_asked_for:
            raise checks.refused("another resize is under way")
        self._is_asked_for, self._cancelled = True, asyncio.Event()

    def end(self) -> None:
        self._is_asked_for, self._cancelled = False, None
        self.tell_launcher()

    def tell_launcher(self) -> None:
        if not self._is_asked_for:
            involved = [each.peers for each in self._intents.pending if each.peers]
            self.on_need(max(map(len, [self._shard.place.layout.peers, *involved])))

    def give_up(self, cause: str) -> None:
        """From any thread: the launcher cannot start a shard, so it is no use to wait for that."""
        self._refusal = cause

    def cancel(self) -> None:
        if self._cancelled is None:
            raise ConflictError("no resize is under way, or it has committed", "resize_refused")
        self._cancelled.set()

    async def resize(self, request: requests.Resize, token: str) -> dict[str, Any]:
        layout, target = self._shard.place.layout, self._target_of(request)
        checks.require_same_start(layout, target)
        reply = {"peers": list(target.peers)}
        if target.peers == layout.peers:
            return reply
        everyone = max(layout.peers, target.peers, key=len)
        self._refusal = None
        self.on_need(len(everyone))
        spares = self._orders.cluster.peers_at(everyone)[layout.count :]
        describing = read_all({n: peer.call(DescribeShard()) for n, peer in enumerate(spares)})
        # Shards that are given by URL need not be the launcher's.
        waiting = describing if request.peers else self._unless_refused(describing)
        joining = list((await self._unless_cancelled([waiting]))[0].values())
        catalog = await self._orders.survey(joining=joining)
        checks.require_ready(catalog, joining, target)
        changes = {"resize": token, "stage": "copying", "target": target.peers}
        rows = {name: target.share_of(table.rows) for name, table in catalog.tables.items()}
        plan = requests.PlanResize(
            token, self._shard.placement.changed(changes), self._tables(rows)
        )
        rate = request.rows_per_second and max(1, layout.share_of(int(request.rows_per_second)))
        intent = Intent(
            id=token,
            subjects=[LAYOUT],
            trial=stored(requests.ConfirmResize(token)),
            last=stored(requests.EndResize(token, True)),
            undo=stored(requests.EndResize(token, False)),
            resumes=False,
            outcome=Outcome(reply),
            peers=list(everyone),
        )
        return await self._intents.carry_out(intent, lambda: self._prepare(plan, rate, everyone))

    async def _prepare(
        self, plan: requests.PlanResize, rate: float | None, urls: Sequence[str]
    ) -> None:
        """All of the trial but its last round."""
        orders, resize = self._orders, plan.resize
        await orders.to_all(plan, urls[:1])  # the others go by what shard 0 says of a resize
        await orders.to_all(plan, urls)
        copy = await orders.in_term(requests.CopyRows(resize, rate))
        await self._unless_cancelled([peer.call(copy) for peer in orders.cluster.peers_at(urls)])
        self._cancelled = None
        steps: dict[str, int] = {}
        for reply in await orders.to_all(requests.HoldSteps(resize), urls):
            steps |= {group: max(step, steps.get(group, 0)) for group, step in reply.steps.items()}
        if steps:
            await orders.to_all(requests.HoldSteps(resize, steps), orders.cluster.layout.peers)
        await orders.to_all(requests.FenceRows(resize), urls)

    async def _unless_refused(self, call: Awaitable[Any]) -> Any:
        task = asyncio.ensure_future(call)
        try:
            while not (await asyncio.wait([task], timeout=_LOOK_EVERY_S))[0]:
                if self._refusal is not None:
                    raise checks.refused(self._refusal)
            return task.result()
        finally:
            task.cancel()

    async def _unless_cancelled(self, calls: list[Any]) -> list[Any]:
        """It ends with the first that fails."""
        assert self._cancelled is not None
        tasks = list(map(asyncio.ensure_future, calls))
        together, cancelled = asyncio.gather(*tasks), asyncio.ensure_future(self._cancelled.wait())
        try:
            either: list[asyncio.Future[Any]] = [together, cancelled]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if self._cancelled.is_set():
                raise ConflictError(
                    "the resize was cancelled, and nothing changed", "resize_failed"
                )
            return together.result()
        finally:
            for task in (*tasks, cancelled):
                task.cancel()
            await asyncio.gather(together, *tasks, cancelled, return_exceptions=True)

    def _target_of(self, request: requests.Resize) -> Layout:
        layout = self._shard.place.layout
        if layout.peers == ("local",):
            raise checks.refused("a local shard has no peers")
        if request.peers is not None:
            return Layout(layout.epoch + 1, tuple(map(check_url, request.peers)))
        assert request.shards is not None
        more = range(layout.count, request.shards)
        if more and self._url_of is None:
            raise checks.refused("--peers has no {shard}, so give the URLs of all shards")
        urls = [self._url_of(shard) for shard in more] if self._url_of else []
        return Layout(layout.epoch + 1, (*layout.peers[: request.shards], *urls))

    def _tables(self, rows: dict[str, int]) -> list[AddPart]:
        return [
            AddPart(
                spec=table.spec,
                generation=table.generation,
                optimizer=table.optimizer,
                salt=table.salt,
                expected_rows=0 if table.spec.count_columns else rows[name],
            )
            for name, table in self._shard.tables.items()
        ]
