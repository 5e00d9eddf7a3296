"""Configures the process's log: one JSON object per line, on stderr."""

import logging
from datetime import UTC, datetime

import orjson

from shardwell.transport.http import request_id


class _JsonFormatter(logging.Formatter):
    def __init__(self, shard: int) -> None:
        super().__init__()
        self._shard = shard

    def format(self, record: logging.LogRecord) -> str:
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
        return orjson.dumps(entry, default=str).decode()


def configure(shard: int, level: str) -> None:
    """Log Shardwell at `level`, and libraries from warnings up: their debug lines hold headers."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(shard))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("shardwell").setLevel(level.upper())
    logging.captureWarnings(True)
