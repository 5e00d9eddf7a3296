"""`load`: restores what `save` wrote, into the same model or into one that has changed."""

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import repeat
from typing import Any

import torch

from shardwell.protocol.errors import InvalidInputError, NotFoundError, checkpoint_replaced
from shardwell.protocol.model import STATE_PREFIX, TORCH_ATTACHMENT
from shardwell.protocol.replies import Checkpoint, implied_lineage
from shardwell.sync import SyncClient
from shardwell.torch.checkpoints import fsdp, lineage, matching, state, wrappers
from shardwell.torch.checkpoints.saving import states_of
from shardwell.torch.modules.base import weights_in
from shardwell.torch.modules.state_dicts import without_rows
from shardwell.torch.rows.pinned import PinnedQueue
from shardwell.torch.training.coordinator import RankCoordinator

_log = logging.getLogger("shardwell")


def load(
    ps: SyncClient, name: str, objects: Mapping[str, Any], *, strict: bool = True
) -> dict[str, Any]:
    """Restore what `save` was given under these names, with its tables, and return the metadata.

    Every rank calls it. If an object refuses its state, or the tables cannot be loaded, nothing
    changes. On a read-only cluster, `name` must be the checkpoint that it serves, and the model
    then reads only that version. With `strict=False`, the model may have new tables and weights,
    lack some, or have another prefix.
    """
    coordinator, standing = RankCoordinator(objects), ps.shards()[0].standing
    is_served = standing.role == "follower"
    if is_served and standing.version != name:
        raise InvalidInputError(
            f"the cluster serves checkpoint {standing.version!r}, so the weights of {name!r} "
            "would not match its rows. To follow it, use shardwell.torch.Served"
        )
    checkpoint = ps.checkpoint(name)
    # A served version's id names its save, whose checkpoint may since have been replaced.
    save_id = standing.holds[0].split("/")[1] if is_served else checkpoint.save_id
    saved = _read_state(ps, name, save_id, checkpoint, coordinator)
    if missing_keys := objects.keys() - saved.states.keys():
        raise InvalidInputError(f"checkpoint {name!r} has no {min(missing_keys)!r}")

    live_names = matching.names_in(objects)
    saved_names = saved.names or matching.infer_names(saved.states, checkpoint.tables)
    sources = matching.match_tables(live_names, saved_names, coordinator.tables, checkpoint.tables)
    for table in coordinator.tables:
        if (strict or is_served) and sources.get(table) != table:
            raise InvalidInputError(
                f"checkpoint {name!r} has no table {table!r}. To start a changed model from it, "
                "load it with strict=False, on a cluster that is not read-only"
            )
    _require_no_rows_without_model(ps, checkpoint, sources, live_names, saved_names)
    states = _match_optimizers(objects, saved.states, live_names, saved_names, sources, strict)

    with restored_on_error(objects):
        unmatched_names = _load_states(objects, states, strict)
        if sources and not is_served:
            # Another job may be saving under this name, and the ranks read it at different times.
            coordinator.check_on_all(lambda: _require_not_replaced(ps, name, save_id))
            coordinator.once(lambda: ps.load(name, tables=sources, save_id=save_id))
    if is_served:
        queue = PinnedQueue(ps, standing.holds[0])
        for weight in weights_in(*objects.values()):
            if weight.queue.planner is queue.planner:
                weight.move_to(queue)
    unmatched_names += [table for table in coordinator.tables if table not in sources]
    if unmatched_names:
        _log.warning(
            "only one of the model and checkpoint %r has: %s", name, ", ".join(unmatched_names)
        )
    for key, model in objects.items():
        ids = (saved.lineages or {}).get(key) or repeat(implied_lineage(checkpoint.created))
        lineage.restore(model, ids)
    coordinator.reopen(ps)
    return checkpoint.metadata


@contextmanager
def restored_on_error(objects: Mapping[str, Any]) -> Iterator[None]:
    """Let the block load states without their rows, and put the old ones back if it raises."""
    old_states = copy.deepcopy(states_of(objects))
    with without_rows():
        try:
            yield
        except Exception:
            for key, target in objects.items():
                target.load_state_dict(old_states[key])
            raise


