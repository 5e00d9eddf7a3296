"""Kernels that tell how the text in a cell is spelt: as what kind of number, or as a word."""

import numpy as np
from numpy import uint64 as u64

from shardwell.runtime.jit import Bytes, BytesOut, Flag, Ints, IntsOut, KeysOut, inlined, kernel

# POINTED is as 7.0 and SCIENTIFIC as 7e+02, which is how programs write an id that became a
# double. WHOLE is any other whole number, such as 3e8141, which may as well be hexadecimal.
EMPTY, MISSING, INTEGER, POINTED, SCIENTIFIC, WHOLE, FRACTION, INFINITE, WORD = range(9)
KIND = 0x0F
UNCLEAR = 0x10  # its point or comma may set off thousands
ROUNDED = 0x20  # a whole number that has lost digits, or has more than a double holds
_SPACE, _PLUS, _COMMA, _MINUS, _POINT, _ZERO, _NINE, _E = b" +,-.09e"
_LOWER = 0x20


def short_words(*words: str) -> np.ndarray[tuple[int], np.dtype[u64]]:
    """As `pack_words` gives them."""
    return np.array([int.from_bytes(word.encode()) for word in words], u64)


MISSING_MARKS = r"na n/a nan -nan null none \n #n/a #na <na> ? - .".split()  # noqa: SIM905
_MARKS = short_words(*MISSING_MARKS)
_INFINITIES = short_words("inf", "+inf", "-inf", "infinity")


@inlined
def byte(text: Bytes, at: int) -> int:
    return int(np.int64(text[u64(at)]))  # an unsigned index needs no test for a negative one


@inlined
def _is_space(code: int) -> bool:
    """Whether these bytes, as one number, are white space to Unicode."""
    if code < 0x80:
        return code == _SPACE or 9 <= code <= 13
    return 0xE28080 <= code <= 0xE2808A or code in (
        0xC285,
        0xC2A0,
        0xE19A80,
        0xE280A8,
        0xE280A9,
        0xE280AF,
        0xE2819F,
        0xE38080,
    )


@inlined
def trimmed(text: Bytes, start: int, stop: int) -> tuple[int, int]:
    if start < stop and _SPACE < byte(text, start) < 0x80 and _SPACE < byte(text, stop - 1) < 0x80:
        return start, stop
    code, size = 0, 0
    while size < min(3, stop - start):
        code, size = code << 8 | byte(text, start + size), size + 1
        if _is_space(code):
            start, code, size = start + size, 0, 0
    code, size = 0, 0
    while size < min(3, stop - start):
        code, size = code | byte(text, stop - 1 - size) << 8 * size, size + 1
        if _is_space(code):
            stop, code, size = stop - size, 0, 0
    return start, stop


@inlined
def _packed(text: Bytes, start: int, stop: int) -> u64:
    word = u64(0)
    for at in range(start, stop if stop - start <= 8 else start):
        own = byte(text, at)
        word = word << u64(8) | u64(own | _LOWER if 65 <= own <= 90 else own)
    return word


@inlined
def _word_kind(text: Bytes, start: int, stop: int) -> int:
    if stop - start > 4 and byte(text, start) | _LOWER != 105:  # only "infinity" is longer
        return WORD
    word, kind = _packed(text, start, stop), WORD
    for mark in _MARKS:
        kind = MISSING if word == mark else kind
    for infinity in _INFINITIES:
        kind = INFINITE if word == infinity else kind
    return kind


@inlined
def _digits_end(text: Bytes, at: int, stop: int) -> int:
    while at < stop and _ZERO <= byte(text, at) <= _NINE:
        at += 1
    return at


@inlined
def _kind(text: Bytes, start: int, stop: int, has_commas: bool, has_points: bool) -> int:
    sign = byte(text, start)
    first = start + (sign in (_PLUS, _MINUS))
    point = _digits_end(text, first, stop)
    if point == stop and point > first:
        return INTEGER
    mark = byte(text, point) if point < stop else 0
    has_mark = mark in (_POINT, _COMMA)
    end = _digits_end(text, point + 1, stop) if has_mark else point
    before, after = point - first, end - point - has_mark
    if before + after == 0:
        return _word_kind(text, start, stop)
    exponent, exponent_sign = 0, 0
    if end < stop:
        at = end + 1
        if at < stop and byte(text, at) in (_PLUS, _MINUS):
            exponent_sign, at = byte(text, at), at + 1
        if byte(text, end) | _LOWER != _E or at == stop or _digits_end(text, at, stop) < stop:
            return WORD
        for digit in range(at, stop):
            exponent = min(10 * exponent + byte(text, digit) - _ZERO, 1 << 30)
        exponent = -exponent if exponent_sign == _MINUS else exponent

    flags = UNCLEAR if mark == _COMMA and not has_commas else 0
    may_be_grouped = end == stop and after == 3 and 0 < before <= 3 and byte(text, first) != _ZERO
    if may_be_grouped and (mark == _COMMA or not has_points):
        flags = UNCLEAR
    last = end - 1  # the last digit that is not a zero
    while last >= first and (byte(text, last) == _ZERO or (has_mark and last == point)):
        last -= 1
    decimals = last - point if last > point else last + 1 - point
    if (last >= first and decimals > exponent) or (has_mark and end < stop and not exponent_sign):
        return FRACTION | flags
    size = before + exponent
    if sign == _PLUS or not before:
        return WHOLE | flags
    if end == stop and after and (mark == _POINT or after < 3):
        return POINTED | flags | (ROUNDED if size > 16 else 0)
    if exponent_sign == _PLUS and before == 1 and (after > 0 or not has_mark):
        return SCIENTIFIC | flags | (ROUNDED if size > 16 or size > max(11, 1 + after) else 0)
    return WHOLE | flags


@kernel
def classify(
    text: Bytes, starts: Ints, stops: Ints, has_commas: Flag, has_points: Flag, kinds: BytesOut
) -> None:
    """The flags say whether the file's decimals may follow a comma, and surely follow a point."""
    for i in range(starts.size):
        is_empty = starts[i] == stops[i]
        kinds[i] = EMPTY if is_empty else _kind(text, starts[i], stops[i], has_commas, has_points)


@kernel
def trim(text: Bytes, starts: IntsOut, stops: IntsOut) -> None:
    for i in range(starts.size):
        starts[i], stops[i] = trimmed(text, starts[i], stops[i])


@kernel
def cut_decimals(text: Bytes, kinds: Bytes, stops: IntsOut) -> None:
    """Makes 7 of 7.0."""
    for i in range(stops.size):
        if kinds[i] & KIND == POINTED:
            while byte(text, stops[i] - 1) == _ZERO:
                stops[i] -= 1
            stops[i] -= 1


@kernel
def pack_words(text: Bytes, starts: Ints, stops: Ints, words: KeysOut) -> None:
    """Each cell in lower case as one number, or 0 if it has over 8 bytes."""
    for i in range(starts.size):
        words[i] = _packed(text, starts[i], stops[i])


@kernel
def join(text: Bytes, starts: Ints, stops: Ints, as_numbers: Flag, joined: BytesOut) -> None:
    """`as_numbers` makes them fit for a parser: a comma becomes a point, and a first + a 0."""
    size = 0
    for i in range(starts.size):
        for at in range(starts[i], stops[i]):
            own = byte(text, at)
            if as_numbers and (own == _COMMA or (own == _PLUS and at == starts[i])):
                own = _POINT if own == _COMMA else _ZERO
            joined[size] = own
            size += 1
