"""The retrieval example, on MovieLens, with a training cluster and a read-only one."""

import json
import subprocess
import sys

import pytest

from support import needs
from support.shards import ROOT, Shards


@pytest.mark.slow
def test_it_recommends_as_well_as_plain_pytorch_and_beats_popularity(tmp_path):
    needs.installed("torch")
    command = [sys.executable, ROOT / "examples/two_towers.py", needs.public_data("ml-100k/u.data")]
    flags = ["--read-only", "--channel=prod"]
    with Shards(2, tmp_path) as training, Shards(3, tmp_path, flags) as serving:
        command += ["--url", training.url, "--serving", serving.url, "--epochs=3"]
        recalls = json.loads(subprocess.check_output(command))
    assert recalls["shardwell"] > 1.3 * recalls["most_popular"]
    assert recalls["shardwell"] == pytest.approx(recalls["plain_pytorch"], abs=0.015)
