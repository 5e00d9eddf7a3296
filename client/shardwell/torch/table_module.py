"""What every module whose rows live in a table has: a handle, an anchor and a gradient."""

import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.optim.swa_utils import AveragedModel

from shardwell.protocol.arrays import as_keys, as_values, from_tensor, require_shape
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.requests import Missing
from shardwell.sync import SyncSharedSparseTable, SyncSparseTable
from shardwell.tables.hashing import hash_ids
from shardwell.tables.inputs import checked_missing
from shardwell.torch import stamps
from shardwell.torch.courier import Courier
from shardwell.torch.customs import has_hooks
from shardwell.torch.gradients import RowGradient
from shardwell.torch.stand_in import StandIn, other_optimizer, warn_of_anchor

if TYPE_CHECKING:
    from shardwell.torch.lookups import Lineup, Preloaded
    from shardwell.torch.optimizer import TableOptimizer

SparseHandle = SyncSparseTable | SyncSharedSparseTable
_CHECK_EVERY = 64  # backward passes, after the first few


class _Copied(NamedTuple):
    """Where a deep copy comes from, and its client's steps up to then."""

    original: "weakref.ref[TableModule]"
    steps: int
    was_frozen: bool


class Slot:
    """A module's running state. It is apart, since setting a module's attribute is slow."""

    settings_changed = 0  # times, in any module; what was worked out from them is then stale

    def __init__(self, table: SparseHandle) -> None:
        self.name = table.name
        self.courier = Courier.of(table)
        self.gradient = RowGradient(self.courier.planner)
        self.preloaded: Preloaded | None = None
        self.lineup: Lineup | None = None  # for a call of this module alone
        self.optimizer: weakref.ref[TableOptimizer] | None = None
        self.tell_ddp: Callable[[], None] | None = None  # of a backward pass, if DDP wraps it
        self.offloaded: weakref.ref[torch.Tensor] | None = None  # the weight that it replaced
        self.was_stepped = False  # by another optimizer, since its last backward
        self.copy_of: _Copied | None = None  # for a deep copy that has not warned yet
        self.version_at_copy = 0  # of such a copy's anchor
        self.copies: list[weakref.ref[TableModule]] = []  # until they have warned
        self._passes = 0

    def warn_if_stale_copy(self) -> None:
        if (copied := self.copy_of) is None or copied.steps == self.courier.steps:
            return
        original, is_trained = copied.original(), self.optimizer is not None
        is_frozen = copied.was_frozen and not (original and original.anchor.requires_grad)
        if is_frozen and not is_trained:
            return
        self.copy_of = None
        if original is not None or not is_trained:  # else it has only taken the original's place
            warnings.warn(
                f"a copy of a model shares the rows of table {self.name!r}, which have been "
                "trained since, so it neither keeps nor averages them. For a copy with rows of "
                "its own, use shardwell.torch.materialize",
                stacklevel=1,
            )

    def warn_of_written_copies(self) -> None:
        """Some tools average into a copy's parameters, and never call it."""
        copies = [each for own in self.copies if (each := own()) and each.slot.copy_of]
        self.copies = list(map(weakref.ref, copies))
        for each in copies:
            if _writes_to(each.anchor) != each.slot.version_at_copy:
                each.slot.warn_if_stale_copy()

    def warn_if_written(self, anchor: torch.Tensor) -> None:
        if not anchor.is_meta and anchor.any():
            remedy = "Initialize the weights before offload, or use the table's set"
            warn_of_anchor(self.name, "was given a value", remedy)

    def drop_if_zeroed(self, anchor: torch.Tensor, *, is_step: bool) -> None:
        """`zero_grad` on the model drops the rows' gradient too.

        A dense optimizer may step and zero first, and the rows' gradient must outlive that.
        """
        gradient, grad = self.gradient, anchor.grad
        is_gone = type(grad) is StandIn and grad.warn_if_gone()
        is_replaced = is_step and grad is not None and grad is not gradient.stand_in and not is_gone
        if is_replaced and ((gradient.take() and not gradient.is_spent) or grad.any()):  # type: ignore[union-attr]
            remedy = "Call backward, and change the grad only in place"
            warn_of_anchor(self.name, "was given another grad", remedy)
        if grad is None or gradient.is_zeroed:
            if gradient.is_spent or not (is_step and self.was_stepped):
                gradient.clear(is_dropped=grad is None)
            else:
                anchor.grad, gradient.is_zeroed = None, False
        elif gradient.is_spent:
            is_kept = grad is gradient.stand_in and gradient.take()
            gradient.clear()
            gradient.lacks_spent = bool(is_kept)
        if is_step and gradient.lacks_spent and self.optimizer and (optimizer := self.optimizer()):
            optimizer.notices.tell_of_unzeroed(self.name)

    def show_gradient(self, anchor: torch.Tensor) -> None:
        gradient = self.gradient
        stand_in, self._passes = gradient.stand_in, self._passes + 1
        if self.tell_ddp is None and (self._passes < 4 or not self._passes % _CHECK_EVERY):
            stand_in = None
        elif stand_in is not None and stand_in.drops != gradient.drops:
            stand_in = gradient.stand_in = StandIn.of(stand_in, gradient, self.name)
        try:
            anchor.grad = self._new_stand_in(anchor) if stand_in is None else stand_in
        except RuntimeError:  # the module has been moved or cast since
            anchor.grad = self._new_stand_in(anchor)

    def _new_stand_in(self, anchor: torch.Tensor) -> StandIn:
        """What is checked here is checked in only some backward passes, to cost next to nothing."""
        zeros = torch.zeros_like(anchor, requires_grad=False)
        self.gradient.stand_in = stand_in = StandIn.of(zeros, self.gradient, self.name)
        self.warn_if_written(anchor)
        if has_hooks(anchor):
            warn_of_anchor(self.name, "has a hook", "Read or clip its grad after backward")
        if self.tell_ddp is None and torch._C._current_graph_task_id() != -1:
            torch.autograd.Variable._execution_engine.queue_callback(stand_in.check_after_backward)
        return stand_in


