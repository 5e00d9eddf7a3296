"""The kernels of a `RowArena`: its hash index, its eviction and its dirty bits.

A *slot* is a header followed by a full row, and is known by its *offset*: the index of the row's
first word in the arena. The header has the key, the stamp of the last reservation that used the
row, the number of its table, a use count, and a state. Slots of all tables lie back to back.

Every kernel takes the arena's `fields`. Where it also takes `tables` and `sizes`, the next
`sizes[n]` keys or offsets are those of table number `tables[n]`.
"""

from typing import Any

import numpy as np

from shardwell.protocol.full_rows import ABSENT as NOT_STORED
from shardwell.protocol.full_rows import STORED
from shardwell.rows.probing import ABSENT, delete_slot, guess_row, home_of, row_of
from shardwell.runtime.jit import (
    Flag,
    Int,
    Ints,
    IntsOut,
    Keys,
    KeysOut,
    Vector,
    VectorOut,
    inlined,
    kernel,
    mix,
)
from shardwell.runtime.simd import (
    LANES,
    address_of,
    copy_floats,
    first_with_high_word,
    float32_at,
    int64_at,
    lowest_bit,
    prefetch,
    prefetch_bytes,
    uint8_at,
    uint16_at,
    uint32_at,
    uint64_at,
)

ALIGNMENT = 4  # offsets are multiples of this many words, so 32 bits can number 64 GiB of slots
HEADER_WORDS = 4
INDEX_BYTES_PER_ROW = 16  # at most

# The arena's fields, by index.
BASE = 0  # the address of word 0
FIRST, END = 1, 2  # the offset of the first slot, and of the next one to be added
COUNT = 3  # slots
FREE_BYTES = 4  # what is left for further slots and their part of the index
HAND = 5  # the offset of the next slot that eviction examines
INDEX, INDEX_SIZE = 6, 7  # the address of the index's entries, and their number
DIRTY = 8  # the address of a bit for each possible offset
SALT = 9
ROW_WORDS = 10  # the address of each table's words per full row
STAMP, OLDEST_STAMP = 11, 12  # of the newest reservation, and of the oldest that pins its rows
ADMITTED = 13  # how many keys the last `reserve` gave a slot
IS_LOADING = 14  # whether any of its rows has yet to arrive
FIELD_COUNT = 15

# The parts of a header, by their distance in bytes before the row.
_KEY, _STAMP, _TABLE, _USES, _STATE = 16, 8, 4, 2, 1
_IDLE, _LOADING, _WRITING = range(3)
_USES_MAX = 3
_AHEAD = 48  # how many keys ahead the loops prefetch


@inlined
def slot_words(row_words: Any) -> Any:
    """Return the size of a slot for rows of this many words, which may be an array."""
    return (HEADER_WORDS + row_words + ALIGNMENT - 1) & -ALIGNMENT


@inlined
def _row_at(fields: Ints, offset: int) -> int:
    return int(fields[BASE] + 4 * offset)


@inlined
def _table_of(row: int) -> int:
    return int(np.int64(uint16_at(row - _TABLE)[0]))


@inlined
def _row_words(fields: Ints, table: int) -> int:
    return int(int64_at(fields[ROW_WORDS])[table])


@inlined
def _is_dirty(fields: Ints, offset: int) -> bool:
    bit = offset // ALIGNMENT
    return bool(int64_at(fields[DIRTY])[bit >> 6] >> (bit & 63) & 1)


@inlined
def _is_pinned(fields: Ints, row: int) -> bool:
    age = (fields[STAMP] - np.int64(uint32_at(row - _STAMP)[0])) & 0xFFFFFFFF
    return bool(age <= fields[STAMP] - fields[OLDEST_STAMP])


@inlined
def _tag(salt: int, table: int, key: np.uint64) -> np.uint64:
    """Return 32 bits of the key's hash. They are never 0, which is an empty entry's tag."""
    return mix(key ^ mix(np.uint64(salt + table))) >> np.uint64(32) | np.uint64(1)


@inlined
def _home_address(fields: Ints, table: int, key: np.uint64) -> int:
    return int(fields[INDEX] + 8 * home_of(_tag(fields[SALT], table, key), fields[INDEX_SIZE]))


@inlined
def _holds(row: int, table: int, key: np.uint64) -> bool:
    return bool(uint64_at(row - _KEY)[0] == key and _table_of(row) == table)


@inlined
def _probe(fields: Ints, table: int, key: np.uint64) -> int:
    """Return the number of the index entry that holds the key, or of the empty one that would."""
    entries, size = uint64_at(fields[INDEX]), fields[INDEX_SIZE]
    tag = _tag(fields[SALT], table, key)
    at = home_of(tag, size)
    while entries[at]:
        row = _row_at(fields, ALIGNMENT * row_of(entries[at]))
        if entries[at] >> np.uint64(32) == tag and _holds(row, table, key):
            break
        at = at + 1 if at + 1 < size else 0
    return at


