"""A lookup whose outputs are on an accelerator, or not float32.

Only the distinct rows cross to the device and back, in one copy each way through a pinned buffer.
PyTorch's own operations then gather and pool them there.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from shardwell.protocol.bundles import Floats
from shardwell.protocol.layout import ONE_SHARD
from shardwell.protocol.plans import PlannedTable, plan_of
from shardwell.tables.outgoing import Outgoing
from shardwell.tables.routing import LEFT_OUT, combine, flat_runs, route, spread
from shardwell.torch import backward
from shardwell.torch.features import Feature
from shardwell.torch.lookups import Pulled, RoutedIds


def embed(
    lookup: RoutedIds,
    pulled: Pulled,
    features: Sequence[Feature],
    anchors: Sequence[Any],
    counts: list[Floats] | None,
) -> list[torch.Tensor]:
    crossing = _Crossing(lookup, pulled, counts, features[0].ids.device)
    matrices = _Distinct.apply(crossing, *anchors)  # type: ignore[no-untyped-call]
    edges = [each.bags.edges for each in features if each.bags]
    numbers, all_edges = crossing.send([crossing.numbers, np.concatenate([[0], *edges])[1:]])
    numbers_of = numbers.split_with_sizes(lookup.sizes)
    edges_of = iter(all_edges.split_with_sizes(list(map(len, edges))))
    outputs = []
    for n, (feature, matrix, anchor) in enumerate(zip(features, matrices, anchors, strict=True)):
        rows, padding = matrix.to(anchor.dtype), crossing.padding[n]
        if (bags := feature.bags) is None:
            output = functional.embedding(numbers_of[n].view(feature.ids.shape), rows, padding)
        else:
            output = functional.embedding_bag(
                numbers_of[n],
                rows,
                next(edges_of),
                mode=bags.mode,
                per_sample_weights=None
                if bags.weights is None
                else bags.weights.reshape(-1).to(rows),
                include_last_offset=True,
                padding_idx=padding,
            )
        outputs.append(output.to(feature.ids.device))
    return outputs


class _Crossing:
    """Each feature's distinct ids have a matrix of rows. `numbers` has each id's row in that."""

    def __init__(
        self, lookup: RoutedIds, pulled: Pulled, counts: list[Floats] | None, device: torch.device
    ) -> None:
        self._lookup = lookup
        self._pulled: Pulled | None = pulled
        self._counts = counts
        self._device = device
        self._widths = np.array(lookup.lineup.widths)
        # As if each feature had a table of its own.
        apart = plan_of((PlannedTable("feature", None, 1),) * len(lookup.sizes))
        routing = route(apart, np.array(lookup.sizes), lookup.ids, ONE_SHARD)
        self._sizes = routing.sizes[0]
        self._starts = self._sizes.cumsum() - self._sizes
        self._items = np.empty(routing.keys.size, np.int64)  # for each distinct id, an item with it
        self._items[routing.inverse] = np.arange(lookup.ids.size)
        self.numbers = routing.inverse - np.repeat(self._starts, lookup.sizes)
        self.padding: list[int | None] = [None] * len(lookup.sizes)
        for feature, span in enumerate(lookup.spans() if lookup.lineup.padded else ()):
            if (padded := np.flatnonzero(pulled.inverse[span] == LEFT_OUT)).size:
                self.padding[feature] = int(self.numbers[span][padded[0]])

    def send(self, arrays: list[NDArray[np.int64]]) -> tuple[torch.Tensor, ...]:
        host = self._buffer(sum(map(len, arrays)), torch.int64)
        np.concatenate(arrays, out=host.numpy(), casting="unsafe")
        return host.to(self._device, non_blocking=True).split_with_sizes(list(map(len, arrays)))

    def forward(self) -> tuple[torch.Tensor, ...]:
        pulled, self._pulled = self._pulled, None
        assert pulled is not None
        words = (self._sizes * self._widths).tolist()
        host = self._buffer(sum(words), torch.float32)
        runs = flat_runs(host.numpy(), self._sizes, self._widths)
        spread(pulled.rows, pulled.inverse[self._items], pulled.offsets, runs)
        parts = host.to(self._device, non_blocking=True).split_with_sizes(words)
        return tuple(each.view(-1, w) for each, w in zip(parts, self._widths.tolist(), strict=True))

    def backward(
        self, grads: Sequence[torch.Tensor | None], anchors: Sequence[torch.Tensor]
    ) -> list[torch.Tensor | None]:
        given = {n: each for n, each in enumerate(grads) if each is not None}

        def summing(own: RoutedIds, used: list[int]) -> Outgoing:
            flat = torch.cat([given[feature].reshape(-1) for feature in used])
            host = self._buffer(flat.numel(), torch.float32).copy_(flat)  # which waits for it
            whole, part = self._lookup.spans(), own.spans()
            items = [
                self._items[self._starts[n] :][: self._sizes[n]] - whole[n].start + span.start
                for n, span in zip(used, part, strict=True)
            ]
            routing, runs = (
                own.routing,
                flat_runs(host.numpy(), self._sizes[used], self._widths[used]),
            )
            summed = np.empty(routing.words, np.float32)
            inverse = routing.inverse[np.concatenate(items)]
            return Outgoing(routing, summed, combine(runs, inverse, routing.offsets, True, summed))

        trained = [feature for feature in given if anchors[feature].requires_grad]
        return backward.keep(self._lookup, anchors, trained, self._counts, summing)

    def _buffer(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """PyTorch reuses pinned memory, and only once a copy from it has ended."""
        return torch.empty(count, dtype=dtype, device="cpu", pin_memory=self._device.type == "cuda")


class _Distinct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, crossing: _Crossing, *anchors: torch.Tensor) -> tuple[Any, ...]:
        context.crossing, context.anchors = crossing, anchors
        context.set_materialize_grads(False)
        matrices = crossing.forward()
        pairs = zip(matrices, anchors, strict=True)
        context.mark_non_differentiable(*(each for each, own in pairs if not own.requires_grad))
        return matrices

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *context.crossing.backward(grads, context.anchors)
