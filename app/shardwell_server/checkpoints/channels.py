"""Channels: each is one file in the store, which lists its releases. Every function blocks."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Literal

import orjson
from pydantic import Field

from shardwell.protocol.errors import CheckpointError, ConflictError, NotFoundError
from shardwell.protocol.model import Model, is_name, split_name
from shardwell.protocol.replies import Release
from shardwell.protocol.requests import Publish
from shardwell_server.checkpoints import library
from shardwell_server.stores.store import Store

VERSION = 1
_FOLDER = ".channels"
_RELEASES_MAX = 1000
_PROTECTED = 2  # the release in force, and the one that a rollback goes to
# A channel changes during saves, so this keeps it apart from whatever relies on its state.
_changing = threading.Lock()


class Channel(Model):
    """The last of its `releases` is in force. `changed_by` tells a retry from a new call.

    After a rollback it `is_held`: scheduled saves do not publish to it until somebody does.
    """

    releases: list[Release] = Field(default_factory=list)
    is_held: bool = False
    changed_by: str = ""

    def was_rolled_back_since(self, before: "Channel") -> bool:
        is_withdrawn = any(each not in self.releases for each in before.releases[-1:])
        return is_withdrawn or (self.is_held and self.changed_by != before.changed_by)

    def with_release(self, name: str, save_id: str, token: str) -> "Channel":
        releases = self.releases
        if not releases or (releases[-1].name, releases[-1].save_id) != (name, save_id):
            releases = [*releases, Release(name, save_id, datetime.now(UTC))]
        return Channel(releases[-_RELEASES_MAX:], False, token)


def read(store: Store, channel: str) -> Channel:
    if (content := store.get(f"{_FOLDER}/{channel}")) is not None:
        return _decode(channel, bytes(content))
    store.files(_FOLDER)  # only a listing tells of a bucket that does not exist
    return Channel()


def add_release(
    store: Store, request: Publish, save_id: str, token: str, before: Channel
) -> Release:
    """`before` is the channel as it was when the request came."""
    with _changing:
        if library.read(store, request.name).save_id != save_id:
            detail = f"checkpoint {request.name!r} was replaced while it was verified"
            raise CheckpointError(f"{detail}: publish it again", "store_failed")
        channel = open_to(store, request)
        if channel.was_rolled_back_since(before):
            detail = f"channel {request.channel!r} was rolled back while {request.name!r} was"
            raise ConflictError(f"{detail} verified: to undo that, publish again", "channel_held")
        channel = channel.with_release(request.name, save_id, token)
        _write(store, request.channel, channel)
    return channel.releases[-1]


def open_to(store: Store, request: Publish) -> Channel:
    """It refuses a schedule's release while the channel is held."""
    channel = read(store, request.channel)
    if request.is_scheduled and channel.is_held:
        detail = f"channel {request.channel!r} was rolled back, and waits for somebody to publish"
        raise ConflictError(detail, "channel_held")
    return channel


def roll_back(store: Store, name: str, token: str) -> Release:
    with _changing:
        channel = read(store, name)
        if channel.changed_by == token:
            return channel.releases[-1]
        if len(channel.releases) < 2:
            raise NotFoundError(f"channel {name!r} has no earlier release", "checkpoint_not_found")
        earlier = channel.releases[-2]
        found = library.replaced_by_a_save(store, earlier.name)
        if found is None or found.save_id != earlier.save_id:
            raise NotFoundError(
                f"the release before, {earlier.name!r}, has been deleted, replaced or damaged "
                "since it was published: publish another checkpoint",
                "checkpoint_not_found",
            )
        _write(store, name, Channel(channel.releases[:-1], True, token))
    return earlier


def protected(store: Store, namespace: str, *, passes_damage: bool = False) -> dict[str, str]:
    """For each of a namespace's checkpoints that must stay as it is, a channel that needs it."""
    needed: dict[str, str] = {}
    for channel in filter(is_name, store.files(_FOLDER)):
        try:
            releases = read(store, channel).releases if split_name(channel)[1] == namespace else []
        except CheckpointError as error:
            if not passes_damage or error.code != "checkpoint_damaged":
                raise
        else:
            needed |= {release.name: channel for release in releases[-_PROTECTED:]}
    return needed


def require_unprotected(store: Store, name: str, action: Literal["deleted", "replaced"]) -> None:
    # A damaged channel must not stop training from being saved.
    needed = protected(store, split_name(name)[1], passes_damage=action == "replaced")
    if name in needed:
        raise ConflictError(
            f"checkpoint {name!r} cannot be {action}: it is one of the last two releases of "
            f"channel {needed[name]!r}. "
            + ("Publish others first" if action == "deleted" else "Save under another name"),
            "published",
        )


@contextmanager
def unprotected(store: Store, name: str, action: Literal["deleted", "replaced"]) -> Iterator[None]:
    """It refuses a checkpoint that a channel needs, and no channel comes to need it meanwhile."""
    with _changing:
        require_unprotected(store, name, action)
        yield


@functools.lru_cache(maxsize=16)  # a read-only shard reads the same text every second
def _decode(channel: str, content: bytes) -> Channel:
    try:
        fields = dict(orjson.loads(content))
        if fields.pop("version") > VERSION:
            detail = f"channel {channel!r} was written by a newer Shardwell"
            raise CheckpointError(detail, "checkpoint_too_new")
        return Channel.model_validate(fields)
    except (ValueError, TypeError, KeyError):
        raise CheckpointError(
            f"channel {channel!r} is damaged: delete {_FOLDER}/{channel} in the store, and publish"
        ) from None


def _write(store: Store, name: str, channel: Channel) -> None:
    content = orjson.dumps({"version": VERSION} | channel.model_dump(mode="json"))
    store.put(f"{_FOLDER}/{name}", [memoryview(content)])
