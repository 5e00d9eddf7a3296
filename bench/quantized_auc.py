"""Held-out AUC of `shardwell train`'s model when it is served from int8 rows, and from float32.

python bench/quantized_auc.py DATA_FOLDER
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import shardwell as sw
from shardwell_server.launcher import local_cluster

SERVING = ["--read-only", "--channel=prod"]


def run(*arguments):
    command = [sys.executable, "-m", "shardwell_server", *map(str, arguments), "--json"]
    return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))


def write_last_fifth(source, target):
    lines = source.read_text().splitlines(keepends=True)
    header, rows = (lines[:1], lines[1:]) if source.suffix == ".csv" else ([], lines)
    target.write_text("".join(header + rows[len(rows) * 4 // 5 :]))


for file in ("criteo_10k.tsv", "avazu_10k.csv", "ml-100k/u.data"):
    with tempfile.TemporaryDirectory() as folder:
        data, store = Path(sys.argv[1]) / file, f"{folder}/store"
        write_last_fifth(data, held_out := Path(folder, data.name))
        run("train", "--data", data, "--name=model", "--checkpoints", store)
        with sw.connect_sync("local", checkpoints=store) as ps:
            ps.publish("model")
        aucs = []
        for flags in SERVING, [*SERVING, "--quantize=int8"]:
            with local_cluster(1, store, more_flags=flags) as cluster:
                aucs.append(run("predict", "--data", held_out, "--url", cluster.urls[0])["auc"])
        print(f"{file}: {aucs[0]:.5f}, and with int8 {aucs[1] - aucs[0]:+.6f}", flush=True)
