"""Release channels. Each is one file in the store, which lists its releases.

Every function blocks, and may be called from any thread.
"""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Literal

from pydantic import Field

from shardwell.protocol.errors import CheckpointError, ConflictError, NotFoundError
from shardwell.protocol.model import Model, is_name, split_name
from shardwell.protocol.replies import Release, WithdrawnRelease
from shardwell.protocol.requests import Publish
from shardwell.runtime import checksummed_json
from shardwell_server.checkpoints import repository
from shardwell_server.stores.store import CheckpointStore

VERSION = 2
_FOLDER = ".channels"
_RELEASES_MAX = 1000
_PROTECTED_RELEASES = 2  # the current release, and the one that a rollback returns to
# A publish or rollback may run during a save or a delete. This lock serializes it with their checks
# that no channel needs a checkpoint.
_channel_lock = threading.Lock()


class Channel(Model):
    """A channel's stored state. The last of `releases` is the current one.

    `changed_by` is the idempotency token of the last change, which tells a retry from a new call. A
    rollback sets `is_held`, which stops scheduled saves from publishing until somebody publishes
    manually.
    """

    releases: list[Release] = Field(default_factory=list)
    is_held: bool = False
    changed_by: str = ""

    def was_rolled_back_since(self, before: "Channel") -> bool:
        is_withdrawn = any(release not in self.releases for release in before.releases[-1:])
        return is_withdrawn or (self.is_held and self.changed_by != before.changed_by)

    def with_release(self, name: str, save_id: str, token: str) -> "Channel":
        releases = self.releases
        if not releases or (releases[-1].name, releases[-1].save_id) != (name, save_id):
            releases = [*releases, Release(name, save_id, datetime.now(UTC))]
        return Channel(releases[-_RELEASES_MAX:], False, token)

    def rolled_back(self, token: str) -> "Channel":
        """Return the channel with its current release recorded as withdrawn in the previous one."""
        *older, previous, current = self.releases
        last = WithdrawnRelease(current.name, current.save_id, current.published, datetime.now(UTC))
        withdrawn = [*previous.withdrawn, last, *current.withdrawn][-_RELEASES_MAX:]
        return Channel([*older, previous.with_changes({"withdrawn": withdrawn})], True, token)


def key_of(channel: str) -> str:
    return f"{_FOLDER}/{channel}"


def read(store: CheckpointStore, channel: str) -> Channel:
    if (content := store.get(key_of(channel))) is not None:
        return _decode(channel, bytes(content))
    store.files(_FOLDER)  # raises if the bucket does not exist, which `get` cannot tell
    return Channel()


def list_names(store: CheckpointStore) -> list[str]:
    """List the channels of all namespaces, including damaged ones."""
    return list(filter(is_name, store.files(_FOLDER)))


def delete(store: CheckpointStore, name: str) -> None:
    """Delete a channel and its history. Its checkpoints stay, and are no longer protected."""
    with _channel_lock:
        store.delete(key_of(name))


def add_release(
    store: CheckpointStore,
    request: Publish,
    save_id: str,
    token: str,
    before: Channel,
    require_successor: Callable[[Channel], None],
) -> Release:
    """Append a release that was checked against `before`, the channel when the request came.

    If another release has been added since, `require_successor` checks it against that one.
    """
    with _channel_lock:
        if repository.read(store, request.name).save_id != save_id:
            detail = f"checkpoint {request.name!r} was replaced while it was verified"
            raise CheckpointError(f"{detail}: publish it again", "store_failed")
        channel = read_for_publish(store, request)
        if channel.was_rolled_back_since(before):
            detail = f"channel {request.channel!r} was rolled back while {request.name!r} was"
            raise ConflictError(f"{detail} verified: to undo that, publish again", "channel_held")
        if channel.releases[-1:] != before.releases[-1:]:
            require_successor(channel)
        channel = channel.with_release(request.name, save_id, token)
        _write(store, request.channel, channel)
    return channel.releases[-1]


def read_for_publish(store: CheckpointStore, request: Publish) -> Channel:
    """Read the channel, and raise if the publish is a scheduled one and the channel is on hold."""
    channel = read(store, request.channel)
    if request.is_scheduled and channel.is_held:
        detail = f"channel {request.channel!r} was rolled back, and waits for somebody to publish"
        raise ConflictError(detail, "channel_held")
    return channel


