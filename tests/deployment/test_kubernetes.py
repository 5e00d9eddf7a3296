"""The manifests on a real control plane, and their pods as processes from the real image."""

import base64
import json
import re
import shutil
import subprocess

import pytest
import trustme
import yaml

from support import needs
from support.containers import Containers
from support.kubelet import SEARCH, Kubelet
from support.shards import ROOT, http, status_of, wait_for

pytestmark = pytest.mark.slow
K8S = ROOT / "k8s"
OVERLAYS = sorted(path.name for path in (K8S / "overlays").iterdir())
FOLLOWER = """
import os, numpy as np, shardwell as sw
with sw.connect_sync(os.environ["SHARDWELL_URL"]) as ps:
    table = ps.create_table(sw.SparseSpec("t", 4))
    table.push(np.arange(100), np.ones((100, 4)))
    print(table.digest(), flush=True)
    input()
    print(table.digest())
"""
LOAD = """
import os, select, sys, numpy as np, shardwell as sw
with sw.connect_sync(os.environ["SHARDWELL_URL"]) as ps:
    table, pushes = ps.create_table(sw.SparseSpec("t", 4, sw.Sum(), sw.Zeros())), 0
    print(flush=True)
    while not select.select([sys.stdin], [], [], 0.02)[0]:
        table.push(np.arange(100), np.ones((100, 4)))
        pushes += 1
    print(pushes, *np.unique(table.pull(np.arange(100))).astype(int))
"""


@pytest.fixture
def plane(shared_plane):
    yield shared_plane
    shared_plane.clear()


@pytest.fixture
def kubelet(plane, image, tmp_path):
    with Containers(image, tmp_path, SEARCH) as containers:
        yield Kubelet(plane, containers)


def documented(page, heading):
    """The commands of the first example under a heading."""
    section = (ROOT / "docs" / page).read_text().split(f"# {heading}\n")[1]
    return re.search(r"```bash\n(.*?)```", section, re.DOTALL)[1].replace("\\\n", "").splitlines()


def shell(plane, command, cwd=ROOT, **variables):
    environment = plane.environment | variables
    return subprocess.check_output(["bash", "-ec", command], cwd=cwd, env=environment, text=True)


def deploy(plane, folder):
    plane.kubectl("apply", "--warnings-as-errors", "-k", folder)
    (create,) = [line for line in documented("kubernetes.md", "Deploy") if "create secret" in line]
    shell(plane, create)


def output_of(process):
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return output


def run_job(plane, kubelet, others):
    plane.kubectl("apply", "--warnings-as-errors", "-k", K8S / "train")
    pods = [pod for name, pod in sorted(plane.pods(others + 2).items()) if "train" in name]
    first, _ = map(output_of, [kubelet.start(pod, stdout=subprocess.PIPE) for pod in pods])
    assert "reloaded into 2 shards: 0.7" in first
    plane.kubectl("delete", "-k", K8S / "train")


@pytest.mark.parametrize("folder", ["base", *(f"overlays/{name}" for name in OVERLAYS)])
def test_every_overlay_s_pods_are_admitted(plane, folder):
    deploy(plane, K8S / folder)
    pods = plane.pods({"monitoring": 3, "serving": 3, "replicas": 4}.get(folder.split("/")[-1], 2))
    assert {"shardwell-0", "shardwell-1"} <= pods.keys()
    assert pods["shardwell-0"]["status"]["qosClass"] == (
        "Burstable" if "trial" in folder else "Guaranteed"
    )
    labels = pods["shardwell-0"]["metadata"]["labels"].items()
    for each in plane.objects("networkpolicy,pdb"):
        selector = each["spec"].get("selector") or each["spec"]["podSelector"]
        assert "serving" in each["metadata"]["name"] or selector["matchLabels"].items() <= labels


def test_the_namespace_refuses_an_unrestricted_pod(plane):
    deploy(plane, K8S / "base")
    plane.pods(2)
    done = plane.kubectl("-n", "shardwell", "run", "root", "--image=shardwell", check=False)
    assert 'violates PodSecurity "restricted' in done.stderr


def test_the_base_trains_follows_a_moved_pod_and_changes_its_shard_count(plane, kubelet, tmp_path):
    shutil.copytree(K8S, tmp_path / "k8s")
    deploy(plane, tmp_path / "k8s/base")
    first = kubelet.sync(2)["shardwell-0"]
    address = kubelet.running["shardwell-1"].address
    assert status_of(f"http://{address}:8470/v1/tables") == 401
    run_job(plane, kubelet, others=2)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    client = kubelet.start(first, ["python", "-c", FOLLOWER], **pipes)
    digest = client.stdout.readline().strip()
    plane.kubectl("-n", "shardwell", "delete", "pod", "shardwell-1")
    kubelet.sync(2)
    assert kubelet.running["shardwell-1"].address != address
    assert client.communicate("\n")[0].splitlines() == [digest]

    outputs = []
    for command in documented("operations.md", "Change the shard count"):
        if " wait " in command:
            kubelet.sync(3)
        if " exec " in command:
            pod, inside = kubelet.running["shardwell-0"].pod, command.split(" -- ")[1].split()
            outputs.append(output_of(kubelet.start(pod, inside, stdout=subprocess.PIPE)))
        else:
            shell(plane, command, cwd=tmp_path, OVERLAY="k8s/base")
    before, after = (re.findall(r"\b[0-9a-f]{16}\b", outputs[at]) for at in (0, -1))
    assert before == after and len(before) == 3 and digest in before
    assert "into 3 shards" in outputs[-2]


