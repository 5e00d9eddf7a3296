"""The options that say how data files are read, and `slots`, which shows their effect."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from shardwell_jobs.cli.options import Json, print_json, stdout_console

if TYPE_CHECKING:
    from shardwell.data import Reader, Schema

_FormatName = Literal[
    "table", "parquet", "multislot", "slot:value", "feasign:slot", "libsvm", "libffm"
]
DataPaths = Annotated[
    list[Path] | None,
    typer.Option(help="A file, folder or glob of CSV, Parquet, slot text, libsvm or libffm data."),
]
MoreDataPaths = Annotated[
    list[Path] | None, typer.Argument(metavar="[FILE...]", help="More files, as for --data.")
]
FileFormat = Annotated[
    _FormatName | None, typer.Option(help="The files' format.", show_default="detected")
]
SlotNames = Annotated[
    str | None, typer.Option(help="The slots' names, with commas. For MultiSlot, in file order.")
]
LabelColumn = Annotated[
    str | None, typer.Option(help="The label column.", show_default="label or click")
]
NumericColumns = Annotated[
    list[str] | None, typer.Option(help="Read this column as amounts, not as ids.")
]
CategoricalColumns = Annotated[
    list[str] | None, typer.Option(help="Read this column as ids, not as amounts.")
]
IgnoredColumns = Annotated[list[str] | None, typer.Option(help="Leave this column out.")]
ListColumns = Annotated[
    list[str] | None,
    typer.Option(
        "--list", metavar="COLUMN=SEPARATOR", help="Split this column's cells, as in history=^."
    ),
]


@dataclass(frozen=True)
class ReaderFlags:
    """The values of the options above."""

    format: _FormatName | None = None
    slots: str | None = None
    label: str | None = None
    numeric: Sequence[str] | None = None
    categorical: Sequence[str] | None = None
    ignore: Sequence[str] | None = None
    lists: Sequence[str] | None = None
    id_column: str | None = None

    def open(
        self, files: dict[Path, Path], model: "Schema | None" = None, *, scoring: bool = False
    ) -> "Reader":
        """Return a reader that uses an existing `model`'s schema, or else has yet to infer one."""
        from shardwell.data import Reader

        pairs = [argument.partition("=") for argument in self.lists or ()]
        if not all(column and separator for column, _, separator in pairs):
            raise typer.BadParameter("--list takes a column and its separator, as history=^")
        return Reader(
            files,
            self.format,
            [name.strip() for name in self.slots.split(",")] if self.slots else None,
            ids=self.id_column,
            label=self.label,
            numeric=self.numeric or (),
            categorical=self.categorical or (),
            ignore=self.ignore or (),
            lists={column: separator for column, _, separator in pairs},
            schema=model,
            scoring=scoring,
            infer=False,
        )


def expand_paths(*path_lists: Sequence[Path] | None) -> dict[Path, Path]:
    """Return the files that the given files, folders and globs stand for."""
    from shardwell.data import find_files

    if not (paths := [path for path_list in path_lists for path in path_list or ()]):
        raise typer.BadParameter("give the files with --data")
    return find_files(paths)


def slots(
    data: DataPaths = None,
    more_data: MoreDataPaths = None,
    format: FileFormat = None,
    slots: SlotNames = None,
    label: LabelColumn = None,
    numeric: NumericColumns = None,
    categorical: CategoricalColumns = None,
    ignore: IgnoredColumns = None,
    lists: ListColumns = None,
    as_json: Json = False,
) -> None:
    """Show each slot's name, type and an example, as `train` would read the files."""
    from shardwell_jobs.training import schema_report

    flags = ReaderFlags(format, slots, label, numeric, categorical, ignore, lists)
    reader = flags.open(expand_paths(data, more_data))
    reader.infer()
    if as_json:
        print_json(schema_report.as_json(reader.schema))
    else:
        stdout_console.print(schema_report.as_text(reader.schema))
