"""A float32 lookup on the CPU, by kernels that go straight from the store to the output."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardwell.runtime import buffers
from shardwell.runtime.simd import start_of
from shardwell.tables.routing import combine, scatter_rows
from shardwell.torch.lookups import on_device
from shardwell.torch.lookups.features import Bags
from shardwell.torch.lookups.lookup import Lookup
from shardwell.torch.rows import pooling
from shardwell.torch.rows.pooling import ADDRESS, BAGS, ITEMS, STRIDE, WIDTH
from shardwell.torch.weights.weight import Unguarded


def look_up(lookup: Lookup, *, joined: bool) -> Sequence[torch.Tensor]:
    """Return an output for each feature, or with `joined` one that has all their columns."""
    work = _HostLookup(lookup, joined)
    if not (inputs := [*lookup.inputs, *work.learned.values()]):
        return work.forward()
    return _PooledRows.apply(work, *inputs)  # type: ignore[no-untyped-call, no-any-return]


class _HostLookup:
    """The forward and backward pass of one lookup, as jobs for the kernels of `pooling`."""

    def __init__(self, lookup: Lookup, joined: bool) -> None:
        self.lookup = lookup
        self.is_joined = joined
        self._jobs = jobs = lookup.plan.blank_jobs.copy()
        jobs[:, ITEMS] = lookup.sizes
        self._has_bags = False
        self.learned: dict[int, torch.Tensor] = {}  # by feature, weights that need a gradient
        self._held: list[object] = []  # what the jobs point to
        for number, feature in enumerate(lookup.features):
            if feature.bags is not None:
                self._add_bags(jobs[number], feature.bags)
                if (weights := feature.bags.weights) is not None and weights.requires_grad:
                    self.learned[number] = weights

    def forward(self) -> tuple[torch.Tensor, ...]:
        jobs, lookup = self._jobs, self.lookup
        widths = lookup.plan.widths
        counts = jobs[:, BAGS].tolist() if self._has_bags else lookup.sizes
        out = buffers.flat(sum(map(operator.mul, counts, widths)), np.float32)
        if self.is_joined:
            outputs = [out.reshape(-1, columns := lookup.plan.joined_width)]
            self._point_at_joined(jobs, start_of(out), columns)
        else:
            outputs, places, address, end = [], [], start_of(out), 0
            for feature, count, width in zip(lookup.features, counts, widths, strict=True):
                start, end = end, end + count * width
                shape = (count,) if feature.bags else feature.ids.shape
                outputs.append(out[start:end].reshape(*shape, width))
                places.append((address + 4 * start, 4 * width))
            jobs[:, ADDRESS : STRIDE + 1] = places
        gather = pooling.pool if self._has_bags else scatter_rows
        gather(lookup.rows.values(), lookup.inverse, lookup.rows.offsets, jobs)
        return tuple(map(torch.from_numpy, outputs))

    def backward(self, grads: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        lookup, plan, jobs = self.lookup, self.lookup.plan, self._jobs.copy()
        matrices = [None if grad is None else _as_rows(grad) for grad in grads]
        if not self.is_joined:
            is_used = [
                g is not None and is_trained
                for g, is_trained in zip(matrices, plan.trains, strict=True)
            ]
            places = [(0, 0) if g is None else (g.data_ptr(), 4 * g.stride(0)) for g in matrices]
            jobs[:, ADDRESS : STRIDE + 1] = places
        elif (joined_grad := matrices[0]) is not None:
            is_used = plan.trains
            self._point_at_joined(jobs, joined_grad.data_ptr(), joined_grad.stride(0))
        else:
            return [None] * (len(lookup.inputs) + len(self.learned))
        of_weights = [self._weigh(jobs[n], n) if jobs[n, ADDRESS] else None for n in self.learned]
        is_complete, capacities, widths = all(is_used), lookup.capacities(), plan.table_widths
        words = list(map(operator.mul, capacities, widths))
        flat, offsets = (
            buffers.flat(sum(words), np.float32),
            buffers.flat(lookup.ids.size, np.int64),
        )
        is_plain = is_complete and not self._has_bags
        shapes = np.array([capacities, widths])
        pooling.lay_out(lookup.rows.sizes, shapes[0], shapes[1], not is_plain, offsets, flat)
        if is_plain:
            combine(jobs, lookup.inverse, offsets, True, flat)
        else:
            jobs[:, BAGS] = np.where(is_used, jobs[:, BAGS if self._has_bags else ITEMS], 0)
            pooling.unpool(jobs, lookup.inverse, offsets, flat)
        if len(set(widths)) == 1:
            tables = torch.from_numpy(flat.reshape(-1, widths[0])).split_with_sizes(capacities)
        else:
            parts = torch.from_numpy(flat).split_with_sizes(words)
            tables = tuple(part.view(-1, width) for part, width in zip(parts, widths, strict=True))
        return lookup.deliver(tables, None if is_complete else is_used) + of_weights

    def backward_with_graph(self, grads: Sequence[Any]) -> list[torch.Tensor | None]:
        """Take the gradient by PyTorch's operations, so that it has a derivative of its own."""
        lookup, plan = self.lookup, self.lookup.plan
        if self.is_joined and grads[0] is not None:
            starts = zip(plan.joined_at // 4, plan.widths, strict=True)
            grads = [grads[0][:, start : start + width] for start, width in starts]
        matrices = [rows.requires_grad_() for rows in on_device.distinct_rows(lookup)]
        outputs = on_device.pool(lookup, matrices)
        features = [number for number, grad in enumerate(grads) if grad is not None]
        of_outputs = [outputs[n] for n in features], [*matrices, *self.learned.values()]
        input_grads = torch.autograd.grad(
            *of_outputs, [grads[n] for n in features], create_graph=True, allow_unused=True
        )
        return [
            *on_device.by_table(lookup, input_grads[: len(matrices)]),
            *input_grads[len(matrices) :],
        ]

    def _weigh(self, job: NDArray[np.int64], feature: int) -> torch.Tensor:
        lookup, weights, out = self.lookup, self.learned[feature], np.zeros(job[ITEMS], np.float32)
        inverse = lookup.inverse[lookup.spans[feature]]
        pooling.weigh(job, lookup.rows.values(), inverse, lookup.rows.offsets, out)
        return torch.from_numpy(out).view(weights.shape).to(weights)

    def _add_bags(self, job: NDArray[np.int64], bags: Bags) -> None:
        if not self._has_bags:
            self._has_bags, self._jobs[:, BAGS] = True, self.lookup.sizes
        assert isinstance(bags.edges, np.ndarray)
        job[pooling.MODE], job[BAGS] = pooling.MODES[bags.mode], len(bags.edges) - 1
        job[pooling.EDGES] = bags.edges.ctypes.data
        if bags.mode == "max":
            self._held.append(winners := np.empty(job[BAGS] * job[WIDTH], np.int64))
            job[pooling.NOTES] = winners.ctypes.data
        if bags.weights is not None:
            weights = bags.weights.detach().to("cpu", torch.float32, copy=True).contiguous()
            self._held.append(weights)
            job[pooling.WEIGHTS] = weights.data_ptr()

    def _point_at_joined(self, jobs: NDArray[np.int64], address: int, stride: int) -> None:
        jobs[:, ADDRESS], jobs[:, STRIDE] = address + self.lookup.plan.joined_at, 4 * stride


def _as_rows(grad: torch.Tensor) -> torch.Tensor:
    """Return a matrix whose rows are plain floats. Some columns of a wider one are not copied."""
    rows = grad if grad.ndim == 2 else grad.reshape(-1, grad.shape[-1])
    return rows if rows.stride(1) == 1 or rows.shape[1] == 1 else rows.contiguous()


class _PooledRows(torch.autograd.Function):
    """The autograd node from the tables' parameters to a lookup's outputs."""

    @staticmethod
    def forward(context: Any, work: _HostLookup, *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.work, outputs = work, work.forward()
        context.set_materialize_grads(False)
        if not work.is_joined and not all(trains := work.lookup.plan.trains):
            frozen_features = [
                n for n, is_trained in enumerate(trains) if not is_trained and n not in work.learned
            ]
            context.mark_non_differentiable(*(outputs[n] for n in frozen_features))
        return outputs

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(context: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        work: _HostLookup = context.work
        with Unguarded():
            backward = work.backward_with_graph if torch.is_grad_enabled() else work.backward
            return None, *backward(grads)