def test_the_components_work_together(plane, kubelet, s3, tmp_path):
    """S3, TLS and monitoring at once, set up as the manual says."""
    shutil.copytree(K8S, tmp_path / "k8s")
    overlay = tmp_path / "k8s/overlays/s3"
    with (overlay / "kustomization.yaml").open("a") as file:
        file.write("  - ../../components/tls\n  - ../../components/monitoring\n")
    scraping = tmp_path / "k8s/components/monitoring/prometheus.yaml"
    scraping.write_text(
        re.sub(r"# (scheme|tls_config)", r"\1", scraping.read_text()).replace("15s", "1s")
    )
    deploy(plane, overlay)

    authority = trustme.CA()
    certificate = authority.issue_cert("shardwell", "*.shardwell.shardwell.svc")
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "tls.crt")
    certificate.private_key_pem.write_to_path(tmp_path / "tls.key")
    variables = s3.environment | {"SHARDWELL_CHECKPOINTS": "s3://models/cluster"}
    (tmp_path / "s3.env").write_text("".join(f"{k}={v}\n" for k, v in variables.items()))
    for heading in ("TLS", "S3"):
        shell(plane, documented("kubernetes.md", heading)[0], cwd=tmp_path)

    (pod,) = [pod for name, pod in kubelet.sync(3).items() if "prometheus" in name]
    address = kubelet.running["shardwell-0"].address
    command = ["/prometheus", *pod["spec"]["containers"][0]["args"]]
    kubelet.start(
        pod,
        [*command, f"--web.listen-address={address}:9090", "--log.level=warn"],
        [(needs.program("prometheus"), "/prometheus", True)],
    )

    def query(expression):
        reply = http.get(f"http://{address}:9090/api/v1/query", params={"query": expression})
        return reply.raise_for_status().json()["data"]["result"]

    wait_for(lambda: status_of(f"http://{address}:9090/-/ready") == 200)
    up = wait_for(lambda: len(found := query("up == 1")) == 2 and found, timeout_s=60, pause_s=0.5)
    assert sorted(each["metric"]["instance"] for each in up) == ["shardwell-0", "shardwell-1"]
    run_job(plane, kubelet, others=3)
    assert any(key.endswith("manifest.json") for key in s3.keys("cluster"))

    monitoring = K8S / "components/monitoring"
    for panel in json.loads((monitoring / "dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            assert query(target["expr"].replace("$__rate_interval", "1m").removesuffix(" > 0"))
    (group,) = yaml.safe_load((monitoring / "alerts.yaml").read_text())["groups"]
    for rule in group["rules"]:
        assert query(rule["expr"]) == [], f"{rule['alert']} fires on a healthy cluster"
        for series in re.findall(r"(?:shardwell|process)_\w+(?:\{.*?\})?", rule["expr"]):
            is_optional = "backup" in series or "serving" in series  # of other overlays
            assert is_optional or query(series), (
                f"{rule['alert']} reads {series}, which does not exist"
            )
    assert query("shardwell_memory_limit_bytes")[0]["value"][1] == str(8 << 30)


def test_a_rolling_restart_of_replicas_under_load_loses_nothing(plane, kubelet):
    deploy(plane, K8S / "overlays/replicas")
    pods, pipes = kubelet.sync(4), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    (rule,) = pods["shardwell-b-1"]["spec"]["affinity"]["podAntiAffinity"].values()
    assert rule[0]["labelSelector"]["matchExpressions"][0]["values"] == ["1"]
    account = "--as=system:serviceaccount:shardwell:shardwell"
    for verb, kind in (("delete", "leases"), ("get", "secrets")):
        assert plane.kubectl(
            "-n", "shardwell", "auth", "can-i", verb, kind, account, check=False
        ).returncode
    trainer = kubelet.start(pods["shardwell-0"], ["python", "-c", LOAD], **pipes)
    trainer.stdout.readline()
    for name in pods:
        plane.kubectl("-n", "shardwell", "delete", "pod", name)
        kubelet.sync(4)
    pushes, *totals = trainer.communicate("\n")[0].split()
    assert totals == [pushes] and int(pushes) > 20
    assert all(each["spec"]["leaseTransitions"] > 1 for each in plane.objects("leases"))
    status = output_of(
        kubelet.start(
            pods["shardwell-0"], ["shardwell", "status", "--json"], stdout=subprocess.PIPE
        )
    )
    assert all(each["standing"]["in_step"] for each in json.loads(status)["shards"])


def test_the_serving_overlay_serves_what_is_trained(plane, kubelet, tmp_path):
    shutil.copytree(K8S, tmp_path / "k8s")
    overlay = tmp_path / "k8s/overlays/serving/kustomization.yaml"
    overlay.write_text(overlay.read_text().replace("EVERY=60", "EVERY=1"))
    deploy(plane, overlay.parent)
    kubelet.sync(3)
    trained, served = (
        f"http://{kubelet.running[name].address}:8470/v1/tables/t"
        for name in ("shardwell-0", "shardwell-serving-0")
    )
    (secret,) = plane.objects("secrets")
    headers = {"authorization": f"Bearer {base64.b64decode(secret['data']['write']).decode()}"}
    http.put(trained, json={"kind": "sparse", "dim": 1}, headers=headers).raise_for_status()
    http.post(
        f"{trained}/set", json={"keys": [2], "values": [[5]]}, headers=headers
    ).raise_for_status()
    wait_for(
        lambda: (
            http.post(f"{served}/pull", json={"keys": [2]}, headers=headers).json()
            == {"values": [[5]]}
        ),
        30,
        0.2,
    )
