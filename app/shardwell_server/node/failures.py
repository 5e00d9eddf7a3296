"""Counts the failures of a shard's background work, for its metrics."""

from collections import Counter


class FailureCounts(Counter[str]):
    """The failures by error code. The metrics remove the counts as they export them."""

    failed_saves = 0  # of scheduled saves, since the process started

    def record(self, code: str) -> None:
        self[code] += 1

    def record_failed_save(self, code: str) -> None:
        self.failed_saves += 1
        self.record(code)
