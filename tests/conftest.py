import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import shardwell as sw
from support import needs
from support.image import image_in
from support.kubernetes import control_plane
from support.s3 import S3Server
from support.shards import Shards

# The workers fill the cores already, and idle threads that spin would only slow them.
for _library in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"):
    os.environ.setdefault(_library, "1")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
_numbers = itertools.count()


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="session")
def clusters(store):
    """Clusters of 1, 2 and 3 shards over one store. Tests share them, and leave them running."""
    with Shards(1, store) as one, Shards(2, store) as two, Shards(3, store) as three:
        yield {1: one, 2: two, 3: three}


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


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session):
    """Kernels are compiled once, and not by every worker and its shards at the same time."""
    if not hasattr(session.config, "workerinput"):
        subprocess.run([sys.executable, "-m", "support.warm_start"], check=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("left out: it is slow, and runs with `make test SLOW=1`")
    if item.get_closest_marker("cuda") and not needs.module("torch").cuda.is_available():
        pytest.skip("left out: needs a GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With several workers each file stays on one, and so do all that may need the image."""
    slow = {"test_image", "test_kubernetes"}
    # The longest go first, so that no worker is left running alone at the end.
    items.sort(key=lambda item: (item.path.stem not in slow, item.path.stem != "test_train"))
    for item in items:
        item.add_marker(
            pytest.mark.xdist_group("image" if item.path.stem in slow else item.path.stem)
        )
