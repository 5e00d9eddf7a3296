"""A store's descriptor: the fields that kernels need, in one int64 array at a fixed address.

Kernels cannot take Python objects, so they get the descriptor's address. Most of them serve several
tables in one call, and share these parameters:

- `descriptors` has one address for each table. An address of 0 skips the table.
- `keys` has all tables' keys, concatenated, and `sizes` says how many are each table's.
- `rows` has each key's row number in its store, or ABSENT.
- `widths` has each table's floats per key, in a flat array of weights or gradients.
"""

import numpy as np
from numpy.typing import NDArray

from shardwell.rows.slab import KEY_WORDS as KEY_WORDS
from shardwell.rows.slab import SLAB as SLAB
from shardwell.rows.slab import WORDS as WORDS

PARTITION_BITS = 8
PARTITIONS = 1 << PARTITION_BITS

# The fields of a descriptor that follow SLAB and WORDS, by index.
COUNT = 2  # rows in the slab
CAPACITY = 3  # rows that fit before the slab must grow or gather a huge page
RESIDENT = 4  # rows whose memory has been touched
SALT = 5  # seeds the hash of keys
NUMBERING = 6  # changes whenever rows are renumbered; it starts at random, so stores differ
DIRTY_EPOCHS = 7  # the address of one byte per row: the last epoch in which the row changed
EPOCH = 8  # the current epoch, or 0 while dirty epochs are not tracked
PULLED = 9  # keys whose weights were read; concurrent reads may lose a count
PULLED_MISSING = 10  # how many of those had no row
CHANGES = 11  # grows with every write or removal
TAG_SHIFT = 12  # the lowest bit of a key's hash that is part of its tag in the index
CACHE_FLAGS = 13  # in a cache, the address of one byte of flags per row; otherwise 0
COLD_ROWS = 14  # in a cache, the rows that are only on disk
GROWN_INDEX_BYTES = 15  # in a cache, the size of the index beyond that of an empty one
SLOTS = 16  # a pair for each index partition: the address of its slots, and their number
USED = SLOTS + 2 * PARTITIONS  # for each partition, its occupied slots
NEEDED = USED + PARTITIONS  # for each, USED plus the absent keys that `count_absent` last saw
LENGTH = NEEDED + PARTITIONS

REFERENCE_MASK = 15  # the reference count in a row's cache flags; a write clears the other bits

StoreDescriptors = NDArray[np.int64]  # addresses of descriptors
