"""Files of any format, as batches."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from shardwell.data.batch import SLOTS_MAX, Batch, Slot, as_names, known_names
from shardwell.data.column_stats import ColumnStats
from shardwell.data.delimited import Delimited
from shardwell.data.detection import format_of
from shardwell.data.discovery import Files, Paths, find_files
from shardwell.data.files import size_of
from shardwell.data.formats import Format
from shardwell.data.parquet import Parquet
from shardwell.data.schema import ASKED, FormatName, Roles, Schema
from shardwell.data.slot_text import SlotText
from shardwell.protocol.errors import InvalidInputError

_FORMATS: dict[str, type[Format]] = {"table": Delimited, "parquet": Parquet}


class Reader:
    """Files, folders and globs of one format. Iterating streams them in blocks of no fixed size.

    `format` and `slots` are worked out from the files unless they are given; a slot is a `Slot`,
    its fields, or only a name. `ids` names the slot with the line ids, or is true for MultiSlot's.
    `label` to `lists` say what some of the slots are; `lists` gives the separator of each
    column that has several values in a cell. `left_out` has the other columns, with the reasons.

    Given another reader's `schema`, the files are read as that one's were. For `scoring` they need
    no label, and a column `id` gives the line ids. With `infer=False`, call `infer` yourself,
    or `scan` and `infer_schema`, as trainers do to divide that work.
    """

    def __init__(
        self,
        paths: Paths | Files,
        format: FormatName | None = None,
        slots: Sequence[Slot | Mapping[str, Any] | str] | None = None,
        *,
        ids: bool | str | None = None,
        label: str | None = None,
        numeric: Sequence[str] = (),
        categorical: Sequence[str] = (),
        ignore: Sequence[str] = (),
        lists: Mapping[str, str] | None = None,
        schema: Schema | None = None,
        scoring: bool = False,
        infer: bool = True,
    ) -> None:
        if format not in (None, *get_args(FormatName)):
            raise InvalidInputError(f"the format must be one of {', '.join(get_args(FormatName))}")
        numeric, categorical, ignore = map(as_names, (numeric, categorical, ignore))
        if both := set(numeric) & set(categorical):
            raise InvalidInputError(f"{min(both)} cannot be both numeric and categorical")
        label, given = None if label is None else str(label), _slots_by_name(slots)
        roles = Roles(label, numeric, categorical, ignore, _separators(lists or {}), ids, given)
        files = paths if isinstance(paths, dict) else find_files(paths)
        self.format = format = format or format_of(files, roles, schema)
        self._format = _FORMATS.get(format, SlotText)(format, files, roles, schema, scoring)
        self.files, self.id_name, self.notes = list(files), self._format.id_name, self._format.notes
        self.is_numbered = format == "multislot" and slots is None
        self.stats = ColumnStats()
        if schema is not None:
            self._take_schema()
        elif infer:
            self.infer()
            unasked = [(name, why) for name, why in self.left_out.items() if why != ASKED]
            for note in (*(f"{n!r} is left out: {why}" for n, why in unasked), *self.schema.doubts):
                logging.getLogger("shardwell").warning("%s", note)

    def __iter__(self) -> Iterator[Batch]:
        for path in self.files:
            yield from self.read(path, self.slots)

    def read(self, path: Path, slots: tuple[Slot, ...]) -> Iterator[Batch]:
        """Stream these slots of one of its `files`. Those that the reader lacks are empty."""
        wanted = {slot.name for slot in slots}
        columns = [column for column in self.schema.columns if column.slot.name in wanted]
        return (batch.with_slots(slots) for batch in self._format.read(path, columns))

    def infer(self) -> None:
        """Scan all its `files`, and set `schema` and `slots`. It logs no warning."""
        for _ in self.scan(range(len(self.files))):
            pass
        self.infer_schema()

    def scan(self, file_numbers: Iterable[int]) -> Iterator[None]:
        """Add some of its `files` to `stats`, a block at each step."""
        return self._format.collect_stats(file_numbers, self.stats)

    def infer_schema(self, *other_stats: Mapping[str, Any]) -> None:
        """Set `schema` and `slots`, from `stats` and other readers', which may come as JSON."""
        for stats in other_stats:
            self.stats.merge(stats)
        self._format.infer_schema(self.stats)
        self._format.report_unused_partitions()
        self._take_schema()

    @property
    def sizes(self) -> list[int]:
        return list(map(size_of, self.files))

    def _take_schema(self) -> None:
        self.schema = schema = self._format.schema
        self.slots = tuple(column.slot for column in schema.columns)
        self.label, self.left_out = schema.label, schema.left_out


def _separators(lists: object) -> dict[str, str]:
    if not isinstance(lists, Mapping) or not all(isinstance(s, str) and s for s in lists.values()):
        raise InvalidInputError('lists must give each column a separator, as {"history": "^"}')
    return {str(name): separator for name, separator in lists.items()}


def _slots_by_name(given: Sequence[Any] | None) -> dict[str, Slot | None] | None:
    if given is None:
        return None
    if isinstance(given, str | os.PathLike | Mapping) or not 0 < len(given) <= SLOTS_MAX:
        raise InvalidInputError(f"slots must be a list of 1 to {SLOTS_MAX} slots")
    slots = [Slot(**each) if isinstance(each, Mapping) else each for each in given]
    names = [each.name if isinstance(each, Slot) else Slot(str(each)).name for each in slots]
    by_name = {n: s if isinstance(s, Slot) else None for n, s in zip(names, slots, strict=True)}
    known_names(names, by_name)
    return by_name
