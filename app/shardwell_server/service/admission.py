"""Admission control: limits on a request's size, and on the memory of all requests in flight.

A request is admitted before its handler runs, so a refusal changes nothing. This module says which
lane a request takes, and how much memory it needs there. See `in_flight` for how it waits.
"""

from enum import Enum
from typing import Any

from shardwell.protocol import admin_requests, requests, retrieval
from shardwell.protocol.bundles import PullBundle, PushBundle, SetBundle, StepBundle
from shardwell.protocol.chunks import CHUNK_BYTES
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.limits import KEYS_PER_REQUEST_MAX
from shardwell.protocol.model import Model
from shardwell.protocol.plans import plan_table
from shardwell.protocol.routes import ROUTES
from shardwell_server.service.context import RequestContext
from shardwell_server.service.in_flight import Lane
from shardwell_server.service.requests import MultiPush
from shardwell_server.service.tables import TableFinder
from shardwell_server.shard.memory import MemoryBudget

_SCRATCH_BYTES_PER_KEY = 64
# Estimates for answers whose size is known only once they are built. The claim is corrected then.
_SCANNED_ROW_BYTES = 4096
_LISTING_BYTES = 1 << 20

_RELAYED = (
    requests.Lookup,
    retrieval.Search,
    requests.ListTables,
    requests.GetTable,
    requests.ClusterWrite,
    requests.Delete,  # waits for a trainer to write back the rows that it has cached
)
_FILE_READS = (requests.ReadAttachment, admin_requests.ReadManifest, admin_requests.ReadSavedFile)
_LONG_READS = (
    requests.Scan,
    retrieval.SearchPart,
    retrieval.SamplePart,
    requests.Changes,
    requests.GetCheckpoint,
    requests.ListCheckpoints,
    admin_requests.ListChannels,
    *_FILE_READS,
    requests.Attach,
)


class Traffic(Enum):
    """The kinds of request that have a lane each."""

    ROWS = "rows"  # pulls, pushes, and whatever else the shard answers by itself
    RELAYED = "relayed"  # waits for requests that it causes, which take the lanes ROWS and CLUSTER
    BULK = "bulk"  # scans, searches, and transfers to and from the checkpoint store
    CLUSTER = "cluster"  # replication, resizes and the coordinator's commands, which ROWS waits for


_SHARES_OF_HEADROOM = {
    Traffic.ROWS: 3 / 16,
    Traffic.RELAYED: 1 / 16,
    Traffic.BULK: 1 / 32,
    Traffic.CLUSTER: 1 / 32,
}


def traffic_of(kind: type[requests.Request[Any]]) -> Traffic:
    """Classify a request. Those that it makes of other shards must be of another kind."""
    if issubclass(kind, _RELAYED):
        return Traffic.RELAYED
    if issubclass(kind, _LONG_READS):
        return Traffic.BULK
    is_for_shards = ROUTES[kind].path.startswith("/v1/shard")
    return Traffic.CLUSTER if is_for_shards else Traffic.ROWS


class AdmissionControl:
    def __init__(self, memory: MemoryBudget, tables: TableFinder) -> None:
        self._tables = tables
        self.lanes = {kind: Lane(memory, share) for kind, share in _SHARES_OF_HEADROOM.items()}
        self._lanes_by_kind = {kind: self.lanes[traffic_of(kind)] for kind in ROUTES}

    def lane_of(self, kind: type[requests.Request[Any]]) -> Lane:
        return self._lanes_by_kind[kind]

    def working_bytes(self, request: requests.Request[Any], context: RequestContext) -> int:
        """Return the memory for a request's scratch arrays and its answer, or raise."""
        if type(request) is PullBundle:
            keys, answer_bytes = request.bundle.keys.size, 4 * request.bundle.words
        else:
            keys, answer_bytes = self._measure(request, context)
        if keys > KEYS_PER_REQUEST_MAX:
            raise too_many_keys()
        bytes_max, memory_per_byte = context.encoding
        if answer_bytes > bytes_max:
            detail = f"the answer would be over the limit of {bytes_max} bytes: ask for less"
            raise InvalidInputError(detail, "too_large")
        if type(request) is requests.Lookup:
            memory_per_byte += 1  # the fetched rows, before they are put in the caller's order
        return keys * _SCRATCH_BYTES_PER_KEY + answer_bytes * memory_per_byte

    def _measure(self, request: requests.Request[Any], context: RequestContext) -> tuple[int, int]:
        """Return a request's number of keys, and the size of its answer in bytes."""
        if type(request) is PushBundle:
            keys, pull = request.bundle.keys.size, request.then_pull
        elif type(request) is SetBundle or type(request) is StepBundle:
            keys, pull = request.bundle.keys.size, None
        elif type(request) is MultiPush:
            keys, pull = sum(bundle.keys.size for bundle in request.bundles), request.then_pull
        elif isinstance(request, retrieval.Search | retrieval.SearchPart):
            results = len(request.queries) * request.k
            allowed = 0 if request.among is None else request.among.size
            return max(results, allowed), request.answer_bytes
        elif isinstance(request, retrieval.SamplePart):
            return request.count, 16 * request.count
        elif isinstance(request, Model):
            return requests.keys_in(request), self._answer_bytes(request, context)
        else:
            return 0, 0
        return (keys, 0) if pull is None else (keys + pull.keys.size, 4 * pull.words)

    def _answer_bytes(self, request: Model, context: RequestContext) -> int:
        if isinstance(request, requests.Scan):
            return min(CHUNK_BYTES, context.encoding.bytes_max, _SCANNED_ROW_BYTES * request.rows)
        if isinstance(request, requests.Lookup):
            spec = self._tables.find(request.table, None, context.version).spec
            return requests.keys_in(request) * 4 * plan_table(spec, None).width
        if isinstance(request, _FILE_READS):
            return min(CHUNK_BYTES, context.encoding.bytes_max)
        if isinstance(
            request, requests.Changes | requests.GetCheckpoint | requests.ListCheckpoints
        ):
            return _LISTING_BYTES // context.encoding.memory_per_byte
        return 0


def too_many_keys() -> InvalidInputError:
    return InvalidInputError(f"a request is limited to {KEYS_PER_REQUEST_MAX} keys", "too_large")


def body_too_large(limit_bytes: int) -> InvalidInputError:
    return InvalidInputError(f"the body is over the limit of {limit_bytes} bytes", "too_large")
