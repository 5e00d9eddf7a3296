"""One lookup of any features, as one autograd node. Every module's forward comes here."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardwell.protocol.bundles import Floats
from shardwell.protocol.errors import InvalidInputError
from shardwell.runtime import buffers
from shardwell.runtime.simd import start_of
from shardwell.tables.outgoing import Outgoing
from shardwell.tables.routing import spread
from shardwell.torch import backward, on_device, pooling, stamps
from shardwell.torch.features import Feature
from shardwell.torch.lookups import Lineup, Pulled, RoutedIds, rows_for
from shardwell.torch.pooling import ADDRESS, BAGS, ITEMS, STRIDE, WIDTH


def embed(lineup: Lineup, given: Sequence[Feature], *, joined: bool) -> Any:
    """A tensor for each feature, in the caller's order; or one, with all their columns."""
    features = [given[number] for number in lineup.order] if lineup.is_shared else given
    for slot in lineup.copies:
        slot.warn_if_stale_copy()
    if lineup.courier.lent_stamps:
        stamps.check_lent(lineup.courier)
    lookup, pulled = rows_for(RoutedIds.of(lineup, [each.ids for each in features]))
    anchors = lineup.anchors()
    counts = backward.counts_for(lookup, features) if torch.is_grad_enabled() else None
    if joined:
        _require_joinable(features)
    if all([each.dtype is torch.float32 for each in anchors]) and all(  # noqa: C419
        [each.ids.is_cpu for each in features]  # noqa: C419
    ):
        is_one = joined and not lineup.filled
        work = _OnHost(lookup, pulled, features, counts, is_one)
        outputs = _Rows.apply(work, *anchors, *work.weights)  # type: ignore[no-untyped-call]
        if is_one:
            return outputs[0]
    else:
        outputs = on_device.embed(lookup, pulled, features, anchors, counts)
    outputs = list(outputs)
    is_jagged = any([each.jagged is not None for each in features])  # noqa: C419
    if not (joined or is_jagged or lineup.filled or lineup.is_shared):
        return outputs
    for n in lineup.filled:
        module = lineup.modules[n]
        is_padding = features[n].ids.long() == module.padding_id
        outputs[n] = torch.where(is_padding[..., None], module.padding_row, outputs[n])
    in_order: list[torch.Tensor] = list(outputs)
    for number, output, feature in zip(lineup.order, outputs, features, strict=True):
        if (like := feature.jagged) is not None:
            output = torch.nested.nested_tensor_from_jagged(output, like.offsets())  # type: ignore[attr-defined]
        in_order[number] = output
    return torch.cat(in_order, 1) if joined else in_order


def _require_joinable(features: Sequence[Feature]) -> None:
    shapes = {(len(each.bags.edges) - 1,) if each.bags else each.ids.shape for each in features}
    is_jagged = any(each.jagged is not None for each in features)
    if is_jagged or len(shapes) > 1 or len(min(shapes)) != 1:
        raise InvalidInputError(
            "joined=True needs one id or one bag for each example, and as many in every feature"
        )


