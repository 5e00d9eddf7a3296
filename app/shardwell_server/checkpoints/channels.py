"""Channels: each is one file in the store, which lists its releases. Every function blocks."""

from datetime import UTC, datetime

import orjson
from pydantic import Field, ValidationError

from shardwell.protocol.errors import CheckpointError, ConflictError, NotFoundError
from shardwell.protocol.model import Model, is_name
from shardwell.protocol.replies import Release
from shardwell_server.checkpoints import library
from shardwell_server.stores.store import Store

VERSION = 1
_FOLDER = ".channels"
_RELEASES_MAX = 1000
_PROTECTED = 2  # the release in force, and the one that a rollback goes to


class Channel(Model):
    """The last of its `releases` is in force. `changed_by` tells a retry from a new call.

    After a rollback it `is_held`: scheduled saves do not publish to it until somebody does.
    """

    releases: list[Release] = Field(default_factory=list)
    is_held: bool = False
    changed_by: str = ""

    def with_release(self, name: str, save_id: str, token: str) -> "Channel":
        releases = self.releases
        if not releases or (releases[-1].name, releases[-1].save_id) != (name, save_id):
            releases = [*releases, Release(name, save_id, datetime.now(UTC))]
        return Channel(releases[-_RELEASES_MAX:], False, token)


def read(store: Store, channel: str) -> Channel:
    if (content := store.get(f"{_FOLDER}/{channel}")) is None:
        return Channel()
    try:
        fields = dict(orjson.loads(content))
        if fields.pop("version") > VERSION:
            detail = f"channel {channel!r} was written by a newer Shardwell"
            raise CheckpointError(detail, "checkpoint_too_new")
        return Channel.model_validate(fields)
    except (ValueError, TypeError, KeyError, ValidationError):
        raise CheckpointError(
            f"channel {channel!r} is damaged: delete {_FOLDER}/{channel} in the store, and publish"
        ) from None


def write(store: Store, name: str, channel: Channel) -> None:
    content = orjson.dumps({"version": VERSION} | channel.model_dump(mode="json"))
    store.put(f"{_FOLDER}/{name}", [memoryview(content)])


def roll_back(store: Store, name: str, token: str) -> Release:
    channel = read(store, name)
    if channel.changed_by == token:
        return channel.releases[-1]
    if len(channel.releases) < 2:
        raise NotFoundError(f"channel {name!r} has no earlier release", "checkpoint_not_found")
    earlier = channel.releases[-2]
    if library.read(store, earlier.name).save_id != earlier.save_id:
        detail = f"checkpoint {earlier.name!r} has been replaced since it was published"
        raise NotFoundError(f"{detail}: publish another", "checkpoint_not_found")
    write(store, name, Channel(channel.releases[:-1], True, token))
    return earlier


def protected(store: Store) -> dict[str, str]:
    """For each checkpoint that must stay as it is, a channel that needs it."""
    return {
        release.name: channel
        for channel in filter(is_name, store.files(_FOLDER))
        for release in _recent(store, channel)
    }


def require_unprotected(store: Store, name: str, action: str) -> None:
    if (channel := protected(store).get(name)) is not None:
        raise ConflictError(
            f"checkpoint {name!r} cannot be {action}: it is one of the last two releases of "
            f"channel {channel!r}. Save under another name, or publish others first",
            "published",
        )


def _recent(store: Store, channel: str) -> list[Release]:
    try:
        return read(store, channel).releases[-_PROTECTED:]
    except CheckpointError as error:
        if error.code == "checkpoint_damaged":  # which must not stop all saves
            return []
        raise
