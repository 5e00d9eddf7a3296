"""What the last release documented is still offered, and its manual's programs still run.

`surface/` lists that release's names, parameters, flags, routes, fields, error codes and metrics.
To break one on purpose, give the upgrade step in CHANGELOG.md, and delete its line in the same
commit. At a release, `generate.py RELEASE surface` writes the lists afresh.
"""

import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from promises.cluster import FolderCluster
from support import needs, releases
from support.launching import launch
from support.shards import ROOT, SHARDWELL, Forked, Shards, free_ports, run, status_of, wait_for

LAST_RELEASE = "0.2"
HERE = Path(__file__).parent
LISTER = HERE / "programs/surface.py"
# The edits that CHANGELOG.md asks of that release's examples. This one compares a model in training
# mode with a served one in eval mode, where an unseen id now gives zeros.
UPGRADE_STEPS = {
    "week_of_ratings.py": {
        f"swt.Embedding({table})": f'swt.Embedding({table}, missing="initial")'
        for table in ("users", "items")
    }
}


def assert_still_offered(part, listing):
    promised = (HERE / f"surface/{part}.txt").read_text().splitlines()
    lost = sorted(set(promised) - set(listing.splitlines()))
    assert not lost, "\n".join([f"These lines of surface/{part}.txt no longer hold:", *lost])


def test_names_flags_routes_and_error_codes_remain(tmp_path):
    with FolderCluster(Forked, tmp_path, free_ports(1)) as cluster:
        listing = run("core", ROOT / "docs", cluster.url, code=LISTER.read_text()).stdout
    assert_still_offered("core", listing)


@pytest.mark.slow
def test_pytorch_names_remain():
    needs.installed("torch", "lightning", "accelerate", "torchrec")
    assert_still_offered("torch", launch(LISTER, "torch", ROOT / "docs", ""))


@pytest.fixture
def last_release(tmp_path):
    if not releases.is_in_history(LAST_RELEASE):
        needs.lacking(f"the git history, with release {LAST_RELEASE}")
    return releases.extract(LAST_RELEASE, tmp_path / "release")


def code_blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
def test_the_programs_in_its_manual_run(last_release, tmp_path):
    """They run in order, against the cluster that its README starts, moved to free ports."""
    needs.installed("torch"), needs.program("curl")
    ports = dict(zip(["8470", "8471"], free_ports(2), strict=True))
    path = f"{Path(SHARDWELL).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path, "no_proxy": "*"}, "text": True}
    pages = [last_release / "README.md", *sorted(last_release.glob("docs/*.md"))]
    (_, up), *blocks = [
        (language, re.sub("847[01]", lambda port: str(ports[port[0]]), code))
        for page in pages
        for language, code in code_blocks(page)
        if not code.startswith("make ")
    ]
    assert up.startswith("shardwell up") and len(blocks) > 20

    def output_of(language, code):
        if language == "python":
            return run(code=code, **options).stdout
        if re.fullmatch(r"(shardwell [^\n|\\]*\n)+", code):  # forks start sooner than the command
            commands = map(shlex.split, code.splitlines())
            return "".join(run(*command[1:], **options).stdout for command in commands)
        return subprocess.check_output(["bash", "-ec", code], **options)

    with subprocess.Popen(shlex.split(up), stdout=subprocess.PIPE, **options) as cluster:
        try:
            assert any(f"ready at http://127.0.0.1:{ports['8470']}" in n for n in cluster.stdout)
            for language, code in blocks:
                output = output_of(language, code).splitlines()
                for promised in re.findall(r"print\(.*\)  # (.*)", code):
                    assert promised in output, code
        finally:
            cluster.send_signal(signal.SIGTERM)


def write_data(folder):
    """Write small files in the layouts of MovieLens and Criteo, which the examples read."""
    rng, count = np.random.default_rng(0), 7000
    users, films = rng.zipf(1.3, count) % 1000, rng.integers(100, size=count)
    ratings = np.clip(3.5 + rng.normal(size=100)[films] + rng.normal(size=count) / 2, 1, 5).round()
    times = 10**9 + np.arange(count)
    np.savetxt(folder / "u.data", np.column_stack([users, films, ratings, times]), "%d", "\t")
    clicks = np.column_stack([rng.integers(2, size=3000), rng.integers(9, 99, size=(3000, 39))])
    np.savetxt(folder / "criteo.tsv", clicks, ["%d"] * 14 + ["%08x"] * 26, "\t")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "package"),
    [
        ("patched_model.py", "numpy"),
        ("split_model.py {url}", "torch"),
        ("deepfm.py {folder}/criteo.tsv --url {url} --epochs 1", "torch"),
        ("two_towers.py {folder}/u.data --url {url} --epochs 1", "torch"),
        ("week_of_ratings.py {folder}/u.data --url {url} --serving {serving}", "torch"),
        ("with_accelerate.py --url {url}", "accelerate"),
        ("with_jax.py --url {url}", "jax"),
        ("with_lightning.py --url {url}", "lightning"),
        ("with_torchrec.py {folder}/criteo.tsv --url {url}", "torchrec"),
    ],
    ids=lambda text: text.split()[0],
)
def test_its_examples_run(last_release, tmp_path, command, package):
    needs.installed(package)
    name, *arguments = command.split()
    example, todays = last_release / "examples" / name, ROOT / "examples" / name
    if todays.exists() and todays.read_bytes() == example.read_bytes():
        pytest.skip("left out: the example has not changed, so its own test covers it")
    for old, new in UPGRADE_STEPS.get(name, {}).items():
        assert old in example.read_text()
        example.write_text(example.read_text().replace(old, new))
    write_data(tmp_path)
    with (
        Shards(2, tmp_path / "store") as training,
        Shards(1, tmp_path / "store", ["--read-only", "--channel=prod"], wait=False) as serving,
    ):
        wait_for(lambda: status_of(f"{serving.url}/healthz") == 200)
        places = {"folder": tmp_path, "url": training.url, "serving": serving.url}
        arguments = [argument.format(**places) for argument in arguments]
        assert launch(example, *arguments, ranks=int(name == "deepfm.py"))  # it is for torchrun
