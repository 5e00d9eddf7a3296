"""The compiled scanner for every format that is numbers between blanks.

It gives each value's slot, both its readings (as a 64-bit integer and as a double) and how it was
written. Whether that suits the slot is for the caller to say.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from shardwell.data.batch import SLOTS_MAX
from shardwell.data.files import bad_data
from shardwell.data.text import TextBlock
from shardwell.protocol.errors import InvalidInputError
from shardwell.runtime.jit import (
    Bytes,
    BytesOut,
    DoublesOut,
    Int,
    Ints,
    IntsOut,
    KeysOut,
    WordsOut,
    inlined,
    kernel,
    mix,
)
from shardwell.runtime.simd import address_of, lowest_bit, uint64_at

# How a value is written.
INTEGER, WHOLE, LONG, FRACTION, OTHER = range(5)  # WHOLE is as 3.0 or 1e3, and LONG over 64 bits
# What the parts of a token, between colons, are.
_NAME, _VALUE, _WEIGHT = range(3)
_PLAIN, _COUNTED, _NAMED, _LABELLED = range(4)
FORMS = {
    "plain": (_PLAIN, [_VALUE], "a number"),
    "multislot": (_COUNTED, [_VALUE], "a number"),
    "slot:value": (_NAMED, [_NAME, _VALUE], "slot:value"),
    "feasign:slot": (_NAMED, [_VALUE, _NAME], "feasign:slot"),
    "libsvm": (_LABELLED, [_VALUE, _WEIGHT], "index:value"),
    "libffm": (_LABELLED, [_NAME, _VALUE, _WEIGHT], "field:index:value"),
}
_BAD_TOKEN, _BAD_COUNT, _CUT_SHORT, _TOO_LONG, _TOO_MANY_SLOTS = range(1, 6)
_NEWLINE, _SPACE, _HASH, _PLUS, _MINUS, _POINT, _ZERO, _COLON = b"\n #+-.0:"
_E, _I, _Q = b"eiq"
_LOWER = 0x20
_POWERS = np.array([float(f"1e{n}") for n in range(309)])
_WHOLE_POWERS = 10 ** np.arange(9, dtype=u64)
_EACH_BYTE = u64(0x0101010101010101)
_TENTH_OF_MAX = (2**64 - 1) // 10


@dataclass(frozen=True)
class Tokens:
    """Of one block. In libsvm and libffm, `reals` holds each feature's weight."""

    path: Path
    text: bytes
    lines: NDArray[np.int64]  # the number of each line that is not empty
    ends: NDArray[np.int64]  # of each such line's tokens
    slots: NDArray[np.uint32]
    integers: NDArray[np.uint64]
    reals: NDArray[np.float64]
    kinds: NDArray[np.uint8]
    spans: NDArray[np.uint32]  # where each value starts and stops in `text`

    def line(self, token: int) -> int:
        return int(self.lines[np.searchsorted(self.ends, token, "right")])

    def value(self, token: int) -> str:
        value = self.text[self.spans[2 * token] : self.spans[2 * token + 1]]
        return value[:40].decode(errors="replace")

    def error(self, token: int, subject: str, wanted: str) -> InvalidInputError:
        cause = f"{subject} is {self.value(token)!r}, not {wanted}"
        return bad_data(self.path, self.line(token), cause)

    def require_nonfinite(self, tokens: NDArray[np.int64]) -> None:
        """These are not plain numbers, so each must be NaN or infinity."""
        spelled = np.strings.lstrip(np.strings.lower(self.texts(tokens, 64)), b"+-")
        if (words := tokens[~np.isin(spelled, [b"nan", b"inf"])]).size:
            raise self.error(words[0], "a value", "a number")

    def texts(self, tokens: NDArray[np.int64], bytes_max: int) -> NDArray[np.bytes_]:
        starts, stops = self.spans[2 * tokens].astype(np.int64), self.spans[2 * tokens + 1]
        if (width := max(1, (stops - starts).max(initial=0))) > bytes_max:
            raise self.error(
                tokens[(stops - starts).argmax()], "a value", f"at most {bytes_max} bytes"
            )
        at = starts[:, None] + np.arange(width)
        cells = np.frombuffer(self.text, np.uint8).take(at, mode="clip") * (at < stops[:, None])
        return np.asarray(cells.view(f"S{width}").reshape(-1))


