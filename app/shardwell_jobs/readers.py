"""The one name that the jobs take from below the client's public API."""

from shardwell.data.files import reading

__all__ = ["reading"]
