"""What shards answer."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import ByteSize, ConfigDict, Field, JsonValue, WithJsonSchema

from shardwell.protocol.arrays import NamedArrays, PlainArray
from shardwell.protocol.model import Model, Name
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.specs import Spec

PAIR = WithJsonSchema({"type": "array", "minItems": 2, "maxItems": 2})


class Reply(Model):
    model_config = ConfigDict(extra="ignore")  # a newer shard may say more


class Done(Reply):
    pass


class Removed(Reply):
    """How many keys went, admitted or not."""

    rows: int


class ArrayReply(Reply):
    """It goes as a frame if the request came as one."""


class Rows(ArrayReply):
    """Weights, or one boolean per key when the pull asked which rows exist.

    A read-only shard says which checkpoint they are from, as its `version`.
    """

    values: PlainArray
    version: str | None = None


class LookedUp(ArrayReply):
    """A row for each key, and whether it is stored. `version` is as for a pull."""

    values: PlainArray
    found: PlainArray
    version: str | None = None


class Pulled(ArrayReply):
    """Each part's weights, named by its number."""

    arrays: NamedArrays = Field(default_factory=dict)
    version: str | None = None


class Changed(ArrayReply):
    """Without `keys`, the log does not reach back that far, and any row may have changed."""

    version: int
    keys: PlainArray | None = None


class Scanned(ArrayReply):
    """Arrays named `<n>.keys`, `.weights`, `.state` and `.counts`, for each width of row.

    The next page starts at `cursor`. Without one, this was the last.
    """

    cursor: int | None = None
    arrays: NamedArrays = Field(default_factory=dict)


class ClusterInfo(Reply):
    """`epoch` counts the cluster's resizes. A `shard` beyond the count is a spare, or retired."""

    shard: int
    shards: int
    peers: list[str]
    epoch: int = Field(default=0, kw_only=True, exclude_if=lambda epoch: not epoch)


class Resizing(Reply):
    """How far one shard is in a resize to `peers`."""

    id: str
    stage: Literal["copying", "fenced", "cleaning"]
    peers: list[str]
    share_copied: float
    rows_moved: int


class Resized(Reply):
    peers: list[str]


class StepsReached(Reply):
    """By group, the number of its open sync step."""

    steps: dict[str, int]


class Progress(Reply):
    """`copy_id` names the content of a data folder, and `records` counts what it has logged.

    `reads` is the newest version of the log's entries that it can read. `synced` counts the
    records that have reached its disk.
    """

    copy_id: str
    records: int
    reads: int = 1
    synced: int = 0


class Standing(Reply):
    """A process's part in its shard. `lag_records` is how far a primary's backup is behind.

    A follower serves the checkpoint `version`, which is `lag_s` old. It `holds` the ids of the
    versions that it can answer from, with that one first. `problem` is why it cannot follow, or
    why a backup takes no copy.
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
    """One shard's share of a table. `seconds` is its time so far, by phase.

    `cleared` is the id of the last `clear` that it had in this generation. Of the `pulled`
    keys, `pulled_missing` had no row. A read-only shard's table was trained as `saved_spec`.
    `changes` grows with each write since it was loaded, when it had `loaded_stamp`.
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


class DiskUse(Reply):
    """The rows of a shard that runs with `--spill`. Those `on_disk` are not in memory.

    `keys_missed` are those of the pulled keys for which the disk was read, and `backlog_bytes`
    those of the merges that are due. `refusal` says why it takes no pushes, if it does not.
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
    """`boot` is new each time the shard starts, and the keys are counted from then.

    The shard refuses new rows once `resident_bytes` would pass `limit_bytes`.
    `speaks` is its version of the protocol between shards, and `obeys` the latest term of shard
    0's that it has met. `staged` is the generation of a load that it holds beside its tables.
    `others` are the URLs of the spares that a resize has named, and of the shards that it retired.
    `store_id` is the same on shards whose `--checkpoints` have the same URL or absolute path.
    """

    boot: str
    resident_bytes: int
    limit_bytes: int
    keys_pulled: int
    keys_pushed: int
    tables: dict[str, TablePart]
    standing: Standing = Standing()
    speaks: int = 1
    obeys: int = 0
    staged: str | None = None
    release: str = "0.1"
    place: Literal["member", "spare", "retired"] = "member"
    resizing: Resizing | None = None
    others: list[str] = Field(default_factory=list)
    free_disk_bytes: int | None = None
    spills: bool = False
    disk: DiskUse | None = None
    store_id: str | None = None

    def __repr__(self) -> str:
        memory = f"{_size(self.resident_bytes)} of {_size(self.limit_bytes)}"
        return f"<ShardInfo {self.shard} of {self.shards}: {len(self.tables)} tables, {memory}>"


class TableStats(Reply):
    """A table over all shards.

    `spec` is as created, and `optimizer` has the settings now in force. A dense table counts
    blocks of 64 values as rows. `problem` says how its shards disagree, if they do.
    `waiting` keys are not admitted yet, and are not among the rows. `short_rows` lack embedx.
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

    def __repr__(self) -> str:
        facts = [self.spec.layout, f"{self.rows:,} rows", _size(self.bytes), repr(self.optimizer)]
        facts += [f"PROBLEM: {self.problem}"] if self.problem else []
        return f"<TableStats {self.spec.name!r}: {', '.join(facts)}>"


