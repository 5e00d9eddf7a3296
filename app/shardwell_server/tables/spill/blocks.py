"""Blocks: the unit in which rows are written, read and checked.

A block is 32-bit words: two of checksum, the number of its records, the format's version, and the
records. A record is a tag and then a row as a store has it, key first. The tag's low byte is the
row's stamp. A tombstone, which says that its key has no row, ends after the key.

Records are in the `order` of their keys: by position, and then by the rest of the hash.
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
from shardwell_server.tables.rows.card import KEY_WORDS

VERSION = 1
PAGE_BYTES = 4096
TOMBSTONE = 1 << 8
REST_BITS = 24  # of an order, after the position
_HEAD_WORDS = 4
_COUNT_AT, _VERSION_AT = 2, 3

Orders = NDArray[np.uint64]
Blocks = NDArray[np.uint32]  # a row for each


class Shape(NamedTuple):
    """What all runs of one store have in common. `row_words` include the key."""

    row_words: int
    block_words: int
    salt: int

    @classmethod
    def of(cls, row_words: int, salt: int) -> "Shape":
        """The fewest pages of which rows leave no more than an eighth unused."""
        words = page = PAGE_BYTES // 4
        while (words - _HEAD_WORDS) % (1 + row_words) > words // 8:
            words += page
        return cls(row_words, words, salt)

    @property
    def block_bytes(self) -> int:
        return 4 * self.block_words

    @property
    def block_rows(self) -> int:
        return (self.block_words - _HEAD_WORDS) // (1 + self.row_words)

    def orders_of(self, keys: NDArray[np.uint64]) -> Orders:
        _orders_of(keys, np.uint64(self.salt), orders := np.empty(keys.size, np.uint64))
        return orders

    def empty_blocks(self, count: int) -> Blocks:
        return aligned(count * self.block_bytes).view(np.uint32).reshape(count, self.block_words)


class Records(NamedTuple):
    """Records by their `addresses`, which lie in the `owners`' memory."""

    orders: Orders
    addresses: NDArray[np.int64]
    owners: list[NDArray[np.uint32]]

    @classmethod
    def of(
        cls, shape: Shape, tags: NDArray[np.uint8] | int, rows: NDArray[np.float32]
    ) -> "Records":
        """In no order yet."""
        words = np.empty((len(rows), 1 + rows.shape[1]), np.uint32)
        words[:, 0], words[:, 1:] = tags, rows.view(np.uint32)
        addresses = words.ctypes.data + 4 * words.shape[1] * np.arange(len(rows))
        return cls(shape.orders_of(keys_of(rows)), addresses, [words])

    @classmethod
    def newest_of(cls, parts: list["Records"]) -> "Records":
        """In order, with each key's record from the first part that has one."""
        orders = np.concatenate([part.orders for part in parts])
        addresses = np.concatenate([part.addresses for part in parts])
        owners = [owner for part in parts for owner in part.owners]
        joined = cls(orders, addresses, owners).take(np.argsort(orders, kind="stable"))
        is_first = np.ones(orders.size, np.bool_)
        is_first[1:] = joined.orders[1:] != joined.orders[:-1]
        return joined.take(is_first)

    def take(self, which: NDArray[np.int64] | NDArray[np.bool_]) -> "Records":
        return Records(self.orders[which], self.addresses[which], self.owners)

    def tags(self) -> NDArray[np.uint32]:
        return self.copies(0)[0]

    def copies(self, words: int) -> tuple[NDArray[np.uint32], NDArray[np.float32]]:
        """The tags, and the first words of each row. Nothing is copied of a tombstone."""
        count = self.addresses.size
        tags, rows = np.empty(count, np.uint32), buffers.empty((count, words), np.float32)
        _copy(self.addresses, tags, rows)
        return tags, rows


def aligned(size_bytes: int) -> NDArray[np.uint8]:
    """Memory that starts at a page, as direct reads need."""
    memory = buffers.flat(size_bytes, np.uint8)
    if memory.ctypes.data % PAGE_BYTES:
        memory = np.empty(size_bytes + PAGE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % PAGE_BYTES :][:size_bytes]


def keys_of(rows: NDArray[np.float32]) -> NDArray[np.uint64]:
    return np.ascontiguousarray(rows[:, :KEY_WORDS]).view(np.uint64).reshape(-1)


