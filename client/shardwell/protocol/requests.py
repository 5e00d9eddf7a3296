"""The requests that clients send about rows, tables, checkpoints and releases.

Each class names its reply type, and its docstring is its route's text in the OpenAPI document.
Where a request has a `generation`, the shard refuses it unless the table still has that generation.
"""

from typing import Annotated, Any, Generic, Literal, NamedTuple, Self, TypeVar, cast

import numpy as np
import orjson
from numpy.typing import NDArray
from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)

from shardwell.protocol import replies
from shardwell.protocol.arrays import (
    EXACT_IN_DOUBLES,
    NamedArrays,
    PlainArray,
    as_counts,
    as_values,
    keys_from_the_wire,
)
from shardwell.protocol.counts import Fraction, Periods
from shardwell.protocol.description import Description
from shardwell.protocol.limits import (
    KEYS_PER_REQUEST_MAX,
    METADATA_BYTES_MAX,
    METADATA_DEPTH_MAX,
    SCAN_WORKERS_MAX,
    TABLES_MAX,
)
from shardwell.protocol.model import SAVE_ID, Float32, Model, Name, Namespace
from shardwell.protocol.optimizers import NonNegative, Optimizer, Positive
from shardwell.protocol.specs import Shape, Spec

R = TypeVar("R", covariant=True)


