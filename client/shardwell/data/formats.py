"""What the readers of all formats have in common."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from shardwell.data.batch import Batch
from shardwell.data.column_stats import ColumnStats, Occurrence
from shardwell.data.discovery import Files, partitions
from shardwell.data.files import bad_data
from shardwell.data.schema import ASKED, Column, FormatName, Roles, Schema, folded, rating_name
from shardwell.protocol.errors import InvalidInputError

_CONFLICT = "the model reads {} in another way, which only a new model can change"
_IN_GIVEN_PATHS = "it is a partition in the given paths, not below them (--categorical keeps it)"


@dataclass
class ReadNotes:
    """What the files that were read so far had, and the batches do not show."""

    unknown_columns: set[str] = field(default_factory=set)  # which the schema lacks
    empty_rows: int = 0  # which gave no instance
    footers: list[str] = field(default_factory=list)  # last rows that look like footers


class Format(ABC):
    """Files of one format. Their `schema` is a model's, or else is set by `infer_schema`."""

    schema: Schema

    def __init__(
        self, form: FormatName, files: Files, roles: Roles, model: Schema | None, is_scoring: bool
    ) -> None:
        if model is not None:
            self.schema, ignored = _adapted(model, roles, is_scoring)
            roles = roles._replace(ignore=[*roles.ignore, *ignored])
        self.format, self.files = form, list(files)
        self.id_name, self.notes = roles.line_id, ReadNotes()
        self._roots, self._roles, self._folded_roles = files, roles, roles.renamed(folded)
        self._has_model, self._is_scoring = model is not None, is_scoring
        # Gives the form in which the names of a file's columns are matched with the schema's.
        self._key = rating_name if model is not None and model.has_ratings else folded
        self._open()

    @abstractmethod
    def _open(self) -> None:
        """Raise if the user's roles do not suit the format, and look at the first file."""

    @abstractmethod
    def collect_stats(self, numbers: Iterable[int], stats: ColumnStats) -> Iterator[None]:
        """Add the statistics of the files with these numbers. Yield after each block."""

    @abstractmethod
    def infer_schema(self, stats: ColumnStats) -> None:
        """Decide on the schema, from the stats of all files."""

    @abstractmethod
    def read(self, path: Path, columns: Sequence[Column]) -> Iterator[Batch]:
        """Stream these columns of one file. Each instance's origin is its line."""

    def _partitions(self, path: Path) -> dict[str, str | None]:
        """Return a file's partition columns. Known ones may be above the path that was given."""
        columns = partitions(path.absolute().parent).items()
        return {n: v for n, v in columns if self._has_model or folded(n) in self._known_partitions}

    @cached_property
    def _known_partitions(self) -> set[str]:
        """The names that are below any of the given paths, or that the user gave a role."""
        folders = {path.parent.relative_to(root) for path, root in self._roots.items()}
        names = {folded(name) for folder in folders for name in partitions(folder)}
        roles = self._folded_roles
        return {*names, *roles.typed, *roles.ignore, *filter(None, [roles.label])}

    def report_unused_partitions(self) -> None:
        """List as left out the partitions in which the given paths differ, as a shell's `*` do."""
        if self._roles.slots:
            return
        used = [*(column.slot.name for column in self.schema.columns), *self.schema.left_out]
        keys = set(map(self._key, used))
        values = {pair for root in {*self._roots.values()} for pair in partitions(root).items()}
        counts = Counter(name for name, _ in values if self._key(name) not in keys)
        unused = {name: _IN_GIVEN_PATHS for name in sorted(counts) if counts[name] > 1}
        self.schema = self.schema.with_changes({"left_out": {**self.schema.left_out, **unused}})

    @cached_property
    def _partition_counts(self) -> Counter[str]:
        """For each partition column, how many of the files have it."""
        return Counter(name for path in self.files for name in self._partitions(path))

    def _note_unknown_columns(self, path: Path, own_names: Iterable[str]) -> None:
        names = [*own_names, *partitions(path.parent.relative_to(self._roots[path]))]
        known = [*(column.slot.name for column in self.schema.columns), *self.schema.left_out]
        known += [*self._roles.ignore, self._roles.label or "", self.id_name or ""]
        keys = set(map(self._key, known))
        self.notes.unknown_columns.update(name for name in names if self._key(name) not in keys)

    def _spellings(self, names: Iterable[str]) -> dict[str, str]:
        """Return columns by the names under which `_find` knows them."""
        exact = {name: name for name in names}
        return {self._key(name): name for name in reversed(exact)} | exact

    def _find(self, spellings: Mapping[str, str], name: str | None) -> str | None:
        return (name and spellings.get(name, spellings.get(self._key(name)))) or None

    def _resolved_roles(self, names: Sequence[str]) -> Roles:
        """Return the user's roles, with these columns' spelling. Raise if one names no column."""
        roles, spellings = self._roles, self._spellings(self._roles.slots or names)
        unknown = [n for n in (*(roles.slots or ()), roles.line_id) if n and n not in names]
        named = filter(None, [*sorted(roles.typed), *roles.ignore, roles.label])
        if unknown := unknown or [name for name in named if not self._find(spellings, name)]:
            cause = f"it has no column {unknown[0]!r}, only {', '.join(names[:50])}"
            raise bad_data(self.files[0], None, cause)
        return roles.renamed(lambda name: self._find(spellings, name) or name)

    def _match_columns(
        self, path: Path, columns: Sequence[Column], spellings: Mapping[str, str]
    ) -> tuple[list[tuple[Column, str | None]], str | None]:
        """Return each column with the file's name for it, if any, and the file's line id column."""
        sources, roles = [], self._roles
        ignored = set(map(self._key, roles.ignore if self._has_model else ()))
        ignored -= set() if self._is_scoring else {self._key(self.schema.label or "")}
        for column in columns:
            name, is_optional = column.slot.name, column.is_optional
            cause = f"it has no column {name!r}, which the model has (--ignore takes it as empty)"
            if name == self.schema.label:
                name, is_optional = roles.label or name, is_optional or self._is_scoring
                is_optional &= not (self._has_model and roles.label)
                cause = f"it has no label column {name!r}"
            if self._key(column.slot.name) in ignored:
                name, is_optional = "", True
            if not (source := self._find(spellings, name)) and not is_optional:
                raise bad_data(path, None, cause)
            sources.append((column, source))
        if not (id_source := self._find(spellings, self.id_name)) and self.id_name:
            raise bad_data(path, None, f"it has no column {self.id_name!r}")
        return sources, id_source

    def _where(self, seen: Occurrence) -> str:
        return f"{self.files[seen.file]}, line {seen.line}"

    def _mixed(self, name: str, amount: Occurrence, word: Occurrence) -> InvalidInputError:
        """Return the error for a column of numbers and words, at a line of the rarer kind."""
        odd, usual = (amount, word) if amount.times < word.times else (word, amount)
        cause = (
            f"{name} is {odd.value!r}, among {'words' if usual is word else 'amounts'} such as "
            f"{usual.value!r} ({self._where(usual)}). Correct that, or take all as ids with"
        )
        return bad_data(self.files[odd.file], odd.line, f"{cause} --categorical {name}")

    def _rounded(self, name: str, seen: Occurrence) -> str:
        return (
            f"{self._where(seen)}: {name} is {seen.value}, which was rounded if it is an id. "
            f"Write such ids as integers or text, or give --numeric {name} if they are amounts"
        )


