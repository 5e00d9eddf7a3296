"""The replies that shards send.

The docstrings are the text of the OpenAPI document, and some also of docs/api.md.
"""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import ByteSize, ConfigDict, Field, JsonValue, WithJsonSchema

from shardwell.protocol.arrays import NamedArrays, PlainArray
from shardwell.protocol.model import Model, Name
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.specs import Spec
from shardwell.protocol.version import PROTOCOL_VERSION

PAIR = WithJsonSchema({"type": "array", "minItems": 2, "maxItems": 2})


class Reply(Model):
    model_config = ConfigDict(extra="ignore")  # a newer shard may send more fields


class Done(Reply):
    """The request succeeded, and has no result."""


class RowCountReply(Reply):
    """The number of keys that were affected, including keys that were not admitted yet."""

    rows: int


class ArrayReply(Reply):
    """A reply with arrays. It is sent as a binary frame if the request was one."""


class PullReply(ArrayReply):
    """The pulled weights, or one boolean per key if the pull asked which rows exist.

    A read-only shard sets `version` to the checkpoint that they come from.
    """

    values: PlainArray
    version: str | None = None


class LookupReply(ArrayReply):
    """A row for each key in `values`, and in `found` whether the table stores that row.

    A read-only shard sets `version` to the checkpoint that they come from.
    """

    values: PlainArray
    found: PlainArray
    version: str | None = None


class MultiPullReply(ArrayReply):
    """The weights for each pull of the request, named by the pull's number."""

    arrays: NamedArrays = Field(default_factory=dict)
    version: str | None = None


class ChangesReply(ArrayReply):
    """The keys that changed, and the `version` to pass as `since` in the next request.

    If `keys` is absent, the shard's history does not reach back far enough, and any row may have
    changed.
    """

    version: int
    keys: PlainArray | None = None


class ScanReply(ArrayReply):
    """One page of a scan.

    For each width of row, the arrays are named `<n>.keys`, `<n>.weights`, `<n>.state` and
    `<n>.counts`. The next page starts at `cursor`, which is absent on the last page. A scan for
    changes also has the keys that were `deleted`.
    """

    cursor: int | None = None
    arrays: NamedArrays = Field(default_factory=dict)
    deleted: PlainArray | None = None


class ClusterInfo(Reply):
    """The number of the shard that answered, the number of shards, and their URLs in order.

    `epoch` counts the cluster's resizes. If `shard` is not below `shards`, the shard is a spare or
    has been retired.
    """

    shard: int
    shards: int
    peers: list[str]
    epoch: int = Field(default=0, kw_only=True, exclude_if=lambda epoch: not epoch)


class ResizeProgress(Reply):
    """One shard's progress in a resize to `peers`."""

    id: str
    stage: Literal["copying", "fenced", "cleaning"]
    peers: list[str]
    share_copied: float
    rows_moved: int


class ResizeReply(Reply):
    """The shards' URLs after the resize."""

    peers: list[str]


class StepsReached(Reply):
    """The number of each group's open sync step, by the group's name."""

    steps: dict[str, int]


class ReplicationProgress(Reply):
    """How much of the write-ahead log a replica has.

    `copy_id` identifies the contents of its data folder. `records` counts the records that it has
    logged, and `synced` those that are synced to disk.
    """

    copy_id: str
    records: int
    synced: int = 0


class LogMark(Reply):
    """The `lsn` up to which the process `boot` had synced the log of the data folder `folder`."""

    folder: Name
    boot: Name
    lsn: Annotated[int, Field(ge=0, lt=1 << 63)]


class Marks(Reply):
    """A shard's `own` mark, and the last that it knows of the shard that it talks to.

    `peers` are the URLs of its layout, unless the other shard is known to have reached its `epoch`.
    """

    own: LogMark | None = None
    yours: LogMark | None = None
    epoch: int = 0
    peers: list[str] = Field(default_factory=list)


class ReplicaStatus(Reply):
    """A process's role in its shard, and how current its data is.

    `in_step` says whether the backup is in sync with the primary, and `lag_records` how many
    records it is behind. `term` is the term of the shard's Lease.

    A follower is a read-only shard. It serves the checkpoint `version`, which is `lag_s` seconds
    old. `holds` lists the ids of all versions that it can answer from, the current one first.

    `problem` says why a follower cannot load a newer version, or why a backup cannot accept a copy
    of the primary's data.
    """

    role: Literal["single", "primary", "backup", "follower"] = "single"
    replica: int = 0
    term: int = 0
    in_step: bool = False
    lag_records: int = 0
    records: int = 0
    log_bytes: int | None = None
    version: str | None = None
    lag_s: float | None = None
    holds: list[str] = Field(default_factory=list)
    problem: str | None = None


