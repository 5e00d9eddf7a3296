"""Describes what one checkpoint has that its successor lacks. Every function blocks."""

from collections.abc import Iterable

from shardwell.protocol.errors import CheckpointError
from shardwell.protocol.model import STATE_PREFIX, TORCH_ATTACHMENT, is_temporary
from shardwell.protocol.replies import implied_lineage
from shardwell.protocol.requests import CLUSTER_SAVE_KEY
from shardwell_server.checkpoints import non_finite
from shardwell_server.checkpoints.manifest import Manifest
from shardwell_server.checkpoints.reader import CheckpointReader
from shardwell_server.checkpoints.torch_state import TorchState

_NAMES_SHOWN = 5


def lost_by_replacing(old: CheckpointReader, new: CheckpointReader) -> list[str]:
    """Return the reasons why `new` does not replace all of `old`. The same run has none."""
    before, after = old.manifest, new.manifest
    tables = {table for table in before.tables if not table.startswith(STATE_PREFIX)}
    unrelated = {
        table
        for table in tables & after.tables.keys()
        if before.origin_of(table) != after.origin_of(table)
    }
    attachments = _attachments(before) - _attachments(after)
    reasons = [
        *described("has an unrelated model in table", unrelated),
        *described("lacks table", tables - after.tables.keys()),
        *described("lacks attachment", attachments),
    ]
    if TORCH_ATTACHMENT in _attachments(before) & _attachments(after):
        reasons += _lost_torch_state(old, TorchState(new))
    if non_finite.is_finite(new) is False and non_finite.is_finite(old):
        reasons.append("has NaN or infinite weights")
    return reasons


def lost_by_manual_save(old: Manifest, new: Manifest) -> list[str]:
    """Return the further reasons to keep `old` when an operator, not its trainer, saves over it."""
    reasons = described("lacks metadata", old.metadata.keys() - {*new.metadata, CLUSTER_SAVE_KEY})
    if CLUSTER_SAVE_KEY in new.metadata and CLUSTER_SAVE_KEY not in old.metadata:
        reasons.append("covers the whole cluster, while this namespace had saved it separately")
    return reasons


def lost_by_publishing(current: CheckpointReader, new: CheckpointReader) -> list[str]:
    """Return the tables and dense weights that serving `new` would take out of production."""
    before, after = current.manifest, new.manifest
    tables = {table for table in before.tables if not is_temporary(table)}
    emptied = {
        table
        for table in tables & after.tables.keys()
        if before.tables[table].rows and not after.tables[table].rows
    }
    reasons = described("lacks table", tables - after.tables.keys())
    reasons += described("has no rows in table", emptied)
    if TORCH_ATTACHMENT in _attachments(before) - _attachments(after):
        reasons.append("lacks the PyTorch dense weights")
    elif (state := _intact_state(current)) and state.models:
        new_state = TorchState(new)
        reasons += described("lacks the dense weights of", state.models - new_state.models)
        reasons += _missing_weights(state, new_state, new_state.models)
    return reasons


def described(phrase: str, names: Iterable[str]) -> list[str]:
    """Return the phrase followed by the first few names, or nothing if there are no names."""
    ordered = sorted(names)
    shown = ", ".join(map(repr, ordered[:_NAMES_SHOWN]))
    more = f" and {len(ordered) - _NAMES_SHOWN} more" if len(ordered) > _NAMES_SHOWN else ""
    return [f"{phrase} {shown}{more}"] if ordered else []


def _lost_torch_state(old: CheckpointReader, new_state: TorchState) -> list[str]:
    """Return the objects and dense weights of `old` that `new_state` does not continue."""
    if (old_state := _intact_state(old)) is None:
        return []
    reasons = described("lacks the PyTorch state of", old_state.objects - new_state.objects)
    new_ids = set[str]().union(*(new_state.lineages or {}).values())
    if old_state.lineages is not None:
        unrelated = {owner for owner, ids in old_state.lineages.items() if ids - new_ids}
        reasons += described("has unrelated dense weights in", unrelated & new_state.objects)
    elif new_ids and implied_lineage(old.manifest.created) not in new_ids:
        # State from before 0.3 has no ids, but the layers that load it get the implied one.
        reasons.append("has dense weights that were not loaded from it")
    return reasons + _missing_weights(old_state, new_state, new_state.objects)


def _missing_weights(old: TorchState, new: TorchState, owners: set[str]) -> list[str]:
    return described("lacks the dense weights", old.weight_names(owners) - new.weight_names(owners))


def _attachments(manifest: Manifest) -> set[str]:
    """Shardwell 0.1 stored the PyTorch state in a table, which counts as that attachment."""
    has_state_table = any(table.startswith(STATE_PREFIX) for table in manifest.tables)
    return {*manifest.attachments, *([TORCH_ATTACHMENT] if has_state_table else [])}


def _intact_state(reader: CheckpointReader) -> TorchState | None:
    """Damage to the earlier checkpoint must not stop its successor."""
    try:
        return TorchState(reader)
    except CheckpointError as error:
        if error.code != "checkpoint_damaged":
            raise
        return None
