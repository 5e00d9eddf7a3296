"""A real Kubernetes control plane, with no nodes of its own, and the manual's steps for it."""

import json
import os
import re
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import trustme

from support import needs
from support.shards import ROOT, free_ports, running, wait_for

# A trainer that pushes until its input ends. It prints how often, and the values that rows have.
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


class ControlPlane:
    def __init__(self, folder):
        self.folder = folder
        self.environment = os.environ | {
            "KUBECONFIG": str(folder / "kubeconfig"),
            "KUBECACHEDIR": str(folder / "cache"),
            "no_proxy": "*",
        }

    def kubectl(self, *arguments, check=True, **options):
        command = [needs.program("kubectl"), *map(str, arguments)]
        done = subprocess.run(
            command, env=self.environment, capture_output=True, text=True, **options
        )
        assert not check or done.returncode == 0, done.stderr
        return done

    def objects(self, kinds):
        listed = self.kubectl("-n", "shardwell", "get", kinds, "-o", "json").stdout
        return json.loads(listed)["items"]

    def pods(self, count):
        def admitted():
            pods = {pod["metadata"]["name"]: pod for pod in self.objects("pods")}
            return len(pods) == count and [pods]

        return wait_for(admitted, timeout_s=60, pause_s=0.2)[0]

    def clear(self):
        kinds = "all,pvc,configmap,secret,networkpolicy,pdb,lease,role,rolebinding"
        self.kubectl("-n", "shardwell", "label", "pvc", "--all", "shardwell/keep-")
        self.kubectl("-n", "shardwell", "delete", kinds, "--all")
        self.pods(0)


def documented(page, heading):
    """The commands of the first example under a heading."""
    section = (ROOT / "docs" / page).read_text().split(f"# {heading}\n")[1]
    return re.search(r"```bash\n(.*?)```", section, re.DOTALL)[1].replace("\\\n", "").splitlines()


def shell(plane, command, cwd=ROOT, **variables):
    environment = plane.environment | variables
    return subprocess.check_output(["bash", "-ec", command], cwd=cwd, env=environment, text=True)


@contextmanager
def control_plane(folder, address="127.0.0.1", schedules=False):
    """Any other `address` must be in a network namespace of the caller's."""
    etcd, apiserver, manager = map(
        needs.program, ("etcd", "kube-apiserver", "kube-controller-manager")
    )
    clients, peers, api = (f"{address}:{port}" for port in free_ports(3))
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.crt")
    authority.issue_cert(address).private_key_and_cert_chain_pem.write_to_path(folder / "key")
    (folder / "tokens.csv").write_text("dummy-token,admin,1,system:masters\n")
    cluster = {"server": f"https://{api}", "certificate-authority": "ca.crt"}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "admin", "user": {"token": "dummy-token"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    plane = ControlPlane(folder)
    with ExitStack() as stack:

        def start(program, **flags):
            command = [program, *(f"--{k.replace('_', '-')}={v}" for k, v in flags.items())]
            return stack.enter_context(running(command, folder / f"{Path(program).name}.log"))

        start(
            etcd,
            data_dir=folder / "etcd",
            listen_client_urls=f"http://{clients}",
            advertise_client_urls=f"http://{clients}",
            listen_peer_urls=f"http://{peers}",
            initial_advertise_peer_urls=f"http://{peers}",
            initial_cluster=f"default=http://{peers}",
        )
        plane.url = f"https://{api}"
        plane.apiserver = start(
            apiserver,
            etcd_servers=f"http://{clients}",
            bind_address=address,
            advertise_address=address,
            secure_port=api.split(":")[1],
            endpoint_reconciler_type="none",
            kubelet_preferred_address_types="InternalIP",
            tls_cert_file=folder / "key",
            tls_private_key_file=folder / "key",
            token_auth_file=folder / "tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer=f"https://{api}",
            service_account_key_file=folder / "key",
            service_account_signing_key_file=folder / "key",
            service_cluster_ip_range="127.19.0.0/24",
        )
        ready = ["get", "--raw=/readyz"]
        wait_for(lambda: plane.kubectl(*ready, check=False).returncode == 0, pause_s=0.3)
        alone = {"kubeconfig": folder / "kubeconfig", "secure_port": 0, "leader_elect": "false"}
        start(manager, **alone, kube_api_qps=200)
        if schedules:
            start(needs.program("kube-scheduler"), **alone)
        yield plane
