"""The guides to serving and to erasing a user, run from top to bottom, and their examples."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import shardwell as sw
from support import needs
from support.erasure import files_with
from support.shards import ROOT, SHARDWELL, Forked, Shards, free_ports, run, status_of, wait_for

PAGES = "".join((ROOT / "docs" / page).read_text() for page in ("serving.md", "erasing.md"))
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", PAGES, re.MULTILINE | re.DOTALL)


class Guide(ExitStack):
    """A folder with the guide's training cluster, and other ports in place of the guide's."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.training = self.enter_context(
            Shards(1, folder / "checkpoints", [f"--data-dir={folder}/data"])
        )
        ports = [*self.training.ports, *free_ports(2)]
        self._ports = dict(zip(["8470", "8480", "8481"], ports, strict=True))
        self.serving = self._moved("http://127.0.0.1:8480")
        path = f"{Path(SHARDWELL).parent}{os.pathsep}{os.environ['PATH']}"
        self._environment = os.environ | {"PATH": path, "no_proxy": "*"}

    def run(self, language, code):
        code, options = self._moved(code), {"cwd": self.folder, "env": self._environment}
        if code.endswith("&\n"):
            return self._serve(code)
        if language == "py" and "def build" in code:
            return (self.folder / "shop.py").write_text(code) and ""
        if language == "py":
            return run(code=f"import sys; sys.path.insert(0, '.')\n{code}", **options).stdout
        if code.startswith("shardwell"):
            lines = map(shlex.split, code.splitlines())
            return "".join(run(*line[1:], **options).stdout for line in lines)
        program, file = {
            "bash": ("bash", "example.sh"),
            "js": ("node", "lookup.mjs"),
            "java": ("java", "Lookup.java"),
        }[language]
        (self.folder / file).write_text("set -e\n" * (program == "bash") + code)
        return subprocess.check_output([needs.program(program), file], text=True, **options)

    def _serve(self, code):
        export, *commands = map(shlex.split, code.splitlines())
        environment = self._environment | dict([export[1].split("=")])
        for command in commands:
            shard = Forked(command[1:-1], environment, folder=self.folder)
            self.callback(shard.wait)
            self.callback(shard.kill)
        for url in environment["SHARDWELL_PEERS"].split(","):
            wait_for(lambda url=url: status_of(f"{url}/readyz") == 200)
        return ""

    def start_serving(self):
        self.run(*next(each for each in BLOCKS if each[1].endswith("&\n")))

    def _moved(self, code):
        return re.sub(r"\b84[78]\d\b", lambda port: str(self._ports[port[0]]), code)


@pytest.fixture
def guide(tmp_path):
    with Guide(tmp_path) as guide:
        yield guide


@pytest.mark.slow
def test_the_steps_work_in_order(guide):
    needs.module("torch")
    outputs = []
    for language, code in (each for each in BLOCKS if each[0] in ("py", "bash")):
        if "ps.purge()" in code:
            with sw.connect_sync(guide.training.url) as ps:
                rows = ps.table("shoppers").pull(sw.hash_ids("shopper", ["grace", "ada"]))
                monday = ps.load_table("shoppers", "monday", into="monday")
                erased = [rows[0], *monday.pull(sw.hash_ids("shopper", ["grace"]))]
                ps.drop_table("monday")
            holders = {name.partition("/")[0] for name in files_with(guide.folder, erased)}
            assert holders == {"checkpoints", "data"}
        outputs.append(guide.run(language, code))
        for promised in re.findall(r"print\(.*\)  # (.*)", code):
            assert promised in outputs[-1].splitlines()
    *_, lookup, rollback, _ = outputs
    assert (json.loads(lookup)["found"], json.loads(lookup)["version"]) == (
        [True, False],
        "tuesday",
    )
    assert "prod is back at monday" in rollback
    assert files_with(guide.folder, erased) == [] != files_with(guide.folder, rows[1:])


@pytest.mark.parametrize(("language", "file"), [("js", "lookup.mjs"), ("java", "Lookup.java")])
def test_other_languages_get_the_trained_rows(guide, language, file):
    with sw.connect_sync(guide.training.url) as ps:
        table, keys = ps.create_table(sw.SparseSpec("shoppers", 2)), sw.hash_ids("shopper", ["ada"])
        table.set(keys, [[0.5, -3]])
        ps.save("monday")
        ps.publish("monday")
    guide.start_serving()
    answer = json.loads(guide.run(language, (ROOT / "examples" / file).read_text()))
    by_key = answer.get("byKey", answer)
    assert (by_key["values"], by_key["found"], by_key["version"]) == ([[0.5, -3]], [True], "monday")
    if language == "js":
        assert answer["byId"]["values"][0] == [0.5, -3] and answer["byId"]["found"] == [True, False]


def made_up_ratings(folder):
    """Some films are better than others, and some viewers rate only once."""
    rng, count = np.random.default_rng(0), 14_000
    users, films = rng.zipf(1.3, count) % 100_000, rng.integers(100, size=count)
    ratings = np.clip(3.5 + rng.normal(size=100)[films] + rng.normal(size=count) / 2, 1, 5).round()
    np.savetxt(folder / "u.data", np.column_stack([users, films, ratings, np.arange(count)]), "%d")
    return folder / "u.data"


@pytest.mark.slow
@pytest.mark.parametrize("data", ["made up", pytest.param("MovieLens", marks=pytest.mark.slow)])
def test_a_week_is_served_without_an_error_and_its_bad_day_rolled_back(guide, data):
    needs.module("torch")
    file = (
        made_up_ratings(guide.folder) if data == "made up" else needs.public_data("ml-100k/u.data")
    )
    guide.start_serving()
    command = [sys.executable, ROOT / "examples/week_of_ratings.py", file]
    command += ["--url", guide.training.url, "--serving", guide.serving]
    output = subprocess.check_output(command, text=True)
    print(output)
    steps = re.findall(r"^(.*): .*AUC (.*)", output, re.MULTILINE)
    days = [f"day-{day}" for day in range(1, 8)]
    assert [step for step, _ in steps] == [*days[:5], "rolled back to day-4", *days[5:]]
    auc = {step: float(value) for step, value in steps}
    assert auc["rolled back to day-4"] == auc["day-4"] > auc["day-5"] and auc["day-7"] > 0.7
    assert sum(map(int, re.findall(r"(\d+) rows evicted", output))) > 0
    with sw.connect_sync(guide.training.url) as ps, sw.connect_sync(guide.serving) as reader:
        kept = [(each.name, each.base) for each in ps.checkpoints()]
        assert kept == [("day-4", "day-3"), ("day-6", "day-4"), ("day-7", "day-6")]
        assert [each.name for each in ps.releases()] == days[:4] + days[5:]
        assert reader.tables()["films"].rows == ps.tables()["films"].rows
