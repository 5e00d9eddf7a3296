"""Runs processes from an image: read-only root, the image's user, and a private DNS on loopback."""

import itertools
import os
import random
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

from support import needs
from support.shards import wait_for


class Containers:
    def __init__(self, image, folder, search=()):
        self.image = image
        self.folder = folder
        self._network = f"127.{random.SystemRandom().randrange(20, 250)}.0"
        self._hosts = itertools.count(2)
        self._numbers = itertools.count()
        self._processes = []
        self._dns = None
        self._resolver = folder / "resolv.conf"
        self._resolver.write_text(
            f"nameserver {self._network}.1\nsearch {' '.join(search) or '.'}\noptions ndots:5\n"
        )
        self.publish([])

    def new_address(self):
        return f"{self._network}.{next(self._hosts)}"

    def publish(self, addresses, services=()):
        """(name, address) and (name, target, port) records. The server asks no other."""
        if self._dns:
            self.stop(self._dns)
        command = [needs.program("dnsmasq"), "--keep-in-foreground", "--conf-file=/dev/null"]
        command += ["--no-resolv", "--no-hosts", "--local=/#/", "--pid-file=", "--bind-interfaces"]
        command += [f"--listen-address={self._network}.1"]
        command += [f"--host-record={name},{address}" for name, address in addresses]
        command += [f"--srv-host={name},{target},{port}" for name, target, port in services]
        self._dns = subprocess.Popen(command)
        self._processes.append(self._dns)
        wait_for(lambda: _listens(f"{self._network}.1", 53), timeout_s=10)

    def volume(self, files=None, group=10001):
        path = self.folder / f"volume-{next(self._numbers)}"
        path.mkdir()
        for name, content in (files or {}).items():
            (path / name).write_bytes(content)
        os.chown(path, 0, group)
        path.chmod(0o775)
        return path

    def start(
        self, command, env=(), mounts=(), address="127.0.0.1", user=None, memory_bytes=None, **popen
    ):
        """`mounts` are (source, target, is_read_only)."""
        root, config = self.image.root, self.image.config
        limit = self.volume({"memory.max": str(memory_bytes or "max").encode()})
        mounts = [
            *mounts,
            (limit, "/sys/fs/cgroup", True),
            (self._resolver, "/etc/resolv.conf", True),
        ]
        steps = [["--bind", root, root], ["--rbind", "/dev", root / "dev"]]
        steps += [["-t", "proc", "proc", root / "proc"]]
        for source, target, is_read_only in mounts:
            inside = root / target.lstrip("/").replace("var/run/", "run/")  # a link out of the root
            inside.mkdir(parents=True, exist_ok=True) if Path(source).is_dir() else inside.touch()
            steps.append(["--bind", *(["-o", "ro"] if is_read_only else []), source, inside])
        steps.append(["-o", "remount,bind,ro", root])
        script = "".join(f"mount {shlex.join(map(str, step))}\n" for step in steps) + 'exec "$@"'
        chroot = [shutil.which("chroot"), f"--userspec={user or config['User']}", root]
        environment = dict(each.split("=", 1) for each in config["Env"])
        # These containers share the machine's network, so none may listen beyond loopback.
        environment |= dict(env) | {"SHARDWELL_HOST": address}
        process = subprocess.Popen(
            [needs.program("unshare"), "--mount", "sh", "-ec", script, "-", *chroot, *command],
            env=environment,
            text=True,
            **popen,
        )
        self._processes.append(process)
        return process

    def run(self, command, **options):
        process = self.start(command, stdout=subprocess.PIPE, **options)
        output = process.communicate()[0]
        assert process.returncode == 0, output
        return output

    def stop(self, process):
        self._processes.remove(process)
        with process:
            process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes[::-1]:
            self.stop(process)


def _listens(address, port):
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0
