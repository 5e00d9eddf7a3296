"""Splits the data into training and held-out rows, and streams one trainer's part of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

import shardwell as sw
from shardwell.data import Batch, Reader, bad_data, between
from shardwell_jobs.training.features import (
    NUMBERS_PER_SLOT_MAX,
    featurize,
    read_labels,
    require_widths,
    value_counts,
)
from shardwell_jobs.training.model_config import FeatureConfig
from shardwell_jobs.training.synthetic import SyntheticLog

# The prefix of a data fingerprint if the files were partitioned among the trainers.
PARTITIONED_PREFIX = "shares:"
ClickLog = Reader | SyntheticLog


@dataclass
class FileStats:
    """Counts and a content hash of the files that one trainer reads."""

    row_counts: list[tuple[int, int]] = field(default_factory=list)  # (file number, rows)
    positives: int = 0
    ids: int = 0
    widths: dict[str, int] = field(default_factory=dict)  # the longest row of each numeric slot
    digest: str = ""
    unknown_columns: list[str] = field(default_factory=list)  # which the model does not use

    def collect(
        self, reader: ClickLog, file_numbers: Sequence[int], features: FeatureConfig | None
    ) -> Iterator[None]:
        """Read every row, so that a bad one is reported before training. Yield after each block."""
        if (label := reader.label) is None:
            names = ", ".join(slot.name for slot in reader.slots[:30])
            raise bad_data(reader.files[0], None, f"name the label with --label (slots: {names})")
        inputs = [(column, slot) for column, slot in enumerate(reader.slots) if slot.name != label]
        numeric_columns = {slot.name: column for column, slot in inputs if slot.type == "float"}
        id_columns = [column for column, slot in inputs if slot.type != "float"]
        self.widths = dict.fromkeys(numeric_columns, 0)
        max_widths = (
            features.widths if features else dict.fromkeys(self.widths, NUMBERS_PER_SLOT_MAX)
        )
        hasher = xxhash.xxh3_64(repr((label, reader.slots)).encode())
        for number in file_numbers:
            path, rows = reader.files[number], 0
            for block in reader.read(path, reader.slots):
                rows += len(block)
                self.positives += int(read_labels(path, block, label).sum(dtype=int))
                require_widths(path, block, max_widths)
                counts = value_counts(block)
                for name, column in numeric_columns.items():
                    self.widths[name] = int(counts[:, column].max(initial=self.widths[name]))
                self.ids += int(counts[:, id_columns].sum())
                words, _, weights = block.cells
                hasher.update(counts.tobytes())
                hasher.update(words.tobytes())
                hasher.update(b"" if weights is None else weights.tobytes())
                yield
            self.row_counts.append((number, rows))
        self.digest = hasher.hexdigest()
        if isinstance(reader, Reader):
            self.unknown_columns = sorted(reader.notes.unknown_columns)


class DataSplit:
    """Holds out the last `test_files` files, or if there are none, the last fifth of the rows.

    `all_stats` has one item per rank if the files are partitioned among the trainers. If it has a
    single item, every trainer reads all files. `features` are those of an existing model.
    """

    def __init__(
        self,
        reader: ClickLog,
        all_stats: Sequence[FileStats],
        rank: int = 0,
        test_files: int = 0,
        features: FeatureConfig | None = None,
    ) -> None:
        self._reader, self.is_partitioned = reader, len(all_stats) > 1
        local_stats = all_stats[rank if self.is_partitioned else 0]
        self._local_files = [number for number, _ in local_stats.row_counts]
        rows = [count for _, count in sorted(pair for s in all_stats for pair in s.row_counts)]
        self._first_rows: list[int] = np.cumsum([0, *rows]).tolist()
        self.examples, self.positives = sum(rows), sum(stats.positives for stats in all_stats)
        self.train_examples = sum(rows[:-test_files]) if test_files else self.examples * 4 // 5
        self.held_out_examples = self.examples - self.train_examples
        self.local_train_examples = sum(
            min(rows[number], max(0, self.train_examples - self._first_rows[number]))
            for number in self._local_files
        )
        self.unknown_columns = sorted({name for s in all_stats for name in s.unknown_columns})

        if not (self.train_examples and self.held_out_examples):
            raise sw.InvalidInputError(
                f"{self.train_examples} rows to train on and {self.held_out_examples} to score "
                "are too few",
                "bad_data",
            )
        widths = {name: max(s.widths[name] for s in all_stats) for name in local_stats.widths}
        ids, numbers = sum(stats.ids for stats in all_stats), sum(widths.values())
        if not ids + numbers:
            raise sw.InvalidInputError("the rows have no features, only labels", "bad_data")
        self.features = FeatureConfig(
            files=reader.schema,
            widths=features.widths if features else widths,
            keys_per_example=(
                features.keys_per_example if features else ids / self.examples + numbers
            ),
        )

        # Checkpoints store the fingerprint, and a resume compares it, so its form must not change.
        self.fingerprint = "".join(stats.digest for stats in all_stats)
        if self.is_partitioned:
            combined = xxhash.xxh3_64_hexdigest(self.fingerprint.encode())
            self.fingerprint = PARTITIONED_PREFIX + combined
        if test_files:
            self.fingerprint += f":{self.train_examples}"

    def training_rows(self) -> Iterator[Batch]:
        """Stream the training rows of this trainer's files, as model inputs."""
        return self._read_range(0, self.train_examples, self._local_files)

    def held_out_rows(self, *, all_files: bool = False) -> Iterator[Batch]:
        """Stream the held-out rows of this trainer's files, or of all files, as model inputs."""
        file_numbers = range(len(self._reader.files)) if all_files else self._local_files
        return self._read_range(self.train_examples, self.examples, file_numbers)

    def _read_range(self, start: int, stop: int, file_numbers: Sequence[int]) -> Iterator[Batch]:
        """Stream the rows of these files whose number, counted over all files, is in the range."""
        reader = self._reader
        for number in file_numbers:
            path, offset = reader.files[number], self._first_rows[number]
            first, end = max(start, offset), min(stop, self._first_rows[number + 1])
            if (remaining := end - first) <= 0:
                continue
            for block in between(reader.read(path, reader.slots), first - offset, end - offset):
                remaining -= len(block)
                yield featurize(self.features, block, read_labels(path, block, str(reader.label)))
            if remaining:
                raise bad_data(path, None, "it has fewer rows than when the run began")
