"""Configures the process's log on stderr: text for people, or one JSON object per line."""

import logging
import sys
from datetime import UTC, datetime
from typing import Any, Literal

import orjson

from shardwell.transport.http import request_id
from shardwell_server.monitoring.wording import printable

LogFormat = Literal["auto", "json", "text"]


class _JsonFormatter(logging.Formatter):
    def __init__(self, shard: int) -> None:
        super().__init__()
        self._shard = shard

    def format(self, record: logging.LogRecord) -> str:
        return orjson.dumps(self.entry_of(record), default=str).decode()

    def entry_of(self, record: logging.LogRecord) -> dict[str, Any]:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "shard": self._shard,
            "request_id": request_id.get(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return entry


class _TextFormatter(_JsonFormatter):
    """Writes the same entries as a line of text, with the other fields as `name=value`."""

    def format(self, record: logging.LogRecord) -> str:
        entry = self.entry_of(record)
        time, level, shard, message = map(entry.pop, ("time", "level", "shard", "message"))
        traceback = entry.pop("exception", "").splitlines()
        fields = " ".join(f"{name}={value}" for name, value in entry.items() if value is not None)
        line = f"{time:%Y-%m-%d %H:%M:%S}Z {level.upper():<7} shard {shard}: {message}  {fields}"
        return "\n  ".join(map(printable, [line.rstrip(), *traceback]))


def configure(shard: int, level: str, log_format: LogFormat) -> None:
    """Log Shardwell at `level`, and libraries from warnings up: their debug lines hold headers."""
    is_text = log_format == "text" or (log_format == "auto" and sys.stderr.isatty())
    handler = logging.StreamHandler()
    handler.setFormatter((_TextFormatter if is_text else _JsonFormatter)(shard))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("shardwell").setLevel(level.upper())
    logging.captureWarnings(True)
