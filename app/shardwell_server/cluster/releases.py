"""Publishing, deleting and pruning. Every function blocks, and is called on shard 0."""

from fnmatch import fnmatchcase
from itertools import pairwise

from shardwell.protocol import replies, requests
from shardwell.protocol.errors import ConflictError
from shardwell.protocol.model import split_name
from shardwell_server.checkpoints import channels, library
from shardwell_server.checkpoints.contents import Contents
from shardwell_server.cluster.origins import supersedes
from shardwell_server.stores.store import Store


def verify(store: Store, request: requests.Publish, channel: channels.Channel) -> str:
    """It gives the save's id. A schedule does not read again what it has published before."""
    contents = Contents.of(store, request.name)
    if request.is_scheduled and channel.releases:
        _require_same_model(contents, channel.releases[-1].name, request.channel)
    contents.verify({each.save_id for each in channel.releases} if request.is_scheduled else set())
    return contents.manifest.save_id


def delete(store: Store, name: str) -> None:
    with channels.unprotected(store, name, "deleted"):
        library.delete(store, name)


def prune(store: Store, request: requests.Prune) -> replies.Pruned:
    """The newest few stay, and so do releases, and the last checkpoint of the model before.

    Nobody watches a schedule, so that keeps the last of every model that none goes on with.
    """
    pattern, namespace = split_name(request.pattern)
    series = [
        each
        for each in library.list_all(store).checkpoints
        if split_name(each.name)[1] == namespace and fnmatchcase(split_name(each.name)[0], pattern)
    ]
    older = series[: max(0, len(series) - request.keep)]
    kept, protected, going = series[len(older) :], channels.protected(store, namespace), list[str]()
    for each in reversed(older):
        is_last_of_its_model = bool(kept) and not any(supersedes(newer, each) for newer in kept)
        if is_last_of_its_model and (request.is_scheduled or _are_of_one_model(kept)):
            kept.append(each)
        elif each.name not in protected:
            going.insert(0, each.name)
    for name in [] if request.dry_run else list(going):
        try:
            delete(store, name)
        except ConflictError:  # it has been published meanwhile
            going.remove(name)
    return replies.Pruned(going)


def _require_same_model(contents: Contents, in_force: str, channel: str) -> None:
    """A cluster that has lost its model, and trains a new one, must not put that in production."""
    served = library.replaced_by_a_save(contents.store, in_force)
    if served and not supersedes(contents.manifest.summary(""), served.summary("")):
        raise ConflictError(
            f"checkpoint {contents.name!r} was not published, since its model was not trained on "
            f"from {in_force!r}, which channel {channel!r} has. To serve it, publish it by hand",
            "published",
        )


def _are_of_one_model(checkpoints: list[replies.Checkpoint]) -> bool:
    ordered = sorted(checkpoints, key=lambda each: each.created)
    return all(supersedes(newer, older) for older, newer in pairwise(ordered))
