"""What can be asked of a shard. Each class names its reply."""

from collections.abc import Sequence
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
    TABLES_MAX,
)
from shardwell.protocol.model import NAMESPACE, SAVE_ID, Float32, Model, Name
from shardwell.protocol.optimizers import NonNegative, Optimizer, Positive
from shardwell.protocol.specs import Shape, Spec

R = TypeVar("R", covariant=True)


def _check_metadata(metadata: dict[str, JsonValue]) -> dict[str, JsonValue]:
    level: list[JsonValue] = [metadata]
    for _ in range(METADATA_DEPTH_MAX):
        nested = [each for each in level if isinstance(each, dict | list)]
        level = [
            item for each in nested for item in (each.values() if isinstance(each, dict) else each)
        ]
    if any(isinstance(each, dict | list) for each in level):
        raise ValueError(f"it is nested more than {METADATA_DEPTH_MAX} deep")
    try:
        encoded = orjson.dumps(metadata)
    except TypeError as error:
        raise ValueError(f"it cannot be stored as JSON: {error}") from None
    if len(encoded) > METADATA_BYTES_MAX:
        raise ValueError(f"it is over the limit of {METADATA_BYTES_MAX} bytes")
    if orjson.loads(encoded) != metadata:
        raise ValueError("it holds NaN or infinity, which JSON cannot")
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
Select = Literal["weights", "exists", "counted"]
Position = Annotated[int, Field(ge=0, lt=1 << 63)]
Names = Annotated[list[Name], Field(min_length=1, max_length=TABLES_MAX, fail_fast=True)]


class WriteId(NamedTuple):
    """`floor` is the lowest sequence number whose answer the client still waits for."""

    client: Name
    sequence: Position
    floor: Position


class Request(Generic[R]):
    __slots__ = ()


class Write(Request[R]):
    """Carried out once, however often it is sent with the same write id."""

    __slots__ = ()


class Record(Write[R]):
    """A change to one shard's tables. There is no other way to change them."""

    __slots__ = ()


class DataWrite(Record[R]):
    """A change to some rows, which is quick and comes straight from a client."""

    __slots__ = ()


class GetCluster(Model, Request[replies.ClusterInfo]):
    """This shard's number, the count, and every shard's URL."""


class OpenSession(Model, Request[replies.Done]):
    """Start remembering which of a client's writes this shard has applied."""

    client: Name


# Rows. A sparse table takes `keys`; a dense one takes a range of flat positions, by default all
# that this shard holds.


class Pull(Model, Request[replies.Rows]):
    """Read rows of this shard. Nothing is stored."""

    table: Name
    generation: Name | None = None
    keys: KeyArray | None = None
    start: Position | None = None
    stop: Position | None = None
    missing: Missing = "initial"
    select: Select = "weights"


class Lookup(Model, Request[replies.LookedUp]):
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
    """What this shard's rows of a table are like. It changes nothing, and ends in `seconds`."""

    table: Name
    generation: Name | None = None
    seconds: Annotated[float, Field(gt=0, le=3600)] = 2


class Changes(Model, Request[replies.Changed]):
    """The keys of a geo table that were written on this shard after version `since`."""

    table: Name
    generation: Name | None = None
    since: Position | None = None


class Scan(Model, Request[replies.Scanned]):
    """A page of about `rows` of this shard's rows, with optimizer state if that is asked for."""

    table: Name
    generation: Name | None = None
    cursor: Position = 0
    rows: Annotated[int, Field(ge=1, le=KEYS_PER_REQUEST_MAX)] = 1000
    state: bool = False


class TableWrite(Model, DataWrite[R]):
    table: Name
    generation: Name | None = Field(default=None, kw_only=True)


class RowWrite(TableWrite[replies.Done]):
    values: ValueArray
    keys: KeyArray | None = None
    start: Position | None = None


class Push(RowWrite):
    """Apply gradients on this shard. A repeated key's are summed, then applied once."""

    lr: NonNegative | None = None
    counts: ValueArray | None = None  # for each key its shows, its clicks and perhaps its slot


