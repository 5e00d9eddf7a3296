"""The block format of sorted runs. A block is the unit of reading, writing and checksumming.

A block consists of 32-bit words: a checksum (two words), the record count, the format version, and
then the records, ordered by sort key (see `sort_key_of`).

A record is a one-word tag followed by a row exactly as it is laid out in memory, key first. The
tag's low byte is the row's dirty epoch, by which incremental saves find changed rows. A tag with
the TOMBSTONE bit marks a deleted key, and its record ends after the key.

This module has no shared state and does no I/O, so any thread may call it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwell.runtime import buffers
from shardwell.runtime.jit import (
    Bits,
    Flag,
    Int,
    Ints,
    IntsOut,
    Keys,
    KeysOut,
    MatrixOut,
    Words,
    WordsOut,
    inlined,
    kernel,
    mix,
)
from shardwell.runtime.simd import address_of, copy_floats, row_address, uint32_at, uint64_at
from shardwell_server.storage.rows.descriptor import KEY_WORDS

VERSION = 1
PAGE_BYTES = 4096
TOMBSTONE = 1 << 8
TIEBREAK_BITS = 24  # the low bits of a sort key, which order the keys of one position
_HEADER_WORDS = 4
_COUNT_AT, _VERSION_AT = 2, 3

SortKeys = NDArray[np.uint64]
Blocks = NDArray[np.uint32]  # a matrix with one block per row


class BlockFormat(NamedTuple):
    """The sizes and hash salt shared by all runs of a store. `row_words` includes the key."""

    row_words: int
    block_words: int
    salt: int

    @classmethod
    def of(cls, row_words: int, salt: int) -> "BlockFormat":
        """Choose the smallest block, in pages, in which padding takes at most an eighth."""
        words = page = PAGE_BYTES // 4
        while (words - _HEADER_WORDS) % (1 + row_words) > words // 8:
            words += page
        return cls(row_words, words, salt)

    @property
    def block_bytes(self) -> int:
        return 4 * self.block_words

    @property
    def block_rows(self) -> int:
        return (self.block_words - _HEADER_WORDS) // (1 + self.row_words)

    def sort_keys_of(self, keys: NDArray[np.uint64]) -> SortKeys:
        sort_keys = np.empty(keys.size, np.uint64)
        _sort_keys_of(keys, np.uint64(self.salt), sort_keys)
        return sort_keys

    def empty_blocks(self, count: int) -> Blocks:
        return (
            page_aligned(count * self.block_bytes).view(np.uint32).reshape(count, self.block_words)
        )


class RecordBatch(NamedTuple):
    """A batch of records, referred to by address so that sorting and filtering copy no rows.

    `owners` keeps alive the arrays that the `addresses` point into.
    """

    sort_keys: SortKeys
    addresses: NDArray[np.int64]
    owners: list[NDArray[np.uint32]]

    @classmethod
    def of(
        cls, block_format: BlockFormat, tags: NDArray[np.uint8] | int, rows: NDArray[np.float32]
    ) -> "RecordBatch":
        """Copy rows into a new, unsorted batch, with one tag per row or one for all."""
        words = np.empty((len(rows), 1 + rows.shape[1]), np.uint32)
        words[:, 0], words[:, 1:] = tags, rows.view(np.uint32)
        addresses = words.ctypes.data + 4 * words.shape[1] * np.arange(len(rows))
        return cls(block_format.sort_keys_of(keys_of(rows)), addresses, [words])

    @classmethod
    def newest_of(cls, parts: list["RecordBatch"]) -> "RecordBatch":
        """Merge batches, given newest first, into a sorted one with each key's newest record."""
        sort_keys = np.concatenate([part.sort_keys for part in parts])
        addresses = np.concatenate([part.addresses for part in parts])
        owners = [owner for part in parts for owner in part.owners]
        merged = cls(sort_keys, addresses, owners).take(np.argsort(sort_keys, kind="stable"))
        is_newest = np.ones(sort_keys.size, np.bool_)
        is_newest[1:] = merged.sort_keys[1:] != merged.sort_keys[:-1]
        return merged.take(is_newest)

    def take(self, selection: NDArray[np.int64] | NDArray[np.bool_]) -> "RecordBatch":
        """Return the records that an index array or a mask selects."""
        return RecordBatch(self.sort_keys[selection], self.addresses[selection], self.owners)

    def tags(self) -> NDArray[np.uint32]:
        return self.copy_out(0)[0]

    def copy_out(self, words: int) -> tuple[NDArray[np.uint32], NDArray[np.float32]]:
        """Return the tags and the first `words` of each row. A tombstone's row is uninitialized."""
        count = self.addresses.size
        tags, rows = np.empty(count, np.uint32), buffers.empty((count, words), np.float32)
        _copy(self.addresses, tags, rows)
        return tags, rows


