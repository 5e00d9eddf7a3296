"""What a lookup's autograd node does with the gradient that it has summed."""

import threading
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from shardwell.protocol.bundles import COUNT_COLUMNS, Floats
from shardwell.protocol.counts import ONE_SHOW
from shardwell.tables.outgoing import Outgoing
from shardwell.tables.sightings import counts_of
from shardwell.torch.features import Feature
from shardwell.torch.gradients import Share, as_one_push
from shardwell.torch.lookups import RoutedIds
from shardwell.torch.stand_in import other_optimizer, warn_if_graph_is_made
from shardwell.torch.table_module import warn_if_untrained

# From a lookup of only some features, and their numbers in the whole one, to its gradient.
Summing = Callable[[RoutedIds, list[int]], Outgoing]


def counts_for(lookup: RoutedIds, features: Sequence[Feature]) -> list[Floats] | None:
    """Each feature's shows and clicks, with a row for each id, if any table keeps them."""
    if not lookup.lineup.has_counts and all([each.clicks is None for each in features]):  # noqa: C419
        return None
    counts = []
    for module, feature, span in zip(lookup.lineup.modules, features, lookup.spans(), strict=True):
        clicks, ids = feature.clicks, lookup.ids[span].reshape(feature.ids.shape)
        if isinstance(clicks, torch.Tensor):
            clicks = clicks.detach().float().cpu().numpy()
        own = counts_of(module.table.spec, ids, {"clicks": clicks})
        counts.append(np.broadcast_to(ONE_SHOW, (ids.size, COUNT_COLUMNS)) if own is None else own)
    return counts


def keep(
    lookup: RoutedIds,
    anchors: Sequence[torch.Tensor],
    used: list[int],
    counts: list[Floats] | None,
    summing: Summing,
) -> list[torch.Tensor | None]:
    """Leave the `used` features' gradient with their modules. It returns the anchors' gradients.

    `torch.autograd.grad` leaves nothing, as with any parameter, and gets the gradient's 2-norm.
    """
    returned: list[torch.Tensor | None] = [None] * len(anchors)
    if not torch.autograd._is_checkpoint_valid():  # type: ignore[no-untyped-call]
        fates = {feature: _fate_of(anchors[feature]) for feature in used}
        if asked := [feature for feature in used if fates[feature] == "returned"]:
            _return_norms(*_summed(lookup, asked, None, summing), asked, anchors, returned)
        used = [feature for feature in used if fates[feature] == "accumulated"]
    if not used:
        return returned
    other_optimizer.is_stepping = False  # in case a step has ended in an error
    own, push = _summed(lookup, used, counts, summing)
    last_table = -1
    for feature, slot, table in zip(used, own.lineup.slots, own.lineup.tables, strict=True):
        anchor, gradient = anchors[feature], slot.gradient
        slot.drop_if_zeroed(anchor, is_step=False)
        if slot.was_stepped:
            slot.was_stepped = False
            warn_if_untrained(slot)
        if table != last_table:
            for each in gradient.tied:
                each.take()  # what a tool has done so far must not reach what comes now
            gradient.local.append(Share(push, last_table := table))
        gradient.is_unscaled = False
        slot.show_gradient(anchor)
        if slot.tell_ddp is not None:  # which waits for a gradient of every parameter
            slot.tell_ddp()
            returned[feature] = torch.zeros_like(anchor)
    return returned


def _summed(
    lookup: RoutedIds, used: list[int], counts: list[Floats] | None, summing: Summing
) -> tuple[RoutedIds, Outgoing]:
    own = lookup if len(used) == len(lookup.sizes) else lookup.of_some(used)
    push = summing(own, used)
    if counts is not None and own.lineup.has_counts:
        push.counts = own.routing.combine_counts(np.concatenate([counts[n] for n in used]))
    return own, push


def _fate_of(anchor: torch.Tensor) -> str:
    node = torch.autograd.graph.get_gradient_edge(anchor).node
    try:
        return "accumulated" if torch._C._will_engine_execute_node(node) else ""
    except RuntimeError:  # it is among the inputs of torch.autograd.grad
        return "returned"


class _Asked(threading.local):
    """What a call of `torch.autograd.grad` has met of each table, and has told its anchors."""

    task = -1
    met: dict[int, tuple[list[Share], dict[int, float]]]


_asked = _Asked()


def _return_norms(
    own: RoutedIds,
    push: Outgoing,
    asked: list[int],
    anchors: Sequence[torch.Tensor],
    returned: list[torch.Tensor | None],
) -> None:
    """Autograd adds up what is returned, and norms do not add, so each is only a difference.

    The squares of what a table's anchors get add up to that of its gradient's norm.
    """
    if _asked.task != (task := torch._C._current_graph_task_id()):
        _asked.task, _asked.met = task, {}
        at_the_end = torch.autograd.Variable._execution_engine.queue_callback
        at_the_end(_asked.met.clear)
        at_the_end(partial(warn_if_graph_is_made, own.lineup.slots[0].name))
    last_table = -1
    for feature, slot, table in zip(asked, own.lineup.slots, own.lineup.tables, strict=True):
        growth = 0.0
        if table != last_table:
            shares, told = _asked.met.setdefault(id(slot.gradient.tied[0]), ([], {}))
            shares.append(Share(push, last_table := table))
            whole = as_one_push(shares, slot.courier.planner)
            square = 0.0 if whole is None else np.square(whole.values, dtype=np.float64).sum()
            before = told.pop(key := id(anchors[feature]), 0.0)
            told[key] = float(np.sqrt(np.maximum(0, square - sum(n * n for n in told.values()))))
            growth = told[key] - before
        returned[feature] = torch.full_like(anchors[feature], growth)
