"""The requests with which the command line examines a shard's settings and its checkpoint store."""

from typing import Annotated, Literal

from pydantic import Field

from shardwell.protocol import replies
from shardwell.protocol.arrays import PlainArray
from shardwell.protocol.model import SAVE_ID, Model, Name
from shardwell.protocol.requests import Request, Write


class ShardHealth(replies.Reply):
    """How a shard protects its rows.

    `fsync` is its flag of that name, and is absent if the shard has no write-ahead log.
    `is_exposed` says that it listens beyond loopback, or accepts a proxy's host name. On shard 0,
    `origins` has each table's origin, as a checkpoint of it would.
    """

    uptime_s: float
    fsync: Literal["always", "second"] | None
    is_log_broken: bool
    has_tokens: bool
    has_tls: bool
    is_exposed: bool
    save_every_s: float | None
    failed_saves: int
    origins: dict[str, str]


class StoreHealth(replies.Reply):
    """The checkpoint store as one shard sees it. `problem` says why it cannot be used.

    `marker` changes with every save and delete, so shards that share a store see the same one.
    Only a folder has `free_bytes`. `is_beside_data` says that it is on the data folder's disk.
    `incomplete` has a cause for each of the requested checkpoints that was found to lack a file.
    """

    problem: str | None = None
    marker: str | None = None
    free_bytes: int | None = None
    is_beside_data: bool = False
    incomplete: list[str] = Field(default_factory=list)


class Channels(replies.Reply):
    """Each readable channel's releases, by name. `unreadable` maps the others to the cause.

    Only the last two releases are listed: the current one, and the one that a rollback restores.
    """

    channels: dict[str, replies.Releases]
    unreadable: dict[str, str]


class CheckpointFile(replies.ArrayReply):
    """A file's bytes."""

    data: PlainArray


class GetHealth(Model, Request[ShardHealth]):
    """Return this shard's uptime, and its settings for durability, access and scheduled saves."""


class CheckStore(Model, Request[StoreHealth]):
    """Have this shard read from its store and, unless it is read-only, write and delete a probe.

    It also looks for the files of `checkpoints`, for as long as a quick answer allows.
    """

    checkpoints: list[Name] = Field(default_factory=list)


class ListChannels(Model, Request[Channels]):
    """List the channels in the store."""


class DeleteChannel(Model, Write[replies.Done]):
    """Delete a channel and its history, but not its checkpoints."""

    channel: Name


class ReadManifest(Model, Request[CheckpointFile]):
    """Return a checkpoint's manifest as it is stored."""

    name: Name


class ReadSavedFile(Model, Request[CheckpointFile]):
    """Return a file that the save `save_id` of the checkpoint `name` wrote.

    Any file but an index needs the admin scope, as loading those rows would.
    """

    name: Name
    save_id: Annotated[str, Field(pattern=f"^{SAVE_ID.pattern}$", max_length=128)]
    file: Name