def page_aligned(size_bytes: int) -> NDArray[np.uint8]:
    """Allocate uninitialized memory that starts on a page boundary, as direct I/O requires."""
    memory = buffers.flat(size_bytes, np.uint8)
    if memory.ctypes.data % PAGE_BYTES:
        memory = np.empty(size_bytes + PAGE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % PAGE_BYTES :][:size_bytes]


def keys_of(rows: NDArray[np.float32]) -> NDArray[np.uint64]:
    return np.ascontiguousarray(rows[:, :KEY_WORDS]).view(np.uint64).reshape(-1)


def pack(
    block_format: BlockFormat, records: RecordBatch, first_checksum_seed: int
) -> tuple[Blocks, SortKeys]:
    """Encode sorted records as blocks. Return the blocks and the first sort key of each.

    Block n is checksummed with the seed `first_checksum_seed + n`.
    """
    count_max = -(-records.sort_keys.size // block_format.block_rows)
    blocks, first_records = block_format.empty_blocks(count_max), np.empty(count_max, np.int64)
    blocks[:] = 0
    words, checksum_seed = blocks.reshape(-1), np.uint64(first_checksum_seed)
    count = _pack(
        records.addresses,
        block_format.row_words,
        block_format.block_words,
        checksum_seed,
        words,
        first_records,
    )
    return blocks[:count], records.sort_keys[first_records[:count]]


def first_corrupt(blocks: Blocks, checksum_seeds: NDArray[np.int64]) -> int | None:
    """Return the index of the first block whose checksum is wrong, or None.

    A seed is specific to one offset in one file, so a valid block in the wrong place fails too.
    """
    number = _first_corrupt(blocks.reshape(-1), blocks.shape[1], checksum_seeds)
    return None if number < 0 else number


def unpack(
    block_format: BlockFormat, blocks: Blocks, sort_keys: range, keeps_dirty_epochs: bool
) -> RecordBatch:
    """Decode the records whose sort keys are in the given range, without copying them.

    Unless `keeps_dirty_epochs` is set, their dirty epochs are zeroed in `blocks`.
    """
    count_max = int(blocks[:, _COUNT_AT].sum())
    record_sort_keys, addresses = np.empty(count_max, np.uint64), np.empty(count_max, np.int64)
    bounds = np.array([block_format.salt, sort_keys.start, sort_keys.stop - 1], np.uint64)
    sizes = block_format.row_words, block_format.block_words
    count = _unpack(
        blocks.reshape(-1), *sizes, bounds, keeps_dirty_epochs, record_sort_keys, addresses
    )
    return RecordBatch(record_sort_keys[:count], addresses[:count], [blocks])


def search(
    block_format: BlockFormat, blocks: Blocks, numbers: NDArray[np.int64], keys: NDArray[np.uint64]
) -> NDArray[np.int64]:
    """Return the address of the record of `keys[i]` in block `numbers[i]`, or 0 if it has none."""
    addresses = blocks.ctypes.data + block_format.block_bytes * numbers
    _search(keys, block_format.row_words, addresses)
    return addresses


@inlined
def sort_key_of(key: np.uint64, salt: np.uint64) -> np.uint64:
    """Return a key's hash, with its bits reordered so that the key's position comes first.

    The hash is a bijection, so distinct keys have distinct sort keys.
    """
    bits = mix(key ^ salt)
    partition, tag = bits >> np.uint64(56), bits & np.uint64(0xFFFFFFFF)
    tiebreak = (bits >> np.uint64(32)) & np.uint64(0xFFFFFF)
    return partition << np.uint64(56) | tag << np.uint64(TIEBREAK_BITS) | tiebreak


@inlined
def _record_words(address: int, row_words: int) -> int:
    return 1 + (KEY_WORDS if uint32_at(address)[0] & TOMBSTONE else row_words)


@inlined
def _round(lane: np.uint64, word: np.uint64) -> np.uint64:
    lane += word * np.uint64(0xC2B2AE3D27D4EB4F)
    return (lane << np.uint64(31) | lane >> np.uint64(33)) * np.uint64(0x9E3779B185EBCA87)


@inlined
def _checksum(block: int, block_words: int, checksum_seed: np.uint64) -> np.uint64:
    """Hash a block with XXH64's round function in four lanes.

    The seed takes the place of the first eight bytes, where the checksum itself is stored.
    """
    words64 = uint64_at(block)
    a, b, c, d = mix(checksum_seed + np.uint64(1)), words64[1], words64[2], words64[3]
    b, c, d = _round(a, b), _round(a, c), _round(a, d)
    for i in range(4, block_words // 2, 4):
        a, b = _round(a, words64[i]), _round(b, words64[i + 1])
        c, d = _round(c, words64[i + 2]), _round(d, words64[i + 3])
    return mix(mix(mix(mix(a) + b) + c) + d)


@kernel
def _sort_keys_of(keys: Keys, salt: Bits, sort_keys: KeysOut) -> None:
    for i in range(keys.size):
        sort_keys[i] = sort_key_of(keys[i], salt)


@kernel
def _copy(addresses: Ints, tags: WordsOut, rows: MatrixOut) -> None:
    for i in range(addresses.size):
        tags[i] = uint32_at(addresses[i])[0]
        if not tags[i] & TOMBSTONE:
            copy_floats(row_address(rows, i), addresses[i] + 4, rows.shape[1])


@kernel
def _pack(
    addresses: Ints,
    row_words: Int,
    block_words: Int,
    checksum_seed: Bits,
    out: WordsOut,
    first_records: IntsOut,
) -> int:
    i = count = 0
    while i < addresses.size:
        block, used_words = address_of(out) + 4 * block_words * count, _HEADER_WORDS
        first_records[count] = i
        while (
            i < addresses.size
            and used_words + _record_words(addresses[i], row_words) <= block_words
        ):
            words = _record_words(addresses[i], row_words)
            copy_floats(block + 4 * used_words, addresses[i], words)
            i, used_words = i + 1, used_words + words
        uint32_at(block)[_COUNT_AT] = i - first_records[count]
        uint32_at(block)[_VERSION_AT] = VERSION
        uint64_at(block)[0] = _checksum(block, block_words, checksum_seed + np.uint64(count))
        count += 1
    return count


@kernel
def _first_corrupt(words: Words, block_words: Int, checksum_seeds: Ints) -> int:
    for number in range(checksum_seeds.size):
        block = address_of(words) + 4 * block_words * number
        if uint64_at(block)[0] != _checksum(block, block_words, np.uint64(checksum_seeds[number])):
            return number
    return -1


@kernel
def _unpack(
    words: WordsOut,
    row_words: Int,
    block_words: Int,
    bounds: Keys,
    keeps_dirty_epochs: Flag,
    sort_keys: KeysOut,
    addresses: IntsOut,
) -> int:
    salt, lowest, highest = bounds[0], bounds[1], bounds[2]
    count = 0
    for start in range(0, words.size, block_words):
        record = address_of(words) + 4 * (start + _HEADER_WORDS)
        for _ in range(words[start + _COUNT_AT]):
            sort_key = sort_key_of(uint64_at(record + 4)[0], salt)
            if lowest <= sort_key <= highest:
                sort_keys[count], addresses[count] = sort_key, record
                count += 1
                if not keeps_dirty_epochs:
                    uint32_at(record)[0] &= TOMBSTONE
            record += 4 * _record_words(record, row_words)
    return count


@kernel
def _search(keys: Keys, row_words: Int, addresses: IntsOut) -> None:
    """Replace each block address with that of the key's record in the block, or with 0."""
    for i in range(keys.size):
        block, addresses[i] = addresses[i], 0
        record = block + 4 * _HEADER_WORDS
        for _ in range(uint32_at(block)[_COUNT_AT]):
            if uint64_at(record + 4)[0] == keys[i]:
                addresses[i] = record
                break
            record += 4 * _record_words(record, row_words)
