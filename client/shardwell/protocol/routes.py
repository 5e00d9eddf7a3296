"""The HTTP route of every request. Clients and shards share this one table."""

from enum import IntEnum
from typing import Any, NamedTuple

from shardwell.protocol import (
    admin_requests,
    bundles,
    group_requests,
    lease_requests,
    replies,
    requests,
    resize_requests,
    retrieval,
    shard_requests,
)
from shardwell.protocol.description import Description

WRITE_ID_HEADER = b"shardwell-write-id"
REQUEST_ID_HEADER = b"x-request-id"
NAMESPACE_HEADER = b"shardwell-namespace"
VERSION_HEADER = b"shardwell-version"
TERM_HEADER = b"shardwell-term"
LOG_HEADER = b"shardwell-log"
TRANSFER_HEADER = b"shardwell-transfer"

_INTERNAL_PREFIXES = ("/v1/shard/", "/v1/groups/", "/v1/table-leases/", "/v1/store/", "/v2/step")
_INTERNAL_SUFFIXES = ("/changes", "/restore", "/adopt", "/adopt-if-new", "/attach", "/attachment")


class Scope(IntEnum):
    """What a token may do. Each scope includes the lower ones."""

    READ = 1
    WRITE = 2
    ADMIN = 3


READ, WRITE, ADMIN = Scope


class Route(NamedTuple):
    """A request's method and path, its reply type, and the scope that a token needs for it."""

    method: str
    path: str
    reply: type[replies.Reply] | None  # None if the reply is a flat array of rows
    scope: Scope
    binary: bool = False  # whether the request may be sent as a binary frame
    is_routine: bool = False  # frequent, and therefore logged only at debug level

    @property
    def parameter(self) -> str:
        """The name of the request field that is sent in the path, or "" if there is none."""
        return self.path.partition("{")[2].partition("}")[0]

    @property
    def is_internal(self) -> bool:
        """True unless docs/wire.md offers the route to callers in other languages."""
        return self.path.startswith(_INTERNAL_PREFIXES) or self.path.endswith(_INTERNAL_SUFFIXES)

    @property
    def has_body(self) -> bool:
        return self.method not in ("GET", "DELETE")