class Scanner:
    """`names` are the slots by number: MultiSlot's in order, and others' as they are first met.

    The result of a scan is good until the next.
    """

    def __init__(self, form: str, names: list[str]) -> None:
        self._style, parts, self._shape = FORMS[form]
        self._parts = np.array(parts)
        self.names = list(names)
        self._known = np.zeros(4 * SLOTS_MAX, np.uint64)  # open addressing: a hash, then a number
        self._new_names = np.zeros(2 * SLOTS_MAX, np.int64)  # where each stands in the text
        self._room = 0

    def scan(self, path: Path, block: TextBlock) -> Tokens:
        text = block.content if block.content.endswith(b"\n") else block.content + b"\n"
        if (room := len(text) // 2 + 1) > self._room:  # pages that are never used cost nothing
            self._room = room = 2 * room
            self._lines = np.empty(room, np.int64), np.empty(room, np.int64)
            self._tokens: Any = (
                np.empty(room, np.uint32),
                np.empty(room, np.uint64),
                np.empty(room, np.float64),
                np.empty(room, np.uint8),
                np.empty(2 * room, np.uint32),
            )
        state = np.array([len(self.names), block.first_line, 0, 0, 0, 0], np.int64)
        form = self._style, self._parts, self._known, self._new_names
        padded = np.frombuffer(text + bytes(8), np.uint8, len(text))  # for `_more_digits`
        fault = _scan(padded, *form, state, *self._lines, *self._tokens)
        names, line, lines, tokens, at, slot = state.tolist()
        spans = self._new_names[2 * len(self.names) : 2 * names].reshape(-1, 2)
        self.names += [text[start:stop].decode() for start, stop in spans]
        if fault:
            raise bad_data(path, line, self._cause(fault, text[at : at + 40], slot))
        slots, integers, reals, kinds, spans_out = self._tokens
        return Tokens(
            path,
            text,
            self._lines[0][:lines],
            self._lines[1][:lines],
            slots[:tokens],
            integers[:tokens],
            reals[:tokens],
            kinds[:tokens],
            spans_out[: 2 * tokens],
        )

    def _cause(self, fault: int, rest: bytes, slot: int) -> str:
        token = repr([*rest.decode(errors="replace").split(), ""][0])
        if fault == _BAD_TOKEN:
            return f"{token} is not {self._shape}"
        if fault == _TOO_MANY_SLOTS:
            return f"it is over the limit of {SLOTS_MAX} slots: is the format right?"
        listed = f"Is the list of {len(self.names)} slots right?"
        if fault == _TOO_LONG:
            return f"it goes on after the last slot, {self.names[-1]!r}, with {token}. {listed}"
        if fault == _BAD_COUNT:
            return f"slot {self.names[slot]!r} starts with {token}, not a count. {listed}"
        return f"it ends before slot {self.names[slot]!r} does. {listed}"


@inlined
def byte_at(text: Bytes, at: int) -> int:
    return int(np.int64(text[u64(at)]))  # an unsigned index needs no test for a negative one


@inlined
def _is_digit(text: Bytes, at: int) -> bool:
    return bool(u64(byte_at(text, at) - _ZERO) < u64(10))


@inlined
def _more_digits(text: Bytes, at: int, digits: u64) -> tuple[int, u64]:
    """Where they stop, and `digits` with them appended. It takes eight bytes at a time.

    Numbers differ in length, so a branch for each digit would be mispredicted once in each.
    """
    count = 8
    while count == 8:
        word = uint64_at(address_of(text) + at)[0] ^ _EACH_BYTE * u64(_ZERO)
        count = lowest_bit((word + _EACH_BYTE * u64(118) | word) & _EACH_BYTE * u64(128)) >> 3
        word = word << u64(32 - 4 * count) << u64(32 - 4 * count)  # a shift by 64 is undefined
        word = (word * u64(10) + (word >> u64(8))) & u64(0x00FF00FF00FF00FF)
        word = (word * u64(100) + (word >> u64(16))) & u64(0x0000FFFF0000FFFF)
        word = (word * u64(10_000) + (word >> u64(32))) & u64(0xFFFFFFFF)
        at, digits = at + count, digits * _WHOLE_POWERS[u64(count)] + word
    return at, digits


@inlined
def _number(text: Bytes, at: int) -> tuple[int, u64, float, int]:
    """Where it stops, its two readings, and how it is written. Most are short, with no sign."""
    point, digits = _more_digits(text, at, u64(0))
    stop = point
    if byte_at(text, point) == _POINT:
        stop, digits = _more_digits(text, point + 1, digits)
    is_over = byte_at(text, stop) <= _SPACE or byte_at(text, stop) == _COLON
    if not (is_over and at < point and stop - at < 19):
        return _any_number(text, at)
    real = np.float64(np.int64(digits))
    if stop == point:
        return stop, digits, float(real), INTEGER
    real /= _POWERS[u64(stop - point - 1)]
    if real < 2.0**53 and real == np.int64(real):
        return stop, u64(real), float(real), WHOLE
    return stop, digits, float(real), FRACTION


@inlined
def _any_number(text: Bytes, at: int) -> tuple[int, u64, float, int]:
    is_negative = byte_at(text, at) == _MINUS
    if is_negative or byte_at(text, at) == _PLUS:
        at += 1
    start, digits, exponent, kind, is_exact = at, u64(0), 0, INTEGER, True
    while _is_digit(text, at):
        digit = u64(byte_at(text, at) - _ZERO)
        if digits < u64(_TENTH_OF_MAX) or (
            digits == u64(_TENTH_OF_MAX) and digit < u64(6) and is_exact
        ):
            digits = digits * u64(10) + digit
        else:
            exponent, is_exact = exponent + 1, False
        at += 1
    if byte_at(text, at) == _POINT:
        start, at, kind = start + 1, at + 1, FRACTION
        while _is_digit(text, at):
            if digits < u64(_TENTH_OF_MAX):
                digits, exponent = digits * u64(10) + u64(byte_at(text, at) - _ZERO), exponent - 1
            at += 1
    if at == start:
        return at, u64(0), 0.0, OTHER
    if byte_at(text, at) | _LOWER == _E:
        sign, power, kind = (-1 if byte_at(text, at + 1) == _MINUS else 1), 0, FRACTION
        start = at = at + (2 if sign < 0 or byte_at(text, at + 1) == _PLUS else 1)
        while _is_digit(text, at):
            power, at = min(10 * power + byte_at(text, at) - _ZERO, 1 << 30), at + 1
        if at == start:
            return at, u64(0), 0.0, OTHER
        exponent += sign * power
    real = np.float64(digits)
    if exponent < 0:
        real = real / _POWERS[-exponent] if exponent > -309 else np.float64(0)
    elif exponent > 0:
        real *= _POWERS[min(exponent, 308)]
    if kind == INTEGER and (not is_exact or (is_negative and digits > u64(1) << u64(63))):
        kind = LONG
    elif kind == FRACTION and real < 2.0**53 and real == np.floor(real):
        kind, digits = WHOLE, u64(real)
    if real > 3.4028235e38:
        kind = OTHER
    return (
        (at, u64(0) - digits, float(-real), kind)
        if is_negative
        else (at, digits, float(real), kind)
    )


@inlined
def _slot_of(name: u64, start: int, stop: int, known: KeysOut, new: IntsOut, state: IntsOut) -> int:
    """A new name gets the next number, or -1 if there is none."""
    mask = u64(known.size - 2)
    at = mix(name) & mask
    while known[at] != name and known[at + u64(1)] != 0:
        at = (at + u64(2)) & mask
    if known[at + u64(1)] == 0:
        if state[0] == SLOTS_MAX:
            return -1
        new[2 * state[0]], new[2 * state[0] + 1] = start, stop
        state[0] += 1
        known[at], known[at + u64(1)] = name, state[0]
    return int(np.int64(known[at + u64(1)])) - 1


@inlined
def _scan_regular_line(
    text: Bytes,
    at: int,
    groups: int,
    count: int,
    slots: WordsOut,
    integers: KeysOut,
    reals: DoublesOut,
    kinds: BytesOut,
    spans: WordsOut,
) -> tuple[int, int]:
    """A short cut for a MultiSlot line of numbers between single spaces.

    It gives where they stop and the new count of tokens, or 0 for that if the line is otherwise.
    """
    token = u64(count)
    for slot in range(groups):
        start = at = at + (slot > 0)
        left = 0
        while _is_digit(text, at):
            at, left = at + 1, 10 * left + byte_at(text, at) - _ZERO
        if not 0 < at - start < 10:
            return at, 0
        for _ in range(left):
            if byte_at(text, at) != _SPACE or byte_at(text, at + 1) <= _SPACE:
                return at, 0
            spans[token + token] = at + 1
            at, integers[token], reals[token], kinds[token] = _number(text, at + 1)
            slots[token], spans[token + token + u64(1)] = slot, at
            token += u64(1)
        if byte_at(text, at) != _SPACE and slot + 1 < groups:
            return at, 0
    return at + (byte_at(text, at) == _SPACE), int(np.int64(token))


@kernel
def _scan(
    text: Bytes,
    style: Int,
    parts: Ints,
    known: KeysOut,
    new_names: IntsOut,
    state: IntsOut,
    lines: IntsOut,
    ends: IntsOut,
    slots: WordsOut,
    integers: KeysOut,
    reals: DoublesOut,
    kinds: BytesOut,
    spans: WordsOut,
) -> int:
    """`text` ends with a newline. `state` is the slots, the line, the lines and tokens found, and
    for a fault, which it returns, the byte and the slot."""
    at = count = found = fault = slot = start = 0
    line = state[1]
    while at < text.size and not fault:
        if style == _COUNTED:
            end, more = _scan_regular_line(
                text, at, state[0], count, slots, integers, reals, kinds, spans
            )
            if byte_at(text, end) == _NEWLINE and more > count:
                lines[found], ends[found] = line, more
                at, count, found, line = end + 1, more, found + 1, line + 1
                continue
        seen, slot, left = 0, -1, 0  # `left` counts down a MultiSlot slot's values
        while not fault:
            while byte_at(text, at) <= _SPACE and byte_at(text, at) != _NEWLINE:
                at += 1
            if style == _LABELLED and byte_at(text, at) == _HASH:
                while byte_at(text, at) != _NEWLINE:
                    at += 1
            if byte_at(text, at) == _NEWLINE:
                break
            is_count = style == _COUNTED and left == 0
            start, integer, real, kind = at, u64(0), 0.0, OTHER
            is_label = style == _LABELLED and seen == 0
            is_query = style == _LABELLED and seen == 1 and byte_at(text, at) == _Q
            wanted = 1 if is_label or is_query else parts.size
            if style == _LABELLED:
                slot = 0 if is_label else 1
            for part in range(wanted):
                role, first = _VALUE if wanted == 1 else parts[part], at
                stop = _COLON if part + 1 < wanted else _SPACE
                if role == _NAME:
                    name = u64(0xCBF29CE484222325)
                    while byte_at(text, at) > _SPACE and byte_at(text, at) != _COLON:
                        name, at = (name ^ u64(byte_at(text, at))) * u64(0x100000001B3), at + 1
                    slot = _slot_of(name, first, at, known, new_names, state)
                    fault = _TOO_MANY_SLOTS if slot < 0 else _BAD_TOKEN if at == first else fault
                else:
                    at, own_integer, own_real, own_kind = _number(text, at)
                    while byte_at(text, at) > _SPACE and byte_at(text, at) != stop:
                        own_kind, at = OTHER, at + 1
                    if role == _VALUE:
                        integer, real, kind = own_integer, own_real, own_kind
                        spans[2 * count], spans[2 * count + 1] = first, at
                    else:
                        real, fault = own_real, _BAD_TOKEN if own_kind > FRACTION else fault
                if max(byte_at(text, at), _SPACE) != stop:
                    fault = _BAD_TOKEN
                    break
                at += stop == _COLON
            seen += 1
            if is_count:
                slot, left = slot + 1, int(np.int64(min(integer, u64(text.size))))
                if slot == state[0] or kind != INTEGER or real < 0:
                    fault = _TOO_LONG if slot == state[0] else _BAD_COUNT
            elif not (is_query and byte_at(text, start + 1) == _I):  # libsvm's qid is passed over
                slots[count], integers[count], reals[count], kinds[count] = (
                    slot,
                    integer,
                    real,
                    kind,
                )
                count, left = count + 1, left - 1
        if style == _COUNTED and seen and not fault and (left or slot + 1 < state[0]):
            fault, slot = _CUT_SHORT, slot if left else slot + 1
        if not fault:
            if seen:
                lines[found], ends[found] = line, count
                found += 1
            at, line = at + 1, line + 1
    state[1], state[2], state[3], state[4], state[5] = line, found, count, start, slot
    return fault
