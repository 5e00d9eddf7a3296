"""The options that say how users' files are read, and `slots`, which shows what comes of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from shardwell_server.cli.common import Json, print_json, results

if TYPE_CHECKING:
    from shardwell.data.formats import Files, Format
    from shardwell.data.schema import Schema

_Form = Literal["table", "parquet", "multislot", "slot:value", "feasign:slot", "libsvm", "libffm"]
Data = Annotated[
    list[Path] | None,
    typer.Option(help="A file, folder or glob: a table, Parquet, slot text, libsvm or libffm."),
]
MoreData = Annotated[
    list[Path] | None, typer.Argument(metavar="[FILE...]", help="More files after --data.")
]
Form = Annotated[_Form | None, typer.Option(help="Of the data.", show_default="by its content")]
Slots = Annotated[
    str | None, typer.Option(help="The slots' names, with commas; for MultiSlot, in order.")
]
Label = Annotated[str | None, typer.Option(help="The label column.", show_default="label or click")]
Numeric = Annotated[list[str] | None, typer.Option(help="A column that holds amounts, not ids.")]
Categorical = Annotated[
    list[str] | None, typer.Option(help="A column that holds ids, though they look like amounts.")
]
Ignore = Annotated[list[str] | None, typer.Option(help="A column to leave out.")]
Lists = Annotated[
    list[str] | None,
    typer.Option("--list", metavar="COLUMN=SEPARATOR", help="A column of lists, as history=^."),
]


@dataclass(frozen=True)
class Flags:
    format: _Form | None = None
    slots: str | None = None
    label: str | None = None
    numeric: Sequence[str] | None = None
    categorical: Sequence[str] | None = None
    ignore: Sequence[str] | None = None
    lists: Sequence[str] | None = None
    ids: str | None = None

    def open(self, files: "Files", model: "Schema | None" = None) -> "Format":
        from shardwell.data.reader import as_roles, open_format

        pairs = [each.partition("=") for each in self.lists or ()]
        if not all(name and separator for name, _, separator in pairs):
            raise typer.BadParameter("--list takes a column and its separator, as history=^")
        lists = {name: separator for name, _, separator in pairs}
        typed = self.numeric or (), self.categorical or (), self.ignore or ()
        names = [each.strip() for each in self.slots.split(",")] if self.slots else None
        roles = as_roles(self.label, *typed, lists)
        return open_format(files, self.format, names, self.ids, roles, model)


def files_in(*given: Sequence[Path] | None) -> "Files":
    from shardwell.data.files import find_files

    if not (paths := [path for each in given for path in each or ()]):
        raise typer.BadParameter("give the files with --data")
    return find_files(paths)


def slots(
    data: Data = None,
    more_data: MoreData = None,
    format: Form = None,
    slots: Slots = None,
    label: Label = None,
    numeric: Numeric = None,
    categorical: Categorical = None,
    ignore: Ignore = None,
    lists: Lists = None,
    as_json: Json = False,
) -> None:
    """Show each slot's name, type and an example, as `train` would read the files."""
    from shardwell_server.training import describing

    flags = Flags(format, slots, label, numeric, categorical, ignore, lists)
    log = flags.open(files_in(data, more_data))
    log.settle_alone()
    if as_json:
        print_json(describing.as_json(log.schema))
    else:
        results.print(describing.as_text(log.schema))
