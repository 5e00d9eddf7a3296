"""Which requests this process can take now, given its role and the stage of its life."""

from typing import Any

from shardwell.protocol.errors import ConflictError, UnavailableError
from shardwell.protocol.group_requests import Step
from shardwell.protocol.requests import Request
from shardwell.protocol.resize_requests import Resize
from shardwell.protocol.shard_requests import CompareMarks
from shardwell_server.replication.sender import ReplicationSender
from shardwell_server.service.dispatch import Handler

_INSTEAD_OF_A_RESIZE = (
    ", and cannot be resized. Start another with the shard count that you want: it reads the same "
    "checkpoints. Then send the clients there"
)


class Availability:
    """A shard starts, becomes ready and stops. `sender` is None unless it has two replicas."""

    def __init__(self, sender: ReplicationSender | None, *, is_read_only: bool) -> None:
        self.is_ready = False
        self._is_stopping = False
        self._sender = sender
        self._is_read_only = is_read_only

    def is_primary(self) -> bool:
        """Return whether this is the process that takes its shard's writes."""
        return self._sender is None or self._sender.is_primary

    def mark_ready(self) -> None:
        self.is_ready = True

    def mark_stopping(self) -> None:
        """Refuse writes of rows from now on, so that a final save misses none."""
        self._is_stopping = True

    def require_ready(self) -> None:
        if not self.is_ready:
            detail = "the shard is compiling its kernels, or reading its rows"
            raise UnavailableError(detail, "not_ready")

    def require(self, kind: type[Request[Any]], handler: Handler) -> None:
        """Raise unless this process can take a request of this class now."""
        # Shards that start together compare marks before either serves.
        if not self.is_ready and kind is not CompareMarks:
            self.require_ready()
        if self._sender is not None and not handler.runs_on_backup:
            self._sender.require_primary()
        if self._is_stopping and (handler.writes_rows or kind is Step):
            raise UnavailableError("the shard is stopping", "not_ready")
        if self._is_read_only and handler.writes:
            advice = _INSTEAD_OF_A_RESIZE if kind is Resize else ""
            raise ConflictError(
                f"this cluster only serves: it takes no writes{advice}", "read_only"
            )
