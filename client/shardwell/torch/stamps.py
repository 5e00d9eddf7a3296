"""A `state_dict()` has no rows, so it has a stamp of them, by which a load tells if they changed.

The stamp takes the anchor's place, so the keys stay those of the first release, which wrote 0.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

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


def lend(courier: Courier, table: str, like: torch.Tensor) -> torch.Tensor:
    """The stamp for a `state_dict()`. The next lookup tells if something was loaded into it.

    `torch.distributed.checkpoint` loads in that way, and needs no `load_state_dict`.
    """
    stamp = stamp_of(courier, table)
    tensor = like.new_full((1,), stamp, dtype=torch.float32)
    if stamp != _UNKNOWN and not tensor.is_meta:
        courier.lent_stamps[table] = tensor, stamp
    return tensor


def check_lent(courier: Courier) -> None:
    lent, courier.lent_stamps = courier.lent_stamps, {}
    for table, (tensor, stamp) in lent.items():
        if float(tensor) != stamp:
            check(float(tensor), courier, table)


def check(stamp: float, courier: Courier, table: str) -> None:
    courier.lent_stamps.pop(table, None)
    # The first release's anchor was an ordinary parameter, which was 0 or close to it.
    if abs(stamp) >= 1 and stamp_of(courier, table) not in (stamp, _UNKNOWN):
        warnings.warn(
            f"the rows of table {table!r} may have changed since this state_dict was taken, and it "
            "does not hold them. Use shardwell.torch.save and load, or load their checkpoint first",
            stacklevel=1,
        )
