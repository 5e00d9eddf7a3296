"""Passes the requests of a group's members to the group registry."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from shardwell.protocol import group_requests
from shardwell.protocol.bundles import StepBundle
from shardwell_server.groups.registry import GroupRegistry
from shardwell_server.service.context import RequestContext
from shardwell_server.service.dispatch import ExecutionMode, HandlerTable

_IDEMPOTENT_REQUESTS = (
    group_requests.Join,
    group_requests.Heartbeat,
    group_requests.Leave,
    group_requests.Meet,
    group_requests.Receive,
    group_requests.Step,
    group_requests.StopStepping,
)


class GroupHandlers:
    def __init__(self, groups: GroupRegistry) -> None:
        self._groups = groups

    def register(self, handlers: HandlerTable) -> None:
        handlers.add(self._member_request, *_IDEMPOTENT_REQUESTS)
        handlers.add(self._step_piece, StepBundle)
        handlers.add(self._send, group_requests.Send, mode=ExecutionMode.AWAITED)

    def _member_request(
        self, request: group_requests.MemberRequest[Any], _: RequestContext
    ) -> Awaitable[object]:
        return self._groups.handle(request)

    def _step_piece(self, request: StepBundle, _: RequestContext) -> Awaitable[object]:
        return self._groups.handle(request.step, request)

    def _send(self, request: group_requests.Send, _: RequestContext) -> Awaitable[object]:
        # An awaited write starts without a task, but the mailbox's `asyncio.timeout` needs one.
        return asyncio.create_task(self._groups.handle(request))
