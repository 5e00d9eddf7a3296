"""Hosts on a network of their own. Their namespaces have no names and no link to this machine's."""

import ctypes
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from support import needs

_NEW_NETWORK = 0x40000000
_ENTER_AND_SERVE = """
import ctypes, os
from shardwell_server.cli.main import main
assert ctypes.CDLL(None).setns(os.open({path!r}, os.O_RDONLY), 0) == 0
main()
"""


class Host:
    """One thread lives in its namespace, and whatever that starts or opens is there too."""

    def __init__(self, address=None):
        self.address = address
        self._thread = ThreadPoolExecutor(1)
        self.submit = self._thread.submit
        if self.submit(ctypes.CDLL(None).unshare, _NEW_NETWORK).result():
            self._thread.shutdown()
            needs.lacking("the right to make network namespaces")
        self._namespace = self.submit(os.open, "/proc/thread-self/ns/net", os.O_RDONLY).result()
        self.path = f"/proc/{os.getpid()}/fd/{self._namespace}"
        self.shardwell = _ENTER_AND_SERVE.format(path=self.path)  # code for a `Forked`
        self.run("ip link set lo up")

    def run(self, command):
        program, *arguments = command.split()
        inside = [needs.program("nsenter"), f"--net={self.path}", needs.program(program)]
        return subprocess.check_output([*inside, *arguments], text=True)

    @contextmanager
    def dropping(self, match):
        """Arriving packets, as iptables matches them. The list that it gives gets their count."""
        self.run(f"iptables -A INPUT {match} -j DROP")
        yield (dropped := [])
        dropped.append(int(self.run("iptables -L INPUT -nvx").splitlines()[-1].split()[0]))
        self.run(f"iptables -D INPUT {match} -j DROP")

    def close(self):
        self._thread.shutdown()
        os.close(self._namespace)


@contextmanager
def hosts(count):
    """They are joined by a bridge, which is in a namespace too."""
    switch, made = Host(), []
    try:
        switch.run("ip link add name bridge0 up type bridge")
        for number in range(1, count + 1):
            made.append(host := Host(f"10.77.0.{number}"))
            switch.run(f"ip link add name port{number} type veth peer name eth0 netns {host.path}")
            switch.run(f"ip link set dev port{number} master bridge0 up")
            host.run(f"ip address add {host.address}/24 dev eth0")
            host.run("ip link set dev eth0 up")
        yield made
    finally:
        for host in switch, *made:
            host.close()
