"""Counters of clients' traffic, which make background jobs back off while a shard is busy."""

import asyncio

_BUSY_FOR_S = 0.1  # after the last request
# Seconds of pause per second of work. It is multiplied by the shard count, because a trainer's step
# is delayed by a job on any one shard.
_BACKOFF_FACTOR = 3
_BACKOFF_MAX_S = 0.5  # so that a job on a large cluster still makes progress


class ClientActivity:
    """The keys that clients have pulled from and pushed to this shard since it started."""

    def __init__(self) -> None:
        self.keys_pulled = self.keys_pushed = 0
        self._keys_seen, self._busy_until = 0, 0.0

    def is_busy(self) -> bool:
        """Return whether the counters have grown recently. A job must poll this at every step."""
        now = asyncio.get_running_loop().time()
        if (keys := self.keys_pulled + self.keys_pushed) != self._keys_seen:
            self._keys_seen, self._busy_until = keys, now + _BUSY_FOR_S
        return now < self._busy_until

    def backoff_after(self, worked_s: float, shard_count: int) -> float:
        """Return how many seconds a background job should pause after a step of `worked_s`."""
        backoff_s = _BACKOFF_FACTOR * shard_count * worked_s
        return min(backoff_s, _BACKOFF_MAX_S) if self.is_busy() else 0.0