def _require_not_replaced(ps: SyncClient, name: str, save_id: str) -> None:
    if ps.checkpoint(name).save_id != save_id:
        raise checkpoint_replaced(name)


def _require_no_rows_without_model(
    ps: SyncClient,
    checkpoint: Checkpoint,
    sources: Mapping[str, str],
    live_names: state.SavedNames,
    saved_names: state.SavedNames,
) -> None:
    """Refuse to load an optimizer alone if its rows would then not match the dense weights."""
    for table in sources.keys() - live_names.tables.values():
        if sources[table] in saved_names.tables.values():
            cluster_state = ps.thread.run(ps.wrapped.planner.connection.describe_cluster(table))
            stamp = cluster_state.fingerprint_of(table)
            if checkpoint.stamps.get(sources[table], stamp) != stamp:
                raise InvalidInputError(
                    f"loading the optimizer would also replace the rows of table {table!r}, which "
                    "are stored with their state. Load the model first, or in the same call"
                )


def _load_states(objects: Mapping[str, Any], states: Mapping[str, Any], strict: bool) -> list[str]:
    """Load each object's state, and return the paths that only the object or its state has."""
    unmatched_names = []
    for key, target in objects.items():
        state_dict = fsdp.shard_for(target, wrappers.renamed_for(target, states[key]))
        if strict or not isinstance(target, torch.nn.Module):
            target.load_state_dict(state_dict)
            continue
        missing_keys, unexpected_keys = target.load_state_dict(state_dict, strict=False)
        if state_dict and len(unexpected_keys) == len(state_dict):
            raise InvalidInputError(
                f"nothing in the saved {key!r} fits: it has names such as {unexpected_keys[0]!r}"
            )
        unmatched_names += [f"{key}.{name}" for name in missing_keys + unexpected_keys]
    return unmatched_names


def _match_optimizers(
    objects: Mapping[str, Any],
    saved_states: Mapping[str, Any],
    live_names: state.SavedNames,
    saved_names: state.SavedNames,
    sources: Mapping[str, str],
    strict: bool,
) -> dict[str, Any]:
    """Return the saved states, with those of optimizers fitted to their present parameters."""
    # A rate that was meant for another kind of optimizer must not replace the code's.
    changed_tables = {
        table
        for table, kind in live_names.optimizer_kinds.items()
        if saved_names.optimizer_kinds.get(sources.get(table, ""), kind) != kind
    }
    sources = {table: source for table, source in sources.items() if table not in changed_tables}
    states = dict(saved_states)
    for key in live_names.parameters.keys() & saved_names.parameters.keys():
        if (strict and not changed_tables) or "param_groups" not in states[key]:
            continue
        states[key], has_same_groups = matching.match_optimizer_state(
            states_of({key: objects[key]})[key],
            states[key],
            live_names.parameters[key],
            saved_names.parameters[key],
            sources,
        )
        for other_key, other in objects.items():
            if not has_same_groups and getattr(other, "optimizer", None) is objects[key]:
                raise InvalidInputError(
                    f"the groups of {key!r} have changed, so the rates in the saved {other_key!r} "
                    "do not fit them. Leave it out of the load"
                )
    return states


def _read_state(
    ps: SyncClient,
    name: str,
    save_id: str,
    checkpoint: Checkpoint,
    coordinator: RankCoordinator,
) -> state.SavedState:
    if TORCH_ATTACHMENT in checkpoint.attachments:
        return state.download(ps, name, save_id)
    # The first release kept it in a dense table.
    table = next((table for table in checkpoint.tables if table.startswith(STATE_PREFIX)), None)
    if table is None:
        raise InvalidInputError(f"checkpoint {name!r} has no PyTorch state: load it with ps.load")

    def load_table() -> None:
        with suppress(NotFoundError):
            ps.drop_table(table)
        ps.load(name, tables=[table], save_id=save_id)

    coordinator.once(load_table)
    floats = ps.pull({ps.table(table).name: None})[table]
    coordinator.once(lambda: ps.drop_table(table))
    return state.decode(state.from_floats(floats))
