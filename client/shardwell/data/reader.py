"""Files of any format, as batches."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from shardwell.data.batch import SLOTS_MAX, Batch, Slot, known_names
from shardwell.data.delimited import Delimited
from shardwell.data.detection import format_of
from shardwell.data.discovery import Files, Paths, find_files
from shardwell.data.files import is_parquet
from shardwell.data.formats import Format, Given
from shardwell.data.parquet import Parquet
from shardwell.data.schema import ASKED, FormatName, Roles, Schema
from shardwell.data.slot_text import SlotText
from shardwell.protocol.errors import InvalidInputError

_FORMATS: dict[str, type[Format]] = {"table": Delimited, "parquet": Parquet}


class Reader:
    """Files, folders and globs of one format. Iterating streams them in blocks of no fixed size.

    `format` and `slots` are worked out from the files unless they are given; a slot is a `Slot`,
    its fields, or only a name. `ids` names the slot with the line ids, or is true for MultiSlot's.
    The other arguments say what some of the slots are; `lists` gives the separator of each
    column that has several values in a cell. `left_out` has the other columns, with the reasons.
    """

    def __init__(
        self,
        paths: Paths,
        format: FormatName | None = None,
        slots: Sequence[Slot | Mapping[str, Any] | str] | None = None,
        *,
        ids: bool | str | None = None,
        label: str | None = None,
        numeric: Sequence[str] = (),
        categorical: Sequence[str] = (),
        ignore: Sequence[str] = (),
        lists: Mapping[str, str] | None = None,
    ) -> None:
        files, roles = find_files(paths), as_roles(label, numeric, categorical, ignore, lists)
        self._format = open_format(files, format, slots, ids, roles)
        self._format.scan_and_infer()
        schema = self._format.schema
        self.files, self.format, self.description = list(files), schema.format, schema.description
        self.slots, self.label, self.left_out = self._format.slots, schema.label, schema.left_out
        self.is_numbered = self.format == "multislot" and slots is None
        unasked = {name: why for name, why in schema.left_out.items() if why != ASKED}
        for note in (*(f"{n!r} is left out: {why}" for n, why in unasked.items()), *schema.doubts):
            logging.getLogger("shardwell").warning("%s", note)

    def __iter__(self) -> Iterator[Batch]:
        for path in self.files:
            yield from self.read(path, self.slots)

    def read(self, path: Path, slots: tuple[Slot, ...]) -> Iterator[Batch]:
        # One of its files. Slots that it lacks are empty, and its others are passed over.
        wanted = {slot.name for slot in slots}
        own = tuple(slot for slot in self.slots if slot.name in wanted)
        return (batch.with_slots(slots) for batch in self._format.read(path, own))


def open_format(
    files: Files,
    form: FormatName | None,
    slots: Sequence[Any] | None,
    ids: bool | str | None,
    roles: Roles,
    model: Schema | None = None,
) -> Format:
    """Open files without scanning them. A `model` tells what kind of text to expect."""
    if form not in (None, *get_args(FormatName)):
        raise InvalidInputError(f"the format must be one of {', '.join(get_args(FormatName))}")
    given = None if slots is None else _as_given(slots)
    if form is None and model is not None:
        as_text = "table" if model.format == "parquet" else model.format
        form = "parquet" if is_parquet(next(iter(files))) else as_text
    form = form or format_of(files, roles)
    return _FORMATS.get(form, SlotText)(form, files, given, ids, roles)


def as_roles(
    label: str | None,
    numeric: Sequence[str],
    categorical: Sequence[str],
    ignore: Sequence[str],
    lists: Mapping[str, str] | None,
) -> Roles:
    if not isinstance(lists := lists or {}, Mapping) or not all(
        isinstance(each, str) and each for each in lists.values()
    ):
        raise InvalidInputError('lists must give each column a separator, as {"history": "^"}')
    amounts, ids, unused = (
        [each] if isinstance(each, str) else list(map(str, each))
        for each in (numeric, categorical, ignore)
    )
    if both := set(amounts) & set(ids):
        raise InvalidInputError(f"{min(both)} cannot be both numeric and categorical")
    separators = {str(name): separator for name, separator in lists.items()}
    return Roles(None if label is None else str(label), amounts, ids, unused, separators)


def _as_given(given: Sequence[Any]) -> Given:
    if isinstance(given, str | os.PathLike | Mapping) or not 0 < len(given) <= SLOTS_MAX:
        raise InvalidInputError(f"slots must be a list of 1 to {SLOTS_MAX} slots")
    slots = [Slot(**each) if isinstance(each, Mapping) else each for each in given]
    names = [each.name if isinstance(each, Slot) else Slot(str(each)).name for each in slots]
    by_name = {n: s if isinstance(s, Slot) else None for n, s in zip(names, slots, strict=True)}
    known_names(names, by_name)
    return by_name
