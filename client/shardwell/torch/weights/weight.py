"""A table's parameter in the trainer: its two states, and its gradient.

Per step, the parameter has a row for each distinct key of the step, and some to spare. Only its
gradient takes memory, since lookups read the store. As the full matrix, it has the rows of ids 0 to
n-1 in order, and `other_rows` has the gradient of any other ids. `parameter.py` decides when.

Callers disable `__torch_function__`, or use a method that is marked `unguarded`.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional

from shardwell.protocol.bundles import Floats
from shardwell.protocol.errors import ConflictError, InvalidInputError
from shardwell.protocol.layout import without_epoch
from shardwell.sync import SyncSharedSparseTable, SyncSparseTable
from shardwell.tables.inputs import Keys
from shardwell.torch.rows.request_queue import RequestQueue
from shardwell.torch.rows.store import Rows
from shardwell.torch.weights.devices import to_device
from shardwell.torch.weights.foreign_optimizers import ForeignUse
from shardwell.torch.weights.full_matrix import FullMatrix
from shardwell.torch.weights.slots import Slots

P = ParamSpec("P")
R = TypeVar("R")
SparseHandle = SyncSparseTable | SyncSharedSparseTable
Unguarded = torch._C.DisableTorchFunctionSubclass
MATRIX_BYTES_MAX = 256 << 20
_FIRST_CAPACITY = 1024
_MATRIX_AGE_MAX_S = 1  # for a model that is not trained here, and so takes no steps
_IDLE_LOOKUPS_MAX = 100
_FEWEST_REFERENCES = 2  # to a gradient: PyTorch's, and the argument of `getrefcount`


def unguarded(method: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with Unguarded(), torch.inference_mode(False), torch.no_grad():
            return method(*args, **kwargs)

    return call


class Trainer(Protocol):
    """What a weight needs of the optimizer that trains it."""

    def before_gradient_read(self) -> None: ...

    def gradient_to_clip(self, weight: "TableWeight") -> torch.Tensor | None: ...


class Reservation:
    """A lookup's claim on slots, which is open for as long as a backward pass may come."""

    __slots__ = ("is_open", "is_placed")

    def __init__(self) -> None:
        self.is_open = True
        self.is_placed = False  # whether its keys have their slots already


