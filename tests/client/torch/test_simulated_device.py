"""Runs the tests marked `cuda` on the simulated accelerator, which needs a process of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import needs


@pytest.mark.slow
def test_the_device_tests_pass_on_the_simulated_accelerator(tmp_path):
    needs.module("torch"), needs.program("g++")
    options = ["--slow", "-q", "-m", "cuda", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"]
    finished = subprocess.run(
        [sys.executable, "-m", "pytest", *options, Path(__file__).parent],
        env=os.environ | {"SHARDWELL_TEST_DEVICE": "sim"},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert re.search(r"\d+ passed", finished.stdout) and "needs a GPU" not in finished.stdout
