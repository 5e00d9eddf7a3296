"""Validates the show and click counts, and the slot ids, that accompany a push."""

from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwell.protocol.arrays import as_plain_array, as_values
from shardwell.protocol.counts import COUNT_MAX, NO_SLOT, no_counts_error
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.specs import SparseSpec


class ShowClickCounts(TypedDict, total=False):
    """Each value is a scalar, or an array with as many axes as the keys that broadcasts to them."""

    shows: ArrayLike | None
    clicks: ArrayLike | None
    slots: ArrayLike | None


def counts_of(
    spec: SparseSpec, keys: NDArray[np.uint64], count_inputs: ShowClickCounts
) -> NDArray[np.float32] | None:
    """Return a (shows, clicks, slot) row for every key, or None if the table keeps no counts."""
    defaults = {"shows": 1, "clicks": 0, "slots": NO_SLOT}
    given: dict[str, Any] = {
        name: value for name, value in count_inputs.items() if value is not None
    }
    if unknown := count_inputs.keys() - defaults:
        raise InvalidInputError(f"a push takes shows, clicks and slots, not {min(unknown)}")
    if spec.counts is None:
        if given:
            raise no_counts_error(spec.name)
        return None
    counts = np.empty((*keys.shape, len(defaults)), np.float32)
    for column, (name, value) in enumerate((defaults | given).items()):
        array, minimum = as_values(as_plain_array(value) * 1), min(0, defaults[name])
        # This is stricter than NumPy, which for keys of shape (examples, slots) would broadcast a
        # vector of one value per example along the slots' axis.
        lengths = zip(array.shape, keys.shape, strict=False)
        if array.ndim not in (0, keys.ndim) or any(
            length not in (1, key_length) for length, key_length in lengths
        ):
            raise InvalidInputError(
                f"{name} of shape {array.shape} do not fit keys of {keys.shape}"
            )
        if not ((array >= minimum) & (array <= COUNT_MAX)).all():
            raise InvalidInputError(f"{name} must be numbers from 0 to {COUNT_MAX}")
        counts[..., column] = array
    return counts.reshape(-1, len(defaults))
