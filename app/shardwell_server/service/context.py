"""What the service knows about a request besides its body."""

from dataclasses import dataclass
from typing import NamedTuple

from shardwell.protocol.errors import AccessError
from shardwell.protocol.limits import FRAME_BYTES_MAX, JSON_BYTES_MAX
from shardwell.protocol.requests import WriteId
from shardwell.protocol.routes import Scope
from shardwell_server.service.in_flight import Claim


class BodyEncoding(NamedTuple):
    """The size limit of a request's body and of its answer, and the memory that they take."""

    bytes_max: int
    memory_per_byte: int


BINARY = BodyEncoding(FRAME_BYTES_MAX, 1)
JSON = BodyEncoding(JSON_BYTES_MAX, 16)  # the numbers also exist as Python objects and as text


@dataclass(slots=True)
class RequestContext:
    """The state of one request. A transport creates it, and releases its claim at the end."""

    # Set by the transport.
    claim: Claim  # in the lane that `Service.lane_of` gives
    scope: Scope | None = None  # with no scope, every request is forbidden
    namespace: str = ""
    write_id: WriteId | None = None
    version: str | None = None  # the id of the version to read, on a read-only shard
    encoding: BodyEncoding = BINARY

    # Set by the service.
    served_version: str | None = None  # the id of the version that the answer's rows are from

    def require_scope(self, needed: Scope) -> None:
        if self.scope is None or self.scope < needed:
            granted = (
                "the request has none"
                if self.scope is None
                else f"the token has {self.scope.name.lower()}"
            )
            raise AccessError(
                f"this needs the {needed.name.lower()} scope, and {granted}", "forbidden"
            )
