"""The manifests on a real control plane, and their pods as processes from the real image."""

import base64
import json
import re
import shutil
import subprocess
import time
from string import Template

import pytest
import trustme
import yaml

from support import needs
from support.containers import Containers
from support.kubelet import SEARCH, Kubelet
from support.kubernetes import LOAD, documented, shell
from support.shards import ROOT, http, status_of, wait_for

pytestmark = pytest.mark.slow
K8S = ROOT / "k8s"
OVERLAYS = sorted(path.name for path in (K8S / "overlays").iterdir())
REPLICAS = "k8s/overlays/replicas"
FOLLOWER = """
import os, numpy as np, shardwell as sw
with sw.connect_sync(os.environ["SHARDWELL_URL"]) as ps:
    table = ps.create_table(sw.SparseSpec("t", 4))
    table.push(np.arange(100), np.ones((100, 4)))
    print(table.digest(), flush=True)
    input()
    print(table.digest())
"""


@pytest.fixture
def plane(shared_plane):
    yield shared_plane
    shared_plane.clear()


@pytest.fixture
def kubelet(plane, image, tmp_path):
    with Containers(image, tmp_path, SEARCH) as containers:
        yield Kubelet(plane, containers)


def deploy(plane, folder):
    plane.kubectl("apply", "--warnings-as-errors", "-k", folder)
    (create,) = [line for line in documented("kubernetes.md", "Deploy") if "create secret" in line]
    shell(plane, create)


def output_of(process):
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return output


def inside(kubelet, command):
    pod = kubelet.running["shardwell-0"].pod
    return output_of(kubelet.start(pod, command.split(), stdout=subprocess.PIPE))


def follow(plane, kubelet, heading, folder, overlay, between=lambda command: None):
    """The manual's steps. It gives what those that run in a pod print."""
    output = ""
    for command in documented("kubernetes.md", heading):
        between(command)
        if " wait " in command:
            kubelet.sync()
        if " exec " in command:
            output += inside(kubelet, command.split(" -- ")[1])
        else:
            shell(plane, command, cwd=folder, OVERLAY=overlay)
    return output


def restart(plane, kubelet, *pods):
    for name in pods:
        plane.kubectl("-n", "shardwell", "delete", "pod", name)
        kubelet.sync()


def with_replicas(plane, kubelet, folder, shards=2):
    """From a copy of the manifests, whose Leases run out sooner."""
    shutil.copytree(K8S, folder / "k8s")
    base = folder / "k8s/base/kustomization.yaml"
    text = re.sub(r"(SHARDS|PODS)=2", rf"\1={shards}", base.read_text())
    base.write_text(text.replace("- SCHEME=", "- SHARDWELL_LEASE_SECONDS=2\n      - SCHEME="))
    deploy(plane, folder / REPLICAS)
    return kubelet.sync(2 * shards)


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
    (settings,) = [each["data"] for each in plane.objects("cm") if "SHARDWELL_URL" in each["data"]]
    assert int(settings["SHARDWELL_DEADLINE"]) >= 600
    assert pods["shardwell-0"]["status"]["qosClass"] == (
        "Burstable" if "trial" in folder else "Guaranteed"
    )
    labels = pods["shardwell-0"]["metadata"]["labels"].items()
    for each in plane.objects("networkpolicy,pdb"):
        selector = each["spec"].get("selector") or each["spec"]["podSelector"]
        assert "serving" in each["metadata"]["name"] or selector["matchLabels"].items() <= labels


def test_deleting_a_deployment_with_its_data_leaves_the_guard_of_another(plane, tmp_path):
    shutil.copytree(K8S, tmp_path / "k8s")
    (other := tmp_path / "other").mkdir()
    (other / "kustomization.yaml").write_text("namespace: other\nresources: [../k8s/base]\n")
    deploy(plane, K8S / "base")
    plane.kubectl("apply", "--warnings-as-errors", "-k", other)

    def is_guarded(namespace):
        patch = ["patch", "statefulset/shardwell", "-p", '{"spec": {"replicas": 1}}']
        done = plane.kubectl("-n", namespace, *patch, "--dry-run=server", check=False)
        return "would remove pods that may hold rows" in done.stderr

    wait_for(lambda: is_guarded("other"), pause_s=0.3)
    plane.kubectl("delete", "-k", other, check=False)
    for command in documented("kubernetes.md", "Delete the data too"):
        shell(plane, re.sub(r"shardwell(?!/)", "other", command))
    assert "NotFound" in plane.kubectl("get", "namespace/other", check=False).stderr
    guards = plane.objects("validatingadmissionpolicies,validatingadmissionpolicybindings")
    assert [each["metadata"]["name"] for each in guards] == ["shardwell", "shardwell"]
    assert is_guarded("shardwell")


