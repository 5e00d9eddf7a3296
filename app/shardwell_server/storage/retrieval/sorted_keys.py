"""Looks keys up in a sorted array."""

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]


def find_sorted(sorted_keys: Keys, keys: Keys) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return where each key belongs in `sorted_keys`, and whether it is there."""
    places = sorted_keys.searchsorted(keys)
    is_found = places < sorted_keys.size
    is_found[is_found] = sorted_keys[places[is_found]] == keys[is_found]
    return places, is_found
