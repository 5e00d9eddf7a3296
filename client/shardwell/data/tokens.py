"""The compiled scanner for every format that is numbers between blanks.

It gives each value's slot, both its readings (as a 64-bit integer and as a double) and how it was
written. Whether that suits the slot is for the caller to say.
"""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numba
import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from shardwell.data.batch import SLOTS_MAX
from shardwell.data.files import bad_data
from shardwell.data.text import TextBlock, padded_texts
from shardwell.protocol.errors import InvalidInputError
from shardwell.runtime.jit import Bytes, Ints, IntsOut, KeysOut, inlined, kernel, mix
from shardwell.runtime.simd import address_of, lowest_bit, uint64_at

# How a value is written.
INTEGER, WHOLE, LONG, FRACTION, OTHER = range(5)  # WHOLE is as 3.0 or 1e3, and LONG over 64 bits
# What the parts of a token, between colons, are.
_NAME, _VALUE, _WEIGHT = range(3)
FORMS = {
    "plain": ([_VALUE], "a number"),
    "multislot": ([], "a number"),
    "slot:value": ([_NAME, _VALUE], "slot:value"),
    "feasign:slot": ([_VALUE, _NAME], "feasign:slot"),
    "libsvm": ([_VALUE, _WEIGHT], "index:value"),
    "libffm": ([_NAME, _VALUE, _WEIGHT], "field:index:value"),
}
# A scan's state: the slots, lines and tokens found, where it stands, and each new name's span.
_SLOTS, _LINES, _TOKENS, _LINE, _BYTE, _LAST_SLOT, _NAME_SPANS = range(7)
_BAD_TOKEN, _BAD_COUNT, _CUT_SHORT, _TOO_LONG, _TOO_MANY_SLOTS = range(1, 6)
_CHECK_LIST = "Is the list of {slots} slots right?"
_CAUSES = {
    _BAD_TOKEN: "{word!r} is not {shape}",
    _BAD_COUNT: "slot {slot!r} starts with {word!r}, not a count. " + _CHECK_LIST,
    _CUT_SHORT: "it ends before slot {slot!r} does. " + _CHECK_LIST,
    _TOO_LONG: "it goes on after the last slot, {slot!r}, with {word!r}. " + _CHECK_LIST,
    _TOO_MANY_SLOTS: f"it is over the limit of {SLOTS_MAX} slots: is the format right?",
}
_NEWLINE, _SPACE, _HASH, _PLUS, _MINUS, _POINT, _ZERO, _COLON = b"\n #+-.0:"
_E, _I, _Q = b"eiq"
_LOWER = 0x20
_POWERS = np.array([float(f"1e{n}") for n in range(309)])
_WHOLE_POWERS = 10 ** np.arange(9, dtype=u64)
_EACH_BYTE = u64(0x0101010101010101)
_TENTH_OF_MAX = (2**64 - 1) // 10
# Kernels take the arrays of `Tokens` as one tuple, in the order of its fields.
_ARRAY_TYPES = np.int64, np.int64, np.uint32, np.uint64, np.float64, np.uint8, np.uint32
_TUPLE = numba.types.Tuple([numba.from_dtype(dtype)[::1] for dtype in _ARRAY_TYPES])
TokenArrays = Annotated[tuple[NDArray[Any], ...], _TUPLE]
_Outcome = tuple[int, u64, int]  # of a line: where it stops, the count of tokens, and any fault


class Tokens(NamedTuple):
    """The values of one block. In libsvm and libffm, `reals` holds each feature's weight."""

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
        starts, stops = (self.spans[2 * tokens + edge].astype(np.int64) for edge in (0, 1))
        if (long := tokens[stops - starts > bytes_max]).size:
            raise self.error(long[0], "a value", f"at most {bytes_max} bytes")
        return padded_texts(np.frombuffer(self.text, np.uint8), starts, stops)


