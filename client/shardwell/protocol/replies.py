"""What shards answer."""

from datetime import datetime
from typing import Literal

from pydantic import ConfigDict, Field, JsonValue

from shardwell.protocol.arrays import NamedArrays, PlainArray
from shardwell.protocol.model import Model, Name
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.specs import Spec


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
    """Weights, or one boolean per key when the pull asked which rows exist."""

    values: PlainArray


class Pulled(ArrayReply):
    """Each part's weights, named by its number."""

    arrays: NamedArrays = Field(default_factory=dict)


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
    shard: int
    shards: int
    peers: list[str]


class Progress(Reply):
    """`copy_id` names the content of a data folder, and `records` counts what it has logged.

    `reads` is the newest version of the log's entries that it can read.
    """

    copy_id: str
    records: int
    reads: int = 1


class Standing(Reply):
    """A process's part in its shard. `lag_records` is how far a primary's backup is behind.

    A follower serves the checkpoint `version`, which is `lag_s` old.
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


class TablePart(Reply):
    """One shard's share of a table. `seconds` is its time so far, by phase."""

    spec: Spec
    optimizer: Optimizer
    generation: str
    rows: int
    bytes: int
    seconds: dict[str, float]
    waiting: int = 0
    short_rows: int = 0


class ShardInfo(ClusterInfo):
    """`boot` is new each time the shard starts, and the keys are counted from then.

    The shard refuses new rows once `resident_bytes` would pass `limit_bytes`.
    """

    boot: str
    resident_bytes: int
    limit_bytes: int
    keys_pulled: int
    keys_pushed: int
    tables: dict[str, TablePart]
    standing: Standing = Standing()


class TableStats(Reply):
    """A table over all shards.

    `spec` is as created, and `optimizer` has the settings now in force. A dense table counts
    blocks of 64 values as rows. `problem` says why the table refuses service, if it does.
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


class Digest(Reply):
    """16 hexadecimal digits. The shards' terms add up, modulo 2**64, to the table's digest."""

    term: str


class Tables(Reply):
    tables: dict[str, TableStats]


class Checkpoint(Reply):
    """A saved model. `tables` maps each table's name to its number of rows.

    `bytes` are those that it added to the store: with a `base`, only the changes.
    """

    name: str
    created: datetime
    tables: dict[str, int]
    bytes: int
    metadata: dict[str, JsonValue]
    base: str | None = None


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
    folder: tuple[Name, Name] | None = None


class SavedPart(Reply):
    """`rows` are all that the shard has, though if `is_change` the pieces are only the changes."""

    pieces: list[Piece]
    rows: int
    is_change: bool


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
