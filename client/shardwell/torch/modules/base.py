"""What every module whose rows live in a table has."""

import copy
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn, Self

import numpy as np
import torch
from numpy.typing import ArrayLike

from shardwell.protocol.arrays import as_keys, as_values, from_tensor, require_shape
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.requests import Missing
from shardwell.sync import SyncSparseTable
from shardwell.tables.hashing import hash_ids
from shardwell.tables.inputs import checked_missing
from shardwell.torch.distributed import ddp
from shardwell.torch.lookups.embedding import embed
from shardwell.torch.lookups.features import Feature, Settings, counts_given
from shardwell.torch.lookups.guessing import Call
from shardwell.torch.lookups.joint import take_output
from shardwell.torch.lookups.tracing import TRACING_REFUSAL, refuse_tracing
from shardwell.torch.modules import state_dicts
from shardwell.torch.weights.parameter import TableParameter, guard
from shardwell.torch.weights.weight import SparseHandle, TableWeight

_SETTINGS = {
    "padding_idx": None,
    "keeps_padding_row": False,
    "missing": None,
    "training": True,
    "max_norm": None,
    "norm_type": 2.0,
    "scale_grad_by_freq": False,
}


class TableModule(torch.nn.Module):
    """A module whose one parameter holds the gradient of the step's rows; see `TableWeight`."""

    parameter_name = "anchor"
    other_ids = other_values = None  # keys of its `state_dict`, which tools look up as attributes
    settings: Settings
    table_weight: TableWeight
    padding_idx: int | None
    missing: Missing | None

    def __init__(
        self, table: SparseHandle, padding_idx: int | None, missing: Missing | None
    ) -> None:
        torch.nn.Module.__init__(self)
        if not isinstance(table, SparseHandle):
            raise InvalidInputError("the table must be a sparse one, from connect_sync")
        self.embedding_dim = table.spec.dim
        self.bind(_new_weight(table, torch.empty(0), requires_grad=True))
        self.padding_idx = padding_idx
        self.missing = missing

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
        """Return a module whose table has these rows, for `ids` or else 0, 1, 2 and so on.

        An id that has a row already keeps it. Strings are hashed with `slot`, by default the
        table's name, and so are numbers if it is given. The `options` are the module's own.
        """
        module, rows = cls(table, **options), as_values(embeddings)
        if ids is None and module.padding_idx is not None and module.padding_idx < 0:
            module.padding_idx += len(rows)  # as in PyTorch, it counts from the end
        raw_ids = np.arange(len(rows)) if ids is None else from_tensor(ids)
        is_text = np.asarray(raw_ids).dtype.kind in "USO" and not all(
            isinstance(item, int) for item in raw_ids
        )
        keys = hash_ids(slot or table.name, raw_ids) if slot or is_text else as_keys(raw_ids)
        require_shape(rows, (*keys.shape, table.spec.dim), table.name)
        is_new = ~module.plain_table.contains(keys)
        module.plain_table.set(keys[is_new], rows[is_new])
        module.keep_padding_row()
        return module.requires_grad_(not freeze)

    @property
    def table(self) -> SparseHandle:
        """The table that holds its rows."""
        return self.table_weight.table

    @property
    def plain_table(self) -> SyncSparseTable:
        """The same table, with no communicator in between."""
        return self.table_weight.plain_table

    def keep_padding_row(self) -> None:
        """Give the table's own row for `padding_idx`, as PyTorch's module would."""

    def tie_to(self, other: "TableModule") -> None:
        """Share the other's parameter, as PyTorch's modules share a weight."""
        self.bind(other.table_weight)

    def reset_parameters(self) -> None:
        # Rows are shared by every trainer, so no one module may throw them away.
        if self.plain_table.stats().rows:
            raise InvalidInputError(
                f"reset_parameters cannot reach the rows of table {self.table.name!r}. To start "
                "afresh, call the table's clear"
            )

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_dim}"

    # `bind`, `feature`, `look_up` and `require_usable` are internal to the package.

    def bind(self, weight: TableWeight) -> None:
        if (old_weight := vars(self).get("table_weight")) is not None:
            old_weight.registries = [
                registry for registry in old_weight.registries if registry is not self._parameters
            ]
        vars(self).update(_SETTINGS | vars(self), table_weight=weight)
        self._parameters[self.parameter_name] = weight.parameter
        weight.registries.append(self._parameters)
        self._update_settings()

    def feature(self, arguments: Any, counts: dict[str, Any] | None) -> Feature:
        raise NotImplementedError

    def look_up(self, arguments: tuple[Any, ...], shows: Any, clicks: Any) -> torch.Tensor:
        refuse_tracing()
        self.require_usable()
        counts = counts_given(shows, clicks)
        call = Call(self, arguments, torch.is_grad_enabled())
        output = take_output(call, counts is None and len(arguments) < 3)
        if output is None:
            output = embed((self.settings,), [self.feature(arguments, counts)], joined=False)[0]
        return output

    def require_usable(self) -> None:
        weight = self.table_weight
        if self._parameters.get(self.parameter_name) is not weight.parameter:
            raise InvalidInputError(
                f"the parameter of table {weight.name!r} has been replaced, as by nn.DataParallel, "
                "FSDP or functional_call. Use DistributedDataParallel (DDP), or list the module's "
                "parameters in FSDP's ignored_params"
            )
        if type(weight.parameter) is not TableParameter:  # a tied layer's `to` has swapped it
            guard(weight)
        if weight.pending_checks:
            weight.run_checks()

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        ddp.watch_wrappers()  # a new wrapper lists the modules before it does anything else
        return super().named_modules(*args, **kwargs)  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if name == "anchor" and "table_weight" in vars(self):
            return self.table_weight.parameter
        if name == "weight" and self.parameter_name != name:
            raise AttributeError(f"the weight is in table {self.table.name!r}: use pull and set")
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "missing" and value is not None:
            value = checked_missing(value)
        elif name == "weight" and self.parameter_name != name:
            raise InvalidInputError(f"the weight is in table {self.table.name!r}: use its set")
        super().__setattr__(name, value)
        if name in _SETTINGS:
            self._update_settings()

    def __copy__(self) -> Self:
        module = object.__new__(type(self))
        vars(module).update(vars(self))
        return module

    def __prepare_scriptable__(self) -> NoReturn:
        raise InvalidInputError(TRACING_REFUSAL)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Return a copy that shares the live rows, and so raises once they have been trained."""
        weight = self.table_weight
        if id(weight) not in memo:
            parameter = weight.parameter
            weight_copy = _new_weight(weight.table, parameter, parameter.requires_grad)
            if weight.num_embeddings is not None:  # a write to the copy must not reach the table
                weight_copy.num_embeddings, weight_copy.bytes_max = weight.num_embeddings, 0
            weight_copy.queue = weight.queue
            weight_copy.foreign_generation = weight.foreign_generation
            weight_copy.pending_checks["copy"] = _CopyCheck(weight, weight_copy)
            memo[id(weight)], memo[id(parameter)] = weight_copy, weight_copy.parameter
        module = memo[id(self)] = object.__new__(type(self))
        vars(module).update(copy.deepcopy(vars(self) | {"settings": None}, memo))
        module.bind(memo[id(weight)])
        return module

    def _update_settings(self) -> None:
        padding, *rest = (vars(self)[name] for name in _SETTINGS)
        padding_id = None if padding is None else int(as_keys([padding]).view(np.int64)[0])
        vars(self)["settings"] = Settings(self.table_weight, padding_id, *rest)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        probe = fn(self.table_weight.parameter.new_empty(0))
        self.table_weight.convert(probe.device, probe.dtype)
        with state_dicts.without_table_parameters(self):
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call, no-any-return]

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        if self.parameter_name in self._parameters:  # pruning, for one, gives it another name
            state_dicts.save(self.table_weight, destination, prefix, keep_vars)
        with state_dicts.without_table_parameters(self):
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        _, _, missing_keys, _, errors = rest
        if state_dict.pop(f"{prefix}padding_row", None) is not None:  # as releases to 0.2 saved it
            self.keep_padding_row()
        if self.parameter_name in self._parameters:
            state_dicts.load(self.table_weight, state_dict, prefix, missing_keys, errors)
        with state_dicts.without_table_parameters(self):
            super()._load_from_state_dict(state_dict, prefix, *rest)


class _CopyCheck:
    """Raises if the table of a deep copy has been trained since the copy was made."""

    def __init__(self, original: TableWeight, weight_copy: TableWeight) -> None:
        self._original = weakref.ref(original)
        self._weight_copy = weight_copy
        self._steps = original.queue.steps
        self._was_frozen = not original.parameter.requires_grad

    def __call__(self) -> bool:
        original, weight_copy = self._original(), self._weight_copy
        if weight_copy.trainer is not None and (original is None or original.trainer is None):
            return False  # it has taken the original's place
        is_frozen = self._was_frozen and not (original and original.parameter.requires_grad)
        if self._steps != weight_copy.queue.steps and not is_frozen:
            raise InvalidInputError(
                f"a copy of a model shares the rows of table {weight_copy.name!r}, which have been "
                "trained since. For a copy with rows of its own, use shardwell.torch.materialize; "
                "to return to a model, use shardwell.torch.save and load"
            )
        return True


def _new_weight(table: SparseHandle, like: torch.Tensor, requires_grad: bool) -> TableWeight:
    with torch.inference_mode(False):
        data = like.new_zeros((0, table.spec.dim), device="cpu" if like.is_meta else None)
        weight = TableWeight(table, torch.nn.Parameter(data, requires_grad))
    guard(weight)
    return weight


def weights_in(*objects: object) -> list[TableWeight]:
    """Return the distinct weights of the table modules in any models among these objects."""
    modules = (
        m for model in objects if isinstance(model, torch.nn.Module) for m in model.modules()
    )
    return list(dict.fromkeys(m.table_weight for m in modules if isinstance(m, TableModule)))
