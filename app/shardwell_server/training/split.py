"""A log cut into its training rows and its held-out ones, and one trainer's part of those."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

import shardwell as sw
from shardwell.data import Batch, streams
from shardwell.data.files import bad_data
from shardwell.data.formats import Format
from shardwell_server.training.features import (
    NUMBERS_PER_SLOT_MAX,
    featurize,
    labels_in,
    require_widths,
)
from shardwell_server.training.recipe import Inputs

OF_SHARES = "shares:"  # starts the fingerprint of files that several trainers have read


@dataclass
class Census:
    """Of some files. It reads all of them, so a bad row is found before any training."""

    rows: list[tuple[int, int]] = field(default_factory=list)  # by the file's number
    positives: int = 0
    ids: int = 0
    widths: dict[str, int] = field(default_factory=dict)
    digest: str = ""
    strangers: list[str] = field(default_factory=list)

    def take(self, log: Format, numbers: Sequence[int], known: Inputs | None) -> Iterator[None]:
        """A block at each step."""
        if (label := log.label) is None:
            names = ", ".join(slot.name for slot in log.slots[:30])
            raise bad_data(log.files[0], None, f"name the label with --label (slots: {names})")
        features = [(column, s) for column, s in enumerate(log.slots) if s.name != label]
        amounts = {slot.name: column for column, slot in features if slot.type == "float"}
        of_ids = [column for column, slot in features if slot.type != "float"]
        self.widths = dict.fromkeys(amounts, 0)
        content = xxhash.xxh3_64(repr((label, log.slots)).encode())
        for number in numbers:
            rows = 0
            for block in log.read(path := log.files[number], log.slots):
                rows += len(block)
                self.positives += int(labels_in(path, block, label).sum(dtype=int))
                require_widths(path, block, known.widths if known else {})
                lengths = np.diff(block.offsets).reshape(len(block), len(block.slots))
                for name, column in amounts.items():
                    self.widths[name] = int(lengths[:, column].max(initial=self.widths[name]))
                self.ids += int(lengths[:, of_ids].sum())
                span = slice(block.offsets[0], block.offsets[-1])
                content.update(lengths.tobytes())
                content.update(block.words[span].tobytes())
                content.update(b"" if block.weights is None else block.weights[span].tobytes())
                yield
            self.rows.append((number, rows))
        self.digest, self.strangers = content.hexdigest(), log.strangers()


class Split:
    """The last `test_files` are held out, or else the last fifth of the rows.

    With several censuses, each trainer has only the files of its own.
    """

    def __init__(
        self,
        log: Format,
        censuses: Sequence[Census],
        rank: int = 0,
        test_files: int = 0,
        known: Inputs | None = None,
    ) -> None:
        self._log, self.is_shared = log, len(censuses) > 1
        self._own = [number for number, _ in censuses[rank if self.is_shared else 0].rows]
        rows = [count for _, count in sorted(pair for each in censuses for pair in each.rows)]
        self._starts: list[int] = np.cumsum([0, *rows]).tolist()
        self.examples, self.positives = sum(rows), sum(each.positives for each in censuses)
        self.training = sum(rows[:-test_files]) if test_files else self.examples * 4 // 5
        self.own_training = sum(
            min(rows[n], max(0, self.training - self._starts[n])) for n in self._own
        )
        self.strangers = sorted({name for each in censuses for name in each.strangers})

        widest = {name: max(each.widths[name] for each in censuses) for name in censuses[0].widths}
        self.too_wide = [name for name, width in widest.items() if width > NUMBERS_PER_SLOT_MAX]
        widths = {name: min(width, NUMBERS_PER_SLOT_MAX) for name, width in widest.items()}
        ids, numbers = sum(each.ids for each in censuses), sum(widths.values())
        if not 0 < self.training < self.examples or not ids + numbers:
            held_out = self.examples - self.training
            cause = f"{self.training} rows to train on and {held_out} to score"
            cause = cause if not (self.training and held_out) else "no features"
            raise sw.InvalidInputError(f"{cause} are too few", "bad_data")
        inputs = known or Inputs(log.schema, widths, ids / self.examples + numbers)
        self.inputs = inputs.changed({"files": log.schema})

        digests = "".join(each.digest for each in censuses)
        self.fingerprint = (
            OF_SHARES + xxhash.xxh3_64_hexdigest(digests.encode()) if self.is_shared else digests
        )
        self.fingerprint += f":{self.training}" if test_files else ""

    def training_rows(self) -> Iterator[Batch]:
        return self._between(0, self.training, self._own)

    def held_out(self, *, of_all_trainers: bool = False) -> Iterator[Batch]:
        numbers = range(len(self._log.files)) if of_all_trainers else self._own
        return self._between(self.training, self.examples, numbers)

    def _between(self, start: int, stop: int, numbers: Sequence[int]) -> Iterator[Batch]:
        log = self._log
        for number in numbers:
            path, before = log.files[number], self._starts[number]
            first, last = max(start, before), min(stop, self._starts[number + 1])
            if (left := last - first) <= 0:
                continue
            for block in streams.between(log.read(path, log.slots), first - before, last - before):
                left -= len(block)
                yield featurize(self.inputs, block, labels_in(path, block, str(log.label)))
            if left:
                raise bad_data(path, None, "it has fewer rows than when the run began")
