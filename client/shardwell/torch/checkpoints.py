"""One checkpoint for a model's tables and its PyTorch state, which travels as one more table."""

import copy
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

from shardwell.groups.together import Together
from shardwell.protocol.errors import AccessError, CheckpointError, InvalidInputError, NotFoundError
from shardwell.protocol.model import STATE_PREFIX
from shardwell.protocol.optimizers import Sum
from shardwell.protocol.requests import Save
from shardwell.protocol.specs import DenseSpec
from shardwell.sync import SyncClient
from shardwell.torch import state
from shardwell.torch.courier import Courier
from shardwell.torch.optimizer import TableOptimizer
from shardwell.torch.ranks import ranks_of
from shardwell.torch.table_module import TableModule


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
    team, table = _Team(objects), STATE_PREFIX + secrets.token_hex(8)

    def write() -> None:
        Save(name, metadata=dict(metadata or {}), base=base)  # refused before anything is created
        floats = state.encode({key: each.state_dict() for key, each in objects.items()})
        try:
            ps.create_table(DenseSpec(table, floats.shape, Sum())).set(floats)
            ps.save(name, tables=[*team.tables, table], metadata=metadata, base=base)
        finally:
            ps.wrapped.planner.connection.forget(table)
            with suppress(AccessError, NotFoundError):
                if table in ps.tables():  # a save that reached shard 0 has freed it
                    ps.drop_table(table)

    team.once(write)


def load(ps: SyncClient, name: str, objects: Mapping[str, Any]) -> dict[str, Any]:
    """Restore what `save` was given under these names, with its tables, and return the metadata.

    Every rank calls it.
    If an object refuses its state, or the tables cannot be loaded, nothing changes.
    """
    team = _Team(objects)
    saved = next((each for each in ps.checkpoints() if each.name == name), None)
    if saved is None:
        raise NotFoundError(f"there is no checkpoint {name!r}", "checkpoint_not_found")
    table = next((each for each in saved.tables if each.startswith(STATE_PREFIX)), None)
    if table is None:
        raise InvalidInputError(f"checkpoint {name!r} has no PyTorch state: load it with ps.load")

    def read() -> None:
        with suppress(NotFoundError):
            ps.drop_table(table)
        ps.load(name, tables=[table])

    team.once(read)
    dense: Any = ps.table(table)
    states = state.decode(dense.pull())
    team.once(lambda: ps.drop_table(table))
    if missing := (objects.keys() - states.keys()) | (set(team.tables) - saved.tables.keys()):
        raise InvalidInputError(f"checkpoint {name!r} has no {min(missing)!r}")
    before = copy.deepcopy({key: each.state_dict() for key, each in objects.items()})
    try:
        for key, each in objects.items():
            each.load_state_dict(states[key])
        team.once(lambda: team.tables and ps.load(name, tables=team.tables))
    except Exception:
        for key, each in objects.items():
            each.load_state_dict(before[key])
        raise
    for each in team.tables:
        ps.table(each)
    team.meet()  # at which geo copies fetch what was loaded
    return saved.metadata


class _Team:
    """The objects' tables, and the ranks that train them."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        if not isinstance(objects, Mapping):
            raise InvalidInputError('the objects must be a mapping, such as {"model": model}')
        if odd := [key for key, each in objects.items() if not hasattr(each, "state_dict")]:
            raise InvalidInputError(f"{odd[0]} has no state_dict: plain values go in metadata=")
        models = [each for each in objects.values() if isinstance(each, torch.nn.Module)]
        optimizers = [each for each in objects.values() if isinstance(each, TableOptimizer)]
        modules = [m for model in models for m in model.modules() if isinstance(m, TableModule)]
        modules += [module for each in optimizers for module in each.table_modules]
        self._dense = [each.dense_tables for each in optimizers if each.dense_tables]
        handles = [
            *(module.table for module in modules),
            *(table for dense in self._dense for table in dense.tables),
        ]
        self.tables = list(dict.fromkeys(handle.name for handle in handles))
        couriers = list(dict.fromkeys(map(Courier.of, handles)))
        for courier in couriers:
            courier.settle()
            if courier.has_dense and not self._dense:
                raise InvalidInputError("dense parameters are in tables: give their optimizer too")
        for module in modules:
            module.slot.preloaded = None
        self._shared = next((each for each in couriers if each.communicator), None)
        self._ranks = None if self._shared else ranks_of(next(iter(models), None))

    def meet(self) -> bool:
        """Whether this rank is the lowest."""
        if self._shared is not None and (communicator := self._shared.communicator):
            ranks = self._shared.run(communicator.barrier())
            for dense in self._dense:
                dense.pull()
            return min(ranks) == communicator.group.rank
        self._who_failed(False)
        return self._ranks is None or self._ranks.rank == 0

    def once(self, work: Callable[[], object]) -> None:
        """The lowest rank does it while the others wait, and all raise if it fails."""
        is_lowest, detail = self.meet(), "the lowest rank could not save or load: see its error"
        with Together(self._who_failed, lambda _: CheckpointError(detail, "store_failed")):
            if is_lowest:
                work()

    def _who_failed(self, own: bool) -> list[int]:
        if self._shared is not None and (communicator := self._shared.communicator):
            return self._shared.run(communicator.who_failed(own))
        return [0] if self._ranks is not None and self._ranks.gather([own]).any() else []
