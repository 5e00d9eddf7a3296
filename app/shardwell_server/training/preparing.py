"""The trainers read their files once to find the columns' types, and once to count the rows."""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import orjson

import shardwell as sw
from shardwell.data.dataset import shares_of
from shardwell.data.files import size_of
from shardwell.data.findings import Findings
from shardwell.data.formats import Format
from shardwell.runtime.threads import in_thread
from shardwell_server.training.recipe import Inputs
from shardwell_server.training.split import Census, Split

_LARGEST_SHARE = 0.75  # of the bytes, beyond which sharing saves too little


async def prepare(
    group: sw.Member,
    log: Format,
    known: Inputs | None,
    test_files: int,
    on_schema: Callable[[], None],
    *,
    may_share: bool,
) -> Split:
    """With `known` inputs, the log has adopted their schema."""
    shares = _shares(log, test_files, group.size) if may_share else None
    own = range(len(log.files)) if shares is None else shares[group.rank]
    if known is None:
        findings = Findings()
        found = await _everywhere(group, log.survey(own, findings), findings.as_lists)
        if shares is not None:
            findings = Findings()
            for each in found:
                findings.add_lists(each)
        log.settle(findings)
    on_schema()
    census = Census()
    taken = await _everywhere(group, census.take(log, own, known), lambda: asdict(census))
    if shares is None and len({each["digest"] for each in taken}) > 1:
        raise sw.InvalidInputError("the trainers' files or column flags differ", "bad_data")
    censuses = [census] if shares is None else [Census(**each) for each in taken]
    if sorted(n for each in censuses for n, _ in each.rows) != list(range(len(log.files))):
        raise sw.InvalidInputError("the trainers were given different files", "bad_data")
    return Split(log, censuses, group.rank, test_files, known)


def _shares(log: Format, test_files: int, size: int) -> list[list[int]] | None:
    """Each rank's files by their numbers, if there are enough."""
    if size == 1 or (count := len(log.files) - test_files) < size:
        return None
    sizes = list(map(size_of, log.files))
    shares, tests = shares_of(sizes[:count], size), shares_of(sizes[count:], size)
    largest = max(sum(sizes[number] for number in share) for share in shares)
    if largest > _LARGEST_SHARE * sum(sizes[:count]):
        return None
    return [[*share, *(count + n for n in test)] for share, test in zip(shares, tests, strict=True)]


async def _everywhere(
    group: sw.Member, steps: Iterator[None], result: Callable[[], Any]
) -> Sequence[Any]:
    """Every rank's result, or on every rank the first one's error.

    The steps run in a thread, so that heartbeats go on, and singly, so that Ctrl-C is quick.
    """
    try:
        while await in_thread(next, steps, True) is None:
            pass
        own = {"result": result()}
    except sw.InvalidInputError as error:
        own = {"error": [error.detail, error.code]}
    gathered = await _gathered(group, own) if group.size > 1 else [own]
    if errors := [each["error"] for each in gathered if "error" in each]:
        raise sw.InvalidInputError(*errors[0])
    return [each["result"] for each in gathered]


async def _gathered(group: sw.Member, own: object) -> list[Any]:
    """As a sum, to which each rank adds its bytes at a place of its own."""
    packed = zlib.compress(orjson.dumps(own))
    words = np.frombuffer(packed + bytes(-len(packed) % 8), np.int64)
    sizes = words.size * (np.arange(group.size) == group.rank)
    ends = np.cumsum(await group.sum(sizes, "sizes", timeout_s=math.inf))
    placed = np.zeros(ends[-1], np.int64)
    placed[ends[group.rank] - words.size : ends[group.rank]] = words
    parts = np.split(await group.sum(placed, "contents"), ends[:-1])
    return [orjson.loads(zlib.decompress(part.tobytes())) for part in parts]