class _OnHost:
    """Rows go straight from the shards' answers to the output, and gradients straight to a push."""

    def __init__(
        self,
        lookup: RoutedIds,
        pulled: Pulled,
        features: Sequence[Feature],
        counts: list[Floats] | None,
        joined: bool,
    ) -> None:
        self._lookup = lookup
        self._pulled: Pulled | None = pulled
        self._features = features
        self._counts = counts
        self._joined = joined
        self._jobs = jobs = lookup.lineup.blank_jobs.copy()
        jobs[:, ITEMS] = lookup.sizes
        self._has_bags = False
        self._held: list[object] = []  # what the jobs point to
        self._weighted: list[int] = []
        self.weights: list[torch.Tensor] = []
        for number, feature in enumerate(features):
            if feature.bags is not None:
                self._add_bags(number, jobs[number], *feature.bags)

    def forward(self) -> tuple[torch.Tensor, ...]:
        jobs, pulled = self._jobs, self._pulled
        assert pulled is not None
        widths = self._lookup.lineup.widths
        counts = jobs[:, BAGS].tolist() if self._has_bags else self._lookup.sizes
        out = buffers.flat(sum(map(operator.mul, counts, widths)), np.float32)
        if self._joined:
            outputs = [out.reshape(-1, columns := self._lookup.lineup.joined_width)]
            self._point_at_joined(jobs, start_of(out), columns)
        else:
            outputs, places, address, end = [], [], start_of(out), 0
            for feature, count, width in zip(self._features, counts, widths, strict=True):
                start, end = end, end + count * width
                shape = (count,) if feature.bags else feature.ids.shape
                outputs.append(out[start:end].reshape(*shape, width))
                places.append((address + 4 * start, 4 * width))
            jobs[:, ADDRESS : STRIDE + 1] = places
        (pooling.pool if self._has_bags else spread)(*pulled, jobs)
        if not (self.weights and any(each.requires_grad for each in self.weights)):
            self._pulled = None
        return tuple(map(torch.from_numpy, outputs))

    def backward(
        self,
        grads: Sequence[torch.Tensor | None],
        anchors: Sequence[torch.Tensor],
        needs: Sequence[bool],
    ) -> list[torch.Tensor | None]:
        """`needs` says which anchors were trainable in the forward pass."""
        jobs = self._jobs.copy()
        held = [None if each is None else _as_rows(each) for each in grads]
        if not self._joined:
            used = [number for number, each in enumerate(held) if each is not None]
            places = [
                (0, 0) if each is None else (each.data_ptr(), 4 * each.stride(0)) for each in held
            ]
            jobs[:, ADDRESS : STRIDE + 1] = places
        elif (whole := held[0]) is not None:
            used = list(range(len(jobs)))
            self._point_at_joined(jobs, whole.data_ptr(), whole.stride(0))
        else:
            used = []

        def summing(own: RoutedIds, numbers: list[int]) -> Outgoing:
            routing, chosen = own.routing, jobs if len(numbers) == len(jobs) else jobs[numbers]
            if not self._has_bags:
                return Outgoing(routing, *routing.combine(chosen, add=True))
            summed = buffers.flat(routing.words, np.float32)
            summed.fill(0)
            pooling.unpool(chosen, routing.inverse, routing.offsets, summed)
            return Outgoing(routing, summed)

        of_weights = [
            self._weigh(jobs[number], number, weights) if number in used else None
            for number, weights in zip(self._weighted, self.weights, strict=True)
        ]
        trained = [number for number in used if needs[number] and anchors[number].requires_grad]
        return backward.keep(self._lookup, anchors, trained, self._counts, summing) + of_weights

    def frozen(self, outputs: Sequence[torch.Tensor], needs: Sequence[bool]) -> list[torch.Tensor]:
        """The outputs that have no gradient to pass on."""
        if self._joined or all(needs):
            return []
        weighted = dict(zip(self._weighted, needs[len(outputs) :], strict=True))
        return [each for n, each in enumerate(outputs) if not (needs[n] or weighted.get(n))]

    def _add_bags(
        self,
        number: int,
        job: NDArray[np.int64],
        mode: str,
        edges: NDArray[np.int64],
        weights: torch.Tensor | None,
    ) -> None:
        if not self._has_bags:
            self._has_bags, self._jobs[:, BAGS] = True, self._lookup.sizes
        job[pooling.MODE], job[BAGS] = pooling.MODES[mode], len(edges) - 1
        job[pooling.EDGES] = edges.ctypes.data
        if mode == "max":
            self._held.append(winners := np.empty(job[BAGS] * job[WIDTH], np.int64))
            job[pooling.NOTES] = winners.ctypes.data
        if weights is not None:
            self._held.append(
                own := weights.detach().to("cpu", torch.float32, copy=True).contiguous()
            )
            job[pooling.WEIGHTS] = own.data_ptr()
            self._weighted.append(number)
            self.weights.append(weights)

    def _point_at_joined(self, jobs: NDArray[np.int64], address: int, stride: int) -> None:
        jobs[:, ADDRESS], jobs[:, STRIDE] = address + self._lookup.lineup.joined_at, 4 * stride

    def _weigh(
        self, job: NDArray[np.int64], number: int, like: torch.Tensor
    ) -> torch.Tensor | None:
        if self._pulled is None or not like.requires_grad:
            return None
        (rows, inverse, offsets), out = self._pulled, np.zeros(job[ITEMS], np.float32)
        pooling.weigh(job, rows, inverse[self._lookup.spans()[number]], offsets, out)
        return torch.from_numpy(out).view(like.shape).to(like)


def _as_rows(grad: torch.Tensor) -> torch.Tensor:
    """A matrix whose rows are plain floats. Some columns of a wider one are not copied."""
    rows = grad if grad.ndim == 2 else grad.reshape(-1, grad.shape[-1])
    return rows if rows.stride(1) == 1 or rows.shape[1] == 1 else rows.contiguous()


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, work: _OnHost, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.work, context.anchors = work, inputs[: len(inputs) - len(work.weights)]
        context.set_materialize_grads(False)
        outputs = work.forward()
        context.mark_non_differentiable(*work.frozen(outputs, context.needs_input_grad[1:]))
        return outputs

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *context.work.backward(grads, context.anchors, context.needs_input_grad[1:])
