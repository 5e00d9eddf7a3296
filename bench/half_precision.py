"""Held-out AUC of `shardwell train` with each kind of half precision, less that with float32.

python bench/half_precision.py DATA_FOLDER
"""

import json
import subprocess
import sys
from pathlib import Path

from shardwell_server.launcher import local_cluster


def auc(url, data, *flags):
    command = [
        sys.executable,
        "-m",
        "shardwell_server",
        "train",
        "--json",
        "--url",
        url,
        "--data",
        data,
    ]
    return json.loads(subprocess.check_output([*command, *flags], stderr=subprocess.DEVNULL))["auc"]


with local_cluster(2) as cluster:
    for file in ("criteo_10k.tsv", "avazu_10k.csv", "ml-100k/u.data"):
        given = cluster.urls[0], Path(sys.argv[1]) / file
        print(f"{file}: {(full := auc(*given)):.4f}")
        for half in ("float16", "bfloat16"):
            for flag in (f"--dtype={half}", f"--transfer={half}"):
                print(f"  {flag}: {auc(*given, flag) - full:+.5f}", flush=True)
