"""`SamplingIndex`: draws keys in proportion to their weights, while those keep changing.

It inverts the cumulative distribution over the keys in ascending order, so a draw depends on the
keys and weights, and not on the order in which they were written. Changes go to a small sorted
overlay, which is merged into the base once it is large.
"""

import math

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.chunks import Chunk
from shardwell.protocol.counts import SHOWS
from shardwell_server.storage.retrieval.sorted_keys import Keys, find_sorted

Weights = NDArray[np.float64]

BUILD_BYTES_PER_KEY = 64  # at the peak; the index then keeps 24
_OVERLAY_FACTOR = 64  # an update costs the overlay's size, and a merge the base's


def sampling_weights(chunk: Chunk, power: float) -> Weights:
    """Return each key's shows to the `power`, or 0 if it still waits for admission."""
    if not chunk.weights.shape[1]:
        return np.zeros(chunk.keys.size)
    return np.asarray(chunk.counts[:, SHOWS] ** power) if power else np.ones(chunk.keys.size)


class SamplingIndex:
    """An index of distinct `keys`, in any order, and their `weights`, whose sum is `total`."""

    total: float
    _overlay_keys: Keys
    _overlay_weights: Weights
    # For each key of the overlay: its weight in the base, and the base's sum up to that key.
    _replaced_weights: Weights
    _base_ends: Weights

    def __init__(self, keys: Keys, weights: Weights) -> None:
        order = keys.argsort()
        self._set_base(keys[order], weights[order])

    def update(self, keys: Keys, weights: Weights) -> None:
        """Give distinct keys new weights. A weight of 0 removes a key."""
        order = keys.argsort()
        keys, weights = keys[order], weights[order]
        places, is_overlaid = find_sorted(self._overlay_keys, keys)
        self._overlay_weights[places[is_overlaid]] = weights[is_overlaid]
        base_places, is_in_base = find_sorted(self._keys, keys)
        base_weights = np.zeros(keys.size)
        base_weights[is_in_base] = self._weights[base_places[is_in_base]]
        is_new = ~is_overlaid & (weights != base_weights)
        places = places[is_new]
        self._overlay_keys = np.insert(self._overlay_keys, places, keys[is_new])
        self._overlay_weights = np.insert(self._overlay_weights, places, weights[is_new])
        self._replaced_weights = np.insert(self._replaced_weights, places, base_weights[is_new])
        base_ends = self._cumulative[(base_places + is_in_base)[is_new]]
        self._base_ends = np.insert(self._base_ends, places, base_ends)
        self._accumulate()
        is_large = self._overlay_keys.size > _OVERLAY_FACTOR * math.isqrt(self._keys.size)
        if is_large or self.total < self._cumulative[-1] / 2:  # a difference would lose precision
            self._merge()

    def draw(self, uniforms: NDArray[np.float64]) -> tuple[Keys, Weights]:
        """Return a key and its weight for each number from 0 to 1. `total` must be positive."""
        targets = uniforms * self.total
        overlay_places = self._ends.searchsorted(targets, "right")
        base_targets = targets - self._shifts[overlay_places]
        base_places = self._cumulative[1:].searchsorted(base_targets, "right")
        if not self._overlay_keys.size:
            base_places = base_places.clip(max=self._keys.size - 1)
            return self._keys[base_places], self._weights[base_places]
        # The drawn key is the lower of the overlay's next key and the base's.
        keys, weights = np.full(targets.size, np.iinfo(np.uint64).max), np.zeros(targets.size)
        has_base = base_places < self._keys.size
        keys[has_base] = self._keys[base_places[has_base]]
        weights[has_base] = self._weights[base_places[has_base]]
        has_overlay = overlay_places < self._overlay_keys.size
        keys[has_overlay] = np.minimum(
            keys[has_overlay], self._overlay_keys[overlay_places[has_overlay]]
        )
        places, is_overlaid = find_sorted(self._overlay_keys, keys)
        weights[is_overlaid] = self._overlay_weights[places[is_overlaid]]
        if weights.all():
            return keys, weights
        self._merge()  # rounding has led to a removed key, and the base has none
        return self.draw(uniforms)

    def _set_base(self, keys: Keys, weights: Weights) -> None:
        is_drawn = weights > 0
        self._keys, self._weights = keys[is_drawn], weights[is_drawn]
        self._cumulative = np.append(0.0, self._weights.cumsum())
        self._overlay_keys, self._overlay_weights = np.empty(0, np.uint64), np.empty(0)
        self._replaced_weights, self._base_ends = np.empty(0), np.empty(0)
        self._accumulate()

    def _accumulate(self) -> None:
        self._shifts = np.append(0.0, (self._overlay_weights - self._replaced_weights).cumsum())
        self._ends = self._base_ends + self._shifts[1:]  # the true sum up to each overlay key
        self.total = float(self._cumulative[-1] + self._shifts[-1])

    def _merge(self) -> None:
        places, is_in_base = find_sorted(self._keys, self._overlay_keys)
        self._weights[places[is_in_base]] = self._overlay_weights[is_in_base]
        places, is_new = places[~is_in_base], ~is_in_base
        self._set_base(
            np.insert(self._keys, places, self._overlay_keys[is_new]),
            np.insert(self._weights, places, self._overlay_weights[is_new]),
        )
