"""`SavedRows`: a hash of each row of a checkpoint, to find where a table differs from it."""

import numpy as np
from numpy.typing import NDArray

from shardwell.runtime.jit import KeysOut, Matrix, kernel, mix
from shardwell.runtime.simd import row_address, uint32_at
from shardwell_server.storage.retrieval.sorted_keys import Keys, find_sorted

BYTES_PER_KEY = 64  # at the peak
_NO_ROW = 0  # the hash of a deleted key


class SavedRows:
    """Call `add` with the checkpoint's rows, then `finish`, then `differing` with the table's."""

    def __init__(self) -> None:
        self._added = [(np.empty(0, np.uint64), np.empty(0, np.uint64))]

    def add(self, keys: Keys, weights: NDArray[np.float32]) -> None:
        """Add rows, which replace any earlier ones. With no weights, the keys are deleted."""
        self._added.append((keys.copy(), _row_hashes(weights)))

    def finish(self) -> None:
        keys, hashes = (np.concatenate(parts)[::-1] for parts in zip(*self._added, strict=True))
        self._added.clear()
        keys, newest = np.unique(keys, return_index=True)
        has_row = hashes[newest] != _NO_ROW
        self._keys: Keys = keys[has_row]
        self._hashes: Keys = hashes[newest[has_row]]
        self._is_seen = np.zeros(self._keys.size, np.bool_)

    def differing(self, keys: Keys, weights: NDArray[np.float32]) -> Keys:
        """Return those of these keys that the checkpoint lacks, or has with other weights."""
        places, is_same = find_sorted(self._keys, keys)
        self._is_seen[places := places[is_same]] = True
        is_same[is_same] = self._hashes[places] == _row_hashes(weights)[is_same]
        return keys[~is_same]

    def unseen(self) -> Keys:
        """Return the checkpoint's keys that no call of `differing` has had."""
        return self._keys[~self._is_seen]


def _row_hashes(weights: NDArray[np.float32]) -> Keys:
    hashes = np.full(len(weights), _NO_ROW, np.uint64)
    if weights.size:
        _hash_rows(np.ascontiguousarray(weights), hashes)
    return hashes


@kernel
def _hash_rows(weights: Matrix, hashes: KeysOut) -> None:
    for i in range(len(weights)):
        words, total = uint32_at(row_address(weights, i)), np.uint64(0)
        for j in range(weights.shape[1]):
            total += mix(np.uint64(j + 1) << np.uint64(32) | np.uint64(words[j]))
        hashes[i] = total | np.uint64(1)
