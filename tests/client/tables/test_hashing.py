import importlib.util
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwell as sw


def documented(slot, text):
    z = 0xCBF29CE484222325
    for byte in slot.encode() + b"\xff" + text.encode():
        z = (z ^ byte) * 0x100000001B3 % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


@given(st.text(), st.lists(st.text()))
def test_strings_hash_as_documented(slot, values):
    assert sw.hash_ids(slot, values).tolist() == [documented(slot, value) for value in values]


@pytest.mark.parametrize(
    ("values", "texts"),
    [
        ([7, 7.0, "7", None, float("nan"), True], ["7", "7", "7", "", "", "1"]),
        ([-1, 2**64 - 1, 2**70], ["-1", str(2**64 - 1), str(2**70)]),
        (np.uint64([2**64 - 1]), [str(2**64 - 1)]),
        (np.int8([-3]), ["-3"]),
        (np.float32([0.1, 3, np.nan, -0.0]), ["0.1", "3", "", "0"]),
        (np.array(["é", ""]), ["é", ""]),
        (np.array([b"ab", b""]), ["ab", ""]),
        (np.array([], np.int64), []),
    ],
)
def test_a_value_counts_as_its_text(values, texts):
    assert sw.hash_ids(3, values).tolist() == [documented("3", text) for text in texts]


def test_the_shape_is_kept():
    assert sw.hash_ids("s", [["a", "b"]] * 3).shape == (3, 2)
    assert sw.hash_ids("s", "a") == documented("s", "a")


@pytest.mark.parametrize("values", [[{}], [["a"], "b"], ["\ud800"], [b"\xff"]])
def test_other_values_are_refused(values):
    with pytest.raises(sw.InvalidInputError):
        sw.hash_ids("s", values)


def containers(values):
    arrow = pa.array(values)
    yield from (tuple(values), np.array(values, object), arrow, list(arrow))
    yield from (pa.chunked_array([arrow[:1], arrow[1:]]), arrow.dictionary_encode())
    yield from (pa.concat_arrays([arrow, arrow])[len(values) :], pl.Series(arrow))
    if pa.types.is_string(arrow.type):
        yield pl.Series(values, dtype=pl.Categorical)
    if importlib.util.find_spec("pandas"):
        import pandas as pd

        nullable = pd.Series(pd.array(values))
        yield from (nullable, pd.Index(nullable), pd.Series(values, dtype=object))
        yield from (nullable.astype("category"), pd.Series(pd.arrays.ArrowExtensionArray(arrow)))


@pytest.mark.parametrize("null", [[], [None]])
@pytest.mark.parametrize(
    ("values", "texts"),
    [
        ([2**60 + 1, 2**60 + 2, -5], [str(2**60 + 1), str(2**60 + 2), "-5"]),
        (["a", "", "é"], ["a", "", "é"]),
        ([7.0, 0.5], ["7", "0.5"]),
        ([True, False], ["1", "0"]),
        ([Decimal("70.00"), Decimal("0.50")], ["70", "0.5"]),
    ],
)
def test_an_id_has_one_key_in_any_container(values, texts, null):
    expected = [documented("s", text) for text in texts + [""] * len(null)]
    for container in containers(values + null):
        assert sw.hash_ids("s", container).tolist() == expected, container


def test_lists_in_a_column_keep_large_ids():
    ids = [[2**60 + 1, None], [2**60 + 2, 3]]
    for column in (pa.array(ids), pl.Series(ids, dtype=pl.Array(pl.Int64, 2))):
        assert sw.hash_ids("s", column).tolist() == sw.hash_ids("s", ids).tolist()
