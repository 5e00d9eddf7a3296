"""Publishes, deletes and prunes checkpoints, for the coordinator.

A release is a checkpoint that has been published to a channel, from which serving clusters load it.
Every function blocks on the checkpoint store, so call it in a worker thread.
"""

from collections import Counter
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cache, partial
from itertools import pairwise

from shardwell.protocol import replies, requests
from shardwell.protocol.errors import CheckpointError, ConflictError
from shardwell.protocol.model import split_name
from shardwell_server.checkpoints import channels, comparison, kept, non_finite, repository
from shardwell_server.checkpoints.manifest_cache import CheckpointLister
from shardwell_server.checkpoints.reader import CheckpointReader
from shardwell_server.checkpoints.torch_state import TorchState
from shardwell_server.coordinator.origins import supersedes
from shardwell_server.stores.store import CheckpointStore

_ROW_LOSS_FACTOR = 4  # a model that shrank by more than this may have lost rows by accident


def verify(
    store: CheckpointStore, request: requests.Publish, channel: channels.Channel
) -> CheckpointReader:
    """Check that a checkpoint is intact and safe to serve, and return it.

    It skips the pieces that were verified for the channel's last two releases, unless their folders
    show signs of damage. Scheduled saves alternate between two chains, which is why it is two.
    """

    def check(reader: CheckpointReader) -> None:
        _require_successor(reader, request, channel)
        if not request.force:
            _require_finite(reader)
        reader.verify(_verified_layers(reader, channel))

    return CheckpointReader.checked(store, request.name, check)


def add(
    reader: CheckpointReader, request: requests.Publish, change_id: str, channel: channels.Channel
) -> replies.Release:
    """Make a verified checkpoint the current release. `channel` is as it was when verified."""
    save_id, recheck = reader.manifest.save_id, partial(_require_successor, reader, request)
    return channels.add_release(reader.store, request, save_id, change_id, channel, recheck)


def delete(store: CheckpointStore, name: str) -> None:
    """Delete a checkpoint, or raise if a channel still needs it."""
    with channels.while_unprotected(store, name, "deleted"):
        orphans = repository.delete_manifest(store, name)
    repository.delete_unreferenced(store, orphans)


def prune(
    store: CheckpointStore, lister: CheckpointLister, request: requests.Prune
) -> replies.PruneReply:
    """Delete the checkpoints that match a pattern, except for the newest and the releases.

    It passes over the store a fixed number of times, whatever the number of namespaces and of
    checkpoints to delete. A damaged channel raises, after the other namespaces have been pruned.
    """
    expired = {
        namespace: _expired(store, checkpoints, request)
        for namespace, checkpoints in _matching(store, lister, request).items()
    }
    deleted, orphans, errors = list[str](), repository.Orphans(), list[CheckpointError]()
    with channels.while_unchanged(store) as channel_names:
        for namespace, names in expired.items():
            try:
                protected = channels.protected_checkpoints(store, channel_names[namespace])
                for name in (name for name in names if name not in protected):
                    if not request.dry_run:
                        orphans.add(repository.delete_manifest(store, name))
                    deleted.append(name)
            except CheckpointError as error:
                errors.append(error)
    repository.delete_unreferenced(store, orphans)
    if errors:
        raise errors[0]
    return replies.PruneReply(deleted)


def _verified_layers(reader: CheckpointReader, channel: channels.Channel) -> dict[str, int]:
    """Count, by table, the checkpoint's first layers that a recent release has had verified."""
    counts, releases = Counter[str](), channel.releases[-2:]
    if not (releases and reader.manifest.layers and reader.seems_intact(releases[-1].published)):
        return counts
    for release in releases:
        manifest = repository.read_if_intact(reader.store, release.name)
        if manifest is not None and manifest.save_id == release.save_id:
            released = CheckpointReader(reader.store, release.name, manifest)
            counts |= Counter(reader.layers_shared_with(released))
    return counts


def _matching(
    store: CheckpointStore, lister: CheckpointLister, request: requests.Prune
) -> dict[str, list[replies.Checkpoint]]:
    """Return the checkpoints that a prune is about, oldest first, for each of its namespaces."""
    pattern, own_namespace = split_name(request.pattern)
    namespaces = [own_namespace] if request.namespaces is None else request.namespaces
    matching = {namespace: list[replies.Checkpoint]() for namespace in namespaces}

    def matches(name: str) -> bool:
        bare, namespace = split_name(name)
        # A checkpoint that a save set aside is an only copy, so a pattern must name its prefix.
        may_be_pruned = pattern.startswith(kept.PREFIX) or not kept.is_kept(name)
        return namespace in matching and fnmatchcase(bare, pattern) and may_be_pruned

    checkpoints = lister.list(store, matches).checkpoints
    if request.is_scheduled:  # unlike their dates, their names are in order whatever the clock did
        checkpoints = sorted(checkpoints, key=lambda checkpoint: checkpoint.name)
    for checkpoint in checkpoints:
        matching[split_name(checkpoint.name).namespace].append(checkpoint)
    return matching


