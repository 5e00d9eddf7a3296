"""What the readers of all formats have in common."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from shardwell.data.batch import Batch, Slot
from shardwell.data.column_stats import ColumnStats, Occurrence
from shardwell.data.discovery import Files, partitions
from shardwell.data.files import bad_data
from shardwell.data.schema import ASKED, LABELS, Column, FormatName, Roles, Schema, folded
from shardwell.protocol.errors import InvalidInputError

Given = Mapping[str, Slot | None]  # the user's slots; None leaves the type to the files


class Format(ABC):
    """Files of one format. Call `infer_schema` or `use_model_schema` before reading them."""

    schema: Schema

    def __init__(
        self,
        form: FormatName,
        files: Files,
        given: Given | None,
        ids: bool | str | None,
        roles: Roles,
    ) -> None:
        self.format, self.files = form, list(files)
        self.id_name = ids if isinstance(ids, str) and ids else None
        self.columns_seen: set[str] = set()  # in the files that were read
        self.empty_rows = 0  # in those files, which gave no instance
        self.footers: list[str] = []  # last rows that look like footers
        self._roots, self._given, self._ids, self._roles = files, given, ids, roles
        self._has_model = self._is_scoring = False
        self._check_options()

    @property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(column.slot for column in self.schema.columns)

    @property
    def label(self) -> str | None:
        return self.schema.label

    def _check_options(self) -> None:  # noqa: B027
        """Raise if the user's options do not suit the format."""

    @abstractmethod
    def collect_stats(self, numbers: Sequence[int], stats: ColumnStats) -> Iterator[None]:
        """Add the statistics of the files with these numbers. Yield after each block."""

    @abstractmethod
    def infer_schema(self, stats: ColumnStats) -> None:
        """Decide on the schema, from the stats of all files."""

    @abstractmethod
    def read(self, path: Path, slots: tuple[Slot, ...]) -> Iterator[Batch]:
        """Stream these slots of one file. Each instance's origin is its line."""

    def scan_and_infer(self) -> None:
        for _ in self.collect_stats(range(len(self.files)), stats := ColumnStats()):
            pass
        self.infer_schema(stats)

    def use_model_schema(self, model: Schema, *, is_scoring: bool = False) -> None:
        """Read the files as a model's were. An ignored column of the model's is then empty.

        To score them they need no labels, and line ids are kept as they are written. To train on,
        the schema takes in the label's new name and what is ignored, so that scores will match.
        """
        roles, columns = self._roles.lowered(), {c.slot.name.lower(): c for c in model.columns}
        for name in roles.typed:
            if (column := columns.get(name)) is None:
                raise InvalidInputError(f"the model has no column {name!r}")
            wanted = {"float": roles.categorical, "uint64": roles.numeric}[column.slot.type]
            if name in wanted or roles.lists.get(name) not in (None, column.separator):
                raise _conflicts_with_model(name)
        model = model if is_scoring else _relabelled(model, self._roles.label)
        names = [each.slot.name for each in model.columns if each.slot.name != model.label]
        empty = [
            n for n in names if folded(n) in roles.ignore or (is_scoring and n in model.left_out)
        ]
        used = {folded(each.slot.name) for each in model.columns}
        left_out = {name: why for name, why in model.left_out.items() if folded(name) not in used}
        self.schema = model.with_changes({"left_out": left_out | dict.fromkeys(empty, ASKED)})
        self._roles = self._roles._replace(ignore=[*self._roles.ignore, *empty])
        self._has_model, self._is_scoring = True, is_scoring

    def unknown_columns(self) -> list[str]:
        """Return the columns that were read past, because the model's schema lacks them."""
        names = [*(slot.name for slot in self.slots), *self.schema.left_out, *self._roles.ignore]
        key = self.schema.match_key
        known = {key(name or "") for name in (*names, self._roles.label, self.id_name)}
        return sorted(name for name in self.columns_seen if key(name) not in known)

    def _require_columns(self, wanted: Iterable[str | None], names: list[str]) -> None:
        if unknown := [name for name in wanted if name is not None and name not in names]:
            cause = f"it has no column {unknown[0]!r}, only {', '.join(names)}"
            raise bad_data(self.files[0], None, cause)

    def _partitions(self, path: Path) -> dict[str, str | None]:
        """Return a file's partition columns. A model's may be above the folder that was given."""
        given = partitions(path.parent.relative_to(self._roots[path]))
        self.columns_seen.update(given)
        return partitions(path.absolute().parent) if self._has_model else given

    @cached_property
    def _partition_counts(self) -> Counter[str]:
        """For each partition column, how many of the files have it."""
        return Counter(name for path in self.files for name in self._partitions(path))

    def _columns(self, slots: Sequence[Slot]) -> list[Column]:
        by_name = {column.slot.name: column for column in self.schema.columns}
        return [by_name[slot.name] for slot in slots]

    def _lacks(self, path: Path, name: str) -> InvalidInputError:
        cause = f"it has no column {name!r}, which the model has (--ignore takes it as empty)"
        return bad_data(path, None, cause)

    def _where(self, seen: Occurrence) -> str:
        return f"{self.files[seen.file]}, line {seen.line}"

    def _mixed(self, name: str, amount: Occurrence, word: Occurrence) -> InvalidInputError:
        """Return the error for a column of numbers and words, at a line of the rarer kind."""
        odd, usual, kind = (
            (amount, word, "words") if amount.times < word.times else (word, amount, "amounts")
        )
        return bad_data(
            self.files[odd.file],
            odd.line,
            f"{name} is {odd.value!r}, among {kind} such as {usual.value!r} "
            f"({self._where(usual)}). Correct that, or take all as ids with --categorical {name}",
        )

    def _rounded(self, name: str, seen: Occurrence) -> str:
        return (
            f"{self._where(seen)}: {name} is {seen.value}, which was rounded if it is an id. "
            f"Write such ids as integers or text, or give --numeric {name} if they are amounts"
        )

    def _with_roles(
        self, found: Sequence[Slot], roles: Roles
    ) -> tuple[str | None, list[Slot], dict[str, str]]:
        """Apply the user's roles. Return the label, the slots, and the ignored columns."""
        by_name = {slot.name.lower(): slot.name for slot in found} | {s.name: s.name for s in found}

        def named(names: Sequence[str]) -> list[str]:
            for name in names:
                if name not in by_name and folded(name) not in by_name:
                    held = ", ".join(slot.name for slot in found[:30])
                    raise bad_data(self.files[0], None, f"it has no slot {name!r}, only {held}")
            return [by_name.get(name) or by_name[folded(name)] for name in names]

        labels = named([roles.label] if roles.label else [n for n in LABELS if n in by_name])
        changes: dict[str, dict[str, object]] = {name: {"dense": True} for name in labels}
        as_ids = named([*roles.lists, *roles.categorical])
        changes |= {name: {"type": "uint64", "dense": False} for name in as_ids}
        changes |= {name: {"type": "float", "dense": True} for name in named(roles.numeric)}
        skipped = [s.name for s in found if s.type == "text" and s.name not in changes]
        unused = dict.fromkeys([*skipped, *named(roles.ignore)], ASKED)
        slots = [s.with_changes(changes.get(s.name, {})) for s in found if s.name not in unused]
        return labels[0] if len(labels) == 1 else None, slots, unused


def _conflicts_with_model(name: str) -> InvalidInputError:
    cause = f"the model reads {name} in another way, which only a new model can change"
    return InvalidInputError(cause)


def _relabelled(model: Schema, label: str | None) -> Schema:
    if label is None or folded(label) == folded(model.label or ""):
        return model
    if folded(label) in {folded(each.slot.name) for each in model.columns}:
        raise _conflicts_with_model(label)
    columns = [
        each.with_changes({"slot": each.slot.with_changes({"name": label})})
        if each.slot.name == model.label
        else each
        for each in model.columns
    ]
    is_new = label not in model.order
    order = [label if is_new and name == model.label else name for name in model.order]
    return model.with_changes({"label": label, "columns": columns, "order": order})


def as_given(found: Sequence[Slot], given: Given | None) -> list[Slot]:
    by_name = {slot.name: slot for slot in found}
    return list(found) if given is None else [slot or by_name[name] for name, slot in given.items()]
