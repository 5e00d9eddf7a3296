"""Independent answers for tests of search."""

import numpy as np

NO_KEY = 2**64 - 1


def brute_force(keys, rows, queries, k, metric="dot", exclude=None, among=None):
    """Rank by float64 sums in the order of the columns, rounded to float32, and then by key."""
    keys, rows = np.asarray(keys, np.uint64), np.asarray(rows, np.float64)
    best_keys = np.full((len(queries), k), NO_KEY, np.uint64)
    best_scores = np.full((len(queries), k), -np.inf, np.float32)
    for number, query in enumerate(np.asarray(queries, np.float32).astype(np.float64)):
        scores = (rows * query).cumsum(axis=1)[:, -1]
        if metric == "cosine":
            lengths = np.sqrt((rows**2).cumsum(axis=1)[:, -1]) * np.sqrt((query**2).cumsum()[-1])
            scores = scores / np.where(lengths, lengths, 1)
        with np.errstate(over="ignore"):
            scores = scores.astype(np.float32)
        counts = scores > -np.inf
        if exclude is not None:
            counts &= ~np.isin(keys, np.asarray(exclude[number], np.uint64))
        if among is not None:
            counts &= np.isin(keys, np.asarray(among, np.uint64))
        order = np.lexsort((keys[counts], -scores[counts]))[:k]
        best_keys[number, : order.size] = keys[counts][order]
        best_scores[number, : order.size] = scores[counts][order]
    return best_keys, best_scores


def assert_same_ranking(found, expected):
    np.testing.assert_array_equal(found[0], expected[0], strict=True)
    np.testing.assert_array_equal(found[1], expected[1], strict=True)


def stored_rows(table):
    pages = list(table.scan())
    return np.concatenate([p.keys for p in pages]), np.concatenate([p.rows for p in pages])
