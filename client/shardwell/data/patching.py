"""Joins the slots of instances that share a line id, so that new features patch an old log."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, TypedDict

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from shardwell.data.batch import LINE_BITS, Batch, Mask, Offsets
from shardwell.data.reader import Reader
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.model import Model
from shardwell.runtime.jit import mix_array

Unmatched = Literal["keep", "main", "drop", "error"]
Conflicts = Literal["first", "drop", "error"]
_UNCLEAR = (
    "It is unclear whether such lines are examples or patches. Give the whole log as the dataset's "
    'first source and the patches after it, or choose unmatched="main", "drop" or "keep"'
)


class MergeOptions(TypedDict, total=False):
    lines: int
    unmatched: Unmatched
    conflicts: Conflicts


class Policy(Model):
    """docs/data.md says what each choice does."""

    lines: int = Field(default=2, ge=0)
    unmatched: Unmatched | None = None  # "main", unless that could invent or lose an example
    conflicts: Conflicts = "first"


@dataclass
class MergeReport:
    """What a merge did: `lines` became `instances`, of which `merged` are made of several.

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

    def log(self) -> None:
        if self.unmatched or self.conflicts or self.dense_conflicts:
            logging.getLogger("shardwell").warning("%s", self)


def merge(
    batch: Batch, files: Sequence[tuple[Reader, Path]], options: MergeOptions
) -> tuple[Batch, MergeReport]:
    """Merge a batch whose origins number these `files`. The result is in the origins' order."""
    policy = Policy(**options)
    if not len(batch):
        return batch, MergeReport()
    ids = require_ids(batch)
    order = np.lexsort((batch.origins, ids))
    lines, origins, ids = batch.take(order), batch.origins[order], ids[order]
    starts = np.flatnonzero(np.append(True, ids[1:] != ids[:-1]))
    sizes = np.diff(starts, append=len(lines))
    is_matched = sizes == policy.lines if policy.lines else sizes > 1
    numbers, line_numbers = np.divmod(origins, 1 << LINE_BITS)
    is_main = np.array([reader is files[0][0] for reader, _ in files])[numbers]
    # MultiSlot writes zeros in a dense slot that a line lacks.
    pads = np.array([reader.format == "multislot" for reader, _ in files])[numbers]
    is_one_source = all(reader is files[0][0] for reader, _ in files)
    if not is_one_source:  # two lines of the log are two instances, and no patch
        is_matched &= np.add.reduceat(is_main.astype(np.int64), starts) == 1
    winners, clashes = _winners(lines, starts, pads)
    is_dense = np.array([slot.dense for slot in batch.slots], np.bool_)
    clashes &= is_matched[:, None]
    has_conflict = clashes[:, ~is_dense].any(axis=1)

    def example(group: int, is_unclear: bool = False) -> str:
        first, size = starts[group], sizes[group]
        if is_matched[group]:
            slot = batch.slots[clashes[group].argmax()].name
            cause = "has no label in any line" if is_unclear else f"has slot {slot!r} in two lines"
        elif size == (policy.lines or max(2, size)):
            cause = "does not have exactly one line in the first source"
        else:
            cause = f"has {size} lines, not {policy.lines or 'several'}"
        line = f"{files[numbers[first]][1]}, line {line_numbers[first]}"
        return f"id {ids[first].decode()!r} ({line}) {cause}"

    def refuse(groups: NDArray[np.int64], is_unclear: bool = False) -> None:
        if groups.size:
            message = f"{example(groups[0], is_unclear)}; {groups.size} ids are like it"
            raise InvalidInputError(message + f". {_UNCLEAR}" * is_unclear, "bad_data")

    unmatched, conflicts = np.flatnonzero(~is_matched), np.flatnonzero(clashes.any(axis=1))
    if policy.unmatched == "error":
        refuse(unmatched)
    if policy.conflicts == "error":
        refuse(conflicts)
    if policy.unmatched is None:
        is_doubtful = ~is_matched & is_one_source  # with no label, only the sources' order tells
        if label := next((reader.label for reader, _ in files if reader.label), None):
            labels = lines.select([label])
            is_doubtful = _ambiguous_ids(labels, starts, is_matched, is_main, pads, is_one_source)
        refuse(np.flatnonzero(is_doubtful), is_unclear=True)
    is_joined = is_matched & ~(has_conflict & (policy.conflicts == "drop"))
    is_kept = np.repeat(~is_matched, sizes) & (policy.unmatched != "drop")
    if policy.unmatched in (None, "main"):
        is_kept &= is_main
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
        examples=[example(group) for group in (*unmatched[:2], *conflicts[:2])],
    )
    return replace(result, origins=origins[firsts[in_order]], ids=ids[firsts[in_order]]), report


