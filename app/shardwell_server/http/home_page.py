"""`/`: the cluster's shards, tables, rates, checkpoints and channels, as `status` shows them.

The page has no script, loads nothing, and reloads itself every few seconds.
"""

import asyncio
import math
import time
from collections.abc import Sequence
from html import escape

from fastapi import FastAPI, Response

from shardwell.transport.cluster import Cluster
from shardwell_server.monitoring import views
from shardwell_server.monitoring.report import Report, build_report, with_rates
from shardwell_server.monitoring.survey import StoreListing, Surveyor

_RELOAD_S = 5
_PAGE_LIFE_S = 1  # many viewers then cost the shards no more than one
_RATE_PERIOD_MAX_S = 60  # after a longer pause, a rate would not be a current one
_CHECKPOINTS_SHOWN = 20
_HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "cache-control": "no-store",
}
# The links are relative, so that the page also works under a proxy's path prefix.
_TOP = f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="refresh" content="{_RELOAD_S}">
<title>Shardwell</title>
<link rel="icon" href="data:,">
<style>
:root {{ color-scheme: light dark; font: 15px system-ui, sans-serif; margin: 1em 2em }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums }}
th, td {{ padding: .25em 1.5em .25em 0; text-align: left; border-bottom: 1px solid #8884 }}
.problem, .warning {{ padding: .5em; border-left: 4px solid #d33; background: #d332 }}
.warning {{ border-color: #d90; background: #d902 }}
</style>
<h1>Shardwell</h1>
<p><a href="docs">HTTP routes</a> · <a href="metrics">Metrics</a></p>
"""


class _HomePage:
    def __init__(self, cluster: Cluster) -> None:
        self._surveyor = Surveyor(cluster)
        self._lock = asyncio.Lock()
        self._report: Report | None = None
        self._html = ""
        self._rendered_at = -math.inf

    async def show(self) -> Response:
        async with self._lock:
            if time.monotonic() > self._rendered_at + _PAGE_LIFE_S:
                survey = await self._surveyor.survey()
                report, previous = build_report(survey, {}), self._report
                if previous and 0 < report["time"] - previous["time"] < _RATE_PERIOD_MAX_S:
                    report = with_rates(report, previous)
                self._report, self._html = report, _render(report, survey.store)
                self._rendered_at = time.monotonic()
        return Response(self._html, headers=_HEADERS, media_type="text/html")


def add_home_page(app: FastAPI, cluster: Cluster) -> None:
    app.get("/", include_in_schema=False)(_HomePage(cluster).show)


def _render(report: Report, store: StoreListing) -> str:
    newest_first = store.checkpoints.checkpoints[::-1][:_CHECKPOINTS_SHOWN]
    parts = [
        *(
            f'<p class="{kind}">{escape(text)}</p>'
            for kind in ("problem", "warning")
            for text in report[f"{kind}s"]
        ),
        "<table>",
        *(
            f"<tr><th>{escape(subject)}</th><td>{escape(text)}</td></tr>"
            for subject, text in views.essentials(report).items()
        ),
        "</table>",
        _section("Shards", views.shard_rows(report)),
        _section("Rows on disk", views.disk_rows(report)),
        _section("Tables", views.table_rows(report)),
        _section("Latest checkpoints", views.checkpoint_rows(newest_first, store.channels)),
        _section("Channels", views.channel_rows(store.channels)),
    ]
    return _TOP + "\n".join(parts)


def _section(title: str, rows: Sequence[views.Row]) -> str:
    if not rows:
        return ""
    columns = views.columns_of(rows)
    lines = ["".join(f"<th>{escape(column)}</th>" for column in columns)]
    lines += ["".join(f"<td>{escape(row.get(name, ''))}</td>" for name in columns) for row in rows]
    return f"<h2>{title}</h2>\n<table>\n{''.join(f'<tr>{line}</tr>' for line in lines)}\n</table>"