class Set(RowWrite):
    """Overwrite weights on this shard, and keep optimizer state. A repeated key's last wins."""


class Delete(TableWrite[replies.Removed]):
    """Remove keys from this shard, with their state and counts."""

    keys: KeyArray


class Restore(TableWrite[replies.Done]):
    """Store whole rows on this shard. Dense rows that were cut from another `shape` are moved."""

    keys: KeyArray
    weights: ValueArray
    state: ValueArray | None = None
    counts: CountArray | None = None
    shape: Shape | None = None


# Several tables in one request. The arrays of part `n` are named `<n>.keys`, `<n>.values`, ...


class TableAddress(Model):
    table: Name
    generation: Name | None = None
    lr: NonNegative | None = None  # of a push


TableAddresses = Annotated[list[TableAddress], Field(max_length=TABLES_MAX, fail_fast=True)]


class Pulls(Model, Request[replies.Pulled]):
    """Read rows of several tables; of a dense one, all that this shard holds."""

    pulls: TableAddresses
    arrays: NamedArrays = Field(default_factory=dict)


class CarriesPushes(Model):
    pushes: TableAddresses = Field(default_factory=list, kw_only=True)
    arrays: NamedArrays = Field(default_factory=dict, kw_only=True)

    def unpacked(self) -> list[Push]:
        names, arrays = ("keys", "values", "counts"), cast(dict[str, Any], self.arrays)
        return [
            Push(
                **vars(part)
                | {name: arrays[key] for name in names if (key := f"{number}.{name}") in arrays}
            )
            for number, part in enumerate(self.pushes)
        ]


class Pushes(CarriesPushes, DataWrite[replies.Pulled]):
    """Apply gradients to several tables on this shard, all checked first. Then answer `pulls`.

    Those are numbered on from the pushes.
    """

    pulls: TableAddresses = Field(default_factory=list, kw_only=True)

    @classmethod
    def of(cls, pushes: Sequence[Push]) -> Self:
        arrays = {
            f"{number}.{name}": array
            for number, push in enumerate(pushes)
            for name, array in push
            if isinstance(array, np.ndarray)
        }
        addresses = [TableAddress(push.table, push.generation, push.lr) for push in pushes]
        return cls(pushes=addresses, arrays=arrays)


def pulls_in(request: Pulls | Pushes) -> list[Pull]:
    first = len(request.pushes) if isinstance(request, Pushes) else 0
    return [
        Pull(address.table, address.generation, request.arrays.get(f"{number}.keys"))
        for number, address in enumerate(request.pulls, first)
    ]


def array_bytes(request: Model) -> int:
    values = [*vars(request).values(), *vars(request).get("arrays", {}).values()]
    return sum(each.nbytes for each in values if isinstance(each, np.ndarray))


def keys_in(request: Model) -> int:
    if isinstance(request, (Pulls, CarriesPushes)):
        return sum(each.size for name, each in request.arrays.items() if name.endswith("keys"))
    if isinstance(request, Lookup) and request.ids is not None:
        return len(request.ids)
    keys = vars(request).get("keys")
    return 0 if keys is None else int(keys.size)


def fields_of(request: Model) -> dict[str, Any]:
    """What a frame holds of a request."""
    return {name: value for name, value in vars(request).items() if value is not None}


# The whole cluster, asked of any shard.


class ListTables(Model, Request[replies.Tables]):
    """Every table's spec and statistics."""


class GetTable(Model, Request[replies.TableStats]):
    """One table's spec and statistics."""

    table: Name


class ListCheckpoints(Model, Request[replies.Checkpoints]):
    """The checkpoints in the store."""


class ClusterWrite(Model, Write[R]):
    """Shard 0 carries these out, one at a time."""

    @property
    def subject(self) -> str | None:
        """The one table that it concerns, if it concerns no other."""
        return None


class TableChange(ClusterWrite[R]):
    table: Name

    @property
    def subject(self) -> str:
        return self.table


