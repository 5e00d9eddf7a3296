"""Copies between the host and an accelerator that make the host wait as seldom as possible."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_WITHOUT_PINNED_MEMORY = "cpu", "meta", "mps"


def staging_buffer(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return host memory to `send`. PyTorch reuses pinned memory only once its copy has ended."""
    is_pinned = device.type not in _WITHOUT_PINNED_MEMORY
    return torch.empty(count, dtype=dtype, device="cpu", pin_memory=is_pinned)


def send(buffer: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a staging buffer to the device. From pinned memory, that does not wait."""
    return buffer.to(device, non_blocking=device.type not in _WITHOUT_PINNED_MEMORY)


def to_device(values: torch.Tensor | NDArray[Any], device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device)
    buffer = staging_buffer(tensor.numel(), tensor.dtype, device)
    return send(buffer.view(tensor.shape).copy_(tensor), device)


def to_host(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    """Return contiguous host tensors of this dtype, with one wait for each device."""
    results = list(tensors)
    by_device: dict[torch.device, list[int]] = {}
    for number, tensor in enumerate(tensors):
        if not tensor.is_cpu:
            by_device.setdefault(tensor.device, []).append(number)
        elif tensor.dtype is not dtype or not tensor.is_contiguous():
            results[number] = tensor.to(dtype).contiguous()
    for device, numbers in by_device.items():
        flat = torch.cat([tensors[n].detach().reshape(-1).to(dtype) for n in numbers])
        host = staging_buffer(flat.numel(), dtype, device).copy_(flat)
        for n, part in zip(
            numbers, host.split_with_sizes([tensors[n].numel() for n in numbers]), strict=True
        ):
            results[n] = part.view(tensors[n].shape)
    return results