class TableWeight:
    """A table's parameter and its gradient, which tied modules share.

    Only with `num_embeddings` can it become a full matrix.
    """

    def __init__(
        self, table: SparseHandle, parameter: torch.nn.Parameter, num_embeddings: int | None = None
    ) -> None:
        self.table = table
        self.name = table.name
        self.dim = table.spec.dim
        self.queue = RequestQueue.of(table)
        self.queue.planner.connection.kept_specs.add(table.name)
        self.parameter = parameter
        self.num_embeddings = num_embeddings
        self.bytes_max = MATRIX_BYTES_MAX
        self.slots = Slots()
        self.capacity = 0
        self.matrix: FullMatrix | None = None
        self.other_rows: torch.nn.Parameter | None = None
        self.registries: list[dict[str, Any]] = []  # its modules' parameters, for `other_rows`
        self.group: list[torch.Tensor] = []  # its optimizer group's parameters, likewise
        self.trainer: Trainer | None = None
        self.ddp_marker: torch.Tensor | None = None  # see `distributed/ddp.py`
        self.plans: dict[object, Any] = {}  # of the lookups that start with this weight
        # Called before its modules are used. Each returns whether it is needed again.
        self.pending_checks: dict[str, Callable[[], bool]] = {}
        self.has_trained_padding = False  # whether a tied module trains another's padding row
        self.foreign_generation: str | None = None  # of rows that `offload` found in the table
        self.foreign_use = ForeignUse()
        self.is_gradient_stale = False  # if so, it is dropped before it is next used
        # Autograd fixes a gradient's shape in the forward pass. A lookup from before the last
        # change of shape, which `epoch` counts, must therefore hand in its gradient by itself.
        self.epoch = 0
        self.old_edges: list[GradientEdge] = []
        self.collected: list[torch.Tensor] | None = None  # of such lookups, for `autograd.grad`
        self.is_input = False  # of a `backward` call that names its inputs
        self._reserved: list[tuple[Reservation, int]] = []
        self._peak = 0.0  # the most slots that a recent step has needed
        self._has_stepped = self._has_had_gradient = False
        self._padding_rows: dict[int, tuple[object, Floats | None]] = {}

    @property
    def plain_table(self) -> SyncSparseTable:
        return self.table if isinstance(self.table, SyncSparseTable) else self.table.table

    @property
    def has_matrix_room(self) -> bool:
        rows = self.num_embeddings
        return rows is not None and 4 * rows * self.dim <= self.bytes_max

    @property
    def generation(self) -> str:
        return without_epoch(self.queue.planner.connection.generation(self.name))

    @property
    def is_own(self) -> bool:
        """Whether this model may change the rows. Any that `offload` found may be another's."""
        return self.foreign_generation is None or self.foreign_generation != self.generation

    def move_to(self, queue: RequestQueue) -> None:
        """Read through another queue from now on, and use no row that the former one gave."""
        queue.version = max(queue.version, self.queue.version) + 1
        self.queue.write_backs.pop(self, None)
        self.queue, self.plans = queue, {}
        if self.matrix is not None:
            self.matrix.queue = queue

    def require_writable(self) -> None:
        if not self.is_own:
            raise ConflictError(
                f"table {self.name!r} had rows before offload, which may be another model's. To "
                "train them, give offload resume=True or load a checkpoint. To start afresh, "
                "drop the table, give offload another prefix, or give launch another name"
            )

    @unguarded
    def before_step(self) -> None:
        """Write the full matrix back, and refuse to train rows that are not this model's."""
        grad = self.parameter.grad  # which is zeros in the step that PyTorch's checkpoints take
        if not self.is_own and grad is not None and (self.slots.count or grad.any()):
            self.require_writable()
        if self.matrix is not None:
            self.expand().write_back()

    def require_trainer(self) -> None:
        if self.trainer is None:
            raise InvalidInputError(
                f"table {self.name!r} gets gradients, and needs a TableOptimizer to train it. "
                "Build one, or freeze its module, or call it under torch.no_grad()"
            )

    def run_checks(self) -> None:
        self.pending_checks = {
            name: check for name, check in self.pending_checks.items() if check()
        }

    def padding_row(self, key: int) -> Floats | None:
        """Return the stored row of a padding key, or None if it is zeros."""
        if self.matrix is not None and 0 <= key < len(self.matrix.values):
            self._padding_rows.clear()
            return self.expand().values[key].float().cpu().numpy()
        as_of = self.queue.version, self.has_trained_padding and self.queue.steps
        if (entry := self._padding_rows.get(key)) is None or entry[0] != as_of:
            with self.queue.own_calls():
                row = self.plain_table.pull([key], missing="zeros")[0]
            entry = self._padding_rows[key] = as_of, row if row.any() else None
        return entry[1]

    # The forward and backward passes

    def reserve(self, reservation: Reservation, size: int) -> int:
        """Make room for the gradient of a lookup with `size` distinct keys. Return `epoch`."""
        if self.trainer is None and self._has_had_gradient:
            self.require_trainer()
        if (foreign_use := self.foreign_use).optimizers:
            foreign_use.count_step(self.name)
            self.is_gradient_stale |= foreign_use.wants_zeroing  # the table's step was skipped
            foreign_use.forget(self.parameter)
        if self.is_gradient_stale:
            self.zero_grad()
        # A gradient that has been stepped on is most likely zeroed before the backward pass.
        slot_count = size if self._has_stepped else size + self.slots.count
        claims = [claim for claim in self._reserved if claim[0].is_open]
        for _, other_size in claims:
            slot_count += other_size
        self._reserved = claims
        self._peak = peak = max(slot_count, 0.995 * self._peak)
        if self.matrix is not None:
            if not claims and not self.matrix.steps_kept:
                self.shrink()
        elif self._has_stepped and not claims and self.capacity > 1.2 * peak + 32:
            self._trim()
        if slot_count > self.capacity and self.matrix is None:
            self._resize(max(4 * slot_count, 0 if self.capacity else _FIRST_CAPACITY))
        claims.append((reservation, size))
        return self.epoch

    def claim_slots(self, rows: Rows, table: int, size: int, epoch: int) -> bool:
        """Give a lookup's keys the first slots, if its gradient can go to autograd as it is."""
        slots, self._has_had_gradient, self._has_stepped = self.slots, True, False
        if slots.count or epoch != self.epoch or self.matrix is not None or self.is_gradient_stale:
            return False
        slots.rows, slots.table, slots.count = rows, table, size
        return True

    def receive(
        self, keys: Keys, rows: torch.Tensor, epoch: int | None
    ) -> tuple[torch.Tensor | None, NDArray[np.int64]]:
        """Turn distinct keys' gradient rows into a gradient of the parameter.

        Return that, or None if it had to be accumulated here; and the keys' slots.
        """
        if self.is_gradient_stale:
            self.zero_grad()
        self._has_had_gradient, self._has_stepped = True, False
        slots, parameter, rows = self.slots.assign(keys), self.parameter, rows.to(self.parameter)
        if self.matrix is None:
            pending_sizes = [
                n for claim, n in self._reserved if claim.is_open and not claim.is_placed
            ]
            if (slot_count := self.slots.count + sum(pending_sizes)) > self.capacity:
                self._resize(2 * slot_count)
            grad = _scattered(rows, slots, self.capacity)
        else:
            grad = self._spread_over_matrix(keys, rows, slots)
        if epoch == self.epoch:
            return grad, slots
        if epoch is None:
            parameter.grad = grad
        elif self.collected is not None:
            self.collected.append(grad)
        elif parameter.requires_grad and self._accumulates():
            torch.autograd.backward(parameter, grad, create_graph=torch.is_grad_enabled())
        return None, slots

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.is_gradient_stale = False
        self.slots.zero()
        if self.other_rows is not None:
            self.other_rows.grad = None
        if set_to_none:
            self.parameter.grad = None
        elif (grad := self.parameter.grad) is not None:
            self.parameter.grad = grad.detach().zero_() if grad.grad_fn else grad.zero_()

    def zero_grad_for_foreign_optimizer(self) -> None:
        """Zero the gradient. If only that optimizer has used it, wait for the table's step."""
        if self.foreign_use.optimizers and not self._has_stepped:
            self.foreign_use.wants_zeroing = True
        else:
            self.zero_grad()

    def gradient(self) -> tuple[Keys, torch.Tensor, Floats | None]:
        """Return the keys that have a gradient, its rows, and their counts if the table has any."""
        slots, grad = self.slots, self.parameter.grad
        assert grad is not None
        grad, keys, count = grad.detach().to_dense(), slots.keys, slots.count
        if (matrix := self.matrix) is None:
            rows = grad[:count]
        else:
            nonzero_ids = grad.any(1).nonzero()[:, 0].cpu().numpy().view(np.uint64)
            keys = np.concatenate([keys, np.setdiff1d(nonzero_ids, keys, assume_unique=True)])
            places = np.flatnonzero(keys < len(matrix.values))
            rows = _scattered(_taken(grad, keys[places].view(np.int64)), places, keys.size)
            if self.other_rows is not None and (others := self.other_rows.grad) is not None:
                rows[: len(others)] += others[: keys.size]
        counts = slots.total_counts(keys.size) if self.table.spec.counts else None
        if slots.unused is not None:
            is_used = rows.any(1).cpu().numpy()
            is_used[slots.unused.size :] = True
            is_used[: slots.unused.size] |= ~slots.unused
            used_places = np.flatnonzero(is_used)
            keys, rows = keys[used_places], _taken(rows, used_places)
            counts = None if counts is None else counts[used_places]
        return keys, rows, counts

    def set_gradient(self, keys: Keys, rows: torch.Tensor, counts: Floats | None) -> None:
        """Make these rows the whole gradient. Usually the parameter takes their shape, uncopied."""
        self.zero_grad()
        self.slots.clear()
        if self.matrix is None and not self.has_hooks and not self._is_awaited():
            self._resize(keys.size)
            self._has_had_gradient, self._has_stepped = True, False
            slots, self.parameter.grad = self.slots.assign(keys), rows.to(self.parameter)
        else:
            _, slots = self.receive(keys, rows, None)
        if counts is not None:
            self.slots.counts[None] = slots, counts

    def end_step(self) -> None:
        """Note a step. An offloaded module keeps its gradient until `zero_grad`."""
        foreign_use = self.foreign_use
        self.is_gradient_stale = self.num_embeddings is None or foreign_use.wants_zeroing
        self._has_stepped, self.slots.is_exposed, foreign_use.steps = True, False, 0
        if self.old_edges or foreign_use.optimizers or self.matrix is not None:
            self.old_edges = self.old_edges if self._is_awaited() else []
            foreign_use.forget(self.parameter)
            if self.matrix is not None:
                self.matrix.steps_kept = max(0, self.matrix.steps_kept - 1)

    # The full matrix

    @unguarded
    def expand(self) -> FullMatrix:
        """Make the parameter the full matrix, with the table's present rows."""
        if (matrix := self.matrix) is not None:
            if matrix.is_stale or (self.trainer is None and matrix.age_s > _MATRIX_AGE_MAX_S):
                # Writes that were refused are dropped by the load that makes the rows its own.
                is_loaded = self.foreign_generation is not None and self.is_own
                self.foreign_generation = None if is_loaded else self.foreign_generation
                if self.is_own or not matrix.has_writes():
                    matrix.refresh(keep_writes=not is_loaded)
            matrix.idle_lookups = 0
            return matrix
        if self.num_embeddings is None or not self.has_matrix_room:
            raise self._no_matrix_error()
        like = self.parameter.new_empty(0)
        table, rows = self.plain_table, self.num_embeddings
        matrix = FullMatrix(table, self.queue, rows, like, self.require_writable)
        self._change_state(matrix, matrix.values)
        self.queue.write_backs[self] = TableWeight.write_back_if_allowed
        return matrix

    @unguarded
    def shrink(self) -> None:
        """Return to the per-step state, unless a hook or another tensor depends on the matrix."""
        if self.matrix is not None and not self.has_hooks and not self.is_aliased:
            # A write waits for the step while a slower rank may have yet to read the old rows.
            is_early = self.queue.has_other_ranks or not self.is_own
            if self._is_gradient_held() or (is_early and self.matrix.has_writes()):
                return
            self.matrix.write_back()
            self.queue.write_backs.pop(self, None)
            self._change_state(None, self._placeholder(0))

    def before_lookup(self, is_recorded: bool) -> None:
        """Give up a full matrix that a model which takes no steps has stopped using."""
        if (matrix := self.matrix) is not None:
            if self.foreign_generation is not None:
                self.expand()
            matrix.idle_lookups += not is_recorded
            if matrix.idle_lookups > _IDLE_LOOKUPS_MAX and not matrix.steps_kept:
                matrix.idle_lookups = 0
                self.shrink()

    @property
    def has_hooks(self) -> bool:
        names = "_backward_hooks", "_post_accumulate_grad_hooks"
        return any(getattr(self.parameter, name) for name in names)

    @property
    def is_aliased(self) -> bool:
        """Whether user code holds the matrix's memory, as it does through a `state_dict`."""
        assert self.matrix is not None
        storage = self.matrix.values.untyped_storage()
        # The parameter, `values` and `storage` have a reference each.
        return bool(torch._C._storage_Use_Count(storage._cdata) > 3)  # noqa: SLF001

    @unguarded
    def convert(self, device: torch.device, dtype: torch.dtype) -> None:
        """Move or cast the parameter and its gradient. The table's rows stay as they are."""
        parameter = self.parameter
        if (parameter.device, parameter.dtype) == (device, dtype):
            return
        if device.type == "meta":
            raise InvalidInputError(
                f"the module of table {self.name!r} cannot move to the meta device. Its rows are "
                "on the shards, and take no memory here"
            )
        if self.matrix is None:
            data = torch.full((), torch.nan, device=device, dtype=dtype).expand(
                self.capacity, self.dim
            )
        else:
            self.matrix.write_back()
            data = self.matrix.values = self.matrix.values.to(device, dtype)
        self._change_state(self.matrix, data)

    @unguarded
    def release_values(self) -> None:
        """Free the memory of a parameter whose rows have moved to the table."""
        device = "cpu" if self.parameter.is_meta else None
        self._set_data(self.parameter.new_empty((0, self.dim), device=device))

    @unguarded
    def replace_parameter(self, parameter: torch.nn.Parameter) -> None:
        """Make another parameter the full matrix. Its values will be written to the table."""
        self.expand().values = parameter.data
        old_parameter, self.parameter, self.epoch = self.parameter, parameter, self.epoch + 1
        old_parameter.__class__ = torch.nn.Parameter
        self.group[:] = [parameter if member is old_parameter else member for member in self.group]
        for registry in self.registries:
            registry["weight"] = parameter
        self.zero_grad()

    def write_back_if_allowed(self) -> None:
        # Rows that are refused must not block a load or a close. The next step raises the error.
        with suppress(InvalidInputError):
            if self.matrix is not None and self.foreign_generation is None:
                self.matrix.write_back()

    def _change_state(self, matrix: FullMatrix | None, data: torch.Tensor) -> None:
        gradient = None if self.parameter.grad is None else self.gradient()
        is_gradient_stale, has_stepped = self.is_gradient_stale, self._has_stepped
        self._set_data(data)
        self._set_other_rows(None)
        self.matrix, self.capacity = matrix, len(data) if matrix is None else 0
        self.slots.clear()
        if gradient is not None:
            self.set_gradient(*gradient)
        self.is_gradient_stale, self._has_stepped = is_gradient_stale, has_stepped

    def _spread_over_matrix(
        self, keys: Keys, rows: torch.Tensor, slots: NDArray[np.int64]
    ) -> torch.Tensor:
        is_inside = keys < len(self.parameter)
        if not is_inside.all() and self._accumulates():
            other_places, old_rows = np.flatnonzero(~is_inside), self.other_rows
            grad = _scattered(_taken(rows, other_places), slots[other_places], self.slots.count)
            if old_rows is not None and old_rows.grad is not None:
                grad[: len(old_rows.grad)] += old_rows.grad
            self._set_other_rows(grad)
        places = np.flatnonzero(is_inside)
        return _scattered(_taken(rows, places), keys[places].view(np.int64), len(self.parameter))

    def _set_other_rows(self, grad: torch.Tensor | None) -> None:
        """Show tools the gradient of ids beyond the full matrix, as a second parameter."""
        self.group[:] = [member for member in self.group if member is not self.other_rows]
        self.other_rows = None
        for registry in self.registries:
            registry.pop("other_rows", None)
        if grad is not None:
            self.other_rows = torch.nn.Parameter(grad.new_zeros(()).expand_as(grad))
            self.other_rows.grad = grad
            self.group.append(self.other_rows)
            for registry in self.registries:
                registry["other_rows"] = self.other_rows

    def _trim(self) -> None:
        # A hook would see the gradient in parts in a step that needs more slots.
        if not self.has_hooks and not self._is_gradient_held():
            self._resize(max(int(1.05 * self._peak) + 16, self.slots.count))

    def _resize(self, capacity: int) -> None:
        grad = self.parameter.grad
        self._set_data(self._placeholder(capacity))
        self.capacity = capacity
        if grad is not None:
            self.parameter.grad = functional.pad(grad, (0, 0, 0, capacity - len(grad)))

    def _set_data(self, data: torch.Tensor) -> None:
        parameter = self.parameter
        if parameter.requires_grad and self._is_awaited():
            self.old_edges.append(get_gradient_edge(parameter))
        self.epoch += 1
        parameter.grad = None
        if torch._has_compatible_shallow_copy_type(parameter, data):  # noqa: SLF001
            # Only a change of dtype makes autograd forget the shape that it expects.
            parameter.data = data.new_empty(0, dtype=torch.complex64)
            parameter.data = data
        else:
            replacement = torch.nn.Parameter(data, parameter.requires_grad)
            replacement.__class__, replacement.__dict__ = type(parameter), vars(parameter)
            torch.utils.swap_tensors(parameter, replacement)  # type: ignore[no-untyped-call]

    def _accumulates(self) -> bool:
        """Return whether the running backward pass adds to this parameter's gradient."""
        return self.is_input or torch.autograd._is_checkpoint_valid()  # type: ignore[no-untyped-call]

    def _is_gradient_held(self) -> bool:
        """Return whether user code has kept the gradient, whose tensor must then stay."""
        return (
            self.parameter.grad is not None
            and sys.getrefcount(self.parameter.grad) > _FEWEST_REFERENCES
        )

    def _is_awaited(self) -> bool:
        return any(claim.is_open for claim, _ in self._reserved)

    def _placeholder(self, rows: int) -> torch.Tensor:
        """Return values for a parameter that has none. They show if any code gets past it."""
        return self.parameter.new_full((), torch.nan).expand(rows, self.dim)

    def _no_matrix_error(self) -> InvalidInputError:
        if self.num_embeddings is None:
            cause = "only a module from offload has one"
        else:
            size = 4 * self.num_embeddings * self.dim
            cause = f"its {size:,} bytes are over offload's matrix_bytes_max of {self.bytes_max:,}"
        return InvalidInputError(
            f"this needs the full matrix of table {self.name!r}, but {cause}. Use the module's "
            "output, or the table's pull, set and weight_decay. To export a model, materialize "
            "it. Under FSDP, list the module's parameters in ignored_params"
        )


def _taken(rows: torch.Tensor, index: NDArray[np.int64]) -> torch.Tensor:
    return rows.index_select(0, to_device(index, rows.device))


def _scattered(rows: torch.Tensor, index: NDArray[np.int64], size: int) -> torch.Tensor:
    return rows.new_zeros(size, rows.shape[1]).index_copy_(0, to_device(index, rows.device), rows)
