"""Validates the options of `connect`, and connects to the cluster with them."""

import os
from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import TypedDict

import httpx
from pydantic import ConfigDict, Field

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.half_precision import Precision
from shardwell.protocol.limits import FRAME_BYTES_MAX, FRAME_HEADER_BYTES_MAX
from shardwell.protocol.model import checked_namespace
from shardwell.runtime.threads import in_thread
from shardwell.transport.cluster import Cluster, discover_cluster
from shardwell.transport.connection_pool import DirectTransport
from shardwell.transport.credentials import tls_context_for_ca, token_source
from shardwell.transport.http import HttpClient
from shardwell.transport.peer import RetryPolicy, default_deadline_s


class ConnectOptions(TypedDict, total=False):
    """The keyword arguments of `connect` and `connect_sync`; docs/api.md has the defaults."""

    timeout_s: float
    deadline_s: float
    request_bytes_max: int
    transfer: Precision
    namespace: str | None
    token: str | None
    ca: str | os.PathLike[str] | None
    transport: httpx.AsyncBaseTransport | None
    checkpoints: str | os.PathLike[str] | None


class _ClientLimits(RetryPolicy):
    model_config = ConfigDict(title="connect")

    request_bytes_max: int = Field(
        default=16 << 20, ge=1, le=FRAME_BYTES_MAX - FRAME_HEADER_BYTES_MAX
    )
    transfer: Precision = "float32"


class Dialer:
    """Validates the options when it is constructed, and connects when `dial` is called."""

    def __init__(self, target: str | Sequence[str], options: ConnectOptions) -> None:
        if not isinstance(target, Sequence):
            raise InvalidInputError(f"the target must be a URL, a list or 'local', not {target!r}")
        options = options.copy()
        self._target = target
        self._token = options.pop("token", None)
        self._transport = options.pop("transport", None)
        self._checkpoints = options.pop("checkpoints", None)
        ca = options.pop("ca", None)
        namespace = options.pop("namespace", None)
        namespace = os.environ.get("SHARDWELL_NAMESPACE", "") if namespace is None else namespace
        self.namespace = checked_namespace(namespace)
        self.limits = _ClientLimits(deadline_s=default_deadline_s()).with_changes(options)
        if ca and self._transport:
            raise InvalidInputError("ca= is for the built-in transport: configure yours directly")
        self._ca = ca or os.environ.get("SHARDWELL_CA")
        if self._checkpoints is not None and target != "local":
            raise InvalidInputError(
                "checkpoints= is for 'local': shards use the store that they were started with"
            )

    async def dial(self) -> Cluster:
        if self._target == "local":
            # The shard is an entry point, because the client must not import the server.
            open_local = await in_thread(entry_points(group="shardwell.links")["local"].load)
            return Cluster([await open_local(self._checkpoints, self.namespace)], self.limits)
        token = token_source(self._token)
        transport = self._transport or DirectTransport(
            tls_context_for_ca(self._ca) if self._ca else None
        )
        http = HttpClient(transport, token, self.limits.transfer, self.namespace)
        try:
            return await discover_cluster(self._target, http, self.limits)
        except BaseException:
            await http.aclose()
            raise