ROUTES: dict[type[requests.Request[Any]], Route] = {
    bundles.PullBundle: Route("POST", "/v2/pull", None, READ, binary=True, is_routine=True),
    bundles.PushBundle: Route("POST", "/v2/push", None, WRITE, binary=True, is_routine=True),
    bundles.SetBundle: Route("POST", "/v2/set", None, WRITE, binary=True, is_routine=True),
    bundles.StepBundle: Route(
        "POST", "/v2/step", replies.BarrierResult, WRITE, binary=True, is_routine=True
    ),
    requests.Pull: Route(
        "POST", "/v1/tables/{table}/pull", replies.PullReply, READ, binary=True, is_routine=True
    ),
    requests.Push: Route(
        "POST", "/v1/tables/{table}/push", replies.Done, WRITE, binary=True, is_routine=True
    ),
    requests.Pulls: Route(
        "POST", "/v1/pull", replies.MultiPullReply, READ, binary=True, is_routine=True
    ),
    requests.Pushes: Route(
        "POST", "/v1/push", replies.MultiPullReply, WRITE, binary=True, is_routine=True
    ),
    requests.Set: Route(
        "POST", "/v1/tables/{table}/set", replies.Done, WRITE, binary=True, is_routine=True
    ),
    requests.Changes: Route(
        "POST",
        "/v1/tables/{table}/changes",
        replies.ChangesReply,
        READ,
        binary=True,
        is_routine=True,
    ),
    requests.Scan: Route(
        "POST", "/v1/tables/{table}/scan", replies.ScanReply, READ, binary=True, is_routine=True
    ),
    requests.Delete: Route(
        "POST", "/v1/tables/{table}/delete", replies.RowCountReply, WRITE, binary=True
    ),
    requests.Restore: Route(
        "POST", "/v1/tables/{table}/restore", replies.Done, WRITE, binary=True, is_routine=True
    ),
    group_requests.Step: Route(
        "POST",
        "/v1/groups/{group}/step",
        replies.BarrierResult,
        WRITE,
        binary=True,
        is_routine=True,
    ),
    group_requests.Meet: Route(
        "POST",
        "/v1/groups/{group}/meet",
        replies.BarrierResult,
        WRITE,
        binary=True,
        is_routine=True,
    ),
    group_requests.Send: Route(
        "POST", "/v1/groups/{group}/send", replies.SendReply, WRITE, binary=True, is_routine=True
    ),
    group_requests.Receive: Route(
        "POST",
        "/v1/groups/{group}/receive",
        replies.ReceiveReply,
        WRITE,
        binary=True,
        is_routine=True,
    ),
    group_requests.Join: Route("POST", "/v1/groups/{group}/join", replies.JoinReply, WRITE),
    group_requests.Heartbeat: Route(
        "POST", "/v1/groups/{group}/heartbeat", replies.Done, WRITE, is_routine=True
    ),
    group_requests.StopStepping: Route(
        "POST", "/v1/groups/{group}/stop-stepping", replies.Done, WRITE
    ),
    group_requests.Leave: Route("POST", "/v1/groups/{group}/leave", replies.LeaveReply, WRITE),
    lease_requests.AcquireTables: Route("POST", "/v1/table-leases/acquire", replies.Done, WRITE),
    lease_requests.RenewTables: Route(
        "POST", "/v1/table-leases/renew", lease_requests.Recalls, WRITE, is_routine=True
    ),
    lease_requests.ReleaseTables: Route("POST", "/v1/table-leases/release", replies.Done, WRITE),
    requests.GetCluster: Route("GET", "/v1/cluster", replies.ClusterInfo, READ),
    requests.OpenSession: Route("PUT", "/v1/clients/{client}", replies.Done, READ, is_routine=True),
    requests.ListTables: Route("GET", "/v1/tables", replies.Tables, READ),
    requests.GetTable: Route("GET", "/v1/tables/{table}", replies.TableStats, READ),
    requests.CreateTable: Route("PUT", "/v1/tables/{table}", replies.Done, WRITE),
    requests.Configure: Route("PATCH", "/v1/tables/{table}", replies.Done, WRITE),
    requests.DropTable: Route("DELETE", "/v1/tables/{table}", replies.Done, ADMIN),
    requests.AcceptLoss: Route("POST", "/v1/tables/{table}/accept-loss", replies.Done, ADMIN),
    requests.Shrink: Route("POST", "/v1/tables/{table}/shrink", replies.RowCountReply, WRITE),
    requests.Clear: Route("POST", "/v1/tables/{table}/clear", replies.RowCountReply, ADMIN),
    requests.Adopt: Route("POST", "/v1/tables/{table}/adopt", replies.Done, ADMIN),
    requests.AdoptIfNew: Route("POST", "/v1/tables/{table}/adopt-if-new", replies.Done, WRITE),
    requests.Save: Route("POST", "/v1/save", replies.Checkpoint, WRITE),
    requests.Load: Route("POST", "/v1/load", replies.LoadReply, ADMIN),
    requests.ListCheckpoints: Route("GET", "/v1/checkpoints", replies.Checkpoints, READ),
    requests.GetCheckpoint: Route("GET", "/v1/checkpoints/{name}", replies.Checkpoint, READ),
    requests.DeleteCheckpoint: Route("DELETE", "/v1/checkpoints/{name}", replies.Done, ADMIN),
    requests.VerifyCheckpoint: Route(
        "POST", "/v1/checkpoints/{name}/verify", replies.Checkpoint, READ
    ),
    requests.Attach: Route(
        "POST", "/v1/checkpoints/{name}/attach", replies.Piece, WRITE, binary=True, is_routine=True
    ),
    requests.ReadAttachment: Route(
        "POST", "/v1/checkpoints/{name}/attachment", replies.AttachmentPart, READ, binary=True
    ),
    requests.Prune: Route("POST", "/v1/prune", replies.PruneReply, ADMIN),
    requests.Purge: Route("POST", "/v1/purge", replies.Done, ADMIN),
    requests.Publish: Route("POST", "/v1/channels/{channel}/publish", replies.Release, ADMIN),
    requests.Rollback: Route("POST", "/v1/channels/{channel}/rollback", replies.Release, ADMIN),
    requests.ListReleases: Route("GET", "/v1/channels/{channel}", replies.Releases, READ),
    requests.Lookup: Route(
        "POST", "/v1/tables/{table}/lookup", replies.LookupReply, READ, binary=True, is_routine=True
    ),
    retrieval.Search: Route(
        "POST",
        "/v1/tables/{table}/search",
        retrieval.SearchReply,
        READ,
        binary=True,
        is_routine=True,
    ),
    retrieval.SearchPart: Route(
        "POST", "/v1/shard/search", retrieval.SearchReply, READ, binary=True, is_routine=True
    ),
    retrieval.SamplePart: Route(
        "POST", "/v1/shard/sample", retrieval.SampleReply, READ, binary=True, is_routine=True
    ),
    requests.DescribeRows: Route("POST", "/v1/tables/{table}/describe", Description, READ),
    admin_requests.GetHealth: Route("GET", "/v1/shard/health", admin_requests.ShardHealth, READ),
    admin_requests.CheckStore: Route(
        "POST", "/v1/store/check", admin_requests.StoreHealth, READ, is_routine=True
    ),
    admin_requests.ListChannels: Route("GET", "/v1/store/channels", admin_requests.Channels, READ),
    admin_requests.DeleteChannel: Route(
        "DELETE", "/v1/store/channels/{channel}", replies.Done, ADMIN
    ),
    admin_requests.ReadManifest: Route(
        "POST", "/v1/store/manifest", admin_requests.CheckpointFile, READ, binary=True
    ),
    admin_requests.ReadSavedFile: Route(
        "POST", "/v1/store/file", admin_requests.CheckpointFile, READ, binary=True, is_routine=True
    ),
    resize_requests.Resize: Route("POST", "/v1/resize", replies.ResizeReply, ADMIN),
    resize_requests.CancelResize: Route("POST", "/v1/resize/cancel", replies.Done, ADMIN),
    resize_requests.TakeLayout: Route("POST", "/v1/shard/layout", replies.Done, ADMIN),
    resize_requests.PlanResize: Route("POST", "/v1/shard/resize/plan", replies.Done, ADMIN),
    resize_requests.CopyRows: Route("POST", "/v1/shard/resize/copy", replies.Done, ADMIN),
    resize_requests.HoldSteps: Route("POST", "/v1/shard/resize/hold", replies.StepsReached, ADMIN),
    resize_requests.FenceRows: Route("POST", "/v1/shard/resize/fence", replies.Done, ADMIN),
    resize_requests.ConfirmResize: Route("POST", "/v1/shard/resize/confirm", replies.Done, ADMIN),
    resize_requests.EndResize: Route("POST", "/v1/shard/resize/end", replies.Done, ADMIN),
    resize_requests.CleanResize: Route("POST", "/v1/shard/resize/clean", replies.Done, ADMIN),
    resize_requests.MoveRows: Route(
        "POST", "/v1/shard/resize/rows", replies.RowCountReply, ADMIN, binary=True, is_routine=True
    ),
    resize_requests.MoveMemos: Route("POST", "/v1/shard/resize/memos", replies.Done, ADMIN),
    resize_requests.MoveMessage: Route(
        "POST", "/v1/shard/resize/message", replies.Done, ADMIN, binary=True, is_routine=True
    ),
    shard_requests.Fence: Route("POST", "/v1/shard/fence", replies.Done, ADMIN),
    shard_requests.AcceptPart: Route("POST", "/v1/shard/accept", replies.Done, ADMIN),
    shard_requests.CompareMarks: Route(
        "POST", "/v1/shard/marks", replies.Marks, ADMIN, is_routine=True
    ),
    shard_requests.Reconcile: Route("POST", "/v1/shard/reconcile", replies.Done, ADMIN),
    shard_requests.Replicate: Route(
        "POST",
        "/v1/shard/replicate",
        replies.ReplicationProgress,
        ADMIN,
        binary=True,
        is_routine=True,
    ),
    shard_requests.GetStanding: Route("GET", "/v1/standing", replies.ReplicaStatus, READ),
    shard_requests.Nudge: Route(
        "POST", "/v1/shard/nudge", replies.ReplicationProgress, ADMIN, is_routine=True
    ),
    shard_requests.DescribeShard: Route("GET", "/v1/shard", replies.ShardInfo, READ),
    shard_requests.DescribeNamespace: Route("POST", "/v1/shard/describe", replies.ShardInfo, READ),
    shard_requests.DescribePart: Route("GET", "/v1/shard/tables/{table}", replies.ShardInfo, READ),
    shard_requests.DigestPart: Route("POST", "/v1/shard/digest", replies.Digest, READ),
    shard_requests.SaveBeforeStop: Route("POST", "/v1/shard/last-save", replies.Done, ADMIN),
    shard_requests.StopShard: Route("POST", "/v1/shard/stop", replies.Done, ADMIN),
    shard_requests.AddPart: Route("POST", "/v1/shard/add", replies.Done, ADMIN),
    shard_requests.DropPart: Route("POST", "/v1/shard/drop", replies.Done, ADMIN),
    shard_requests.ConfigurePart: Route("POST", "/v1/shard/configure", replies.Done, ADMIN),
    shard_requests.ShrinkPart: Route("POST", "/v1/shard/shrink", replies.RowCountReply, ADMIN),
    shard_requests.ClearPart: Route("POST", "/v1/shard/clear", replies.RowCountReply, ADMIN),
    shard_requests.StageImport: Route("POST", "/v1/shard/stage-import", replies.Done, ADMIN),
    shard_requests.SavePart: Route("POST", "/v1/shard/save", replies.SavedPieces, ADMIN),
    shard_requests.PurgePart: Route("POST", "/v1/shard/purge", replies.Done, ADMIN),
    shard_requests.PurgeBackup: Route("POST", "/v1/shard/purge-backup", replies.Done, ADMIN),
    shard_requests.StageLoad: Route("POST", "/v1/shard/stage", replies.Done, ADMIN),
    shard_requests.CommitLoad: Route("POST", "/v1/shard/commit", replies.Done, ADMIN),
    shard_requests.DiscardLoad: Route("POST", "/v1/shard/discard", replies.Done, ADMIN),
}
