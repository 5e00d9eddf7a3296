"""Follows the manual's steps for Kubernetes on a real kubelet, in an emulated guest.

    PYTHONPATH=tests python tests/deployment/on_a_kubelet.py FOLDER

"Try it on a real kubelet" in README.md, beside this file, says what it needs.
"""

import base64
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import shardwell as sw
from support import guest
from support.hosts import Host
from support.kubernetes import LOAD, documented, shell
from support.shards import ROOT, wait_for

OVERLAY, PATIENCE_S, GIB = "k8s/overlays/trial", 1800, 1 << 30
# Adam's state makes a row three times as large as what is sent for it.
WIDE, ROWS_PER_SET = sw.SparseSpec("wide", 1024, sw.Adam()), 1000


class Trial:
    def __init__(self, plane, folder):
        self.plane, self.folder, self.rows_set = plane, folder, 0

    def kubectl(self, *arguments, **options):
        return self.plane.kubectl("-n", "shardwell", *arguments, **options)

    def inside(self, *command, **options):
        return self.kubectl("exec", "shardwell-0", "--", *command, **options)

    def follow(self, heading):
        steps = documented("kubernetes.md", heading)
        return "".join(shell(self.plane, each, self.folder, OVERLAY=OVERLAY) for each in steps)

    def shards(self):
        pods = [each for each in self.plane.objects("pods") if "subdomain" in each["spec"]]
        return sorted(pods, key=lambda pod: pod["metadata"]["name"])

    def connect(self):
        """From outside the guest, so by the pods' addresses."""
        (secret,) = self.plane.objects("secrets")
        return sw.connect_sync(
            [f"http://{pod['status']['podIP']}:8470" for pod in self.shards()],
            token=base64.b64decode(secret["data"]["admin"]).decode(),
            timeout_s=120,
            deadline_s=PATIENCE_S,
        )

    def replace(self, pod):
        self.kubectl("delete", "pod", pod)
        ready = ["--for=create", "--for=condition=Ready", f"--timeout={PATIENCE_S}s"]
        self.kubectl("wait", f"pod/{pod}", *ready)

    def assert_confined_and_never_killed(self):
        status = self.inside("cat", "/proc/1/status").stdout
        fields = dict(line.split()[:2] for line in status.splitlines())
        assert (fields["Uid:"], fields["Seccomp:"], fields["NoNewPrivs:"]) == ("10001", "2", "1")
        assert int(fields["CapBnd:"], 16) == 0
        assert "Read-only file system" in self.inside("touch", "/tmp/x", check=False).stderr
        assert "oom_kill 0" in self.inside("cat", "/sys/fs/cgroup/memory.events").stdout
        for pod in self.shards():
            assert pod["status"]["containerStatuses"][0]["restartCount"] == 0

    def set_more_rows(self, table):
        """All on shard 0. Each holds its own number."""
        numbers = self.rows_set + np.arange(ROWS_PER_SET)
        table.set(numbers * len(self.shards()), np.tile(numbers[:, None], WIDE.dim))
        self.rows_set += ROWS_PER_SET

    def assert_rows_are_whole(self, table):
        numbers = np.arange(0, self.rows_set, 97)
        assert (table.pull(numbers * len(self.shards())) == numbers[:, None]).all()
        assert table.stats().rows == self.rows_set


def the_pods_start(trial):
    shutil.copytree(ROOT / "k8s", trial.folder / "k8s", dirs_exist_ok=True)
    # The last command would take so long that the job could end meanwhile.
    *commands, _ = documented("kubernetes.md", "Deploy")
    shell(trial.plane, "\n".join(commands), trial.folder)


def the_job_trains_through_a_deleted_pod(trial):
    def job():
        return trial.plane.objects("jobs")[0]["status"]

    with trial.connect() as ps:
        wait_for(lambda: ps.shards()[1].keys_pushed or job().get("failed"), PATIENCE_S, 1)
    assert job()["active"] == 2
    trial.replace("shardwell-1")
    wait_for(lambda: job().get("succeeded") == 2 or job().get("failed"), PATIENCE_S, 5)
    output = trial.kubectl("logs", "--selector=shardwell/client", "--tail=100").stdout
    assert "reloaded into 2 shards: 0.7" in output and not job().get("failed"), output
    assert ".embeddings" in trial.inside("shardwell", "status").stdout
    trial.assert_confined_and_never_killed()


def a_deleted_pod_and_a_resize_lose_no_write(trial):
    command = ["kubectl", "-n", "shardwell", "exec", "-i", "shardwell-0", "--", "python", "-c"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, LOAD], env=trial.plane.environment, **pipes) as trainer:
        trainer.stdout.readline()
        trial.replace("shardwell-1")
        assert "from 2 to 3 shards" in trial.follow("Add shards")
        pushes, *values = trainer.communicate("\n")[0].split()
    assert values == [pushes] and int(pushes) > 0


def a_shard_refuses_rows_before_the_kernel_kills_it(trial):
    with trial.connect() as ps:
        table = ps.create_table(WIDE)
        with pytest.raises(sw.MemoryLimitError):
            while True:
                trial.set_more_rows(table)
        assert GIB / 2 < ps.shards()[0].limit_bytes < GIB
        trial.inside("shardwell", "save", "full")
        trial.assert_rows_are_whole(table)
    trial.assert_confined_and_never_killed()


def with_spill_it_holds_more_than_its_memory(trial):
    with (trial.folder / OVERLAY / "kustomization.yaml").open("a") as file:
        file.write("components: [../../components/spill]\n")
    trial.plane.kubectl("apply", "-k", trial.folder / OVERLAY)
    trial.replace("shardwell-0")
    with trial.connect() as ps:
        table = ps.table(WIDE.name)
        while trial.rows_set * 12 * WIDE.dim < 1.2 * GIB:
            trial.set_more_rows(table)
        trial.assert_rows_are_whole(table)
        assert ps.shards()[0].disk.keys_missed > 0
    assert "one block at a time" not in trial.kubectl("logs", "shardwell-0").stdout
    trial.assert_confined_and_never_killed()


STEPS = [
    the_pods_start,
    the_job_trains_through_a_deleted_pod,
    a_deleted_pod_and_a_resize_lose_no_write,
    a_shard_refuses_rows_before_the_kernel_kills_it,
    with_spill_it_holds_more_than_its_memory,
]


def run(folder, host):
    with guest.cluster(folder, host) as plane:
        trial = Trial(plane, folder)
        for step in STEPS:
            start = time.monotonic()
            step(trial)
            seconds = time.monotonic() - start
            print(f"passed in {seconds:.0f} s: {step.__name__.replace('_', ' ')}", flush=True)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    image_folder = Path(os.environ.get("SHARDWELL_TEST_IMAGE", folder / "image"))
    for each in (folder, image_folder):
        each.mkdir(parents=True, exist_ok=True)
    guest.build(folder, image_folder)
    host = Host()
    host.submit(run, folder, host).result()
