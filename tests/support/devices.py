"""The accelerator of the tests marked `cuda`. With SHARDWELL_TEST_DEVICE=sim, it is simulated."""

import os

import pytest

from support import needs

DEVICE = os.environ.get("SHARDWELL_TEST_DEVICE", "cuda")


def require_device():
    """Register the simulated device if it is the one in use, or skip the test without a GPU."""
    torch = needs.module("torch")
    if DEVICE == "sim":
        needs.program("g++")
        needs.module("support.simulated_device")
    elif not torch.cuda.is_available():
        pytest.skip("left out: needs a GPU. test_simulated_device.py runs it without one")


def device_counts():
    """Return how many waits and copies there have been, which only the simulated device counts."""
    if DEVICE != "sim":
        pytest.skip("left out: only the simulated device counts waits")
    return needs.module("support.simulated_device").counts()