def _adapted(model: Schema, roles: Roles, is_scoring: bool) -> tuple[Schema, list[str]]:
    """Return the schema for files that are read as a model's were, and its ignored columns.

    Those are read as empty. For training, the schema also takes the label's new name, and records
    what is ignored, so that later scores will match.
    """
    label, roles = roles.label, roles.renamed(folded)
    columns = {folded(column.slot.name): column for column in model.columns}
    for name in roles.typed:
        if (column := columns.get(name)) is None:
            raise InvalidInputError(f"the model has no column {name!r}")
        others = roles.categorical if column.slot.type == "float" else roles.numeric
        if name in others or roles.lists.get(name) not in (None, column.separator):
            raise InvalidInputError(_CONFLICT.format(name))
    features = [c.slot.name for c in model.columns if c.slot.name != model.label]
    ignored = [name for name in features if folded(name) in roles.ignore]
    ignored += [name for name in features if is_scoring and name in model.left_out]
    if label and not is_scoring and roles.label != folded(model.label or ""):
        if roles.label in columns:
            raise InvalidInputError(_CONFLICT.format(label))
        old = next(column for column in model.columns if column.slot.name == model.label)
        new = old.with_changes({"slot": old.slot.with_changes({"name": label})})
        renamed = [new if column is old else column for column in model.columns]
        order = [label if n == model.label and label not in model.order else n for n in model.order]
        model = model.with_changes({"label": label, "columns": renamed, "order": order})
    used = {folded(column.slot.name) for column in model.columns}
    left_out = {name: why for name, why in model.left_out.items() if folded(name) not in used}
    return model.with_changes({"left_out": left_out | dict.fromkeys(ignored, ASKED)}), ignored