class TablePart(Reply):
    """One shard's share of a table.

    `seconds` is the time spent on the table so far, by phase. `pulled` counts the pulled keys, and
    `pulled_missing` those of them that had no row. `waiting` counts the keys that are not admitted
    yet, and `short_rows` the rows that have no embedx yet.

    `cleared` is the id of the last `clear` in this generation. `loaded_stamp` is the table's
    fingerprint when it was loaded, and `changes` grows with each write since then. On a read-only
    shard, `saved_spec` is the spec with which the table was trained. `leased_to` names the job
    that holds the table's lease.

    If the share has lost writes, `loss` says how, and the table is refused. `damaged_files` names
    the files of its rows in which a read has found damage.
    """

    spec: Spec
    optimizer: Optimizer
    generation: str
    rows: int
    bytes: int
    seconds: dict[str, float]
    waiting: int = 0
    short_rows: int = 0
    cleared: str = ""
    changes: int = 0
    loaded_stamp: str = ""
    pulled: int = 0
    pulled_missing: int = 0
    saved_spec: Spec | None = None
    loss: str | None = None
    damaged_files: list[str] = Field(default_factory=list)
    leased_to: str | None = None


class DiskUse(Reply):
    """Cache and disk statistics of a shard that runs with `--spill`.

    `rows_on_disk` counts the rows that are only on disk. `keys_missed` counts the pulled keys that
    needed a disk read. `backlog_bytes` is the size of the compactions that are due. If the shard is
    refusing pushes, `refusal` says why.
    """

    rows_in_memory: int
    rows_on_disk: int
    cache_bytes: int
    cache_limit_bytes: int
    keys_missed: int
    used_bytes: int
    limit_bytes: int | None
    written_bytes: int
    backlog_bytes: int
    refusal: str | None


class ShardInfo(ClusterInfo):
    """One shard's state. It refuses new rows once `resident_bytes` would exceed `limit_bytes`.

    `boot` changes at each start, from which `keys_pulled` and `keys_pushed` count. `speaks` is its
    protocol version, and `obeys` the coordinator's highest term that it has seen. `staged` is the
    generation of an uncommitted load. `others` has the URLs of a resize's spares and retired
    shards. `store_id` is equal on shards with the same `--checkpoints`.
    """

    boot: str
    resident_bytes: int
    limit_bytes: int
    keys_pulled: int
    keys_pushed: int
    tables: dict[str, TablePart]
    standing: ReplicaStatus = ReplicaStatus()
    speaks: int = PROTOCOL_VERSION
    obeys: int = 0
    staged: str | None = None
    release: str = "0.1"
    place: Literal["member", "spare", "retired"] = "member"
    resizing: ResizeProgress | None = None
    others: list[str] = Field(default_factory=list)
    free_disk_bytes: int | None = None
    spills: bool = False
    disk: DiskUse | None = None
    store_id: str | None = None

    def __repr__(self) -> str:
        memory = f"{_size(self.resident_bytes)} of {_size(self.limit_bytes)}"
        return f"<ShardInfo {self.shard} of {self.shards}: {len(self.tables)} tables, {memory}>"


class TableStats(Reply):
    """A table's `spec` as created, its current `optimizer`, and its totals over all shards.

    A dense table's `rows` are blocks of 64 values. `problem` describes damage, or a disagreement of
    the shards. `waiting` counts the keys not yet admitted, which `rows` excludes, and `short_rows`
    the rows with no embedx yet. `leased_to` names the job that caches the table.
    """

    spec: Spec
    optimizer: Optimizer
    generation: str
    rows: int
    bytes: int
    rows_per_shard: list[int]
    problem: str | None = None
    waiting: int = 0
    short_rows: int = 0
    leased_to: str | None = None

    def __repr__(self) -> str:
        facts = [self.spec.layout, f"{self.rows:,} rows", _size(self.bytes), repr(self.optimizer)]
        facts += [f"leased to {self.leased_to}"] if self.leased_to else []
        facts += [f"PROBLEM: {self.problem}"] if self.problem else []
        return f"<TableStats {self.spec.name!r}: {', '.join(facts)}>"


class Digest(Reply):
    """One shard's summand of a table's digest, as 16 hexadecimal digits.

    The digest is the sum over all shards, modulo 2**64.
    """

    term: str


class Tables(Reply):
    """Every table's statistics, by name."""

    tables: dict[str, TableStats]


class Checkpoint(Reply):
    """A saved model. `tables` has each table's number of rows.

    `bytes` is what the save added to the store. `root` is the full checkpoint that starts the chain
    of bases. A table's id in `origins` survives training, saving and loading, and its fingerprint
    in `stamps` changes with its rows. If a save kept the earlier checkpoint of this name, `kept_as`
    is its new name, and `warning` says why. `save_id` tells apart the saves of one name.
    """

    name: str
    created: datetime
    tables: dict[str, int]
    bytes: int
    metadata: dict[str, JsonValue]
    base: str | None = None
    root: str | None = None
    origins: dict[str, str] = Field(default_factory=dict)
    attachments: list[str] = Field(default_factory=list)
    warning: str | None = None
    kept_as: str | None = None
    stamps: dict[str, str] = Field(default_factory=dict)
    save_id: str = ""

    def __repr__(self) -> str:
        rows = f"{sum(self.tables.values()):,} rows in {len(self.tables)} tables"
        return f"<Checkpoint {self.name!r} of {self.created:%Y-%m-%d %H:%M:%S} UTC: {rows}>"


