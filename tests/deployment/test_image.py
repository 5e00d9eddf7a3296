"""The image and the Compose file."""

import json
import platform
import subprocess
from collections import defaultdict

import pytest

from support import needs
from support.containers import Containers
from support.hosts import hosts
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
        volumes = defaultdict(containers.volume)

        def start(name):
            service = services[name]
            process = containers.start(
                [*image.config["Entrypoint"], *service["command"]],
                service["environment"],
                [(volumes[each["source"]], each["target"], False) for each in service["volumes"]],
                addresses[name],
                memory_bytes=service["mem_limit"],
            )
            wait_for(lambda: status_of(f"http://{addresses[name]}:8470/readyz") == 200)
            return process

        def rows():
            status = ["status", "--json", "--url=http://shard-0:8470"]
            tables = json.loads(containers.run([*image.config["Entrypoint"], *status]))["tables"]
            return {name: table["rows_per_shard"] for name, table in tables.items()}

        shards = {name: start(name) for name in services["trainer"]["depends_on"]}
        for name in shards:
            _, *check = services[name]["healthcheck"]["test"]
            containers.run([each.replace("127.0.0.1", addresses[name]) for each in check])
        output = containers.run([*image.config["Entrypoint"], *services["trainer"]["command"]])
        trained = rows()
        for name, process in shards.items():
            containers.stop(process)
            start(name)
        assert rows() == trained != {}
    assert "reloaded into 2 shards: 0.7" in output
    assert list(volumes["checkpoints"].glob("fm-*/manifest.json"))


def test_by_default_it_keeps_a_data_folder_and_wants_tokens(image, tmp_path):
    serve = [*image.config["Entrypoint"], *image.config["Cmd"]]
    with Containers(image, tmp_path) as containers, hosts(1) as (host,):
        # Only the image's own address is beyond loopback, and only in a namespace of its own.
        address = dict(each.split("=", 1) for each in image.config["Env"])["SHARDWELL_HOST"]
        refused = host.submit(containers.start, serve, address=address, stderr=subprocess.PIPE)
        assert "--no-auth" in refused.result().communicate(timeout=120)[1]
        data, address = containers.volume(), containers.new_address()
        containers.start(serve, mounts=[(data, "/data", False)], address=address)
        wait_for(lambda: status_of(f"http://{address}:8470/readyz") == 200)
        assert (data / "shard.json").exists()
    assert image.config["Volumes"].keys() == {"/data", "/checkpoints"}
