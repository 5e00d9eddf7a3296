"""The table that maps each class of request to its handler, and to the rules for running that."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from shardwell.protocol import group_requests, requests, retrieval, shard_requests
from shardwell.protocol.bundles import PullBundle, StepBundle
from shardwell.protocol.errors import ShardwellError
from shardwell.protocol.requests import DataWrite, Request, Write
from shardwell.protocol.routes import READ, ROUTES, WRITE, Scope
from shardwell_server.service.turns import HandlerFunction, in_turns

_DEPEND_ON_LAYOUT = (
    DataWrite,
    PullBundle,
    StepBundle,
    requests.Scan,
    retrieval.SearchPart,
    retrieval.SamplePart,
    requests.Changes,
    requests.DescribeRows,
    shard_requests.DigestPart,
    group_requests.MemberRequest,
)
_ALLOWED_WHEN_READ_ONLY = (shard_requests.StopShard, requests.Purge, shard_requests.PurgePart)


class ExecutionMode(Enum):
    DIRECT = auto()  # idempotent, so every attempt runs the handler
    AWAITED = auto()  # deduplicated by write id, and answered when it ends
    POLLED = auto()  # deduplicated, and answered with `still_running` until it ends


@dataclass(frozen=True, slots=True)
class Handler:
    handle: HandlerFunction
    # Runs after every attempt at a deduplicated write, and its result is the answer. It is for
    # answers that are too large to keep in the deduplication table.
    follow_up: HandlerFunction | None
    mode: ExecutionMode
    scope: Scope
    writes: bool  # if so, a read-only shard refuses it
    writes_rows: bool
    runs_on_backup: bool
    depends_on_layout: bool  # if so, it waits while a resize switches to the new layout


class HandlerTable:
    def __init__(self) -> None:
        self._handlers: dict[type, Handler] = {}

    def add(
        self,
        handle: HandlerFunction,
        *kinds: type[Request[Any]],
        follow_up: HandlerFunction | None = None,
        mode: ExecutionMode | None = None,
        runs_on_backup: bool = False,
    ) -> None:
        """Register `handle` for these classes of request, and derive its rules from each class."""
        for kind in kinds:
            # Only the writes of rows that a transport has converted lack a route of their own.
            scope = ROUTES[kind].scope if kind in ROUTES else WRITE
            self._handlers[kind] = Handler(
                in_turns(kind, handle),
                follow_up,
                mode or _default_mode(kind),
                scope,
                writes=scope > READ and kind not in _ALLOWED_WHEN_READ_ONLY,
                writes_rows=issubclass(kind, DataWrite | StepBundle),
                runs_on_backup=runs_on_backup,
                depends_on_layout=issubclass(kind, _DEPEND_ON_LAYOUT),
            )

    def find(self, kind: type[Request[Any]]) -> Handler:
        try:
            return self._handlers[kind]
        except KeyError:
            raise ShardwellError(f"the shard has no handler for {kind.__name__}") from None


def _default_mode(kind: type[Request[Any]]) -> ExecutionMode:
    if issubclass(kind, DataWrite):
        return ExecutionMode.AWAITED
    return ExecutionMode.POLLED if issubclass(kind, Write) else ExecutionMode.DIRECT
