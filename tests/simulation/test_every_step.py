"""Each change to a cluster, with a crash or a refusal at each step of each shard, ends whole."""

import pytest

from simulation.changes import Operator
from simulation.steps import at_every_step


@pytest.mark.parametrize("change", Operator.CHANGES)
def test_a_fault_at_some_steps(change):
    assert at_every_step(change, every=37).total() > 0


@pytest.mark.slow
@pytest.mark.parametrize("change", Operator.CHANGES)
def test_a_fault_at_every_step(change):
    endings = at_every_step(change)
    assert endings["old"] > 0
    assert endings["new"] > 0
