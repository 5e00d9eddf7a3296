"""Files of any format, as batches."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from shardwell.data.batch import SLOTS_MAX, Batch, Slot, known_names
from shardwell.data.delimited import Delimited
from shardwell.data.files import Paths, find_files
from shardwell.data.formats import Format, FormatName, Given, format_of
from shardwell.data.layout import Roles
from shardwell.data.parquet import Parquet
from shardwell.data.slot_text import SlotText
from shardwell.protocol.errors import InvalidInputError


class Reader:
    """Files, folders and globs of one format. Iterating streams them in blocks of no fixed size.

    `format` and `slots` are worked out from the files unless they are given; a slot is a `Slot`,
    its fields, or only a name. `ids` names the slot with the line ids, or is true for MultiSlot's.
    The other arguments say what some of the slots are.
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
    ) -> None:
        if format not in (None, *get_args(FormatName)):
            raise InvalidInputError(f"the format must be one of {', '.join(get_args(FormatName))}")
        self.files = find_files(paths)
        lists = (
            [each] if isinstance(each, str) else list(map(str, each))
            for each in (numeric, categorical, ignore)
        )
        roles = Roles(None if label is None else str(label), *lists)  # type: ignore[arg-type]
        given = None if slots is None else _as_given(slots)
        self.format = format or format_of(self.files, roles)
        if self.format == "table":
            self._format: Format = Delimited(self.files, given, ids, roles)
        elif self.format == "parquet":
            self._format = Parquet(self.files, given, ids, roles)
        else:
            self._format = SlotText(self.format, self.files, given, ids, roles)
        self.is_numbered = self.format == "multislot" and given is None
        self.description = self._format.description
        self.slots = self._format.slots
        self.label = self._format.label

    def __iter__(self) -> Iterator[Batch]:
        for path in self.files:
            yield from self.read(path, self.slots)

    def read(self, path: Path, slots: tuple[Slot, ...]) -> Iterator[Batch]:
        # One of its files. Slots that it lacks are empty, and its others are passed over.
        wanted = {slot.name for slot in slots}
        own = tuple(slot for slot in self.slots if slot.name in wanted)
        return (batch.with_slots(slots) for batch in self._format.read(path, own))


def _as_given(given: Sequence[Any]) -> Given:
    if isinstance(given, str | os.PathLike | Mapping) or not 0 < len(given) <= SLOTS_MAX:
        raise InvalidInputError(f"slots must be a list of 1 to {SLOTS_MAX} slots")
    slots = [Slot(**each) if isinstance(each, Mapping) else each for each in given]
    names = [each.name if isinstance(each, Slot) else Slot(str(each)).name for each in slots]
    by_name = {n: s if isinstance(s, Slot) else None for n, s in zip(names, slots, strict=True)}
    known_names(names, by_name)
    return by_name
