"""`Embedding` and `EmbeddingBag`: forward pulls, and backward keeps gradients for the step."""

import warnings
import weakref
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_post_hook

from shardwell.protocol.arrays import as_keys
from shardwell.protocol.errors import InvalidInputError
from shardwell.sync import SyncSharedSparseTable, SyncSparseTable
from shardwell.tables.bundles import Wanted
from shardwell.tables.routing import Routing, distinct
from shardwell.tables.sightings import counts_of
from shardwell.torch.courier import Courier, plain
from shardwell.torch.pending import Keys, Pending

_MARK = 2.0**-20  # too small to move a norm, and large enough to survive unscaling and clipping
_stepped = weakref.WeakSet[Any]()  # whose anchors were stepped since their last backward
_modules = weakref.WeakSet[Any]()


def _note_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if waiting := [each for each in _modules if each.pending.keys.size]:
        held = {id(each) for group in optimizer.param_groups for each in group["params"]}
        _stepped.update(each for each in waiting if id(each.anchor) in held)


register_optimizer_step_post_hook(_note_step)


class Lookup(NamedTuple):
    """Flat ids, and their distinct keys. `padding` is the place of the padding id among those."""

    ids: Keys
    share: Routing
    padding: int | None

    @classmethod
    def of(cls, ids: Keys, padding_id: np.uint64 | None) -> "Lookup":
        share = distinct(ids)
        if padding_id is None or not (is_padding := share.keys == padding_id).any():
            return cls(ids, share, None)
        return cls(ids, share, int(is_padding.argmax()))

    def without_padding(self, per_key: NDArray[Any]) -> NDArray[Any]:
        return per_key if self.padding is None else np.delete(per_key, self.padding, axis=0)

    @property
    def keys(self) -> Keys:
        return self.without_padding(self.share.keys)


def flat_ids(ids: Any) -> Keys:
    """A copy, since the caller may reuse its tensor."""
    if isinstance(ids, torch.Tensor):
        if ids.is_floating_point():
            raise InvalidInputError(f"ids must be integers, not {ids.dtype}")
        ids = ids.detach().cpu().numpy()
    return as_keys(ids).flatten()


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, anchor: torch.Tensor, rows: NDArray[np.float32], keep: Any
    ) -> torch.Tensor:
        context.keep = keep
        return torch.from_numpy(rows)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grads: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return context.keep(grads), None, None