class CreateTable(ClusterWrite[replies.Done]):
    """Create a table on every shard, unless one with an equal spec exists."""

    spec: Spec

    @property
    def table(self) -> str:
        return self.spec.name

    subject = table


class DropTable(TableChange[replies.Done]):
    """Remove a table from every shard."""


class Configure(TableChange[replies.Done]):
    """Change the settings that are given. A `clip_value` of null turns clipping off."""

    generation: Name | None = None
    lr: NonNegative | None = None
    weight_decay: NonNegative | None = None
    clip_value: Positive | None = None


class Shrink(TableChange[replies.Removed]):
    """Decay counts, then evict. A setting that is given holds for this call; null turns it off."""

    generation: Name | None = None
    decay: Fraction = 1.0
    min_score: Float32 | None = None
    max_idle: Periods | None = None


class Clear(TableChange[replies.Removed]):
    """Make a table as it was when it was created."""

    generation: Name | None = None


class Save(ClusterWrite[replies.Checkpoint]):
    """Save tables, by default all, from every shard."""

    name: Name
    tables: Annotated[list[Name], Field(max_length=TABLES_MAX, fail_fast=True)] | None = None
    metadata: Annotated[dict[str, JsonValue], AfterValidator(_check_metadata)] = Field(
        default_factory=dict
    )
    base: Name | None = None  # a checkpoint, since which only the changes are written
    attachments: Annotated[dict[Name, list[replies.Piece]], Field(max_length=TABLES_MAX)] = Field(
        default_factory=dict
    )

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        if self.tables == [] and not self.attachments:
            raise ValueError("tables: it needs at least 1 item")
        return self


class Attach(Model, Write[replies.Piece]):
    """Store a part of an attachment. A save of this name then lists what was answered."""

    name: Name
    upload: Annotated[str, Field(pattern=f"^{SAVE_ID.pattern}$", max_length=128)]
    data: PlainArray


class ReadAttachment(Model, Request[replies.Attached]):
    """One part of a checkpoint's attachment. With `save_id`, it must still be that save."""

    name: Name
    attachment: Name
    part: Position = 0
    save_id: Name | None = None


class VerifyCheckpoint(Model, Write[replies.Checkpoint]):
    """Read every piece that a checkpoint needs, and check it."""

    name: Name


class Load(ClusterWrite[replies.Loaded]):
    """Load tables, by default all, on every shard. `into` and `optimizer` need a single table."""

    name: Name
    tables: Names | None = None
    into: Name | None = None
    optimizer: Optimizer | None = None
    weights_only: bool = False
    merge: bool = False
    resize: bool = False
    namespace: Annotated[str, Field(pattern=f"^{NAMESPACE}$")] = ""  # which the shard sets


class Adopt(ClusterWrite[replies.Done]):
    """End an import: the table that it filled replaces `into`, or is merged into it."""

    table: Name
    generation: Name
    into: Name
    merge: bool = False
    weights_only: bool = False


class AdoptIfNew(Adopt):
    """As `adopt`, unless `into` has rows: the table that was filled is then dropped."""


class DeleteCheckpoint(ClusterWrite[replies.Done]):
    """Delete a checkpoint."""

    name: Name


class Prune(ClusterWrite[replies.Pruned]):
    """Of the checkpoints whose names match a pattern such as `day-*`, delete all but the newest."""

    pattern: Annotated[str, Field(min_length=1, max_length=512)]
    keep: Position
    dry_run: bool = False
    is_scheduled: bool = False  # it then keeps the last checkpoint of every earlier model


class Publish(ClusterWrite[replies.Release]):
    """Verify a checkpoint, and make it the release in force on a channel."""

    channel: Name
    name: Name
    is_scheduled: bool = False


class Rollback(ClusterWrite[replies.Release]):
    """Withdraw a channel's last release, so that the one before is in force again."""

    channel: Name


class ListReleases(Model, Request[replies.Releases]):
    """A channel's releases."""

    channel: Name