def roll_back(store: CheckpointStore, name: str, token: str) -> Release:
    """Withdraw the current release and return the previous one. A retry with `token` is a no-op."""
    with _channel_lock:
        channel = read(store, name)
        if channel.changed_by == token:
            return channel.releases[-1]
        if len(channel.releases) < 2:
            raise NotFoundError(f"channel {name!r} has no earlier release", "checkpoint_not_found")
        earlier = channel.releases[-2]
        manifest = repository.read_if_intact(store, earlier.name)
        if manifest is None or manifest.save_id != earlier.save_id:
            raise NotFoundError(
                f"the release before, {earlier.name!r}, has been deleted, replaced or damaged "
                "since it was published: publish another checkpoint",
                "checkpoint_not_found",
            )
        _write(store, name, channel := channel.rolled_back(token))
    return channel.releases[-1]


def protected_checkpoints(
    store: CheckpointStore, channels: Iterable[str], *, replacing: str | None = None
) -> dict[str, str]:
    """Map each checkpoint that one of these channels needs unchanged to that channel's name.

    A damaged channel raises, but must not stop training from being saved. So for a save that is
    `replacing` a checkpoint, it only protects that one, if its text still mentions it.
    """
    needed: dict[str, str] = {}
    for channel in channels:
        try:
            releases = read(store, channel).releases
        except CheckpointError as error:
            if replacing is None or error.code != "checkpoint_damaged":
                raise
            if _mentions(store, channel, replacing):
                raise
        else:
            needed |= {release.name: channel for release in releases[-_PROTECTED_RELEASES:]}
    return needed


def require_unprotected(
    store: CheckpointStore, name: str, action: Literal["deleted", "replaced"]
) -> None:
    channels = _names_by_namespace(store)[split_name(name).namespace]
    needed = protected_checkpoints(
        store, channels, replacing=name if action == "replaced" else None
    )
    if name in needed:
        raise ConflictError(
            f"checkpoint {name!r} cannot be {action}: it is one of the last two releases of "
            f"channel {needed[name]!r}. "
            + ("Publish others first" if action == "deleted" else "Save under another name"),
            "published",
        )


@contextmanager
def while_unprotected(
    store: CheckpointStore, name: str, action: Literal["deleted", "replaced"]
) -> Iterator[None]:
    """Raise if a channel needs the checkpoint, and block changes to channels until exit."""
    with _channel_lock:
        require_unprotected(store, name, action)
        yield


@contextmanager
def while_unchanged(store: CheckpointStore) -> Iterator[defaultdict[str, list[str]]]:
    """Yield the channels' names by namespace, and block changes to channels until exit."""
    with _channel_lock:
        yield _names_by_namespace(store)


def _names_by_namespace(store: CheckpointStore) -> defaultdict[str, list[str]]:
    names = defaultdict[str, list[str]](list)
    for name in list_names(store):
        names[split_name(name).namespace].append(name)
    return names


def _mentions(store: CheckpointStore, channel: str, checkpoint: str) -> bool:
    """Search a damaged channel for a checkpoint's name or save id, of which one may be intact."""
    text = bytes(store.get(key_of(channel)) or b"").decode(errors="replace")
    manifest = repository.read_if_intact(store, checkpoint)
    return f'"{checkpoint}"' in text or (manifest is not None and manifest.save_id in text)


@functools.lru_cache(maxsize=4)  # a read-only shard reads the same text every second
def _decode(channel: str, content: bytes) -> Channel:
    try:
        fields = checksummed_json.decode(content, required_since=2)
        if fields.pop("version") > VERSION:
            detail = f"channel {channel!r} was written by a newer Shardwell"
            raise CheckpointError(detail, "checkpoint_too_new")
        return Channel.model_validate(fields)
    except (ValueError, TypeError, KeyError):
        raise CheckpointError(
            f"channel {channel!r} is damaged: delete {_FOLDER}/{channel} in the store, and publish"
        ) from None


def _write(store: CheckpointStore, name: str, channel: Channel) -> None:
    content = checksummed_json.encode({"version": VERSION} | channel.model_dump(mode="json"))
    store.put(key_of(name), [memoryview(content)])