class TableModule(torch.nn.Module):
    """Its one parameter, `anchor`, stands in for the rows, and its value is not used.

    Through it the module is frozen, moved, cast and zeroed as others are. Its gradient is `_MARK`,
    or NaN if the rows' is not finite, which DDP passes on so that every rank's scaler skips a step.
    """

    def __init__(
        self, table: SyncSparseTable | SyncSharedSparseTable, padding_idx: int | None
    ) -> None:
        super().__init__()
        if not isinstance(table, SyncSparseTable | SyncSharedSparseTable):
            raise InvalidInputError("the table must be a sparse one, from connect_sync")
        self.table = table
        self.embedding_dim = table.spec.dim
        self.padding_idx = padding_idx
        self.padding_key = None if padding_idx is None else as_keys([padding_idx])[0]
        self.anchor = torch.nn.Parameter(torch.zeros(1))
        self.pending = Pending()
        self.preloaded: tuple[Lookup, NDArray[np.float32]] | None = None
        self.has_optimizer = False
        self.backwards = 0

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_dim}"

    def _drop_if_zeroed(self, *, is_step: bool) -> None:
        """`zero_grad` on the model drops the rows' gradient too.

        Not so that of another optimizer which has just stepped, if the tables' step comes next.
        """
        grad = self.anchor.grad
        # In 16 bits, or divided by an infinite norm, the mark may become zero by itself.
        is_zeroed = grad is None or (grad.itemsize > 2 and not is_step and not grad.any())
        if is_zeroed and not (is_step and self in _stepped):
            self.pending.clear()

    def _begin_backward(self) -> None:
        if self in _stepped and not self.has_optimizer:
            warnings.warn(
                f"table {self.table.name!r} is not trained: it needs a TableOptimizer", stacklevel=1
            )
        _modules.add(self)
        self._drop_if_zeroed(is_step=False)
        _stepped.discard(self)
        self.backwards += 1
        if self.anchor.grad is None:
            self.anchor.grad = torch.zeros_like(self.anchor)
        self.anchor.grad.add_(_MARK)  # now, as the module may come up again in this pass

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _look_up(
        self, ids: torch.Tensor, clicks: Any
    ) -> tuple[torch.Tensor, torch.Tensor, int | None]:
        """The ids as numbers of rows, those rows, and the padding's number."""
        lookup, rows = self._rows_for(flat_ids(ids))
        if lookup.padding is not None:
            rows = np.insert(rows, lookup.padding, 0, axis=0)
        if isinstance(clicks, torch.Tensor):
            clicks = clicks.detach().float().cpu().numpy()
        counts = counts_of(self.table.spec, lookup.ids.reshape(ids.shape), {"clicks": clicks})
        if counts is not None:
            counts = lookup.without_padding(lookup.share.combine_counts(counts))

        def keep(grads: torch.Tensor) -> torch.Tensor:
            self._begin_backward()
            own = np.array(lookup.without_padding(grads.numpy()), order="C")
            self.pending.add(lookup.keys, torch.from_numpy(own), counts)
            return torch.full_like(self.anchor, 0 if np.isfinite(own).all() else np.nan)

        weights: torch.Tensor = _Rows.apply(self.anchor, rows, keep)  # type: ignore[no-untyped-call]
        numbers = torch.from_numpy(lookup.share.inverse).view(ids.shape).to(ids.device)
        return numbers, weights.to(ids.device, self.anchor.dtype), lookup.padding

    def _rows_for(self, ids: Keys) -> tuple[Lookup, NDArray[np.float32]]:
        if self.preloaded is not None and np.array_equal(self.preloaded[0].ids, ids):
            return self.preloaded
        lookup = Lookup.of(ids, self.padding_key)
        if self.preloaded is not None:
            held, rows = self.preloaded[0].keys, self.preloaded[1]
            both = np.concatenate([held, lookup.keys])
            if (share := distinct(both)).keys.size == held.size:
                return lookup, rows[share.inverse[held.size :]]
        wanted = Wanted(plain(self.table), lookup.keys)
        return lookup, Courier.of(self.table).pull([wanted]).result()[0]


class Embedding(TableModule):
    """As `torch.nn.Embedding`, for any int64 id. `padding_idx` is an id, which gives zeros."""

    def __init__(
        self, table: SyncSparseTable | SyncSharedSparseTable, padding_idx: int | None = None
    ) -> None:
        super().__init__(table, padding_idx)

    def forward(self, input: torch.Tensor, *, clicks: Any = None) -> torch.Tensor:
        """The ids' rows. `clicks`, with the axes of the ids, are for a table that counts them."""
        return functional.embedding(*self._look_up(input, clicks))


class EmbeddingBag(TableModule):
    """As `torch.nn.EmbeddingBag`, for any int64 id. `padding_idx` is an id, which is left out."""

    def __init__(
        self,
        table: SyncSparseTable | SyncSharedSparseTable,
        mode: Literal["sum", "mean", "max"] = "mean",
        *,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
    ) -> None:
        super().__init__(table, padding_idx)
        if mode not in ("sum", "mean", "max"):
            raise InvalidInputError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
        *,
        clicks: Any = None,
    ) -> torch.Tensor:
        """Each bag's pooled rows. `clicks` are as for `Embedding`."""
        numbers, weights, padding = self._look_up(input, clicks)
        return functional.embedding_bag(
            numbers,
            weights,
            None if offsets is None else offsets.long(),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )
