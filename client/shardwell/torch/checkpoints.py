"""One checkpoint for a model's tables and its PyTorch state, which is an attachment of it."""

import copy
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from shardwell.cluster import attachments
from shardwell.protocol.errors import InvalidInputError, NotFoundError
from shardwell.protocol.model import STATE_PREFIX
from shardwell.protocol.replies import Checkpoint
from shardwell.sync import SyncClient
from shardwell.torch import stamps, state
from shardwell.torch.table_module import TableModule
from shardwell.torch.team import Team

ATTACHMENT = "torch"


def save(
    ps: SyncClient,
    name: str,
    objects: Mapping[str, Any],
    *,
    metadata: Mapping[str, Any] | None = None,
    base: str | None = None,
) -> None:
    """Save each object's `state_dict()` with its tables, as in `save(ps, name, {"model": model})`.

    Every rank calls it. The state is the lowest rank's. `metadata` and `base` are as in `ps.save`.
    """
    team = Team(objects)

    def write() -> None:
        with stamps.ignored():
            content = state.encode({key: each.state_dict() for key, each in objects.items()})
        attached = {ATTACHMENT: content}
        ps.save(name, tables=team.tables, metadata=metadata, base=base, attachments=attached)

    team.once(write)


def load(ps: SyncClient, name: str, objects: Mapping[str, Any]) -> dict[str, Any]:
    """Restore what `save` was given under these names, with its tables, and return the metadata.

    Every rank calls it. If an object refuses its state, or the tables cannot be loaded, nothing
    changes. On a read-only cluster, `name` must be the checkpoint that it serves.
    """
    team, standing = Team(objects), ps.shards()[0].standing
    saved = next((each for each in ps.checkpoints() if each.name == name), None)
    if is_served := standing.role == "follower":
        if standing.version != name:
            raise InvalidInputError(
                f"the cluster serves checkpoint {standing.version!r}, so the weights of {name!r} "
                "would not match its rows. To follow it, use shardwell.torch.Served"
            )
    elif saved is None and "@" not in name:
        raise NotFoundError(f"there is no checkpoint {name!r}", "checkpoint_not_found")
    saved = saved or ps.verify_checkpoint(name)
    states = _read_states(ps, name, saved, team)
    if missing := (objects.keys() - states.keys()) | (set(team.tables) - saved.tables.keys()):
        raise InvalidInputError(f"checkpoint {name!r} has no {min(missing)!r}")
    unasked = _stamps_without_a_model(objects)
    with stamps.ignored():
        before = copy.deepcopy({key: each.state_dict() for key, each in objects.items()})
        try:
            for key, each in objects.items():
                each.load_state_dict(states[key])
            if team.tables and not is_served:
                team.once(lambda: ps.load(name, tables=team.tables))
        except Exception:
            for key, each in objects.items():
                each.load_state_dict(before[key])
            raise
    team.reopen(ps)
    if changed := sorted(unasked.items() - _stamps_without_a_model(objects).items()):
        warnings.warn(
            f"loading the optimizer has also replaced the rows of table {changed[0][0]!r}, which "
            "are stored with their state. Load the model too, so that its dense weights match",
            stacklevel=2,
        )
    return saved.metadata


def states_in(ps: SyncClient, name: str, save_id: str | None = None) -> dict[str, Any]:
    cluster = ps.wrapped.planner.connection.cluster
    return state.decode(ps.thread.run(attachments.download(cluster, name, ATTACHMENT, save_id)))


def _stamps_without_a_model(objects: Mapping[str, Any]) -> dict[str, float]:
    """Those of the tables that come only with an optimizer, or with its scheduler."""
    models = [each for each in objects.values() if isinstance(each, torch.nn.Module)]
    optimizers = [getattr(each, "optimizer", each) for each in objects.values()]
    slots = [m.slot for each in optimizers for m in getattr(each, "table_modules", ())]
    own = {m.slot.name for each in models for m in each.modules() if isinstance(m, TableModule)}
    return {s.name: stamps.stamp_of(s.courier, s.name) for s in slots if s.name not in own}


def _read_states(ps: SyncClient, name: str, saved: Checkpoint, team: Team) -> dict[str, Any]:
    if ATTACHMENT in saved.attachments:
        return states_in(ps, name)
    # The first release kept them in a dense table.
    table = next((each for each in saved.tables if each.startswith(STATE_PREFIX)), None)
    if table is None:
        raise InvalidInputError(f"checkpoint {name!r} has no PyTorch state: load it with ps.load")

    def read() -> None:
        with suppress(NotFoundError):
            ps.drop_table(table)
        ps.load(name, tables=[table])

    team.once(read)
    floats = ps.pull({ps.table(table).name: None})[table]
    team.once(lambda: ps.drop_table(table))
    return state.decode(state.from_floats(floats))
