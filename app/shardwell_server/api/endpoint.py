"""A route of the table: it admits, decodes, calls the node and encodes."""

from typing import Any

from shardwell.protocol import bundles, requests
from shardwell.protocol.chunks import CHUNK_BYTES
from shardwell.protocol.errors import InvalidInputError, ShardwellError
from shardwell.protocol.group_requests import Step
from shardwell.protocol.limits import FRAME_BYTES_MAX, JSON_BYTES_MAX, KEYS_PER_REQUEST_MAX
from shardwell.protocol.model import Model, checkpoint_in
from shardwell.protocol.plans import planned
from shardwell.protocol.replies import LookedUp, Pulled, Rows
from shardwell.protocol.routes import ROUTES, TERM_HEADER, VERSION_HEADER
from shardwell.tables.planner import held_version
from shardwell_server.api import access, codec
from shardwell_server.api.call import Call, too_large
from shardwell_server.node import namespaces
from shardwell_server.node.node import Node
from shardwell_server.shard.version_1 import Asked

_SCRATCH_BYTES_PER_KEY = 64
_JSON_MEMORY = 16  # as Python objects or as text, per byte of the other form


class Endpoint:
    """A request's bytes count as in flight until its answer has left."""

    def __init__(self, node: Node, kind: type[requests.Request[Any]], params: dict[str, str]):
        self._node = node
        self._kind = kind
        self._params = params  # from the path
        self._route = ROUTES[kind]
        self._operation = kind.__name__.removesuffix("Bundle")
        self.has_bundles = self._operation != kind.__name__
        # Nothing on the way of these needs a task before it waits.
        self.starts_at_once = self.has_bundles and kind is not bundles.StepBundle

    async def serve(self, call: Call) -> None:
        node, route, memory = self._node, self._route, self._node.memory
        call.operation, call.is_routine = self._operation, route.is_routine
        if call.held < route.scope:
            raise access.forbidden(route.scope, call.held)
        if node.replica is not None and (term := node.replica.term) is not None:
            call.more_headers.append((TERM_HEADER, b"%d" % term))
        is_binary = self.has_bundles or (route.binary and codec.is_frame(call))
        limit, cost = (FRAME_BYTES_MAX, 1) if is_binary else (JSON_BYTES_MAX, _JSON_MEMORY)
        if (size := limit if call.size is None else call.size) > limit:
            raise too_large(limit)
        # A web page could otherwise reach a shard on its reader's loopback.
        if call.headers.get(b"sec-fetch-site") == b"cross-site" and call.method != "GET":
            raise InvalidInputError("requests from other web sites are refused", "cross_site")
        transfer = codec.transfer_of(call)
        memory.admit(held_bytes := size * cost)
        try:
            body = await call.read(size)
            request, write_id = await codec.parse(call, body, self._kind, self._params, is_binary)
            namespace = codec.namespace_of(call)
            call.subject = request = namespaces.inward(request, namespace)
            if node.follower is not None and not self.has_bundles:  # so it has a task of its own
                held_version.set(_version_in(call))
            # All that could refuse it comes before the call, so that a refusal changes nothing.
            keys, answer_bytes = self._size_up(request, write_id, limit)
            more_bytes = keys * _SCRATCH_BYTES_PER_KEY + answer_bytes * cost
            memory.admit(more_bytes, held_bytes)
            held_bytes += more_bytes
            if node.follower is None:
                reply = await node.send(request, write_id)
            else:
                reply = await self._from_one_version(call, request, write_id)
            reply = namespaces.outward(reply, namespace)
            await call.answer(200, *await codec.encode(call, request, reply, is_binary, transfer))
        finally:
            memory.release(held_bytes)

    async def _from_one_version(
        self, call: Call, request: requests.Request[Any], write_id: requests.WriteId | None
    ) -> object:
        """A read-only shard's answer has its version's id in a header, and so may a request."""
        if isinstance(request, bundles.PullBundle):
            request.version = _version_in(call)
            reply = await self._node.send(request)
            call.more_headers.append((VERSION_HEADER, (request.version or "").encode()))
            return reply
        answer = await self._node.send(request, write_id)
        if isinstance(answer, Rows | Pulled | LookedUp) and answer.version:
            call.more_headers.append((VERSION_HEADER, answer.version.encode()))
            return answer.model_copy(update={"version": checkpoint_in(answer.version)})
        return answer

    def _size_up(
        self, request: requests.Request[Any], write_id: requests.WriteId | None, limit_bytes: int
    ) -> tuple[int, int]:
        """Its keys, and its answer's bytes."""
        if isinstance(request, bundles.BundleRequest):
            keys, pull = request.bundle.keys.size, None
            if isinstance(request, bundles.PullBundle):
                pull = request.bundle
            elif isinstance(request, bundles.PushBundle) and request.then_pull is not None:
                keys, pull = keys + request.then_pull.keys.size, request.then_pull
            answer_bytes = 0 if pull is None else 4 * pull.words
        else:
            assert isinstance(request, Model)
            keys, answer_bytes = requests.keys_in(request), 0
            try:
                answer_bytes = self._answer_bytes(request, limit_bytes)
            except ShardwellError:
                # A push that comes again may have been applied, so its pulls cannot refuse it.
                if not self._node.journal.sessions.has_seen(write_id):
                    raise
        if keys > KEYS_PER_REQUEST_MAX and not isinstance(request, Step):
            detail = f"a request is limited to {KEYS_PER_REQUEST_MAX} keys"
            raise InvalidInputError(detail, "too_large")
        if answer_bytes > limit_bytes:
            detail = f"the answer would be over the limit of {limit_bytes} bytes: ask for less"
            raise InvalidInputError(detail, "too_large")
        return keys, answer_bytes

    def _answer_bytes(self, request: requests.Request[Any], limit_bytes: int) -> int:
        self._node.handler_for(request)  # or a backup might say that it lacks the table
        if isinstance(request, requests.Scan):
            return min(CHUNK_BYTES // 2, 1024 * request.rows)
        if isinstance(request, requests.Lookup):
            spec = self._node.shard.to_pull(request.table, None).spec
            return requests.keys_in(request) * 4 * planned(spec, None).width
        if isinstance(request, requests.ReadAttachment):
            return min(CHUNK_BYTES, limit_bytes)
        pulls = [request] if isinstance(request, requests.Pull) else []
        if isinstance(request, requests.Pulls | requests.Pushes):
            pulls = requests.pulls_in(request)
        return sum(Asked(self._node.shard, pull).answer_bytes for pull in pulls)


def _version_in(call: Call) -> str | None:
    return call.headers.get(VERSION_HEADER, b"").decode("latin-1") or None
