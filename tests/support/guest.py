"""A Debian guest under QEMU's software emulation, as the one node of a real control plane.

Its network is a link to a namespace that has nothing else. `guest_files` has its settings.
"""

import json
import shutil
import subprocess
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path

from support import needs
from support.image import buildah_in, image_in
from support.kubernetes import control_plane
from support.shards import running, wait_for

PLANE, GUEST, PODS = "10.77.0.1", "10.77.0.2", "10.78.0.0/24"  # as in guest_files
_PACKAGES = "linux-image-cloud-amd64,containerd,runc,containernetworking-plugins,catatonit"
_VOLUMES = 4  # for three shards and the checkpoints
# Under emulation this takes a quarter of an hour, so it is done before the guest boots.
_IMPORT_IMAGES = """
printf 'version = 2\\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]' >/tmp/containerd.toml
containerd --config /tmp/containerd.toml --log-level error &
until ctr version >/dev/null; do sleep 1; done
for archive in /*.tar; do ctr --namespace k8s.io images import $archive; rm $archive; done
kill $! && wait
"""
_ISOLATED = ["unshare", "--net", "--pid", "--fork", "--mount-proc"]


def build(folder, image_folder):
    """Fills `folder` with the guest's files, unless an earlier run has. This needs the network."""
    root = folder / "root"
    if not (root / "node").exists():
        shutil.rmtree(root, ignore_errors=True)
        packages = f"--include={_PACKAGES},iproute2,iptables,mount"
        make = [needs.program("mmdebstrap"), "--quiet", "--variant=essential", packages]
        subprocess.run([*make, "bookworm", root], check=True)
        for program in ("kubelet", "coredns"):
            shutil.copy(needs.program(program), root / "usr/local/bin")
        _export_images(image_folder, root)
        subprocess.run([*_ISOLATED, f"--root={root}", "sh", "-ec", _IMPORT_IMAGES], check=True)
    shutil.copytree(Path(__file__).with_name("guest_files"), root / "node", dirs_exist_ok=True)


def _export_images(image_folder, root):
    image_in(image_folder)
    buildah = partial(buildah_in, image_folder)
    pause = buildah("from", "scratch")
    buildah("copy", pause, root / "usr/bin/catatonit", "/pause")
    buildah("config", '--entrypoint=["/pause", "-P"]', pause)
    buildah("commit", "--quiet", "--rm", pause, f"docker-archive:{root}/pause.tar:pause:1")
    tag = f"shardwell:{version('shardwell')}"
    buildah("push", "--quiet", "shardwell", f"docker-archive:{root}/shardwell.tar:{tag}")


@contextmanager
def cluster(folder, host):
    """Call it in `host`'s thread. The guest's console is `folder`/console.log."""
    host.run("ip tuntap add tap0 mode tap")
    host.run(f"ip address add {PLANE}/24 dev tap0")
    host.run("ip link set tap0 up")
    host.run(f"ip route add {PODS} via {GUEST}")
    root, disk, state = folder / "root", folder / "disk", folder / "plane"
    shutil.rmtree(state, ignore_errors=True)
    state.mkdir()
    with control_plane(state, PLANE, schedules=True) as plane:
        for name in ("kubeconfig", "ca.crt"):
            shutil.copy(state / name, root / "node")
        disk.unlink(missing_ok=True)
        subprocess.run([needs.program("mkfs.ext4"), "-q", "-d", root, disk, "20G"], check=True)
        with running(_qemu(root, disk), folder / "console.log") as qemu:

            def is_ready():
                assert qemu.poll() is None, "the guest has ended: see its console"
                return " Ready" in plane.kubectl("get", "nodes").stdout

            wait_for(is_ready, timeout_s=1800, pause_s=5)
            for number in range(_VOLUMES):
                plane.kubectl("apply", "-f", "-", input=json.dumps(_volume(number)))
            yield plane


def _qemu(root, disk):
    return [
        *(needs.program("qemu-system-x86_64"), "-accel", "tcg,thread=multi", "-cpu", "Nehalem"),
        *("-smp", "2", "-m", "6G", "-nodefaults", "-no-reboot", "-display", "none"),
        *("-serial", "file:/dev/stdout", "-device", "virtio-rng-pci"),
        *("-kernel", root / "vmlinuz", "-initrd", root / "initrd.img"),
        *("-append", "root=/dev/vda rw init=/node/init console=ttyS0 net.ifnames=0 panic=-1"),
        *("-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"),
        *("-nic", "tap,ifname=tap0,script=no,downscript=no,model=virtio-net-pci"),
    ]


def _volume(number):
    on_guest = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["guest"]}
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": f"volume-{number}"},
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "5Gi"},
            "local": {"path": f"/volumes/{number}"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_guest]}]}},
        },
    }
