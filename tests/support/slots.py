"""Batches as plain lists, to compare with what a test wrote."""

from itertools import pairwise

from shardwell.data import Batch


def records(batches):
    batch = batches if isinstance(batches, Batch) else Batch.join(list(batches))
    found = [{} for _ in range(len(batch))]
    for name in batch.names:
        values, offsets, _ = batch[name]
        for record, (start, stop) in zip(found, pairwise(offsets), strict=True):
            record[name] = values[start:stop].tolist()
    return found
