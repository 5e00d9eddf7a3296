"""A store's card: the numbers that kernels need of it, in one int64 array at a fixed address.

A kernel is given the addresses of several cards, with a run of the keys for each, and so serves
many tables in one call. In place of an address, 0 says to pass over that run.
"""

import numpy as np
from numpy.typing import NDArray

KEY_WORDS = 2  # a row starts with its key, as two 32-bit words
PARTITION_BITS = 8
PARTITIONS = 1 << PARTITION_BITS

SLAB = 0  # the address of the first row
WORDS = 1  # of a row, with its key
COUNT = 2
ROOM = 3  # up to this many rows, the slab needs no attention
RESIDENT = 4  # rows whose memory has been touched
SALT = 5
NUMBERING = 6  # it changes whenever rows move, and no two stores have the same
STAMPS = 7  # the address of a byte for each row
EPOCH = 8  # while it is above 0, each row that changes is stamped with it
PULLED = 9  # keys whose weights were asked for; reads that overlap may lose a count
PULLED_MISSING = 10
CHANGES = 11  # to rows, so far
TAG_SHIFT = 12  # which bits of a key's hash are its tag in the index
MARKS = 13  # in a cache, the address of a byte for each row; else 0
SLOTS = 16  # from here, for each partition of the index: its address, then its size
USED = SLOTS + 2 * PARTITIONS  # from here, how many slots of each partition are taken
WANTED = USED + PARTITIONS  # and how many would be, with the keys that were last counted
LENGTH = WANTED + PARTITIONS

HEAT = 15  # the bits of a mark that a write keeps

Cards = NDArray[np.int64]


def card_of(matrix: NDArray[np.float32]) -> NDArray[np.int64]:
    """As much of a card as an update rule reads, for rows that are in no store."""
    return np.array([matrix.ctypes.data, matrix.shape[1]], np.int64)
