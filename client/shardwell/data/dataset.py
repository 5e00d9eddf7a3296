"""One trainer's share of some files, streamed or in memory, with a position that can be saved."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self, Unpack

import numpy as np
import xxhash
from pydantic import Field

from shardwell.data import streams
from shardwell.data.batch import LINE_BITS, Batch, Slot, empty_batch, known_names
from shardwell.data.discovery import Paths
from shardwell.data.files import file_errors
from shardwell.data.patching import MergeOptions, MergeReport, merge
from shardwell.data.reader import Reader
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.model import Model

_POSITION_VERSION = 1
_WINDOW_CELLS_MAX = 1 << 24  # an instance takes memory for each slot, even an empty one


class _Settings(Model):
    rank: int = Field(ge=0)
    size: int = Field(ge=1)
    seed: int = Field(ge=0, lt=1 << 63)
    window: int = Field(ge=1)


class Dataset:
    """One trainer's share of some `Reader`s or paths, with all of their slots.

    Trainer `rank` of `size` gets its share of the files, by their bytes. Where there are fewer
    files than trainers, each reads them all and keeps every `size`-th instance.
    """

    def __init__(
        self,
        *sources: Reader | Paths,
        rank: int = 0,
        size: int = 1,
        seed: int = 0,
        window: int = 65_536,
    ) -> None:
        self._settings = _Settings(rank, size, seed, window)
        if rank >= size or not sources:
            raise InvalidInputError("a dataset needs a source, and a rank under its size")
        readers = [each if isinstance(each, Reader) else Reader(each) for each in sources]
        self.slots = _union(readers)
        self.rank, self.size, self.seed = rank, size, seed
        self.epoch = 0  # passes that have ended
        self._files = [(source, path) for source in readers for path in source.files]
        self._sizes = [size for source in readers for size in source.sizes]
        self.in_memory: Batch | None = None
        self._done = self._order = 0
        self._resumes = False

    @property
    def files(self) -> list[Path]:
        """The files that this trainer reads."""
        return [self._files[number][1] for number in self._share()]

    def load(self) -> Self:
        """Read this trainer's share into memory, unless it is there."""
        self.in_memory = self.instances
        return self

    @property
    def instances(self) -> Batch:
        """This trainer's share, loaded."""
        if self.in_memory is None:
            blocks = self._stream(self._share(), self.slots)
            self.in_memory = Batch.join([empty_batch(self.slots), *blocks])
        return self.in_memory

    def merge(self, **policy: Unpack[MergeOptions]) -> MergeReport:
        """Join the slots of instances that share a line id. A group merges across trainers."""
        if self.size > 1:
            raise InvalidInputError("other trainers may hold partners: use the group's merge_lines")
        report = self.merge_without_logging(policy)
        report.log()
        return report

    def batches(
        self, size: int, slots: Iterable[str] | None = None, *, shuffle: bool = False
    ) -> Iterator[Batch]:
        """One pass, or after `seek` the rest of one. Other slots than `slots` are passed over.

        A shuffle is new for each pass: of all instances in memory, or else of the files and of
        each `window` instances.
        """
        if not isinstance(size, int | np.integer) or size < 1:
            raise InvalidInputError(f"the size of a batch must be 1 or more, not {size!r}")
        by_name = {slot.name: slot for slot in self.slots}
        names = known_names(by_name if slots is None else slots, by_name)
        order = _fingerprint(shuffle, None if self.in_memory is None else len(self.in_memory))
        if self._resumes and self._done and order != self._order:
            raise InvalidInputError(
                "the position is from a pass in another order: load, merge and shuffle as before"
            )
        self._done, self._order, self._resumes = self._done * self._resumes, order, False
        return self._pass(size, tuple(by_name[name] for name in names), shuffle)

    @property
    def position(self) -> list[int]:
        """Where the pass is, just after the last batch. It fits in a checkpoint's metadata."""
        return [_POSITION_VERSION, self._identity, self._order, self.epoch, self._done]

    def seek(self, position: Sequence[int]) -> None:
        """Go on from a position with the next `batches`. A stream is read again up to there."""
        match position:
            case [1, identity, int(order), int(epoch), int(done)] if min(epoch, done) >= 0:
                if identity != self._identity:
                    raise InvalidInputError(
                        "the position is from other files, or another rank, size, seed or window"
                    )
                self._order, self.epoch, self._done, self._resumes = order, epoch, done, True
            case _:
                raise InvalidInputError("that is not a position of this release's datasets")

    def _pass(self, size: int, slots: tuple[Slot, ...], shuffle: bool) -> Iterator[Batch]:
        rng = np.random.default_rng([self.seed, self.epoch + 1, self.rank])
        numbers = self._share()
        window = min(self._settings.window, _WINDOW_CELLS_MAX // max(1, len(self.slots)))
        if self.in_memory is None:
            stream = self._stream(rng.permutation(numbers).tolist() if shuffle else numbers, slots)
        else:
            stream, window = iter([self.in_memory]), max(1, len(self.in_memory))
        stream = streams.shuffled(stream, window, rng) if shuffle else stream
        for batch in streams.batched(streams.between(stream, self._done), size):
            self._done += len(batch)
            yield replace(batch.with_slots(slots), position=self.position)
        self.epoch, self._done = self.epoch + 1, 0

    def merge_without_logging(self, policy: MergeOptions) -> MergeReport:
        self.in_memory, report = merge(self.instances, self._files, policy)
        return report

    def _share(self) -> list[int]:
        if len(self._files) < self.size:
            return list(range(len(self._files)))
        return shares_of(self._sizes, self.size)[self.rank]

    def _stream(self, numbers: list[int], slots: tuple[Slot, ...]) -> Iterator[Batch]:
        for number in numbers:
            source, path = self._files[number]
            blocks = source.read(path, slots)
            if len(self._files) < self.size:
                blocks = streams.strided(blocks, (self.rank + number) % self.size, self.size)
            for block in blocks:
                yield replace(block, origins=block.origins | np.uint64(number << LINE_BITS))

    @cached_property
    def data_identity(self) -> int:
        """The same for every trainer of one dataset."""
        names = [(path.name, _start_of(path)) for _, path in self._files]
        return _fingerprint(names, self._sizes, self.size, self.seed, self._settings.window)

    @cached_property
    def _identity(self) -> int:
        return _fingerprint(self.data_identity, self.rank)


def shares_of(sizes: Sequence[int], ranks: int) -> list[list[int]]:
    """Divide files evenly by their `sizes`. Return the numbers of each rank's."""
    loads, shares = [(0, 0)] * ranks, [list[int]() for _ in range(ranks)]
    for number in sorted(range(len(sizes)), key=lambda each: -sizes[each]):
        rank = loads.index(min(loads))
        loads[rank] = loads[rank][0] + sizes[number], loads[rank][1] + 1
        shares[rank].append(number)
    return list(map(sorted, shares))


def _fingerprint(*facts: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(facts).encode()) >> 16  # exact wherever JSON is read


def _start_of(path: Path) -> int:
    with file_errors(path), path.open("rb") as file:
        return xxhash.xxh32_intdigest(file.read(4096))


def _union(sources: Sequence[Reader]) -> tuple[Slot, ...]:
    found: dict[str, Slot] = {}
    if len({len(each.slots) for each in sources if each.is_numbered}) > 1:
        raise InvalidInputError(
            "MultiSlot files with different slots need their names: give slots="
        )
    for slot in (slot for source in sources for slot in source.slots):
        if (first := found.setdefault(slot.name, slot)).type != slot.type:
            raise InvalidInputError(
                f"slot {slot.name!r} is {first.type} in one source, {slot.type} in another"
            )
    return tuple(found.values())
