import os
import subprocess
import sys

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
