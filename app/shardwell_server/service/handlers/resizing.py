"""Passes the steps of a resize to this shard's participant."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from shardwell.protocol import replies, resize_requests
from shardwell.protocol.requests import Request
from shardwell_server.resizing.participant import ResizeParticipant
from shardwell_server.service.context import RequestContext
from shardwell_server.service.dispatch import HandlerTable

ResizeStep = Callable[[Any], Awaitable[object]]


class ResizeHandlers:
    def __init__(self, participant: ResizeParticipant) -> None:
        self._steps: dict[type[Request[Any]], ResizeStep] = {
            resize_requests.PlanResize: participant.plan,
            resize_requests.CopyRows: participant.copy,
            resize_requests.HoldSteps: participant.hold_steps,
            resize_requests.FenceRows: participant.fence,
            resize_requests.ConfirmResize: participant.confirm,
            resize_requests.EndResize: participant.end,
            resize_requests.CleanResize: participant.clean,
            resize_requests.TakeLayout: participant.adopt_layout,
            resize_requests.MoveRows: participant.receive_rows,
            resize_requests.MoveMemos: participant.receive_metadata,
            resize_requests.MoveMessage: participant.receive_message,
        }

    def register(self, handlers: HandlerTable) -> None:
        for kind, step in self._steps.items():
            handlers.add(partial(_run_step, step), kind)


async def _run_step(step: ResizeStep, request: object, _: RequestContext) -> object:
    return await step(request) or replies.Done()