@pytest.mark.parametrize(("overlay", "is_plain"), [("trial", True), ("replicas", False)])
def test_removing_a_cluster_keeps_its_checkpoints_volumes_and_tokens(plane, overlay, is_plain):
    def identities():
        namespace = json.loads(plane.kubectl("get", "namespace/shardwell", "-o=json").stdout)
        metadata = [each["metadata"] for each in [namespace, *plane.objects("pvc,secrets")]]
        return {each["name"]: (each["uid"], each.get("deletionTimestamp")) for each in metadata}

    folder, pods = f"k8s/overlays/{overlay}", 4 if overlay == "replicas" else 2
    deploy(plane, ROOT / folder)
    plane.pods(pods)
    kept = identities()
    assert {"shardwell", "shardwell-checkpoints", "data-shardwell-1"} <= kept.keys()

    if is_plain:
        rehearsal = ["delete", "namespace/shardwell", "--dry-run=server"]
        wait_for(lambda: plane.kubectl(*rehearsal, check=False).returncode, pause_s=0.3)
        for pause_s in (0, 2):  # the API server reloads its policies each second
            time.sleep(pause_s)
            refused = plane.kubectl("delete", "-k", ROOT / folder, check=False, timeout=60)
            assert refused.stderr.count("it is kept, because it holds") == 2
    else:
        (command,) = documented("kubernetes.md", "Remove a cluster")
        shell(plane, command, OVERLAY=folder)
    plane.pods(0)
    assert plane.objects("statefulsets,services,pdb") == []
    assert identities() == kept

    plane.kubectl("apply", "--warnings-as-errors", "-k", ROOT / folder)
    plane.pods(pods)
    assert identities() == kept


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

    def digests():
        return re.findall(r"\b[0-9a-f]{16}\b", inside(kubelet, "shardwell status --digest"))

    before = digests()
    assert "from 2 to 3 shards" in follow(plane, kubelet, "Add shards", tmp_path, "k8s/base")
    assert digests() == before and len(before) == 3 and digest in before

    plane.kubectl("-n", "shardwell", "scale", "statefulset/shardwell", "--replicas=2")  # too early
    kubelet.sync()
    status = kubelet.start(first, ["shardwell", "status"], stdout=subprocess.PIPE)
    assert "problem: shard 2 (http://shardwell-2." in status.communicate()[0] and status.returncode
    plane.kubectl("apply", "-k", tmp_path / "k8s/base")
    kubelet.sync()
    assert "from 3 to 2 shards" in follow(plane, kubelet, "Remove shards", tmp_path, "k8s/base")
    assert digests() == before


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
            chosen = {"__rate_interval": "1m", "job": "shardwell", "namespace": ".*"}
            found = query(Template(target["expr"]).substitute(chosen).removesuffix(" > 0"))
            assert found or "spill" in target["expr"]
    (group,) = yaml.safe_load((monitoring / "alerts.yaml").read_text())["groups"]
    for rule in group["rules"]:
        assert query(rule["expr"]) == [], f"{rule['alert']} fires on a healthy cluster"
        for series in re.findall(r"(?:shardwell|process)_\w+(?:\{.*?\})?", rule["expr"]):
            is_optional = re.search("backup|serving|spill", series)  # of other overlays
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


def test_replicas_grow_and_shrink_under_load_through_restarts(plane, kubelet, tmp_path):
    """From one shard, whose clients must not keep the name that its spares then share."""
    pods = with_replicas(plane, kubelet, tmp_path, shards=1)
    shutil.copytree(tmp_path / "k8s", tmp_path / "old")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    trainer = kubelet.start(pods["shardwell-0"], ["python", "-c", LOAD], **pipes)
    trainer.stdout.readline()

    def restart_before(word, *names):
        return lambda command: word in command and restart(plane, kubelet, *names)

    def shards():
        return json.loads(inside(kubelet, "shardwell status --json"))["shards"]

    rolling = restart_before(" resize ", "shardwell-0", "shardwell-b-0", "shardwell-2")
    assert "from 1 to 3" in follow(plane, kubelet, "Add shards", tmp_path, REPLICAS, rolling)
    plane.kubectl("apply", "-k", tmp_path / REPLICAS)
    refused = plane.kubectl("apply", "-k", tmp_path / "old/overlays/replicas", check=False)
    assert refused.stderr.count("would remove pods that may hold rows") == 2
    assert [each["spec"]["replicas"] for each in plane.objects("statefulsets")] == [3, 3]
    assert [each["rows"] for each in shards()] == [34, 33, 33]

    rolling = restart_before(" scale ", "shardwell-1", "shardwell-b-1", "shardwell-b-2")
    assert "from 3 to 2" in follow(plane, kubelet, "Remove shards", tmp_path, REPLICAS, rolling)
    plane.kubectl("apply", "-k", tmp_path / REPLICAS)
    assert len(kubelet.sync()) == 4
    assert [each["rows"] for each in shards()] == [50, 50]

    assert "from 2 to 3" in follow(plane, kubelet, "Add shards", tmp_path, REPLICAS)
    pushes, *totals = trainer.communicate("\n")[0].split()
    assert totals == [pushes] and int(pushes) > 20


def test_the_steps_for_deleting_a_lease_leave_a_primary(plane, kubelet, tmp_path):
    pods = with_replicas(plane, kubelet, tmp_path)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    client = kubelet.start(pods["shardwell-0"], ["python", "-c", FOLLOWER], **pipes)
    digest = client.communicate("\n")[0].split()[0]
    inside(kubelet, "shardwell save model")

    def in_step():
        leases = {each["metadata"]["name"]: each["metadata"] for each in plane.objects("leases")}
        return leases["shardwell-1"]["annotations"]["shardwell/in-step"]

    # The backup goes, and then the primary that was left alone.
    plane.kubectl("-n", "shardwell", "delete", "pod", "shardwell-b-1")
    kubelet.running["shardwell-b-1"].process.terminate()
    wait_for(lambda: not in_step(), pause_s=0.3)
    kubelet.running["shardwell-1"].process.kill()
    follow(plane, kubelet, "A primary's volume is lost", tmp_path, REPLICAS)
    assert digest in inside(kubelet, "shardwell status --digest")

    follow(plane, kubelet, "Start again with empty shards", tmp_path, REPLICAS)
    kubelet.sync(4)
    assert "no tables" in inside(kubelet, "shardwell status")
    inside(kubelet, "shardwell load model")
    assert digest in inside(kubelet, "shardwell status --digest")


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
            http.post(f"{served}/pull", json={"keys": [2]}, headers=headers).json().get("values")
            == [[5]]
        ),
        60,
        0.2,
    )
    assert "auto-" in inside(kubelet, "shardwell releases --channel prod")