class TableModule(torch.nn.Module):
    """Its one parameter, `anchor`, stands in for the rows, and its value is not used.

    Through it the module is frozen, moved and cast as others are, and tools reach its gradient.
    """

    padding_key: np.uint64 | None
    padding_id: int | None  # the same 64 bits, as they are in a tensor

    def __init__(self, table: SparseHandle, padding_idx: int | None, missing: Missing) -> None:
        super().__init__()
        if not isinstance(table, SparseHandle):
            raise InvalidInputError("the table must be a sparse one, from connect_sync")
        self.table = table
        self.slot = Slot(table)
        self.embedding_dim = table.spec.dim
        self.padding_idx = padding_idx
        self.missing = missing
        self.anchor = torch.nn.Parameter(torch.zeros(1))
        _modules.add(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "missing":
            value = checked_missing(value)
        elif name == "padding_idx":
            key = None if value is None else as_keys([value])[0]
            self.padding_key = key
            self.padding_id = None if key is None else int(key.view(np.int64))
        elif name == "weight":
            raise InvalidInputError(f"the weight is in table {self.table.name!r}: use its set")
        elif name in ("max_norm", "scale_grad_by_freq") and value:
            raise InvalidInputError(f"table {self.table.name!r} lacks {name}")
        if name in ("missing", "padding_idx", "padding_row"):
            self.slot.lineup = self.slot.preloaded = None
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
        if ids is None and module.padding_idx is not None and module.padding_idx < 0:
            module.padding_idx += len(rows)  # as in PyTorch, it counts from the end
        given = np.arange(len(rows)) if ids is None else from_tensor(ids)
        is_text = np.asarray(given).dtype.kind in "USO" and not all(
            isinstance(each, int) for each in given
        )
        keys = hash_ids(slot or table.name, given) if slot or is_text else as_keys(given)
        require_shape(rows, (*keys.shape, table.spec.dim), table.name)
        is_new = ~module.plain_table.contains(keys)
        module.plain_table.set(keys[is_new], rows[is_new])
        module.keep_padding_row()
        return module.requires_grad_(not freeze)

    @property
    def plain_table(self) -> SyncSparseTable:
        """Its table, with no communicator in between."""
        return self.table if isinstance(self.table, SyncSparseTable) else self.table.table

    def keep_padding_row(self) -> None:
        """Go on giving the row that the table has for `padding_idx`, as PyTorch's module would."""

    def tie_to(self, other: "TableModule") -> None:
        """Share its anchor, as PyTorch's modules share a weight. Both must be of one table."""
        self.anchor, self.slot.gradient = other.anchor, other.slot.gradient

    def reset_parameters(self) -> None:
        # Rows are shared by every trainer, so no one module may throw them away.
        if self.plain_table.stats().rows:
            warnings.warn(
                f"reset_parameters leaves the rows of table {self.slot.name!r} as they are. To "
                "start afresh, drop the table or use another name, and build the model again",
                stacklevel=2,
            )

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_dim}"

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                f"the weight is in table {self.table.name!r}: use its pull and set"
            )
        return super().__getattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        copied = _Copied(weakref.ref(self), self.slot.courier.steps, not self.anchor.requires_grad)
        return vars(self) | {"slot": (copied, self.slot.gradient)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.slot = Slot(self.table)
        copied, self.slot.gradient = state["slot"]
        self.slot.copy_of, self.slot.version_at_copy = copied, _writes_to(self.anchor)
        if (original := copied.original()) is not None:
            original.slot.copies.append(weakref.ref(self))
        _modules.add(self)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        """A move or a cast leaves the rows' gradient as it is."""
        if is_shown := isinstance(self.anchor.grad, StandIn):
            self.anchor.grad = None
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if is_shown:
            self.slot.show_gradient(self.anchor)
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self.slot.warn_if_stale_copy()
        if not keep_vars:
            destination[f"{prefix}anchor"] = stamps.lend(
                self.slot.courier, self.slot.name, self.anchor
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        stamp = state_dict.get(key := f"{prefix}anchor")
        if isinstance(stamp, torch.Tensor) and stamp.shape == (1,) and not stamp.is_meta:
            stamps.check(float(stamp.detach()), self.slot.courier, self.slot.name)
            state_dict[key] = torch.zeros(1, dtype=self.anchor.dtype, device=stamp.device)
        if f"{prefix}weight" in state_dict:  # which `strict=False` would pass over
            errors: list[str] = rest[-1]
            errors.append(
                f"{prefix}weight is for table {self.slot.name!r}: load it before `offload`, or "
                "give it to the table's set"
            )
        super()._load_from_state_dict(state_dict, prefix, *rest)


_modules = weakref.WeakSet[TableModule]()


def _writes_to(anchor: torch.Tensor) -> int:
    return 0 if anchor.is_inference() else anchor._version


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
            weight = module.slot.offloaded and module.slot.offloaded()
            module.slot.was_stepped |= id(module.anchor) in held or id(weight) in held


def warn_if_untrained(slot: Slot) -> None:
    if slot.optimizer is None:
        warnings.warn(
            f"table {slot.name!r} is not trained: it needs a TableOptimizer", stacklevel=1
        )


def _warn_if_averaged(parent: torch.nn.Module, _: str, child: torch.nn.Module | None) -> None:
    """At once, since frameworks use an average's parameters without ever calling it."""
    if isinstance(parent, AveragedModel) and child is not None:
        own = [each for each in child.modules() if isinstance(each, TableModule)]
        if tables := sorted({each.slot.name for each in own if each.anchor.requires_grad}):
            warnings.warn(
                f"an averaged model shares the rows of the tables {tables}, so it averages only "
                "the dense weights. Average those alone, or keep the embeddings in PyTorch",
                stacklevel=1,
            )


register_module_module_registration_hook(_warn_if_averaged)
register_optimizer_step_pre_hook(_before_step)
register_optimizer_step_post_hook(_after_step)
