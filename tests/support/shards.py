"""Real `shardwell serve` processes on loopback, which a test can kill and restart."""

import fcntl
import multiprocessing
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[2]
SHARDWELL = str(Path(sys.executable).with_name("shardwell"))
http = httpx.Client(trust_env=False, timeout=60, limits=httpx.Limits(max_keepalive_connections=0))
_handed_out = set()
_port_locks = os.open(
    Path(tempfile.gettempdir(), f"shardwell-test-ports-{os.getuid()}"), os.O_WRONLY | os.O_CREAT
)
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["support.warm_start"])
# The server of forks does not get this process's path.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")])
)


def free_ports(count):
    """Consecutive, and below the range from which outgoing connections take theirs."""
    while True:
        first = random.SystemRandom().randrange(15_000, 30_000)
        ports = range(first, first + count)
        if _handed_out.isdisjoint(ports) and _reserve(ports) and all(map(_is_free, ports)):
            _handed_out.update(ports)
            return list(ports)


def _reserve(ports):
    """Lock a byte for each port. It looks free to other workers whenever its shard is down."""
    try:
        fcntl.lockf(_port_locks, fcntl.LOCK_EX | fcntl.LOCK_NB, len(ports), ports.start)
    except BlockingIOError:
        return False
    return True


def _is_free(port):
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
        return True


def wait_for(condition, timeout_s=120, pause_s=0.02):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause_s)
    return result


def status_of(url, client=http):
    try:
        return client.get(url).status_code
    except httpx.TransportError:
        return None


def peak_bytes(process):
    """Its largest resident size so far, by the kernel's count."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10


def requests_seen(url):
    """How many pulls and pushes a shard has answered."""
    lines = http.get(f"{url}/metrics").text.splitlines()
    counts = [each for each in lines if each.startswith("shardwell_request_seconds_count")]
    return sum(float(each.split()[-1]) for each in counts if 'operation="Pu' in each)


def run(*arguments, check=True, code=None, timeout=None, **options):
    """The `shardwell` command, or some Python `code`, to its end."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = Forked(
            list(map(str, arguments)), options.get("env"), outputs, options.get("cwd"), code
        )
        try:
            status = process.wait(timeout)
        finally:
            process.kill()
        done = subprocess.CompletedProcess(
            arguments, status, *(each.read_text() for each in outputs)
        )
    assert status is not None and (not check or status == 0), done.stderr
    return done


@contextmanager
def running(command, log):
    with log.open("a") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield process
        finally:
            process.kill()


def _run_shardwell(arguments, environment, outputs, folder, code):
    from shardwell_server.cli.main import main

    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder or ".")
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    sys.argv = ["shardwell", *arguments]
    exec(code, {"__name__": "__main__"}) if code else main()


class Forked:
    """A process that runs `shardwell`, forked from one that has its imports and kernels ready."""

    def __init__(self, arguments, environment=None, outputs=(), folder=None, code=None):
        self._process = _FORKS.Process(
            target=_run_shardwell,
            args=(arguments, environment or dict(os.environ), outputs, folder, code),
            daemon=True,
        )
        self._process.start()
        self.pid, self.kill, self.terminate = (
            self._process.pid,
            self._process.kill,
            self._process.terminate,
        )

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


class Shards:
    def __init__(self, count, store=None, flags=(), prefix=(), wait=True, https=None, **popen):
        """`https` is an httpx client that trusts the shards, if they use TLS."""
        self.flags = flags
        self._http = https or http
        self.ports = free_ports(count)
        self.urls = [f"http{'s' if https else ''}://127.0.0.1:{port}" for port in self.ports]
        self.url = self.urls[0]
        self.store = store
        self.processes = [None] * count
        self._command = [
            *prefix,
            SHARDWELL,
            "serve",
            "--log-level=error",
            "--peers",
            ",".join(self.urls),
        ]
        self._popen = popen
        self._is_forked = not (
            prefix or popen.keys() - {"env"} or "NUMBA_CACHE_DIR" in popen.get("env", ())
        )
        try:
            self.start(*range(count), wait=wait)
        except BaseException:
            self.kill(*(shard for shard, each in enumerate(self.processes) if each))
            raise

    def start(self, *shards, wait=True):
        for shard in shards:
            command = [
                *self._command,
                *self.flags,
                f"--shard={shard}",
                f"--port={self.ports[shard]}",
            ]
            command += [f"--checkpoints={self.store}"] if self.store else []
            if not any(str(flag).startswith("--data-dir") for flag in command):
                command.append("--in-memory")
            if self._is_forked:
                self.processes[shard] = Forked(command[1:], self._popen.get("env"))
            else:
                self.processes[shard] = subprocess.Popen(
                    command, **{"stdout": subprocess.DEVNULL} | self._popen
                )
        for shard in shards if wait else ():
            wait_for(lambda shard=shard: self._is_ready(shard))

    def kill(self, *shards):
        for shard in shards:
            self.processes[shard].kill()
            getattr(self.processes[shard], "communicate", self.processes[shard].wait)()

    def restart(self, *shards):
        self.kill(*shards)
        self.start(*shards)

    def _is_ready(self, shard):
        assert self.processes[shard].poll() is None, "the shard ended"
        return status_of(f"{self.urls[shard]}/readyz", self._http) == 200

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill(*range(len(self.processes)))
