"""The shows, clicks and slots that a caller gives with a push."""

from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwell.protocol.arrays import as_plain_array, as_values
from shardwell.protocol.counts import COUNT_MAX, NO_SLOT, no_counts
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.specs import SparseSpec


class Sightings(TypedDict, total=False):
    """Each is a number, or an array with the axes of the keys, which it is broadcast to."""

    shows: ArrayLike | None
    clicks: ArrayLike | None
    slots: ArrayLike | None


def counts_of(
    spec: SparseSpec, keys: NDArray[np.uint64], seen: Sightings
) -> NDArray[np.float32] | None:
    """A push's shows, clicks and slots, as a row for each occurrence of a key."""
    defaults = {"shows": 1, "clicks": 0, "slots": NO_SLOT}
    given: dict[str, Any] = {name: value for name, value in seen.items() if value is not None}
    if unknown := seen.keys() - defaults:
        raise InvalidInputError(f"a push takes shows, clicks and slots, not {min(unknown)}")
    if spec.counts is None:
        if given:
            raise no_counts(spec.name)
        return None
    counts = np.empty((*keys.shape, len(defaults)), np.float32)
    for column, (name, value) in enumerate((defaults | given).items()):
        array, least = as_values(as_plain_array(value) * 1), min(0, defaults[name])
        # NumPy alone would lay one value per example along the last axis, that of the slots.
        lengths = zip(array.shape, keys.shape, strict=False)
        if array.ndim not in (0, keys.ndim) or any(
            own not in (1, wanted) for own, wanted in lengths
        ):
            raise InvalidInputError(
                f"{name} of shape {array.shape} do not fit keys of {keys.shape}"
            )
        if not ((array >= least) & (array <= COUNT_MAX)).all():
            raise InvalidInputError(f"{name} must be numbers from 0 to {COUNT_MAX}")
        counts[..., column] = array
    return counts.reshape(-1, len(defaults))