def implied_lineage(created: datetime) -> str:
    """Return the lineage id of PyTorch state saved before 0.3, from its checkpoint's time."""
    return f"saved-{created.timestamp():.6f}"


class WithdrawnRelease(Reply):
    """A release that was rolled back."""

    name: str
    save_id: str
    published: datetime
    rolled_back: datetime


class Release(Reply):
    """A published checkpoint. `withdrawn` lists its rolled-back successors, oldest first."""

    name: str
    save_id: str
    published: datetime
    withdrawn: list[WithdrawnRelease] = Field(default_factory=list)

    def __repr__(self) -> str:
        names = ", ".join(repr(release.name) for release in self.withdrawn)
        rollbacks = f", rolled back from {names}" if names else ""
        return f"<Release {self.name!r} of {self.published:%Y-%m-%d %H:%M:%S} UTC{rollbacks}>"


class Releases(Reply):
    """A channel's releases, oldest first; the last one is current.

    While `is_held` is true, scheduled saves are not published to the channel.
    """

    releases: list[Release]
    is_held: bool


class PruneReply(Reply):
    """The checkpoints that were deleted, or in a dry run would be."""

    names: list[str]


class AttachmentPart(ArrayReply):
    """One part of an attachment, which has `parts` parts in all."""

    save_id: str
    parts: int
    data: PlainArray


class Checkpoints(Reply):
    """The readable checkpoints, oldest first. `unreadable` maps the others' names to the cause."""

    checkpoints: list[Checkpoint]
    unreadable: dict[str, str]


class LoadReply(Reply):
    """The tables that were loaded, and the checkpoint's metadata.

    For each table whose shape changed, `resized` says what happened to its weights. The
    tables in `reset` kept a spec that could not take the saved optimizer state.
    """

    tables: list[str]
    metadata: dict[str, JsonValue]
    resized: dict[str, str] = Field(default_factory=dict)
    reset: list[str] = Field(default_factory=list)


class Piece(Reply):
    """One file of a checkpoint. It holds rows or, if `deleted` is true, the keys of deleted rows.

    `folder` is set if the file is in another save's folder. `non_finite` counts the rows with a NaN
    or infinite weight, and is absent in checkpoints from before Shardwell 0.3.
    """

    file: Name
    shard: int
    rows: int
    bytes: int
    checksum: str
    deleted: bool = False
    folder: Annotated[tuple[Name, Name], PAIR] | None = None
    non_finite: int | None = None


class SavedPart(Reply):
    """The files that one shard wrote for one table.

    `rows` counts all of the shard's rows, even if `is_change` says that the pieces hold only the
    changes since the base. Before such changes are applied, the base's counts are multiplied by
    each of `decays`. `covers` lists the ids of the saves between the base and this one, to which
    the changes can be applied as well.

    Beside a full save, `update` may have the weights that changed since the saves in `covers`.
    """

    pieces: list[Piece]
    rows: int
    is_change: bool
    decays: list[float] = Field(default_factory=list)
    covers: list[str] = Field(default_factory=list)
    update: list[Piece] | None = None


class SavedPieces(Reply):
    """The files that one shard wrote for a save, by table."""

    tables: dict[str, SavedPart]


class JoinReply(Reply):
    """The number of the sync `step` that is open on this shard."""

    step: int


class LeaveReply(Reply):
    """The number of messages that the member left unread on this shard."""

    unread: int


class BarrierResult(ArrayReply):
    """The state of a barrier or a sync step.

    While `missing` lists ranks, the client must ask again. Once it is empty, `ranks` lists those
    that took part, and `arrays` has the sums of their arrays. `idle` says that every rank was idle.
    """

    missing: list[int] = Field(default_factory=list)
    ranks: list[int] = Field(default_factory=list)
    idle: bool = False
    arrays: NamedArrays = Field(default_factory=dict)


class SendReply(Reply):
    """Whether the message was queued. If the mailbox was full, the client must send it again."""

    accepted: bool


class ReceiveReply(ArrayReply):
    """The next message in a mailbox. If `sender` is absent, there is no message yet."""

    sender: int | None = None
    number: int = 0
    arrays: NamedArrays = Field(default_factory=dict)


def _size(size_bytes: int) -> str:
    return ByteSize(size_bytes).human_readable(separator=" ")