def _expired(
    store: CheckpointStore, checkpoints: list[replies.Checkpoint], request: requests.Prune
) -> list[str]:
    """Return the names of those of one namespace's checkpoints that need not be retained.

    Besides the newest `request.keep`, the last checkpoint of the previous model is retained, in
    case the cluster started a new one by accident. So is the last one with finite weights, if a
    run has diverged. A scheduled prune runs unattended, so it retains the last checkpoint of every
    model that no retained checkpoint continues, and the last one before a sudden loss of rows.
    """
    older = checkpoints[: max(0, len(checkpoints) - request.keep)]
    retained, expired = checkpoints[len(older) :], list[str]()
    is_finite = cache(partial(_is_finite, store))
    for checkpoint in reversed(older):
        successors = [newer for newer in retained if supersedes(newer, checkpoint)]
        is_last_of_its_model = bool(retained) and not successors
        if (
            is_last_of_its_model and (request.is_scheduled or _are_of_one_model(retained))
        ) or _is_last_finite(checkpoint, successors or retained, is_finite):
            retained.append(checkpoint)
        else:
            expired.append(checkpoint.name)
    much_larger = [
        checkpoint.name
        for checkpoint in checkpoints
        if request.is_scheduled
        and _row_count(checkpoint) > _ROW_LOSS_FACTOR * _row_count(checkpoints[-1])
    ]
    return [name for name in reversed(expired) if name not in much_larger[-1:]]


def _row_count(checkpoint: replies.Checkpoint) -> int:
    return sum(checkpoint.tables.values())


def _is_finite(store: CheckpointStore, name: str) -> bool | None:
    """Return whether a checkpoint's weights are finite, or None if it is damaged or gone."""
    if (manifest := repository.read_if_intact(store, name)) is None:
        return None
    return non_finite.is_finite(CheckpointReader(store, name, manifest))


def _is_last_finite(
    checkpoint: replies.Checkpoint,
    successors: list[replies.Checkpoint],
    is_finite: Callable[[str], bool | None],
) -> bool:
    """Return whether the checkpoint is finite, while all its readable successors have diverged."""
    names = [successor.name for successor in successors]
    if any(map(is_finite, names)):
        return False
    return False in map(is_finite, names) and bool(is_finite(checkpoint.name))


def _require_finite(reader: CheckpointReader) -> None:
    counts = non_finite.rows_by_table(reader)
    places = [
        *comparison.described(f"in {sum(counts.values()):,} rows of table", counts),
        *comparison.described("in the dense weights", TorchState(reader).non_finite_weights()),
    ]
    if places:
        raise _unsafe_release_error(reader, f"it has NaN or infinity {' and '.join(places)}")


def _require_successor(
    reader: CheckpointReader, request: requests.Publish, channel: channels.Channel
) -> None:
    """Raise unless the checkpoint can take the place of the channel's current release."""
    if request.force or not channel.releases:
        return
    name = channel.releases[-1].name
    if (manifest := repository.read_if_intact(reader.store, name)) is None:
        return  # the current release is damaged or gone, and publishing is the repair
    # A cluster that lost its model and trains a new one must not publish that unattended.
    if request.is_scheduled and not supersedes(reader.manifest.summary(""), manifest.summary("")):
        raise ConflictError(
            f"checkpoint {reader.name!r} was not published, since its model is unrelated to "
            f"{name!r}, which channel {request.channel!r} has. To serve it, publish it by hand",
            "published",
        )
    if losses := comparison.lost_by_publishing(
        CheckpointReader(reader.store, name, manifest), reader
    ):
        current = f"{name!r}, the current release of channel {request.channel!r}"
        raise _unsafe_release_error(reader, f"compared with {current}, it {' and '.join(losses)}")


def _unsafe_release_error(reader: CheckpointReader, cause: str) -> ConflictError:
    return ConflictError(
        f"checkpoint {reader.name!r} was not published: {cause}. "
        "To publish it anyway, use --force (force=True in Python)",
        "unsafe_release",
    )


def _are_of_one_model(checkpoints: list[replies.Checkpoint]) -> bool:
    """Return whether each of these checkpoints continues the model of the one before it."""
    ordered = sorted(checkpoints, key=lambda checkpoint: checkpoint.created)
    return all(supersedes(newer, older) for older, newer in pairwise(ordered))
