"""`inspect`: print statistics and histograms of a table's rows."""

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
    stdout_console,
)

_BAR_WIDTH_MAX = 40
_BINS_MAX = 16


def inspect(
    table: Annotated[str, typer.Argument(help="Name of the table.")],
    url: Url = DEFAULT_URL,
    seconds: Annotated[
        float,
        typer.Option(help="Stop scanning after this many seconds, and report on that sample."),
    ] = 2,
    namespace: Namespace = "",
    as_json: Json = False,
) -> None:
    """Show a table's norms, idle periods and most shown keys, and how many pulls find no row."""
    with connect(url) as ps:
        stats = ps.table(table).describe(seconds=seconds)
    if as_json:
        print_json(stats.model_dump(mode="json") | {"missing_share": stats.missing_share})
        return
    stdout_console.print(f"{table}: {stats.rows:,} rows, of which {stats.examined:,} were examined")
    stdout_console.print(f"rows that are not finite: {stats.non_finite:,}")
    if stats.missing_share is not None:
        stdout_console.print(
            f"pulled keys with no row: {stats.missing_share:.1%} of {stats.pulled:,}"
        )
    norms = {f"{norm:.3g}": rows for norm, rows in _merge_bins(stats.norms).items()}
    _print_histogram("row norms (lower bound of each bin)", norms)
    _print_histogram("idle periods", {str(periods): rows for periods, rows in stats.idle})
    _print_histogram("most shown keys", {str(key): shows for key, shows in stats.most_shown})


def _merge_bins(norms: list[tuple[float, int]]) -> Counter[float]:
    """Merge the histogram of row norms into about `_BINS_MAX` bins, keyed by their lower bounds.

    The shards' bins are a quarter wide on a log2 scale, so the new width is a multiple of that.
    Rows with a norm of zero keep a separate bin.
    """
    exponents = [math.log2(norm) for norm, _ in norms if norm]
    span = max(exponents, default=0) - min(exponents, default=0) + 0.25
    width = math.ceil(4 * span / _BINS_MAX) / 4
    merged = Counter[float]()
    for norm, rows in norms:
        lower_bound = norm and 2 ** (math.floor(round(math.log2(norm) / width, 6)) * width)
        merged[lower_bound] += rows
    return merged


def _print_histogram(title: str, bars: Mapping[str, float]) -> None:
    if bars:
        stdout_console.print(f"\n{title}")
        label_width, largest = max(map(len, bars)), max(bars.values()) or 1
        for label, count in bars.items():
            bar = "█" * math.ceil(_BAR_WIDTH_MAX * count / largest)
            stdout_console.print(f"  {label:>{label_width}} {bar} {count:,.10g}")