def pack(shape: Shape, records: Records, first_seal: int) -> tuple[Blocks, Orders]:
    """Blocks, and the first order in each. Their seals count on from `first_seal`."""
    most = -(-records.orders.size // shape.block_rows)
    blocks, firsts = shape.empty_blocks(most), np.empty(most, np.int64)
    blocks[:] = 0
    words, seal = blocks.reshape(-1), np.uint64(first_seal)
    count = _pack(records.addresses, shape.row_words, shape.block_words, seal, words, firsts)
    return blocks[:count], records.orders[firsts[:count]]


def first_damaged(blocks: Blocks, seals: NDArray[np.int64]) -> int | None:
    """A seal is the number that a block's checksum starts from: it fits one place in one file."""
    number = _first_damaged(blocks.reshape(-1), blocks.shape[1], seals)
    return None if number < 0 else number


def unpack(shape: Shape, blocks: Blocks, orders: range, keeps_stamps: bool) -> Records:
    """Those of their records that are among `orders`."""
    most = int(blocks[:, _COUNT_AT].sum())
    found, addresses = np.empty(most, np.uint64), np.empty(most, np.int64)
    bounds = np.array([shape.salt, orders.start, orders.stop - 1], np.uint64)
    sizes = shape.row_words, shape.block_words
    count = _unpack(blocks.reshape(-1), *sizes, bounds, keeps_stamps, found, addresses)
    return Records(found[:count], addresses[:count], [blocks])


def search(
    shape: Shape, blocks: Blocks, numbers: NDArray[np.int64], keys: NDArray[np.uint64]
) -> NDArray[np.int64]:
    """The address of each key's record in the block with its number, or 0."""
    addresses = blocks.ctypes.data + shape.block_bytes * numbers
    _search(keys, shape.row_words, addresses)
    return addresses


@inlined
def order_of(key: np.uint64, salt: np.uint64) -> np.uint64:
    """No two keys have the same."""
    bits = mix(key ^ salt)
    partition, tag = bits >> np.uint64(56), bits & np.uint64(0xFFFFFFFF)
    rest = (bits >> np.uint64(32)) & np.uint64(0xFFFFFF)
    return partition << np.uint64(56) | tag << np.uint64(REST_BITS) | rest


@inlined
def _record_words(address: int, row_words: int) -> int:
    return 1 + (KEY_WORDS if uint32_at(address)[0] & TOMBSTONE else row_words)


@inlined
def _round(lane: np.uint64, word: np.uint64) -> np.uint64:
    lane += word * np.uint64(0xC2B2AE3D27D4EB4F)
    return (lane << np.uint64(31) | lane >> np.uint64(33)) * np.uint64(0x9E3779B185EBCA87)


@inlined
def _checksum(block: int, block_words: int, seal: np.uint64) -> np.uint64:
    """XXH64's rounds, in four lanes. The seal stands in for the checksum's own place."""
    longs = uint64_at(block)
    a, b, c, d = mix(seal + np.uint64(1)), longs[1], longs[2], longs[3]
    b, c, d = _round(a, b), _round(a, c), _round(a, d)
    for i in range(4, block_words // 2, 4):
        a, b = _round(a, longs[i]), _round(b, longs[i + 1])
        c, d = _round(c, longs[i + 2]), _round(d, longs[i + 3])
    return mix(mix(mix(mix(a) + b) + c) + d)


@kernel
def _orders_of(keys: Keys, salt: Bits, orders: KeysOut) -> None:
    for i in range(keys.size):
        orders[i] = order_of(keys[i], salt)


@kernel
def _copy(addresses: Ints, tags: WordsOut, rows: MatrixOut) -> None:
    for i in range(addresses.size):
        tags[i] = uint32_at(addresses[i])[0]
        if not tags[i] & TOMBSTONE:
            copy_floats(row_address(rows, i), addresses[i] + 4, rows.shape[1])


@kernel
def _pack(
    addresses: Ints, row_words: Int, block_words: Int, seal: Bits, out: WordsOut, firsts: IntsOut
) -> int:
    i = count = 0
    while i < addresses.size:
        block, used, firsts[count] = address_of(out) + 4 * block_words * count, _HEAD_WORDS, i
        while i < addresses.size and used + _record_words(addresses[i], row_words) <= block_words:
            words = _record_words(addresses[i], row_words)
            copy_floats(block + 4 * used, addresses[i], words)
            i, used = i + 1, used + words
        uint32_at(block)[_COUNT_AT], uint32_at(block)[_VERSION_AT] = i - firsts[count], VERSION
        uint64_at(block)[0] = _checksum(block, block_words, seal + np.uint64(count))
        count += 1
    return count


@kernel
def _first_damaged(words: Words, block_words: Int, seals: Ints) -> int:
    for number in range(seals.size):
        block = address_of(words) + 4 * block_words * number
        if uint64_at(block)[0] != _checksum(block, block_words, np.uint64(seals[number])):
            return number
    return -1


@kernel
def _unpack(
    words: WordsOut,
    row_words: Int,
    block_words: Int,
    bounds: Keys,
    keeps_stamps: Flag,
    orders: KeysOut,
    addresses: IntsOut,
) -> int:
    count = 0
    for start in range(0, words.size, block_words):
        record = address_of(words) + 4 * (start + _HEAD_WORDS)
        for _ in range(words[start + _COUNT_AT]):
            order = order_of(uint64_at(record + 4)[0], bounds[0])
            if bounds[1] <= order <= bounds[2]:
                orders[count], addresses[count] = order, record
                count += 1
                if not keeps_stamps:
                    uint32_at(record)[0] &= TOMBSTONE
            record += 4 * _record_words(record, row_words)
    return count


@kernel
def _search(keys: Keys, row_words: Int, addresses: IntsOut) -> None:
    for i in range(keys.size):
        block, addresses[i] = addresses[i], 0
        record = block + 4 * _HEAD_WORDS
        for _ in range(uint32_at(block)[_COUNT_AT]):
            if uint64_at(record + 4)[0] == keys[i]:
                addresses[i] = record
                break
            record += 4 * _record_words(record, row_words)
