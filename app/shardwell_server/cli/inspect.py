"""`inspect`: what a table's rows are like."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Annotated

import typer

from shardwell_server.cli.common import (
    DEFAULT_URL,
    Json,
    Namespace,
    Url,
    connect,
    print_json,
    results,
)

_BAR_MAX = 40
_BINS_MAX = 16


def inspect(
    table: Annotated[str, typer.Argument(help="The table's name.")],
    url: Url = DEFAULT_URL,
    seconds: Annotated[float, typer.Option(help="After which a sample must do.")] = 2,
    namespace: Namespace = "",
    as_json: Json = False,
) -> None:
    """Show a table's norms, idle periods and most shown keys, and how many pulls find no row."""
    with connect(url) as ps:
        found = ps.table(table).describe(seconds=seconds)
    if as_json:
        print_json(found.model_dump(mode="json") | {"missing_share": found.missing_share})
        return
    results.print(f"{table}: {found.rows:,} rows, of which {found.examined:,} were examined")
    results.print(f"rows that are not finite: {found.non_finite:,}")
    if found.missing_share is not None:
        results.print(f"pulled keys with no row: {found.missing_share:.1%} of {found.pulled:,}")
    _draw("row norms, from", {f"{norm:.3g}": rows for norm, rows in _coarser(found.norms).items()})
    _draw("idle periods", {str(periods): rows for periods, rows in found.idle})
    _draw("most shown keys", {str(key): shows for key, shows in found.most_shown})


def _coarser(norms: list[tuple[float, int]]) -> Counter[float]:
    doublings = [math.log2(norm) for norm, _ in norms if norm]
    width = (
        math.ceil(4 * (max(doublings) - min(doublings) + 0.25) / _BINS_MAX) / 4 if doublings else 1
    )
    merged = Counter[float]()
    for norm, rows in norms:
        merged[norm and 2 ** (math.floor(round(math.log2(norm) / width, 6)) * width)] += rows
    return merged


def _draw(title: str, bars: Mapping[str, float]) -> None:
    if bars:
        results.print(f"\n{title}")
        label_width, most = max(map(len, bars)), max(bars.values()) or 1
        for label, count in bars.items():
            bar = "█" * math.ceil(_BAR_MAX * count / most)
            results.print(f"  {label:>{label_width}} {bar} {count:,.10g}")
