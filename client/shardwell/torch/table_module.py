"""What every module whose rows live in a table has: a handle, an anchor and a gradient."""

import warnings
import weakref
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shardwell.protocol.arrays import as_keys, as_values, from_tensor, require_shape
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.requests import Missing
from shardwell.sync import SyncSharedSparseTable, SyncSparseTable
from shardwell.tables.hashing import hash_ids
from shardwell.tables.inputs import checked_missing
from shardwell.torch import stamps
from shardwell.torch.courier import Courier
from shardwell.torch.gradients import RowGradient
from shardwell.torch.stand_in import StandIn, other_optimizer, warn_if_replaced

if TYPE_CHECKING:
    from shardwell.torch.lookups import Preloaded, Roster
    from shardwell.torch.optimizer import TableOptimizer

SparseHandle = SyncSparseTable | SyncSharedSparseTable


class Slot:
    """A module's running state. It is apart, since setting a module's attribute is slow."""

    settings_changed = 0  # times, in any module; what was worked out from them is then stale

    def __init__(self, table: SparseHandle) -> None:
        self.name = table.name
        self.courier = Courier.of(table)
        self.gradient = RowGradient(self.courier.planner)
        self.stand_in: StandIn | None = None
        self.preloaded: Preloaded | None = None
        self.roster: Roster | None = None  # for a call of this module alone
        self.optimizer: weakref.ref[TableOptimizer] | None = None
        self.is_under_ddp = False
        self.was_stepped = False  # by another optimizer, since its last backward
        # For a deep copy that has not warned yet: its original, and the steps up to the copy.
        self.copy_of: tuple[weakref.ref[TableModule], int] | None = None

    def warn_if_stale_copy(self) -> None:
        if self.copy_of is not None and self.copy_of[1] != self.courier.steps:
            original, self.copy_of = self.copy_of[0](), None
            if original is not None:
                warnings.warn(
                    f"a copy of a model shares the rows of table {self.name!r}, which have been "
                    "trained since, so it neither keeps nor averages them. For a copy with rows of "
                    "its own, use shardwell.torch.materialize",
                    stacklevel=1,
                )

    def drop_if_zeroed(self, anchor: torch.Tensor, *, is_step: bool) -> None:
        """`zero_grad` on the model drops the rows' gradient too.

        A dense optimizer may step and zero first, and the rows' gradient must outlive that.
        """
        gradient, grad = self.gradient, anchor.grad
        if grad is not None and grad is not self.stand_in and is_step and gradient.take():
            warn_if_replaced(self.name)
        if gradient.is_spent or (
            (grad is None or gradient.is_zeroed) and not (is_step and self.was_stepped)
        ):
            gradient.clear()
        gradient.is_zeroed = False

    def show_gradient(self, anchor: torch.Tensor) -> None:
        try:
            anchor.grad = self._new_stand_in(anchor) if self.stand_in is None else self.stand_in
        except RuntimeError:  # the module has been moved or cast since
            anchor.grad = self._new_stand_in(anchor)

    def _new_stand_in(self, anchor: torch.Tensor) -> StandIn:
        self.stand_in = StandIn.of(anchor, self.gradient, self.name)
        return self.stand_in