def _check_metadata(metadata: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """Return a checkpoint's metadata, or raise if it would not survive a round trip as JSON."""
    level: list[JsonValue] = [metadata]
    for _ in range(METADATA_DEPTH_MAX):
        children: list[JsonValue] = []
        for value in level:
            if isinstance(value, dict):
                children += value.values()
            elif isinstance(value, list):
                children += value
        level = children
    if any(isinstance(value, dict | list) for value in level):
        raise ValueError(f"the value is nested more than {METADATA_DEPTH_MAX} deep")
    try:
        encoded = orjson.dumps(metadata)
    except TypeError as error:
        raise ValueError(f"the value cannot be stored as JSON: {error}") from None
    if len(encoded) > METADATA_BYTES_MAX:
        raise ValueError(f"the value is over the limit of {METADATA_BYTES_MAX} bytes")
    if orjson.loads(encoded) != metadata:
        raise ValueError("the value holds NaN or infinity, which JSON cannot represent")
    return metadata


KeyArray = Annotated[
    NDArray[np.uint64],
    PlainValidator(keys_from_the_wire),
    WithJsonSchema({"type": "array", "items": {"type": ["integer", "string"]}}),
]
ValueArray = Annotated[
    NDArray[np.float32], PlainValidator(as_values), WithJsonSchema({"type": "array"})
]
CountArray = Annotated[
    NDArray[np.float64], PlainValidator(as_counts), WithJsonSchema({"type": "array"})
]
Missing = Literal["initial", "zeros"]
Select = Literal["weights", "exists", "counted", "full"]
UInt63 = Annotated[int, Field(ge=0, lt=1 << 63)]
Names = Annotated[list[Name], Field(min_length=1, max_length=TABLES_MAX, fail_fast=True)]


class WriteId(NamedTuple):
    """Identifies a write, so that a shard can recognize a retry and apply the write only once.

    `floor` is the lowest sequence number whose reply the client still waits for. The shard may
    forget the results of this client's earlier writes.
    """

    client: Name
    sequence: UInt63
    floor: UInt63


class Request(Generic[R]):
    """The base of all requests. The type parameter is the type of the reply."""

    __slots__ = ()


class Write(Request[R]):
    """An idempotent request: it runs once, however often it is sent with the same write id."""

    __slots__ = ()


class Record(Write[R]):
    """A write that is appended to one shard's write-ahead log. Only records change tables."""

    __slots__ = ()


class DataWrite(Record[R]):
    """A record that changes rows. It is quick to apply, and comes straight from a client."""

    __slots__ = ()


class GetCluster(Model, Request[replies.ClusterInfo]):
    """Return this shard's number, the number of shards, and every shard's URL."""


class OpenSession(Model, Request[replies.Done]):
    """Start tracking a client's write ids on this shard, so that retries are deduplicated."""

    client: Name


# Requests for rows. A sparse table is addressed by `keys`. A dense table is addressed by a range
# of positions in its flattened array, by default all the positions that this shard holds.


class Pull(Model, Request[replies.PullReply]):
    """Read rows from this shard. A pull creates no rows.

    `missing` says what to return for a key without a row: its initial value, or zeros. `select`
    chooses between the weights and one boolean per key.
    """

    table: Name
    generation: Name | None = None
    keys: KeyArray | None = None
    start: UInt63 | None = None
    stop: UInt63 | None = None
    missing: Missing = "initial"
    select: Literal["weights", "exists", "counted"] = "weights"


class Lookup(Model, Request[replies.LookupReply]):
    """Read rows from whichever shards hold them: by `keys`, or by raw `ids` with their `slot`."""

    table: Name
    keys: KeyArray | None = None
    slot: str | int | None = None
    ids: Annotated[list[str | int | float | None], Field(fail_fast=True)] | None = None
    missing: Missing = "initial"

    @model_validator(mode="after")
    def _check_form(self) -> Self:
        has_ids = self.ids is not None
        if (self.keys is not None) == has_ids or (self.slot is not None) != has_ids:
            raise ValueError("give either keys, or ids with their slot")
        if self.keys is not None and self.keys.ndim != 1:
            raise ValueError("keys must be a flat list")
        floats: Any = filter(float.__instancecheck__, self.ids or ())
        if max(map(abs, floats), default=0) >= EXACT_IN_DOUBLES:
            raise ValueError("an id has more digits than a JSON number keeps: send it as a string")
        return self


class DescribeRows(Model, Write[Description]):
    """Return statistics of this shard's rows of a table, scanning for at most `seconds`.

    The request changes nothing. It accepts a write id so that the client can poll for the result.
    """

    table: Name
    generation: Name | None = None
    seconds: Annotated[float, Field(gt=0, le=3600)] = 2


class Changes(Model, Request[replies.ChangesReply]):
    """Return the keys of a geo table that were written on this shard after version `since`."""

    table: Name
    generation: Name | None = None
    since: UInt63 | None = None


class Scan(Model, Request[replies.ScanReply]):
    """Return a page of about `rows` of this shard's rows, with optimizer `state` if requested.

    `keys_only` leaves out the weights. Worker `rank` of `size` gets only its share of the rows.
    With `since`, the scan has only the changes after that checkpoint. All of its requests must then
    have one `read_id`, which no other scan has, and each must be repeated while it gets status 202.
    """

    table: Name
    generation: Name | None = None
    cursor: UInt63 = 0
    rows: Annotated[int, Field(ge=1, le=KEYS_PER_REQUEST_MAX)] = 1000
    state: bool = False
    keys_only: bool = False
    rank: UInt63 = 0
    size: Annotated[int, Field(ge=1, le=SCAN_WORKERS_MAX)] = 1
    since: Name | None = None
    read_id: Name | None = None

    @model_validator(mode="after")
    def _check_share(self) -> Self:
        if self.rank >= self.size:
            raise ValueError(f"rank must be below size, which is {self.size}")
        if self.since is not None and self.read_id is None:
            raise ValueError("since needs a read_id")
        return self


class TableWrite(Model, DataWrite[R]):
    """A write to the rows of one table."""

    table: Name
    generation: Name | None = Field(default=None, kw_only=True)


class RowWrite(TableWrite[replies.Done]):
    """A write of `values`, at `keys` in a sparse table or from position `start` in a dense one."""

    values: ValueArray
    keys: KeyArray | None = None
    start: UInt63 | None = None


class Push(RowWrite):
    """Apply gradients on this shard. The gradients of a repeated key are summed first."""

    lr: NonNegative | None = None
    counts: ValueArray | None = None  # one row per key: shows, clicks and optionally the slot


class Set(RowWrite):
    """Overwrite weights on this shard, and keep optimizer state.

    If a key is repeated, its last row wins.
    """


class Delete(TableWrite[replies.RowCountReply]):
    """Remove keys from this shard, with their state and counts."""

    keys: KeyArray


class Restore(TableWrite[replies.Done]):
    """Store complete rows on this shard: weights, optimizer state and counts.

    For a dense table, `shape` is the shape that the rows were exported from. If the table's shape
    differs, the values are moved to their positions in it.
    """

    keys: KeyArray
    weights: ValueArray
    state: ValueArray | None = None
    counts: CountArray | None = None
    shape: Shape | None = None


# Requests that cover several tables. The arrays for the table at index `n` are named `<n>.keys`,
# `<n>.values` and `<n>.counts`.


class TableAddress(Model):
    """One table of a request that covers several."""

    table: Name
    generation: Name | None = None
    lr: NonNegative | None = None  # the learning rate, for a push only


TableAddresses = Annotated[list[TableAddress], Field(max_length=TABLES_MAX, fail_fast=True)]


class Pulls(Model, Request[replies.MultiPullReply]):
    """Read rows of several tables. For a dense table, read all that this shard holds."""

    pulls: TableAddresses
    arrays: NamedArrays = Field(default_factory=dict)


class Pushes(Model, DataWrite[replies.MultiPullReply]):
    """Apply gradients to several tables on this shard, then read the rows in `pulls`.

    All pushes are validated before any is applied. In the names of `arrays`, the pulls are numbered
    after the pushes.
    """

    pushes: TableAddresses = Field(default_factory=list, kw_only=True)
    arrays: NamedArrays = Field(default_factory=dict, kw_only=True)
    pulls: TableAddresses = Field(default_factory=list, kw_only=True)

    def unpacked(self) -> list[Push]:
        """Return one `Push` per table."""
        names, arrays = ("keys", "values", "counts"), cast(dict[str, Any], self.arrays)
        return [
            Push(
                **vars(part)
                | {name: arrays[key] for name in names if (key := f"{number}.{name}") in arrays}
            )
            for number, part in enumerate(self.pushes)
        ]


def pulls_in(request: Pulls | Pushes) -> list[Pull]:
    """Return one `Pull` for each table that the request reads."""
    first = len(request.pushes) if isinstance(request, Pushes) else 0
    return [
        Pull(address.table, address.generation, request.arrays.get(f"{number}.keys"))
        for number, address in enumerate(request.pulls, first)
    ]


def array_bytes(request: Model) -> int:
    """Return the total size of the arrays that a request carries."""
    values = [*vars(request).values(), *vars(request).get("arrays", {}).values()]
    return sum(value.nbytes for value in values if isinstance(value, np.ndarray))


def keys_in(request: Model) -> int:
    """Return the number of keys that a request carries."""
    if isinstance(request, Lookup) and request.ids is not None:
        return len(request.ids)
    keys = vars(request).get("keys")
    return 0 if keys is None else int(keys.size)


def fields_of(request: Model) -> dict[str, Any]:
    """Return the fields that are encoded in a request's frame: those that are not None."""
    return {name: value for name, value in vars(request).items() if value is not None}


# Requests about the entire cluster. Any shard accepts them.


class ListTables(Model, Request[replies.Tables]):
    """Return every table's spec and statistics."""


class GetTable(Model, Request[replies.TableStats]):
    """Return one table's spec and statistics."""

    table: Name


class ListCheckpoints(Model, Request[replies.Checkpoints]):
    """List the checkpoints in the store."""


class GetCheckpoint(Model, Request[replies.Checkpoint]):
    """Describe one checkpoint, from its manifest alone."""

    name: Name


class ClusterWrite(Model, Write[R]):
    """A change to the entire cluster. The coordinator, shard 0, runs these one at a time."""

    @property
    def subject(self) -> str | None:
        """The name of the table that the request affects, if it affects exactly one."""
        return None


class TableChange(ClusterWrite[R]):
    """A cluster write that affects one existing table."""

    table: Name

    @property
    def subject(self) -> str:
        return self.table


class CreateTable(ClusterWrite[replies.Done]):
    """Create a table on every shard, or give an otherwise equal one the spec's learning rate."""

    spec: Spec

    @property
    def table(self) -> str:
        return self.spec.name

    subject = table


class DropTable(TableChange[replies.Done]):
    """Remove a table from every shard."""


class AcceptLoss(TableChange[replies.Done]):
    """Put a table that has lost writes back in service, with the rows that are left."""


class Configure(TableChange[replies.Done]):
    """Change the settings that are given. A `clip_value` of null turns clipping off."""

    generation: Name | None = None
    lr: NonNegative | None = None
    weight_decay: NonNegative | None = None
    clip_value: Positive | None = None


class Shrink(TableChange[replies.RowCountReply]):
    """Multiply the counts by `decay`, then evict rows by score and idle time.

    `min_score` and `max_idle` override the table's settings for this call. Null turns one off.
    """

    generation: Name | None = None
    decay: Fraction = 1.0
    min_score: Float32 | None = None
    max_idle: Periods | None = None


class Clear(TableChange[replies.RowCountReply]):
    """Reset a table to the state in which it was created."""

    generation: Name | None = None


# The metadata key of the id that the checkpoints of one save of several namespaces share.
CLUSTER_SAVE_KEY = "cluster_save"


class Save(ClusterWrite[replies.Checkpoint]):
    """Save tables, by default all, from every shard.

    `is_manual` marks a save by an operator, who does not know the trainer's metadata. An earlier
    checkpoint of this name is then also kept if it has metadata that this save lacks.
    """

    name: Name
    tables: Annotated[list[Name], Field(max_length=TABLES_MAX, fail_fast=True)] | None = None
    metadata: Annotated[dict[str, JsonValue], AfterValidator(_check_metadata)] = Field(
        default_factory=dict
    )
    base: Name | None = None  # if set, only the changes since this checkpoint are written
    attachments: Annotated[dict[Name, list[replies.Piece]], Field(max_length=TABLES_MAX)] = Field(
        default_factory=dict
    )
    is_manual: bool = False

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        if self.tables == [] and not self.attachments:
            raise ValueError("tables: the list needs at least 1 item")
        return self

    @property
    def subject(self) -> str | None:
        return self.tables[0] if self.tables and len(self.tables) == 1 else None


class Attach(Model, Write[replies.Piece]):
    """Upload one part of an attachment for the checkpoint `name`.

    To include the part, list the returned piece in the `attachments` of the save.
    """

    name: Name
    upload: Annotated[str, Field(pattern=f"^{SAVE_ID.pattern}$", max_length=128)]
    data: PlainArray


class ReadAttachment(Model, Request[replies.AttachmentPart]):
    """Read one part of a checkpoint's attachment.

    With `save_id`, the request fails if another save has replaced the checkpoint.
    """

    name: Name
    attachment: Name
    part: UInt63 = 0
    save_id: Name | None = None


class VerifyCheckpoint(Model, Write[replies.Checkpoint]):
    """Read every piece that a checkpoint needs, and check it."""

    name: Name


class Load(ClusterWrite[replies.LoadReply]):
    """Load tables, by default all, on every shard. `into` and `optimizer` need a single table.

    `targets` has a new name for each of `tables`. The live tables in `keep_specs` keep their specs,
    and the saved rows are converted. With `save_id`, the request fails if another save has replaced
    the checkpoint.
    """

    name: Name
    tables: Names | None = None
    targets: Names | None = None
    keep_specs: Names | None = None
    into: Name | None = None
    optimizer: Optimizer | None = None
    weights_only: bool = False
    merge: bool = False
    resize: bool = False
    save_id: Name | None = None
    namespace: Namespace = ""  # set by the shard


class Adopt(ClusterWrite[replies.Done]):
    """Finish an import: its temporary `table` replaces the table `into`, or is merged into it."""

    table: Name
    generation: Name
    into: Name
    merge: bool = False
    weights_only: bool = False


class AdoptIfNew(Adopt):
    """Finish an import as `adopt` does, but if `into` has rows, drop the temporary table."""


class DeleteCheckpoint(ClusterWrite[replies.Done]):
    """Delete a checkpoint."""

    name: Name


class Prune(ClusterWrite[replies.PruneReply]):
    """Delete the checkpoints that match a pattern such as `day-*`, except the newest `keep`."""

    pattern: Annotated[str, Field(min_length=1, max_length=512)]
    keep: UInt63
    dry_run: bool = False
    is_scheduled: bool = False  # if so, the last checkpoint of every earlier model is kept too
    namespaces: list[Namespace] | None = None  # to prune each of these; only for a shard's own use


class Purge(ClusterWrite[replies.Done]):
    """Remove deleted rows from every shard's data folder and from the store, in all namespaces.

    A row remains in the checkpoints that were saved while it existed.
    """


class Publish(ClusterWrite[replies.Release]):
    """Verify a checkpoint, and make it a channel's current release.

    Without `force`, its weights must be finite, and it must have all tables and dense weights of
    the current release, with no table emptied. `is_scheduled` marks a publish by the save schedule,
    which a channel refuses while it is on hold after a rollback.
    """

    channel: Name
    name: Name
    is_scheduled: bool = False
    force: bool = False


class Rollback(ClusterWrite[replies.Release]):
    """Withdraw a channel's current release, and make the previous one current again."""

    channel: Name


class ListReleases(Model, Request[replies.Releases]):
    """List a channel's releases."""

    channel: Name
