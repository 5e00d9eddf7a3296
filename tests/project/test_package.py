"""The public surface, and the package as users install it."""

import ast
import asyncio
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

import shardwell as sw
import shardwell.data
from support.shards import ROOT


def test_the_public_names():
    assert set(sw.__all__) == {
        *("connect", "connect_sync", "launch", "hash_ids", "Client", "SparseTable", "DenseTable"),
        *("SyncClient", "SyncSparseTable", "SyncDenseTable"),
        *("SparseSpec", "DenseSpec", "Zeros", "Uniform", "Normal"),
        *("SGD", "AdaGrad", "RowWiseAdaGrad", "Adam", "AdamW", "Ftrl", "Sum"),
        *("TableStats", "ShardInfo", "Checkpoint", "Release", "Description"),
        *("ShardwellError", "InvalidInputError", "NotFoundError", "ConflictError"),
        *("ClusterError", "CheckpointError", "UnavailableError", "PartialWriteError"),
        *("AccessError", "MemoryLimitError", "DiskFullError", "GroupError"),
        *("Member", "Communicator", "SyncMember", "SyncCommunicator", "Scores"),
        *("Counts", "AdmitByCount", "AdmitByProbability", "AdmitByScore"),
        *("PaddleSGD", "PaddleAdaGrad", "PaddleAdaGradV2", "PaddleStdAdaGrad", "PaddleAdam"),
        *("PaddleSharedAdam", "PaddleDenseAdam", "PaddleD2SumAdam", "PaddleSummary"),
    }


@pytest.mark.parametrize("kind", ["Client", "SparseTable", "DenseTable", "Member", "Communicator"])
def test_the_blocking_client_has_every_call(kind):
    calls = inspect.getmembers(getattr(sw, kind), inspect.iscoroutinefunction)
    documented = {name: call.__doc__ for name, call in calls if name[0] != "_" and call.__doc__}
    public = {name for name, text in documented.items() if not text.startswith("Internal:")}
    assert public and public <= set(dir(getattr(sw, f"Sync{kind}")))


def test_the_blocking_client_works_inside_a_running_loop():
    async def notebook_cell():
        with sw.connect_sync("local") as ps:
            table = ps.create_table(sw.DenseSpec("d", (2,)))
            assert table.pull().tolist() == [0, 0]
        with pytest.raises(sw.InvalidInputError, match="closed"):
            table.pull()

    asyncio.run(notebook_cell())


def test_a_trainer_imports_no_server():
    code = "import sys, shardwell; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {
        "fastapi",
        "uvicorn",
        "shardwell_server",
        "shardwell_jobs",
        "torch",
        "polars",
        "pyarrow",
        "pandas",
    }.isdisjoint(modules)
    sources = (ROOT / "client").rglob("*.py")
    assert not [path for path in sources if "shardwell_server" in path.read_text()]


def test_the_jobs_import_only_public_names_of_the_client():
    """The import contract sees modules. This also sees names, and imports made for typing."""
    public = {"shardwell": sw.__all__, "shardwell.data": shardwell.data.__all__}
    used = set()
    for path in (ROOT / "app/shardwell_jobs").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                used |= {(node.module, alias.name) for alias in node.names}
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "sw":
                used.add(("shardwell", node.attr))
    assert ("shardwell", "connect") in used
    assert not [
        (module, name)
        for module, name in used
        if module.partition(".")[0] in ("shardwell", "shardwell_server")
        and name not in public.get(module, ())
    ]


def test_help_imports_no_job():
    code = """
import sys
from shardwell_server.cli.main import app
app(["train", "--help"], standalone_mode=False)
print(*sys.modules, file=sys.stderr)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "--replace" in done.stdout
    assert {"numba", "pyarrow", "shardwell_server.launcher"}.isdisjoint(done.stderr.split())


@pytest.mark.slow
def test_installed_from_a_wheel_and_from_git_it_trains(tmp_path):
    def call(*command, cwd=tmp_path, **options):
        return subprocess.check_output(list(map(str, command)), cwd=cwd, text=True, **options)

    source, programs = tmp_path / "source", tmp_path / "venv/bin"
    for folder in ("client", "app"):
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], [*author, "commit", "-m", "all"]):
        call("git", *step, cwd=source)
    call(sys.executable, "-m", "build", "--outdir", tmp_path, source)
    call(sys.executable, "-m", "venv", programs.parent)
    installed = []
    for requirement in (next(tmp_path.glob("*.whl")), f"git+{source.as_uri()}"):
        call(programs / "pip", "uninstall", "--yes", "shardwell")
        call(programs / "pip", "install", "--no-compile", requirement)
        files = programs.parent.glob("lib/*/site-packages/shardwell*/**/*.py*")
        installed.append({file: file.read_bytes() for file in files})
    assert installed[0] == installed[1]
    assert list(programs.parent.rglob("shardwell/py.typed"))
    # With this PATH there is no compiler to be found.
    output = call(
        "shardwell",
        "train",
        "--json",
        "--epochs=1",
        "--shards=1",
        env={"PATH": str(programs), "NUMBA_OPT": "0"},
    )
    assert json.loads(output)["auc_after_reload"] > 0.7


@pytest.mark.slow
def test_it_trains_with_the_oldest_dependencies_that_it_allows(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    bounds = [*project["dependencies"], *extras["k8s"], *extras["s3"]]
    oldest = [re.sub(r">=([\d.]+).*", r"==\1", each) for each in bounds]
    assert all("==" in each for each in oldest)
    python = tmp_path / "bin/python"
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile", ROOT, *oldest]
    options = {"cwd": tmp_path, "check": True, "env": os.environ | {"PYTHONPATH": ""}}
    subprocess.run(install, **options)
    optional = "import shardwell_server.replication.lease, shardwell_server.stores.s3"
    subprocess.run([python, "-c", optional], **options)
    options["env"]["NUMBA_OPT"] = "0"  # or compiling takes most of the time
    train = [python, "-m", "shardwell_server", "train", "--json", "--epochs=1", "--shards=1"]
    output = subprocess.run(train, stdout=subprocess.PIPE, **options).stdout
    assert json.loads(output)["auc_after_reload"] > 0.7
