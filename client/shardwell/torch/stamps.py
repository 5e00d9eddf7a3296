"""A `state_dict()` has no rows, so it has a stamp of them, by which a load tells if they changed.

The stamp takes the anchor's place, so the keys stay those of the first release, which wrote 0.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from shardwell.protocol.errors import ShardwellError
from shardwell.torch.courier import Courier

_UNKNOWN = 0.0
_EXACT_IN_FLOAT32 = 1 << 24


class _Ignoring(threading.local):
    is_on = False


_ignoring = _Ignoring()


@contextmanager
def ignored() -> Iterator[None]:
    """While the rows are saved or restored together with the state."""
    was_on, _ignoring.is_on = _ignoring.is_on, True
    try:
        yield
    finally:
        _ignoring.is_on = was_on


def stamp_of(courier: Courier, table: str) -> float:
    if _ignoring.is_on:
        return _UNKNOWN
    try:
        catalog = courier.run(courier.planner.connection.survey(table))
        return float(1 + int(catalog.stamp_of(table), 16) % _EXACT_IN_FLOAT32)
    except ShardwellError:  # the dense weights must be within reach even with the cluster gone
        return _UNKNOWN


def check(stamp: float, courier: Courier, table: str) -> None:
    if stamp != _UNKNOWN and stamp_of(courier, table) not in (stamp, _UNKNOWN):
        warnings.warn(
            f"the rows of table {table!r} may have changed since this state_dict was taken, and it "
            "does not hold them. Use shardwell.torch.save and load, or load their checkpoint first",
            stacklevel=1,
        )