class TableModule(torch.nn.Module):
    """Its one parameter, `anchor`, stands in for the rows, and its value is not used.

    Through it the module is frozen, moved and cast as others are, and tools reach its gradient.
    """

    def __init__(self, table: SparseHandle, padding_idx: int | None, missing: Missing) -> None:
        super().__init__()
        if not isinstance(table, SparseHandle):
            raise InvalidInputError("the table must be a sparse one, from connect_sync")
        self.table = table
        self.embedding_dim = table.spec.dim
        self.padding_idx = padding_idx
        self.padding_key = None if padding_idx is None else as_keys([padding_idx])[0]
        self.missing = checked_missing(missing)
        self.anchor = torch.nn.Parameter(torch.zeros(1))
        self.slot = Slot(table)
        _modules.add(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "missing" and "slot" in vars(self):
            value, self.slot.roster = checked_missing(value), None
            Slot.settings_changed += 1
        super().__setattr__(name, value)

    @classmethod
    def from_pretrained(
        cls,
        table: SparseHandle,
        embeddings: ArrayLike,
        ids: ArrayLike | None = None,
        *,
        slot: str | None = None,
        freeze: bool = True,
        **options: Any,
    ) -> Self:
        """A module whose table has these rows, for `ids` or else 0, 1, 2 and so on.

        An id that has a row already keeps it. Strings are hashed with `slot`, by default the
        table's name, and so are numbers if it is given. The `options` are the module's own.
        """
        module, rows = cls(table, **options), as_values(embeddings)
        given = np.arange(len(rows)) if ids is None else from_tensor(ids)
        is_text = np.asarray(given).dtype.kind in "USO" and not all(
            isinstance(each, int) for each in given
        )
        keys = hash_ids(slot or table.name, given) if slot or is_text else as_keys(given)
        require_shape(rows, (*keys.shape, table.spec.dim), table.name)
        plain = table if isinstance(table, SyncSparseTable) else table.table
        is_new = ~plain.contains(keys)
        plain.set(keys[is_new], rows[is_new])
        return module.requires_grad_(not freeze)

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_dim}"

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                f"the weight is in table {self.table.name!r}: use its pull and set"
            )
        return super().__getattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"slot": (weakref.ref(self), self.slot.courier.steps)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.slot = Slot(self.table)
        self.slot.copy_of = state["slot"]
        _modules.add(self)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            stamp = stamps.stamp_of(self.slot.courier, self.slot.name)
            destination[f"{prefix}anchor"] = self.anchor.new_full((1,), stamp, dtype=torch.float32)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        stamp = state_dict.get(key := f"{prefix}anchor")
        if isinstance(stamp, torch.Tensor) and stamp.shape == (1,) and not stamp.is_meta:
            # The first release's anchor was an ordinary parameter, which was 0 or close to it.
            stamps.check(
                float(stamp) if abs(float(stamp)) >= 1 else 0, self.slot.courier, self.slot.name
            )
            state_dict[key] = torch.zeros(1, dtype=self.anchor.dtype, device=stamp.device)
        super()._load_from_state_dict(state_dict, prefix, *rest)


_modules = weakref.WeakSet[TableModule]()


class OwnOptimizer:
    """Marks the optimizers that train tables. The hooks below are for all others."""


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    other_optimizer.is_stepping = not isinstance(optimizer, OwnOptimizer)
    if not other_optimizer.is_stepping:
        return None
    own, *rest = args
    return (own, *map(_as_usual, rest)), {name: _as_usual(each) for name, each in kwargs.items()}


def _as_usual(closure: Any) -> Any:
    """What a step's closure does to gradients must reach the rows."""

    def call(*args: Any, **kwargs: Any) -> Any:
        other_optimizer.is_stepping = False
        loss = closure(*args, **kwargs)
        other_optimizer.is_stepping = True
        return loss

    return call if callable(closure) else closure


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    other_optimizer.is_stepping = False
    if isinstance(optimizer, OwnOptimizer):
        return
    waiting = [each for each in _modules if each.slot.gradient.local or each.slot.gradient.averaged]
    if waiting := [each for each in waiting if not each.slot.gradient.is_spent]:
        held = {id(each) for group in optimizer.param_groups for each in group["params"]}
        for module in waiting:
            module.slot.was_stepped |= id(module.anchor) in held


def warn_if_untrained(slot: Slot) -> None:
    if slot.optimizer is None:
        warnings.warn(
            f"table {slot.name!r} is not trained: it needs a TableOptimizer", stacklevel=1
        )


register_optimizer_step_pre_hook(_before_step)
register_optimizer_step_post_hook(_after_step)