def require_ids(batch: Batch) -> NDArray[np.bytes_]:
    if len(batch) and (batch.ids is None or (batch.ids == b"").any()):
        raise InvalidInputError("a merge needs a line id for every instance: give each Reader ids=")
    return np.empty(0, "S1") if batch.ids is None else batch.ids


def _ambiguous_ids(
    labels: Batch, starts: Offsets, is_matched: Mask, is_main: Mask, pads: Mask, is_one_source: bool
) -> Mask:
    """Find the ids for which keeping only the first source's unmatched lines may be wrong.

    That is right if the first source is the log and the others are patches. The labels show where
    it is not so: a line to keep has no real label, or a line to drop is a positive example.
    """
    has_label = np.diff(labels.offsets) > 0
    is_positive = _cell_sums(labels, labels[labels.names[0]].values > 0) > 0
    is_patch_first = is_positive.any() and not is_positive[is_main].any()
    # A MultiSlot patch has 0 in place of the label, just as a negative example has.
    may_be_padding = pads & ~is_positive & (is_one_source or is_patch_first)
    is_doubtful = np.where(is_main, ~has_label | may_be_padding, is_positive)
    only_patches = is_one_source & ~np.logical_or.reduceat(has_label, starts)
    return np.where(is_matched, only_patches, np.logical_or.reduceat(is_doubtful, starts))


def _winners(lines: Batch, starts: Offsets, pads: Mask) -> tuple[NDArray[np.int64], Mask]:
    """For each id and slot, the first line that fills it, and whether another line disagrees."""
    count, numbers = len(lines), np.arange(len(lines))
    sizes = np.diff(starts, append=count)
    winners = np.empty((starts.size, len(lines.slots)), np.int64)
    clashes = np.empty(winners.shape, np.bool_)
    for column, slot in enumerate(lines.slots):
        own = lines.gather(numbers * len(lines.slots) + column)
        is_present = is_filled = np.diff(own.offsets) > 0
        if slot.dense:
            magnitudes = own.words << np.uint64(slot.type == "float")
            is_filled = np.where(pads, _cell_sums(own, magnitudes != 0) > 0, is_present)
        rank = numbers + count * (2 - is_present.astype(np.int64) - is_filled)
        winners[:, column] = np.minimum.reduceat(rank, starts) % count
        won = np.repeat(winners[:, column], sizes)
        differs = won != numbers
        if slot.dense:
            places = np.arange(own.words.size) - np.repeat(own.offsets[:-1], np.diff(own.offsets))
            signatures = _cell_sums(own, mix_array(own.words ^ mix_array(places.astype(np.uint64))))
            differs = signatures != signatures[won]
        clashes[:, column] = np.logical_or.reduceat(is_filled & differs, starts)
    return winners, clashes


def _cell_sums(batch: Batch, values: NDArray[np.generic]) -> NDArray[np.uint64]:
    totals = np.zeros(values.size + 1, np.uint64)
    np.cumsum(values, dtype=np.uint64, out=totals[1:])
    return np.diff(totals[batch.offsets])
