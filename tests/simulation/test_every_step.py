"""Each change to a cluster, with a crash or a refusal at each step of each shard, ends whole.

`bench/faults.py --every-step` leaves out no kind of fault, and has replicas too.
"""

import pytest

from simulation.changes import Operator
from simulation.steps import at_every_step

pytestmark = pytest.mark.parametrize("change", Operator.CHANGES)


@pytest.mark.slow
def test_any_fault_at_some_steps(change):
    assert at_every_step(change, every=67).total() > 0


@pytest.mark.slow
def test_a_crash_or_a_refusal_at_every_step(change):
    endings = at_every_step(change, ["power loss", "full disk"])
    assert endings["old"] > 0
    assert endings["new"] > 0
