"""What real Paddle recorded, and tables as Paddle's lines."""

import gzip
import json
from pathlib import Path

import numpy as np

GOLDEN = Path(__file__).parents[1] / "golden"


def recorded(name):
    return json.loads((GOLDEN / name).read_text())


def as_keys(ids):
    return np.array([int(each) for each in ids], np.uint64)


def write_lines(path, rows):
    path.write_text("".join(f"{key} {' '.join(map(str, row))}\n" for key, row in rows.items()))
    return path


def read_lines(folder):
    lines = [
        line
        for part in folder.iterdir()
        for line in gzip.decompress(part.read_bytes()).splitlines()
    ]
    rows = {key.decode(): list(map(float, row)) for key, *row in map(bytes.split, lines)}
    assert len(rows) == len(lines)
    return rows


def assert_rows(found, expected):
    assert found.keys() == expected.keys()
    for key, row in expected.items():
        np.testing.assert_allclose(found[key], row, rtol=2e-5, atol=1e-6, err_msg=key)
