"""Learns which part of which input each module is called with, so that its ids are known early.

A guess is always compared with the real call, so a wrong one costs time and changes no result.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from shardwell.torch.lookups.features import Feature, Settings

_DEPTH_MAX = 4
_INPUTS_MAX = 4096
_ID_TYPES = {torch.int64, torch.int32, torch.int16, torch.uint8, torch.float32, torch.float64}
_PAUSE_MAX = 1024  # rounds between two attempts to learn calls that keep being missed


class Member(Protocol):
    """A module whose rows are in a table."""

    settings: Settings

    def feature(self, arguments: Any, counts: dict[str, Any] | None) -> Feature: ...


class Call(NamedTuple):
    """One call of a module, real or guessed.

    `arguments` are the ids, and then a bag's offsets and weights if they were given.
    """

    member: Member
    arguments: tuple[Any, ...]
    is_recorded: bool


class _Selector(NamedTuple):
    """An input, or `width` slices of one of its axes. Width 0 is one slice without the axis."""

    input: int
    axis: int | None = None
    start: int = 0
    width: int = 0
    shape: tuple[int, ...] | None = None  # that the slices are then given

    def select(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        part = inputs[self.input]
        if self.axis is not None and self.width:
            part = part.narrow(self.axis, self.start, self.width)
        elif self.axis is not None:
            part = part.select(self.axis, self.start)
        return part if self.shape is None else part.reshape(self.shape)


class Guesser:
    """A predictor of a model's calls, which learns from one round of inputs for the next."""

    def __init__(self) -> None:
        self._learned: list[tuple[Member, list[_Selector], bool]] = []
        self._rounds_paused = 0
        self._pause = 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Guesser, ()  # a copy of a model learns anew

    def guess(self, inputs: Sequence[torch.Tensor]) -> list[Call]:
        """Return the expected calls. Those whose offsets it cannot tell have only ids."""
        calls = []
        for member, selectors, is_recorded in self._learned:
            try:
                arguments = [selector.select(inputs) for selector in selectors]
            except (IndexError, RuntimeError):  # these inputs are of another form
                continue
            if arguments[0].is_floating_point():
                arguments[0] = arguments[0].detach().long()
            calls.append(Call(member, tuple(arguments), is_recorded))
        return calls

    def review(
        self, inputs: Sequence[torch.Tensor], calls: Sequence[Call], has_missed: bool
    ) -> None:
        """End a round, and learn from it if the guess missed. Learning waits for the device."""
        self._rounds_paused -= 1
        self._pause -= not has_missed and self._pause > 1
        if not has_missed or self._rounds_paused > 0:
            return
        self._rounds_paused, self._pause = self._pause // 2, min(2 * self._pause, _PAUSE_MAX)
        arrays, self._learned = [tensor.numpy(force=True) for tensor in inputs], []
        for call in calls:
            selectors = []
            for argument in call.arguments[:2]:
                if argument is None or (selector := _find(argument, inputs, arrays)) is None:
                    break
                selectors.append(selector)
            if selectors:
                self._learned.append((call.member, selectors, call.is_recorded))


def tensors_in(value: Any, depth: int = _DEPTH_MAX) -> list[torch.Tensor]:
    """Return the tensors in containers and in the attributes of other objects, in a fixed order."""
    if type(value) is torch.Tensor:
        is_plain = value.layout is torch.strided and not (value.is_nested or value.is_meta)
        return [value] if is_plain and value.dtype in _ID_TYPES else []
    if isinstance(value, Mapping):
        value = list(value.values()) if len(value) <= _INPUTS_MAX else ()
    elif not isinstance(value, list | tuple | torch.nn.Module | type):
        value = list(getattr(value, "__dict__", {}).values())
    if not depth or not isinstance(value, list | tuple) or len(value) > _INPUTS_MAX:
        return []
    return [tensor for item in value for tensor in tensors_in(item, depth - 1)]


def _find(argument: Any, inputs: Sequence[torch.Tensor], arrays: list[Any]) -> _Selector | None:
    """Prefer the very memory of the argument to another part that has the same values."""
    if type(argument) is not torch.Tensor or argument.is_nested or not argument.numel():
        return None
    values, first_match = argument.numpy(force=True), None
    for number, array in enumerate(arrays):
        for selector in _candidates(number, array, values):
            part = selector.select(inputs)
            if part.shape != argument.shape:
                selector = selector._replace(shape=(-1, *argument.shape[1:])[: argument.ndim])
            if part.data_ptr() == argument.data_ptr():
                return selector
            first_match = first_match or selector
    return first_match


def _candidates(number: int, array: Any, values: Any) -> Iterator[_Selector]:
    flat = values.reshape(-1)
    if array.size == values.size:
        if np.array_equal(array.reshape(-1), flat):
            yield _Selector(number)
        return
    for axis in range(array.ndim if array.size > values.size else 0):
        width, rest = divmod(values.size, array.size // array.shape[axis])
        firsts = array[tuple(slice(None) if n == axis else 0 for n in range(array.ndim))]
        for start in [] if rest else np.flatnonzero(firsts == flat[0]).tolist():
            part = array[(slice(None),) * axis + (slice(start, start + width),)]
            if np.array_equal(part.reshape(-1), flat):
                is_dropped = width == 1 and part.shape != values.shape
                yield _Selector(number, axis, start, 0 if is_dropped else width)
