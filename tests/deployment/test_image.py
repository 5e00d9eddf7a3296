"""The image and the Compose file."""

import json
import platform
import subprocess

import pytest

from support import needs
from support.containers import Containers
from support.shards import ROOT, status_of, wait_for

pytestmark = pytest.mark.slow
TRAIN_A_LITTLE = """
import numpy as np, shardwell as sw
with sw.connect_sync("local") as ps:
    for optimizer in (sw.SGD(), sw.AdaGrad(), sw.RowWiseAdaGrad(), sw.Ftrl(), sw.Adam()):
        table = ps.create_table(sw.SparseSpec(optimizer.kind, 37, optimizer))
        for step in range(3):
            table.push(np.arange(500) % 300, table.pull(np.arange(500)) + step)
        print("digest", table.digest())
"""


def test_hadolint_finds_nothing():
    subprocess.run([needs.program("hadolint"), ROOT / "docker/Dockerfile"], check=True)


def test_it_runs_as_a_user_who_can_write_nothing(image, tmp_path):
    with Containers(image, tmp_path) as containers:
        script = "id -u; touch /tmp/x /checkpoints/x 2>&1 | grep -c Read-only"
        assert containers.run(["sh", "-c", script]).split() == ["10001", "2"]


def test_its_kernels_are_compiled_in_and_right_on_an_old_cpu(image, tmp_path):
    def digests(output):
        assert "data loaded" in output and "data saved" not in output
        return [line for line in output.splitlines() if line.startswith("digest")]

    emulator = needs.program(f"qemu-{platform.machine()}-static")
    old_cpu = {"x86_64": "Nehalem", "aarch64": "cortex-a53"}[platform.machine()]
    python = ["/opt/shardwell/bin/python", "-c", TRAIN_A_LITTLE]
    options = {"env": {"NUMBA_DEBUG_CACHE": "1"}, "mounts": [(emulator, "/qemu", True)]}
    with Containers(image, tmp_path) as containers:
        here = containers.run(python, **options)
        there = containers.run(["/qemu", "-cpu", old_cpu, *python], **options)
    assert here.count("data loaded") == here.count("index loaded")  # no kernel was compiled
    assert digests(here) == digests(there) and len(digests(here)) == 5


def test_the_compose_services_train(image, tmp_path):
    command = [needs.program("docker-compose"), "-f", ROOT / "docker/compose.yaml", "config"]
    services = json.loads(subprocess.check_output([*command, "--format=json"]))["services"]
    assert all(service["read_only"] for service in services.values())
    with Containers(image, tmp_path) as containers:
        addresses = {name: containers.new_address() for name in services}
        containers.publish(addresses.items())
        volume = containers.volume()
        for name in services["trainer"]["depends_on"]:
            service = services[name]
            containers.start(
                [*image.config["Entrypoint"], *service["command"]],
                service["environment"],
                [(volume, each["target"], False) for each in service["volumes"]],
                addresses[name],
                memory_bytes=service["mem_limit"],
            )
        for name in services["trainer"]["depends_on"]:
            wait_for(lambda name=name: status_of(f"http://{addresses[name]}:8470/readyz") == 200)
            _, *check = services[name]["healthcheck"]["test"]
            containers.run([each.replace("127.0.0.1", addresses[name]) for each in check])
        output = containers.run([*image.config["Entrypoint"], *services["trainer"]["command"]])
    assert "reloaded into 2 shards: 0.7" in output
    assert list(volume.glob("fm-*/manifest.json"))
