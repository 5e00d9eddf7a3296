"""`embed`, which the forward pass of every module comes to."""

from collections.abc import Sequence
from typing import Any

import torch

from shardwell.protocol.errors import InvalidInputError
from shardwell.torch.lookups import on_device, on_host
from shardwell.torch.lookups.features import Feature, Settings
from shardwell.torch.lookups.lookup import Lookup
from shardwell.torch.lookups.plan import LookupPlan
from shardwell.torch.weights.devices import to_device
from shardwell.torch.weights.weight import Unguarded


def embed(settings: tuple[Settings, ...], call_features: Sequence[Feature], *, joined: bool) -> Any:
    """Return a tensor for each feature, or with `joined` one that has all their columns."""
    is_recorded = torch.is_grad_enabled()
    if joined:
        _require_joinable(call_features)
    with Unguarded():
        plan = LookupPlan.of(settings, is_recorded)
        features = (
            [call_features[number] for number in plan.order] if plan.is_shared else call_features
        )
        has_kernels = _has_kernels(plan, features)
        lookup = Lookup(plan, features, is_recorded)
        if has_kernels and joined and not plan.filled:
            return on_host.look_up(lookup, joined=True)[0]
        if has_kernels and not plan.filled:
            outputs = list(on_host.look_up(lookup, joined=False))
        else:
            # Activation checkpointing counts what is saved, and may repeat a lookup joined or not.
            with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach):
                outputs = _look_up_in_steps(lookup, has_kernels)
    is_jagged = any([feature.jagged is not None for feature in features])  # noqa: C419
    if not (joined or is_jagged or plan.is_shared):
        return outputs
    in_order = list(outputs)
    for number, output, feature in zip(plan.order, outputs, features, strict=True):
        if (nested_ids := feature.jagged) is not None:
            output = torch.nested.nested_tensor_from_jagged(output, nested_ids.offsets())  # type: ignore[attr-defined]
        in_order[number] = output
    return torch.cat(in_order, 1) if joined else in_order


def _has_kernels(plan: LookupPlan, features: Sequence[Feature]) -> bool:
    """Return whether the host's kernels can do it. A CPU module first moves to its ids' device."""
    is_supported = not plan.scales_by_frequency
    for settings, feature in zip(plan.settings, features, strict=True):
        parameter, bags = settings.weight.parameter, feature.bags
        if not parameter.is_cpu or parameter.dtype is not torch.float32:
            is_supported = False
        if parameter.is_cpu and not feature.ids.is_cpu:
            settings.weight.convert(feature.ids.device, parameter.dtype)
            is_supported = False
        if bags is not None and isinstance(bags.edges, torch.Tensor):
            is_supported = False
    return is_supported


def _look_up_in_steps(lookup: Lookup, has_kernels: bool) -> list[torch.Tensor]:
    outputs = [
        *(on_host.look_up(lookup, joined=False) if has_kernels else on_device.look_up(lookup))
    ]
    for n in lookup.plan.filled:
        outputs[n] = _with_padding_row(outputs[n], lookup.features[n].ids, lookup.plan.settings[n])
    return outputs


def _with_padding_row(output: torch.Tensor, ids: torch.Tensor, settings: Settings) -> torch.Tensor:
    assert settings.padding_id is not None
    if (row := settings.weight.padding_row(settings.padding_id)) is None:
        return output
    is_padding = to_device(ids.long() == settings.padding_id, output.device)
    return torch.where(is_padding[..., None], to_device(row, output.device).to(output), output)


def _require_joinable(features: Sequence[Feature]) -> None:
    shapes = {(len(f.bags.edges) - 1,) if f.bags else f.ids.shape for f in features}
    is_jagged = any([feature.jagged is not None for feature in features])  # noqa: C419
    if is_jagged or len(shapes) > 1 or len(min(shapes)) != 1:
        raise InvalidInputError(
            "joined=True needs one id or one bag for each example, and as many in every feature"
        )
