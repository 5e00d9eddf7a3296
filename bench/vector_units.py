"""`shardwell bench` with kernels built for any CPU, as the image's are, beside those for this one.

python bench/vector_units.py
"""

import json
import os
import subprocess
import sys
from collections import defaultdict

from report import show

ROUNDS = 4
BUILDS = {"any": {"NUMBA_CPU_NAME": "generic"}, "this": {}}
BENCH = [sys.executable, "-m", "shardwell_server", "bench", "--json", "--distribution=uniform"]

if __name__ == "__main__":
    rates = defaultdict(lambda: defaultdict(list))
    for _ in range(ROUNDS):
        for build, variables in BUILDS.items():
            output = subprocess.check_output([*BENCH, "--seconds=0.7"], env=os.environ | variables)
            for each in json.loads(output)["results"]:
                workload = f"batch {each['batch']}, dim {each['dim']}"
                rates[workload][build].append(each["overlapped_ids_per_second"] / 1e6)
    for workload, found in rates.items():
        show(workload, found["any"], found["this"], "M ids/s")
