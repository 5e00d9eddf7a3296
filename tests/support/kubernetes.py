"""A real Kubernetes control plane on loopback. It has no nodes."""

import json
import os
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import trustme

from support import needs
from support.shards import free_ports, running, wait_for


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
        self.kubectl("-n", "shardwell", "delete", kinds, "--all")
        self.pods(0)


@contextmanager
def control_plane(folder):
    etcd, apiserver, manager = map(
        needs.program, ("etcd", "kube-apiserver", "kube-controller-manager")
    )
    clients, peers, api = (f"127.0.0.1:{port}" for port in free_ports(3))
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.crt")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "key")
    (folder / "tokens.csv").write_text("dummy-token,admin,1,system:masters\n")
    cluster = {"server": f"https://{api}", "certificate-authority": str(folder / "ca.crt")}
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
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=api.split(":")[1],
            endpoint_reconciler_type="none",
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
        start(
            manager,
            kubeconfig=folder / "kubeconfig",
            secure_port=0,
            leader_elect="false",
            kube_api_qps=200,
        )
        yield plane