@inlined
def _has_room(line: int) -> bool:
    """Return whether a line of the index has an empty entry, at which every probe of it ends.

    Most do, and one vector comparison then replaces a loop whose length is unpredictable.
    """
    return bool(uint64_at(line)[LANES - 1] == 0)


@inlined
def _add_to_index(fields: Ints, offset: int) -> None:
    row = _row_at(fields, offset)
    table, key = _table_of(row), uint64_at(row - _KEY)[0]
    entry = _tag(fields[SALT], table, key) << np.uint64(32) | np.uint64(offset // ALIGNMENT + 1)
    line = _home_address(fields, table, key)
    if _has_room(line):
        uint64_at(line)[first_with_high_word(line, np.uint64(0))] = entry
    else:
        uint64_at(fields[INDEX])[_probe(fields, table, key)] = entry


@inlined
def _remove_from_index(fields: Ints, offset: int) -> None:
    row = _row_at(fields, offset)
    table, key = _table_of(row), uint64_at(row - _KEY)[0]
    line = _home_address(fields, table, key)
    entries, lane = uint64_at(line), first_with_high_word(line, _tag(fields[SALT], table, key))
    if _has_room(line) and ALIGNMENT * row_of(entries[lane]) == offset:
        last = first_with_high_word(line, np.uint64(0)) - 1
        entries[lane] = entries[last]
        entries[last] = 0
    else:
        delete_slot(uint64_at(fields[INDEX]), fields[INDEX_SIZE], _probe(fields, table, key))


@inlined
def _find(fields: IntsOut, table: int, keys: Keys, offsets: IntsOut, missed: IntsOut) -> int:
    """Pin one table's cached keys and fill in their `offsets`. List and count the others.

    The loop is a software pipeline: it prefetches a key's index entries, then the row that they
    suggest, and then compares that row's key. In between, an offset of 0 stands for a miss.
    """
    base, index, size, stamp = fields[BASE], fields[INDEX], fields[INDEX_SIZE], fields[STAMP]
    salt, misses, states = fields[SALT], 0, 0
    for i in range(keys.size):
        offsets[i] = _tag(salt, table, keys[i])
    for newest in range(keys.size + 2 * _AHEAD):
        if newest < keys.size:
            prefetch(index + 8 * home_of(np.uint64(offsets[np.uint64(newest)]), size))
        if _AHEAD <= newest < keys.size + _AHEAD:
            at = np.uint64(newest - _AHEAD)
            tag = np.uint64(offsets[at])
            line = index + 8 * home_of(tag, size)
            is_miss = _has_room(line) & (first_with_high_word(line, tag) == LANES)
            offsets[at] = offset = ALIGNMENT * guess_row(line, tag) * (not is_miss)
            prefetch(base + 4 * offset - _KEY)
            prefetch(base + 4 * offset - _KEY + 64)  # the read that follows needs it
        if newest >= 2 * _AHEAD:
            at = np.uint64(newest - 2 * _AHEAD)
            offset = offsets[at]
            if offset and (offset < 0 or not _holds(base + 4 * offset, table, keys[at])):
                entry = uint64_at(index)[_probe(fields, table, keys[at])]
                offsets[at] = offset = ALIGNMENT * max(0, row_of(entry))
            if not offset:
                missed[misses] = at
                misses += 1
                continue
            row = base + 4 * offset
            uint32_at(row - _STAMP)[0] = stamp
            uint8_at(row - _USES)[0] = min(np.int64(uint8_at(row - _USES)[0]) + 1, _USES_MAX)
            states |= int(np.int64(uint8_at(row - _STATE)[0]))
    fields[IS_LOADING] |= states & _LOADING
    return misses


@inlined
def _add_slots(fields: IntsOut, table: int, missed: Ints, offsets: IntsOut) -> int:
    """Give new slots to the first of the `missed` keys while there is room, and count them."""
    words = slot_words(_row_words(fields, table))
    count = min(missed.size, fields[FREE_BYTES] // (4 * words + INDEX_BYTES_PER_ROW))
    for n in range(count):
        offsets[missed[n]] = offset = fields[END] + n * words
        uint16_at(_row_at(fields, offset) - _TABLE)[0] = table
        uint32_at(_row_at(fields, offset) - _STAMP)[0] = fields[STAMP]
    fields[FREE_BYTES] -= count * (4 * words + INDEX_BYTES_PER_ROW)
    fields[END] += count * words
    fields[COUNT] += count
    return int(count)


@inlined
def _choose_victims(fields: IntsOut, table: int, missed: Ints, offsets: IntsOut) -> int:
    """Give slots of the table's size to the first of the `missed` keys, and count them.

    This is the CLOCK algorithm with use counts: the hand lowers each count that it passes, and
    takes a clean row whose count is 0. It gives up on meeting many rows that wait only for their
    write-back, because going on would erase the counts of the hot rows. Whether a row is taken is
    unpredictable, so the loop does not branch on that.
    """
    words, hand, count, unwritten = slot_words(_row_words(fields, table)), fields[HAND], 0, 0
    for _ in range((_USES_MAX + 1) * fields[COUNT]):
        if count == missed.size or unwritten > count + fields[COUNT] // 8:
            break
        offset = hand if hand < fields[END] else fields[FIRST]
        row = _row_at(fields, offset)
        prefetch(row + 2048)
        hand = offset + words
        if slot_words(_row_words(fields, _table_of(row))) != words:
            hand = offset + slot_words(_row_words(fields, _table_of(row)))
            continue
        uses, is_unpinned = np.int64(uint8_at(row - _USES)[0]), not _is_pinned(fields, row)
        is_cold = is_unpinned & (uses == 0)
        is_taken = is_cold & (uint8_at(row - _STATE)[0] == _IDLE) & (not _is_dirty(fields, offset))
        uint8_at(row - _USES)[0] = uses - (is_unpinned & (uses > 0))
        stamp = np.int64(uint32_at(row - _STAMP)[0])
        uint32_at(row - _STAMP)[0] = stamp + is_taken * (fields[STAMP] - stamp)
        offsets[missed[count]] = offset
        count, unwritten = count + is_taken, unwritten + (is_cold ^ is_taken)
    fields[HAND] = hand
    return count


@inlined
def _admit(fields: IntsOut, table: int, keys: Keys, offsets: IntsOut, missed: IntsOut) -> int:
    """Give slots to the `missed` keys, for as long as there are any, and return how many got one.

    In `missed`, their offsets replace their indexes.
    """
    added = _add_slots(fields, table, missed, offsets)
    count = added + _choose_victims(fields, table, missed[added:], offsets)
    for ahead in range(count + _AHEAD):
        if ahead < count:
            row = _row_at(fields, offsets[missed[ahead]])
            prefetch(_home_address(fields, _table_of(row), uint64_at(row - _KEY)[0]))
            prefetch(_home_address(fields, table, keys[missed[ahead]]))
        n = ahead - _AHEAD
        if n >= 0:
            offset = offsets[missed[n]]
            if n >= added:
                _remove_from_index(fields, offset)
            row = _row_at(fields, offset)
            uint64_at(row - _KEY)[0] = keys[missed[n]]
            uint16_at(row - _TABLE)[0] = table
            uint8_at(row - _STATE)[0] = _LOADING
            _add_to_index(fields, offset)
            missed[n] = offset
    return count


@kernel
def reserve(
    fields: IntsOut, tables: Ints, sizes: Ints, keys: Keys, offsets: IntsOut, admitted: IntsOut
) -> bool:
    """Pin a slot for each key, and fill in `offsets`. Return whether every key got one.

    A table's keys are distinct. `admitted` gets the offsets of the slots that must be loaded.
    """
    fields[ADMITTED] = fields[IS_LOADING] = start = 0
    for n in range(tables.size):
        stop, missed = start + sizes[n], admitted[fields[ADMITTED] :]
        misses = _find(fields, tables[n], keys[start:stop], offsets[start:stop], missed)
        count = _admit(fields, tables[n], keys[start:stop], offsets[start:stop], missed[:misses])
        fields[ADMITTED] += count
        fields[IS_LOADING] |= count > 0
        if count < misses:
            return False
        start = stop
    return True


@kernel
def fill_index(fields: Ints) -> None:
    """Enter every slot into an empty index."""
    ahead = offset = fields[FIRST]
    for n in range(fields[COUNT] + _AHEAD):
        if n < fields[COUNT]:
            row = _row_at(fields, ahead)
            prefetch(_home_address(fields, _table_of(row), uint64_at(row - _KEY)[0]))
            ahead += slot_words(_row_words(fields, _table_of(row)))
        if n >= _AHEAD:
            _add_to_index(fields, offset)
            offset += slot_words(_row_words(fields, _table_of(_row_at(fields, offset))))


@kernel
def mark_dirty(fields: Ints, offsets: Ints) -> None:
    dirty = int64_at(fields[DIRTY])
    for i in range(offsets.size):
        ahead = offsets[np.uint64(min(i + _AHEAD, offsets.size - 1))]
        prefetch(fields[DIRTY] + np.int64(np.uint64(ahead) // np.uint64(8 * ALIGNMENT)))
        bit = np.int64(np.uint64(offsets[i]) // np.uint64(ALIGNMENT))
        dirty[bit >> 6] |= 1 << (bit & 63)


@kernel
def take_dirty(
    fields: Ints, start: Int, words_max: Int, is_cold_only: Flag, offsets: IntsOut
) -> tuple[int, int]:
    """List dirty slots from the offset `start` on, and mark them as clean but being written.

    Stop after about `words_max` words. Return the number listed, and the offset to go on from.
    """
    dirty, count, words = uint64_at(fields[DIRTY]), 0, 0
    for group in range(start // (64 * ALIGNMENT), fields[END] // (64 * ALIGNMENT) + 1):
        bits = dirty[group]
        if words >= words_max or count + 64 > offsets.size:
            return count, 64 * ALIGNMENT * group
        first = count
        while bits:
            offsets[count] = offset = ALIGNMENT * (64 * group + lowest_bit(bits))
            row = _row_at(fields, offset)
            prefetch(row + 2048)
            is_hot = (uint8_at(row - _USES)[0] > 0) | _is_pinned(fields, row)
            count += not (is_cold_only & is_hot)
            bits &= bits - np.uint64(1)
        for offset in offsets[first:count]:
            row = _row_at(fields, offset)
            row_words = _row_words(fields, _table_of(row))
            if float32_at(row)[row_words - 1] == NOT_STORED:  # an update leaves the status alone
                float32_at(row)[row_words - 1] = STORED
            dirty[group] ^= np.uint64(1) << np.uint64(offset // ALIGNMENT & 63)
            uint8_at(row - _STATE)[0] = _WRITING
            words += row_words
    return count, ABSENT


@kernel
def mark_idle(fields: Ints, offsets: Ints) -> None:
    """Record that these slots are no longer being loaded or written."""
    for offset in offsets:
        uint8_at(_row_at(fields, offset) - _STATE)[0] = _IDLE


@kernel
def group_by_table(
    fields: Ints, offsets: Ints, sizes: IntsOut, ends: IntsOut, grouped: IntsOut, keys: KeysOut
) -> None:
    """Sort slots by table into `grouped`, with their `keys`. `sizes` must start as zeros."""
    for i in range(offsets.size):
        prefetch(_row_at(fields, offsets[min(i + _AHEAD, offsets.size - 1)]) - _KEY)
        sizes[_table_of(_row_at(fields, offsets[i]))] += 1
    for table in range(sizes.size):
        ends[table] = ends[table - 1] + sizes[table - 1] if table else 0
    for offset in offsets:
        row = _row_at(fields, offset)
        at = ends[_table_of(row)]
        grouped[at], keys[at], ends[_table_of(row)] = offset, uint64_at(row - _KEY)[0], at + 1


@kernel
def copy_out(base: Int, sizes: Ints, widths: Ints, offsets: Ints, out: VectorOut) -> None:
    """Copy `widths[n]` words from each of the next `sizes[n]` offsets after the address `base`."""
    start, target = 0, address_of(out)
    for n in range(sizes.size):
        for i in range(start, start + sizes[n]):
            ahead = offsets[min(i + _AHEAD, offsets.size - 1)]
            prefetch_bytes(base + 4 * ahead, 4 * widths[n])
            copy_floats(target, base + 4 * offsets[i], widths[n])
            target += 4 * widths[n]
        start += sizes[n]


@kernel
def copy_in(base: Int, sizes: Ints, widths: Ints, offsets: Ints, values: Vector) -> None:
    """Do the inverse of `copy_out`."""
    start, source = 0, address_of(values)
    for n in range(sizes.size):
        for i in range(start, start + sizes[n]):
            ahead = offsets[min(i + _AHEAD, offsets.size - 1)]
            prefetch_bytes(base + 4 * ahead, 4 * widths[n])
            copy_floats(base + 4 * offsets[i], source, widths[n])
            source += 4 * widths[n]
        start += sizes[n]


@kernel
def hide_unstored(fields: Ints, tables: Ints, sizes: Ints, hides: Ints, offsets: IntsOut) -> None:
    """Where `hides[n]` is set, replace by 0 the offset of each key that has no stored row."""
    start = 0
    for n in range(tables.size):
        for i in range(start, start + sizes[n] if hides[n] else start):
            status = float32_at(_row_at(fields, offsets[i]))[_row_words(fields, tables[n]) - 1]
            if status != STORED and not (status == NOT_STORED and _is_dirty(fields, offsets[i])):
                offsets[i] = 0
        start += sizes[n]


@kernel
def copy_rows(
    source: Vector, offsets: Ints, sizes: Ints, widths: Ints, targets: Ints, out: VectorOut
) -> None:
    """Copy row `n` from `source[offsets[n]:]` to `out[targets[n]:]`. `sizes` is by table."""
    start = 0
    for table in range(sizes.size):
        for n in range(start, start + sizes[table]):
            row = address_of(source) + 4 * offsets[n]
            copy_floats(address_of(out) + 4 * targets[n], row, widths[table])
        start += sizes[table]
