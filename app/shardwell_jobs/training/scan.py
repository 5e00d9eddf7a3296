"""Scans the data files before training: once to infer the schema, and once to count the rows.

With enough files, each trainer scans only its share, and the trainers merge their results.
"""

import asyncio
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import orjson

import shardwell as sw
from shardwell.data import Reader, shares_of
from shardwell_jobs.training.model_config import FeatureConfig
from shardwell_jobs.training.split import ClickLog, DataSplit, FileStats

# If one trainer would get more than this fraction of the bytes, all trainers read all files.
_LARGEST_SHARE = 0.75


async def scan_files(
    group: sw.Member,
    reader: ClickLog,
    features: FeatureConfig | None,
    test_files: int,
    on_schema: Callable[[], None],
    *,
    may_partition: bool,
) -> DataSplit:
    """Validate all rows, and return their split into training and held-out data.

    `features` are those of an existing model, whose schema `reader` must already use. Without
    them the schema is inferred. `on_schema` is called as soon as the schema is known.
    """
    shares = _partition_files(reader, test_files, group.size) if may_partition else None
    file_numbers = range(len(reader.files)) if shares is None else shares[group.rank]
    if features is None and isinstance(reader, Reader):
        stats = await _run_on_all_ranks(group, reader.scan(file_numbers), lambda: reader.stats)
        others = [stats[rank] for rank in range(group.size) if rank != group.rank]
        reader.infer_schema(*(() if shares is None else others))
    on_schema()
    local_stats = FileStats()
    counting = local_stats.collect(reader, file_numbers, features)
    results = await _run_on_all_ranks(group, counting, lambda: asdict(local_stats))
    if shares is None and len({result["digest"] for result in results}) > 1:
        raise sw.InvalidInputError("the trainers' files or column flags differ", "bad_data")
    all_stats = [local_stats] if shares is None else [FileStats(**result) for result in results]
    counted_files = sorted(number for stats in all_stats for number, _ in stats.row_counts)
    if counted_files != list(range(len(reader.files))):
        raise sw.InvalidInputError("the trainers were given different files", "bad_data")
    return DataSplit(reader, all_stats, group.rank, test_files, features)


def _partition_files(reader: ClickLog, test_files: int, ranks: int) -> list[list[int]] | None:
    """Return the file numbers of each rank, or None if the files cannot be divided evenly."""
    train_files = len(reader.files) - test_files
    if not isinstance(reader, Reader) or not 1 < ranks <= train_files:
        return None
    sizes = reader.sizes
    train_shares = shares_of(sizes[:train_files], ranks)
    test_shares = shares_of(sizes[train_files:], ranks)
    largest_bytes = max(sum(sizes[number] for number in share) for share in train_shares)
    if largest_bytes > _LARGEST_SHARE * sum(sizes[:train_files]):
        return None
    return [
        [*train_share, *(train_files + number for number in test_share)]
        for train_share, test_share in zip(train_shares, test_shares, strict=True)
    ]


async def _run_on_all_ranks(
    group: sw.Member, steps: Iterator[None], get_result: Callable[[], Any]
) -> Sequence[Any]:
    """Exhaust `steps` and return every rank's result. Bad input on any rank raises on all.

    The steps run in a thread so that heartbeats continue, and one at a time so that Ctrl-C
    takes effect quickly.
    """
    try:
        while await asyncio.to_thread(next, steps, True) is None:
            pass
        outcome = {"result": get_result()}
    except sw.InvalidInputError as error:
        outcome = {"error": [str(error), error.code]}
    outcomes = await _all_gather(group, outcome) if group.size > 1 else [outcome]
    if errors := [outcome["error"] for outcome in outcomes if "error" in outcome]:
        raise sw.InvalidInputError(*errors[0])
    return [outcome["result"] for outcome in outcomes]


async def _all_gather(group: sw.Member, value: object) -> list[Any]:
    """Return every rank's JSON `value`, in rank order.

    A group offers only an all-reduce, so each rank writes its bytes into a separate range of a
    zeroed array, and the arrays are summed.
    """
    packed = zlib.compress(orjson.dumps(value, default=list))  # for named tuples
    words = np.frombuffer(packed + bytes(-len(packed) % 8), np.int64)
    sizes = np.where(np.arange(group.size) == group.rank, words.size, 0)
    ends = np.cumsum(await group.sum(sizes, "sizes", timeout_s=math.inf))
    padded = np.zeros(ends[-1], np.int64)
    padded[ends[group.rank] - words.size : ends[group.rank]] = words
    parts = np.split(await group.sum(padded, "contents"), ends[:-1])
    return [orjson.loads(zlib.decompress(part.tobytes())) for part in parts]
