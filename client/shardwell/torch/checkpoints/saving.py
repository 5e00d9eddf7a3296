"""`save`: one checkpoint of a model's tables, with its PyTorch state as an attachment."""

from collections.abc import Mapping
from typing import Any

from shardwell.protocol.model import TORCH_ATTACHMENT
from shardwell.sync import SyncClient
from shardwell.torch.checkpoints import fsdp, lineage, state
from shardwell.torch.checkpoints.matching import names_in
from shardwell.torch.modules.state_dicts import without_rows
from shardwell.torch.training.coordinator import RankCoordinator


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
    coordinator = RankCoordinator(objects)
    # Sharded tensors can only be gathered by all ranks together.
    gathered_states = fsdp.gather(states_of(objects)) if fsdp.is_sharded(objects) else None

    def write() -> None:
        states = gathered_states or states_of(objects)
        saved_state = state.SavedState(states, lineage.ids_of(objects), names_in(objects))
        attachments = {TORCH_ATTACHMENT: state.encode(saved_state, objects)}
        ps.save(
            name, tables=coordinator.tables, metadata=metadata, base=base, attachments=attachments
        )

    coordinator.once(write)


def states_of(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Return each object's `state_dict()`, without the rows of its tables."""
    with without_rows():
        return {key: target.state_dict() for key, target in objects.items()}
