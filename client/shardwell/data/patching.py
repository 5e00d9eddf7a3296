"""Joins the slots of instances that share a line id, so that new features patch an old log."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, TypedDict

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from shardwell.data.batch import Batch
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.model import Model
from shardwell.runtime.jit import mix_each

Unmatched = Literal["keep", "main", "drop", "error"]
Conflicts = Literal["first", "drop", "error"]


class MergeOptions(TypedDict, total=False):
    lines: int
    unmatched: Unmatched
    conflicts: Conflicts


class Policy(Model):
    """docs/data.md says what each choice does."""

    lines: int = Field(default=2, ge=0)
    unmatched: Unmatched = "keep"
    conflicts: Conflicts = "first"


@dataclass
class MergeReport:
    """`lines` went in and `instances` came out, of which `merged` are made of several lines.

    `unmatched` and `dropped` count lines. `conflicts` counts ids of which two lines fill one sparse
    slot, and `dense_conflicts` those with two different values in a dense one.
    """

    lines: int = 0
    instances: int = 0
    merged: int = 0
    unmatched: int = 0
    conflicts: int = 0
    dense_conflicts: int = 0
    dropped: int = 0
    examples: list[str] = field(default_factory=list)

    def log(self, logger: logging.Logger) -> None:
        if self.unmatched or self.conflicts or self.dense_conflicts:
            logger.warning("%s", self)


def merge(
    batch: Batch, first_patch: int, options: MergeOptions, describe: Callable[[int], str]
) -> tuple[Batch, MergeReport]:
    """Origins from `first_patch` on are not the first source's. The result is in their order."""
    policy = Policy(**options)
    if not len(batch):
        return batch, MergeReport()
    ids = require_ids(batch)
    order = np.lexsort((batch.origins, ids))
    lines, origins, ids = batch.take(order), batch.origins[order], ids[order]
    starts = np.flatnonzero(np.append(True, ids[1:] != ids[:-1]))
    sizes = np.diff(starts, append=len(lines))
    is_matched = sizes == policy.lines if policy.lines else sizes > 1
    winners, clashes = _winners(lines, starts, sizes)
    is_dense = np.array([slot.dense for slot in batch.slots], np.bool_)
    clashes &= is_matched[:, None]
    has_conflict = clashes[:, ~is_dense].any(axis=1)

    def example(group: int) -> str:
        where = f"id {ids[starts[group]].decode()!r} ({describe(int(origins[starts[group]]))})"
        if not is_matched[group]:
            return f"{where} has {sizes[group]} lines, not {policy.lines or 'several'}"
        return f"{where} has slot {batch.slots[clashes[group].argmax()].name!r} in two lines"

    odd = {
        "unmatched": np.flatnonzero(~is_matched),
        "conflicts": np.flatnonzero(clashes.any(axis=1)),
    }
    for kind, groups in odd.items():
        if groups.size and getattr(policy, kind) == "error":
            raise InvalidInputError(
                f"{example(groups[0])}; {groups.size} ids are like it", "bad_data"
            )
    is_joined = is_matched & ~(has_conflict & (policy.conflicts == "drop"))
    is_kept = np.repeat(~is_matched, sizes) & (policy.unmatched != "drop")
    if policy.unmatched == "main":
        is_kept &= origins < first_patch
    kept, count = np.flatnonzero(is_kept), len(batch.slots)
    firsts = np.concatenate([starts[is_joined], kept])
    sources = np.concatenate([winners[is_joined], np.repeat(kept[:, None], count, axis=1)])
    in_order = np.argsort(origins[firsts])
    result = lines.gather(sources[in_order] * count + np.arange(count))
    report = MergeReport(
        lines=len(lines),
        instances=firsts.size,
        merged=int(is_joined.sum()),
        unmatched=int(sizes[~is_matched].sum()),
        conflicts=int(has_conflict.sum()),
        dense_conflicts=int(clashes[:, is_dense].any(axis=1).sum()),
        dropped=len(lines) - int(sizes[is_joined].sum()) - kept.size,
        examples=[example(group) for groups in odd.values() for group in groups[:2]],
    )
    return replace(result, origins=origins[firsts[in_order]], ids=ids[firsts[in_order]]), report


def require_ids(batch: Batch) -> NDArray[np.bytes_]:
    if len(batch) and (batch.ids is None or (batch.ids == b"").any()):
        raise InvalidInputError("a merge needs a line id for every instance: give each Reader ids=")
    return np.empty(0, "S1") if batch.ids is None else batch.ids


def _winners(
    lines: Batch, starts: NDArray[np.int64], sizes: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """For each id and slot, the first line that fills it, and whether another line disagrees."""
    count, numbers = len(lines), np.arange(len(lines))
    winners = np.empty((starts.size, len(lines.slots)), np.int64)
    clashes = np.empty(winners.shape, np.bool_)
    for column, slot in enumerate(lines.slots):
        own = lines.gather(numbers * len(lines.slots) + column)
        is_present = is_filled = np.diff(own.offsets) > 0
        if slot.dense:  # where zeros stand for nothing
            magnitudes = own.words << np.uint64(slot.type == "float")
            is_filled = _cell_sums(own, magnitudes != 0) > 0
        rank = numbers + count * (2 - is_present.astype(np.int64) - is_filled)
        winners[:, column] = np.minimum.reduceat(rank, starts) % count
        won = np.repeat(winners[:, column], sizes)
        differs = won != numbers
        if slot.dense:
            places = np.arange(own.words.size) - np.repeat(own.offsets[:-1], np.diff(own.offsets))
            signatures = _cell_sums(own, mix_each(own.words ^ mix_each(places.astype(np.uint64))))
            differs = signatures != signatures[won]
        clashes[:, column] = np.logical_or.reduceat(is_filled & differs, starts)
    return winners, clashes


def _cell_sums(batch: Batch, values: NDArray[np.generic]) -> NDArray[np.uint64]:
    totals = np.zeros(values.size + 1, np.uint64)
    np.cumsum(values, dtype=np.uint64, out=totals[1:])
    return np.diff(totals[batch.offsets])
