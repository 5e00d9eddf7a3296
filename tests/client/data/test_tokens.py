"""The scanner's short cuts give what Python's own numbers and the long way do."""

from pathlib import Path

import numpy as np
import pytest

from shardwell.data.text import TextBlock
from shardwell.data.tokens import FRACTION, INTEGER, OTHER, WHOLE, Scanner
from shardwell.protocol.errors import InvalidInputError


def scanned(form, names, text):
    return Scanner(form, names).scan(Path("file"), TextBlock(text.encode(), 1, 0))


def some_digits(rng, most):
    return "".join(rng.choice(list("0001234567899"), rng.integers(most + 1)))


@pytest.mark.parametrize("seed", range(3))
def test_numbers_of_every_length_are_read_as_python_reads_them(seed):
    rng = np.random.default_rng(seed)
    integers = [some_digits(rng, 19) or "0" for _ in range(2000)]
    tokens = scanned("plain", [], " ".join(integers))
    assert tokens.integers.tolist() == list(map(int, integers))
    assert set(tokens.kinds) == {INTEGER}

    pointed = [f"{some_digits(rng, 6) or 0}.{some_digits(rng, 9)}" for _ in range(2000)]
    tokens, expected = scanned("plain", [], " ".join(pointed)), list(map(float, pointed))
    assert tokens.reals.tolist() == expected
    assert tokens.kinds.tolist() == [WHOLE if each.is_integer() else FRACTION for each in expected]

    spoiled = [each + rng.choice(list("/;xé.")) + ".1" for each in integers + pointed]
    assert set(scanned("plain", [], " ".join(spoiled)).kinds) == {OTHER}


@pytest.mark.parametrize("seed", range(3))
def test_a_multislot_line_is_the_same_between_spaces_and_between_tabs(seed):
    rng, refused = np.random.default_rng(seed), 0
    values = ["7", "0", "0.25", "3.0", "-4", "1e3", "18446744073709551615", "x", "5x", "1:2", "-"]

    def outcome(words, blank):
        try:
            tokens = scanned("multislot", ["a", "b", "c"], blank.join(words) + end)
        except InvalidInputError as error:
            return str(error)
        found = tokens.slots, tokens.integers, tokens.reals, tokens.kinds, tokens.spans, tokens.ends
        return [each.tolist() for each in found]

    for _ in range(500):
        words, end = [], rng.choice(["", " ", "\n\n"])
        for count in rng.choice([0, 1, 1, 2, 12], rng.choice([2, 3, 3, 3, 3, 4])):
            words += [str(count), *rng.choice(values[: rng.choice([7, 7, 11])], count)]
        words = words[: len(words) - (rng.random() < 0.1)]
        found = outcome(words, " ")
        assert found == outcome(words, "\t"), words
        refused += isinstance(found, str)
    assert 100 < refused < 400
