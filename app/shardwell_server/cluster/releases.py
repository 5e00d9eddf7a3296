"""Publishing, rolling back and pruning. Every function blocks, and is called in shard 0's turn."""

from fnmatch import fnmatchcase

from shardwell.protocol import replies, requests
from shardwell.protocol.errors import CheckpointError, ConflictError
from shardwell.protocol.model import split_name
from shardwell_server.checkpoints import channels, library
from shardwell_server.checkpoints.contents import Contents
from shardwell_server.cluster.origins import supersedes
from shardwell_server.stores.store import Store


def verified(store: Store, request: requests.Publish) -> Contents:
    """It needs no turn. A schedule does not read again what it has published before."""
    contents, channel = Contents.of(store, request.name), channels.read(store, request.channel)
    if request.is_scheduled and channel.is_held:
        raise _held(request.channel)
    contents.verify({each.save_id for each in channel.releases} if request.is_scheduled else set())
    return contents


def publish(contents: Contents, request: requests.Publish, token: str) -> replies.Release:
    store, save_id = contents.store, contents.manifest.save_id
    if library.read(store, request.name).save_id != save_id:
        detail = f"checkpoint {request.name!r} was replaced while it was verified: publish it again"
        raise CheckpointError(detail, "store_failed")
    channel = channels.read(store, request.channel)
    if request.is_scheduled and channel.is_held:
        raise _held(request.channel)
    channel = channel.with_release(request.name, save_id, token)
    channels.write(store, request.channel, channel)
    return channel.releases[-1]


def delete(store: Store, name: str) -> None:
    channels.require_unprotected(store, name, "deleted")
    library.delete(store, name)


def prune(store: Store, request: requests.Prune) -> replies.Pruned:
    """The newest few stay, and so do releases, and the last of a model that none goes on with."""
    pattern, namespace = split_name(request.pattern)
    series = [
        each
        for each in library.list_all(store).checkpoints
        if split_name(each.name)[1] == namespace and fnmatchcase(split_name(each.name)[0], pattern)
    ]
    older = series[: max(0, len(series) - request.keep)]
    kept, protected, going = series[len(older) :], channels.protected(store), list[str]()
    for each in reversed(older):
        if kept and not any(supersedes(newer, each) for newer in kept):
            kept.append(each)
        elif each.name not in protected:
            going.insert(0, each.name)
    for name in () if request.dry_run else going:
        library.delete(store, name)
    return replies.Pruned(going)


def _held(channel: str) -> ConflictError:
    detail = f"channel {channel!r} was rolled back, and waits for somebody to publish to it"
    return ConflictError(detail, "channel_held")