class Scanner:
    """`names` are the slots by number: MultiSlot's in order, and others' as they are first met.

    The result of a scan is good until the next.
    """

    def __init__(self, form: str, names: list[str]) -> None:
        parts, self._shape = FORMS[form]
        self._parts = np.array(parts, np.int64)
        self.names = list(names)
        self._known = np.zeros(4 * SLOTS_MAX, np.uint64)  # open addressing: a hash, then a number
        self._state = np.zeros(_NAME_SPANS + 2 * SLOTS_MAX, np.int64)
        self._arrays: TokenArrays = ()

    def scan(self, path: Path, block: TextBlock) -> Tokens:
        text = block.content if block.content.endswith(b"\n") else block.content + b"\n"
        if not self._arrays or self._arrays[0].size <= len(text) // 2:  # a token takes two bytes
            room = len(text) * 5 // 8 + 1
            self._arrays = tuple(map(np.empty, [room] * 6 + [2 * room], _ARRAY_TYPES))
        self._state[:_BYTE] = len(self.names), 0, 0, block.first_line
        padded = np.frombuffer(text + bytes(8), np.uint8, len(text))  # for `_more_digits`
        fault = _scan(padded, self._parts, self._known, self._state, self._arrays)
        names, lines, tokens, line, at, slot = self._state[:_NAME_SPANS].tolist()
        spans = self._state[_NAME_SPANS:].reshape(-1, 2)[len(self.names) : names]
        self.names += [text[start:stop].decode() for start, stop in spans]
        if fault:
            word = [*text[at : at + 40].decode(errors="replace").split(), ""][0]
            name = self.names[slot] if self.names else ""
            facts = {"word": word, "shape": self._shape, "slot": name, "slots": len(self.names)}
            raise bad_data(path, line, _CAUSES[fault].format(**facts))
        sizes = lines, lines, tokens, tokens, tokens, tokens, 2 * tokens
        return Tokens(path, text, *(a[:size] for a, size in zip(self._arrays, sizes, strict=True)))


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
def _leading_digits(text: Bytes, start: int, stop: int) -> tuple[u64, int]:
    """Return as many of a long number's digits as fit in 64 bits, and how many were dropped."""
    digits, dropped = u64(0), 0
    for at in range(start, stop):
        digit = byte_at(text, at) - _ZERO
        if digit >= 0 and (dropped > 0 or digits > u64(_TENTH_OF_MAX - int(digit > 5))):
            dropped += 1
        elif digit >= 0:  # which the point is not
            digits = digits * u64(10) + u64(digit)
    return digits, dropped


@inlined
def _number(text: Bytes, at: int) -> tuple[int, u64, float, int]:
    """Return where the number stops, its two readings, and how it is written."""
    sign, (point, digits) = byte_at(text, at), _more_digits(text, at, u64(0))
    if 0 < point - at < 19 and (byte_at(text, point) <= _SPACE or byte_at(text, point) == _COLON):
        return point, digits, float(np.int64(digits)), INTEGER  # as most are
    if sign in (_MINUS, _PLUS):
        at, (point, digits) = at + 1, _more_digits(text, at + 1, u64(0))
    stop, exponent, kind = point, 0, INTEGER
    if byte_at(text, point) == _POINT:
        stop, digits = _more_digits(text, point + 1, digits)
        exponent, kind = point + 1 - stop, FRACTION
    count = point - at - exponent
    if count == 0:
        return stop, u64(0), 0.0, OTHER
    if count < 19 and exponent < 0 and byte_at(text, stop) <= _SPACE:  # a short decimal
        real = np.int64(digits) / _POWERS[u64(-exponent)]
        if real != np.int64(real):
            return stop, digits, float(-real if sign == _MINUS else real), FRACTION
    if count > 19:
        digits, dropped = _leading_digits(text, at, stop)
        exponent += dropped
    if byte_at(text, stop) | _LOWER == _E:
        mark, power, kind = byte_at(text, stop + 1), 0, FRACTION
        start = stop = stop + 1 + (mark in (_MINUS, _PLUS))
        while _is_digit(text, stop):
            power, stop = min(10 * power + byte_at(text, stop) - _ZERO, 1 << 30), stop + 1
        if stop == start:
            return stop, u64(0), 0.0, OTHER
        exponent += -power if mark == _MINUS else power
    real = np.float64(digits)
    if exponent < 0:
        real = real / _POWERS[u64(-exponent)] if exponent > -309 else np.float64(0)
    elif exponent > 0:
        real *= _POWERS[min(exponent, 308)]
    if kind == INTEGER and (exponent or (sign == _MINUS and digits > u64(1) << u64(63))):
        kind = LONG
    elif kind == FRACTION and real < 2.0**53 and real == np.int64(real):
        kind, digits = WHOLE, u64(real)
    if sign == _MINUS:
        digits, real = u64(0) - digits, -real
    return stop, digits, float(real), OTHER if abs(real) > 3.4028235e38 else kind


@inlined
def _scan_name(text: Bytes, start: int, known: KeysOut, state: IntsOut) -> tuple[int, int]:
    """Return where a name stops, and its slot. A new name gets the next, or -1 if there is none."""
    stop, name = start, u64(0xCBF29CE484222325)
    while byte_at(text, stop) > _SPACE and byte_at(text, stop) != _COLON:
        name, stop = (name ^ u64(byte_at(text, stop))) * u64(0x100000001B3), stop + 1
    mask = u64(known.size - 2)
    at = mix(name) & mask
    while known[at] != name and known[at + u64(1)] != 0:
        at = (at + u64(2)) & mask
    if known[at + u64(1)] == 0 and state[_SLOTS] < SLOTS_MAX:
        slot = state[_SLOTS]
        state[_NAME_SPANS + 2 * slot], state[_NAME_SPANS + 2 * slot + 1] = start, stop
        known[at], known[at + u64(1)], state[_SLOTS] = name, slot + 1, slot + 1
    return stop, int(np.int64(known[at + u64(1)])) - 1