class Digest(Reply):
    """16 hexadecimal digits. The shards' terms add up, modulo 2**64, to the table's digest."""

    term: str


class Tables(Reply):
    tables: dict[str, TableStats]


class Checkpoint(Reply):
    """A saved model. `tables` maps each table's name to its number of rows.

    `bytes` are those that it added to the store: with a `base`, only the changes. `root` is the
    first of its line of bases. A table keeps its id in `origins` for as long as it is trained,
    saved and loaded. `warning` is set by a save that replaced another model's checkpoint.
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

    def __repr__(self) -> str:
        rows = f"{sum(self.tables.values()):,} rows in {len(self.tables)} tables"
        return f"<Checkpoint {self.name!r} of {self.created:%Y-%m-%d %H:%M:%S} UTC: {rows}>"


class Release(Reply):
    """A checkpoint that was published to a channel."""

    name: str
    save_id: str
    published: datetime

    def __repr__(self) -> str:
        return f"<Release {self.name!r} of {self.published:%Y-%m-%d %H:%M:%S} UTC>"


class Releases(Reply):
    """Oldest first, so the last is in force. If it `is_held`, no schedule publishes there."""

    releases: list[Release]
    is_held: bool


class Pruned(Reply):
    """The checkpoints that were deleted, or in a dry run would be."""

    names: list[str]


class Attached(ArrayReply):
    """One of an attachment's `parts`."""

    save_id: str
    parts: int
    data: PlainArray


class Checkpoints(Reply):
    """Oldest first. `unreadable` says what is wrong with each of the others."""

    checkpoints: list[Checkpoint]
    unreadable: dict[str, str]


class Loaded(Reply):
    """`resized` says, for each table whose shape changed, what became of its weights."""

    tables: list[str]
    metadata: dict[str, JsonValue]
    resized: dict[str, str] = Field(default_factory=dict)


class Piece(Reply):
    """One file of a checkpoint: rows, or `deleted` keys. `folder` is another save's, if set."""

    file: Name
    shard: int
    rows: int
    bytes: int
    checksum: str
    deleted: bool = False
    folder: Annotated[tuple[Name, Name], PAIR] | None = None


class SavedPart(Reply):
    """`rows` are all that the shard has, though if `is_change` the pieces are only the changes.

    Counts were then first multiplied by each of `decays`. It `covers` the saves since the base.
    """

    pieces: list[Piece]
    rows: int
    is_change: bool
    decays: list[float] = Field(default_factory=list)
    covers: list[str] = Field(default_factory=list)


class SavedPieces(Reply):
    tables: dict[str, SavedPart]


class Joined(Reply):
    """`step` is the number of the sync step that is open on this shard."""

    step: int


class Left(Reply):
    unread: int


class Met(ArrayReply):
    """While ranks are `missing`, ask again. Then `ranks` took part, and `arrays` are their sums."""

    missing: list[int] = Field(default_factory=list)
    ranks: list[int] = Field(default_factory=list)
    idle: bool = False
    arrays: NamedArrays = Field(default_factory=dict)


class Sent(Reply):
    accepted: bool


class Received(ArrayReply):
    """With no `sender`, there is no message yet."""

    sender: int | None = None
    number: int = 0
    arrays: NamedArrays = Field(default_factory=dict)


def _size(size_bytes: int) -> str:
    return ByteSize(size_bytes).human_readable(separator=" ")
