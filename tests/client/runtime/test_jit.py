import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

PROGRAM = """
from shardwell.runtime.jit import Int, kernel

@kernel
def double(number: Int) -> int:
    return 2 * number

print(double(21))
"""


def test_only_the_first_run_compiles_and_it_says_so(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    runs = [
        subprocess.run([sys.executable, program], env=environment, capture_output=True, text=True)
        for _ in range(2)
    ]
    assert [(run.stdout, "compiling" in run.stderr) for run in runs] == [
        ("42\n", True),
        ("42\n", False),
    ]
    assert len(list(tmp_path.rglob("*.nbc"))) == 1  # no kernel that it does not use


@pytest.mark.slow
def test_processes_that_share_a_log_give_one_notice_between_them(tmp_path):
    program = f"import logging, sys; logging.basicConfig(level=sys.argv[1]){PROGRAM}input()"
    (tmp_path / "program.py").write_text(program)
    # The first process hides warnings, so it must leave the notice to the second.
    runs = [("shared", "ERROR"), ("shared", "WARNING"), ("shared", "WARNING"), ("own", "WARNING")]
    with ExitStack() as stack:
        for number, (log, level) in enumerate(runs):
            process = subprocess.Popen(
                [sys.executable, "-u", tmp_path / "program.py", level],
                env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / str(number))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stack.enter_context((tmp_path / log).open("a")),
            )
            assert stack.enter_context(process).stdout.readline() == b"42\n"
        for log in ("shared", "own"):
            assert (tmp_path / log).read_text().count("about a minute") == 1