@inlined
def _scan_value(text: Bytes, start: int, mark: int, token: u64, out: TokenArrays) -> int:
    """Store the value that goes from `start` to the next blank or `mark`. Return its end."""
    _, _, _, integers, reals, kinds, spans = out
    at, integers[token], reals[token], kinds[token] = _number(text, start)
    while byte_at(text, at) > _SPACE and byte_at(text, at) != mark:
        kinds[token], at = OTHER, at + 1
    spans[token + token], spans[token + token + u64(1)] = start, at
    return at


@inlined
def _next_word(text: Bytes, at: int, has_comments: bool) -> int:
    """Return where the next word starts, or else where the line ends."""
    if byte_at(text, at) == _SPACE and byte_at(text, at + 1) > _HASH:  # as nearly always
        return at + 1
    while byte_at(text, at) <= _SPACE and byte_at(text, at) != _NEWLINE:
        at += 1
    if has_comments and byte_at(text, at) == _HASH:
        while byte_at(text, at) != _NEWLINE:
            at += 1
    return at


@inlined
def _scan_counted(text: Bytes, at: int, token: u64, state: IntsOut, out: TokenArrays) -> _Outcome:
    """Scan a MultiSlot line, which has for each slot a count and then that many values."""
    _, _, slots, _, _, _, _ = out
    for slot in range(state[_SLOTS]):
        start, count, state[_LAST_SLOT] = at, 0, slot
        while _is_digit(text, at):
            at, count = at + 1, 10 * count + byte_at(text, at) - _ZERO
        if not 0 < at - start < 19 or byte_at(text, at) > _SPACE:
            return start, token, _CUT_SHORT if byte_at(text, start) == _NEWLINE else _BAD_COUNT
        at = _next_word(text, at, False)
        for _ in range(count):
            if byte_at(text, at) == _NEWLINE:
                return at, token, _CUT_SHORT
            at = _next_word(text, _scan_value(text, at, _SPACE, token, out), False)
            slots[token], token = slot, token + u64(1)
    return at, token, 0 if byte_at(text, at) == _NEWLINE else _TOO_LONG


@inlined
def _scan_words(
    text: Bytes, at: int, token: u64, parts: Ints, known: KeysOut, state: IntsOut, out: TokenArrays
) -> _Outcome:
    """Scan a line whose words have these `parts` between colons."""
    _, _, slots, _, reals, _, _ = out
    is_labelled = parts[-1] == _WEIGHT  # libsvm and libffm
    if is_labelled:
        at, slots[token] = _next_word(text, _scan_value(text, at, _SPACE, token, out), True), 0
        token += u64(1)
        if byte_at(text, at) == _Q and byte_at(text, at + 1) == _I:  # a qid is passed over
            at = _next_word(text, _scan_value(text, at, _SPACE, token, out), True)
    while byte_at(text, at) != _NEWLINE:
        start, slot = at, 1
        for part in range(parts.size):
            mark, kind = _COLON if part + 1 < parts.size else _SPACE, INTEGER
            if parts[part] == _VALUE:
                at = _scan_value(text, at, mark, token, out)
            elif parts[part] == _WEIGHT:
                at, _, reals[token], kind = _number(text, at)
            else:
                stop, slot = _scan_name(text, at, known, state)
                at, kind = stop, OTHER if stop == at else kind
            if slot < 0 or kind > FRACTION or max(byte_at(text, at), _SPACE) != mark:
                return start, token, _TOO_MANY_SLOTS if slot < 0 else _BAD_TOKEN
            at += mark == _COLON
        at, slots[token] = _next_word(text, at, is_labelled), slot
        token += u64(1)
    return at, token, 0


@kernel
def _scan(text: Bytes, parts: Ints, known: KeysOut, state: IntsOut, out: TokenArrays) -> int:
    """Fill `out` from `text`, which ends with a newline. Return the fault, if there is one."""
    at, token, fault, (lines, ends, _, _, _, _, _) = 0, u64(0), 0, out
    while at < text.size:
        at = _next_word(text, at, parts.size > 0 and parts[-1] == _WEIGHT)
        if byte_at(text, at) != _NEWLINE:
            if parts.size:
                at, token, fault = _scan_words(text, at, token, parts, known, state, out)
            else:
                at, token, fault = _scan_counted(text, at, token, state, out)
            if fault:
                break
            lines[state[_LINES]], ends[state[_LINES]] = state[_LINE], token
            state[_LINES] += 1
        at, state[_LINE] = at + 1, state[_LINE] + 1
    state[_TOKENS], state[_BYTE] = token, at
    return fault
