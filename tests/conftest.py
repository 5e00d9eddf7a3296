import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import shardwell as sw
from shardwell.protocol.model import split_name
from support import needs
from support.devices import require_device
from support.image import image_in
from support.kubernetes import control_plane
from support.s3 import S3Server
from support.shards import ROOT, Shards, http

# The workers fill the cores already, and idle threads that spin would only slow them.
for _library in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"):
    os.environ.setdefault(_library, "1")
# A background job ignores these signals, and so would every process that a test stops with them.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
if "SHARDWELL_TEST_DATA" in os.environ:  # tests run in another directory
    os.environ["SHARDWELL_TEST_DATA"] = str(Path(os.environ["SHARDWELL_TEST_DATA"]).resolve())
_numbers = itertools.count()
_FOLDERS_AT_START = pytest.StashKey[set]()


@pytest.fixture(scope="session", autouse=True)
def working_directory(tmp_path_factory):
    """Commands keep their data under the working directory by default."""
    with contextlib.chdir(tmp_path_factory.mktemp("working-directory")):
        yield


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="session")
def shared_clusters(store):
    with Shards(1, store) as one, Shards(2, store) as two, Shards(3, store) as three:
        yield {1: one, 2: two, 3: three}


@pytest.fixture
def clusters(shared_clusters):
    """Clusters of 1, 2 and 3 shards over one store. Tests share them, and leave them running.

    Each test finds them with no table in any namespace. The store keeps other tests' checkpoints.
    """
    yield shared_clusters
    for cluster in shared_clusters.values():
        listing = http.get(f"{cluster.url}/v1/tables", headers={"shardwell-namespace": "*"})
        for table, namespace in map(split_name, listing.raise_for_status().json()["tables"]):
            with sw.connect_sync(cluster.url, namespace=namespace) as ps:
                ps.drop_table(table)


@pytest.fixture(scope="module", params=["own", "stock"])
def either_server(request, store):
    """As `clusters`, under the shard's own HTTP connections and then under uvicorn's."""
    flags = ["--stock-http"] * (request.param == "stock")
    with Shards(1, store, flags) as one, Shards(2, store, flags) as two:
        yield {1: one, 2: two}


@pytest.fixture
def connect(clusters, store):
    """Opens "local" or a shared cluster by its size, and drops its tables afterwards."""
    clients = []

    def connect(where, **options):
        if where == "local":
            clients.append(sw.connect_sync("local", checkpoints=store, **options))
        else:
            clients.append(sw.connect_sync(clusters[where].url, **options))
        return clients[-1]

    yield connect
    for client in clients:
        with client:
            for table in client.tables():
                client.drop_table(table)


@pytest.fixture(params=["local", 2])
def ps(request, connect):
    return connect(request.param)


@pytest.fixture
def name():
    """A checkpoint name that no other test uses."""
    return f"checkpoint-{next(_numbers)}"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        server.start()
        yield server


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    if os.geteuid():
        needs.lacking("root, to build and run the image")
    needs.program("buildah")
    needs.program("mmdebstrap")
    folder = Path(os.environ.get("SHARDWELL_TEST_IMAGE") or tmp_path_factory.mktemp("image"))
    yield image_in(folder)
    if "SHARDWELL_TEST_IMAGE" not in os.environ:
        shutil.rmtree(folder, ignore_errors=True)  # some gigabytes


@pytest.fixture(scope="session")
def shared_plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as plane:
        yield plane


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked as slow")
    parser.addoption("--smoke", action="store_true", help="run only each file's first quick test")


def pytest_configure(config):
    if config.option.durations is None:
        config.option.durations, config.option.durations_min = 15, 1.0


def _folders_in_repository():
    ignored = ("__pycache__", "build", "dist")
    return {path for path in ROOT.glob("[!.]*") if path.is_dir() and path.name not in ignored}


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session):
    """Kernels are compiled once, and not by every worker and its shards at the same time."""
    if not hasattr(session.config, "workerinput"):
        session.stash[_FOLDERS_AT_START] = _folders_in_repository()
        subprocess.run([sys.executable, "-m", "support.warm_start"], check=True)


def pytest_sessionfinish(session):
    """Fail the run if a test has left a data folder or a checkpoint store in the repository."""
    if _FOLDERS_AT_START in session.stash:
        for folder in sorted(_folders_in_repository() - session.stash[_FOLDERS_AT_START]):
            reporter = session.config.pluginmanager.get_plugin("terminalreporter")
            reporter.write_line(f"\nFAILED: a test left {folder} behind", red=True)
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("left out: it is slow, and runs with `make test SLOW=1`")
    if item.get_closest_marker("cuda"):
        require_device()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.option.smoke:
        first_of_file = {}
        for item in items:
            if not item.get_closest_marker("slow"):
                first_of_file.setdefault(item.path, item)
        config.hook.pytest_deselected(items=list(set(items) - set(first_of_file.values())))
        items[:] = first_of_file.values()
    # The longest go first, so that no worker is left running alone at the end.
    items.sort(key=lambda item: _worker_group(item) != "image")
    for item in items:
        if group := _worker_group(item):
            item.add_marker(pytest.mark.xdist_group(group))


def _worker_group(item):
    """Name the tests that must share a worker with this one. Most can run on any worker."""
    if item.path.stem in ("test_image", "test_kubernetes"):
        return "image"
    fixtures = item._fixtureinfo.name2fixturedefs.values()
    # A module's fixture is costly to set up again, and its tests may build on one another.
    return item.path.stem if any(fixture[-1].scope == "module" for fixture in fixtures) else None
