"""Runs the examples in the README and the manual, and holds their facts against the code."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from shardwell.protocol.errors import STATUSES
from shardwell_server.cli.main import app
from support import needs
from support.shards import ROOT, SHARDWELL, free_ports, run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PATH = f"{Path(SHARDWELL).parent}{os.pathsep}{os.environ['PATH']}"


def examples(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def run_example(tmp_path_factory):
    """Runs code against the cluster that the README starts, moved to free ports."""
    needs.program("curl")
    folder, ports = tmp_path_factory.mktemp("docs"), free_ports(2)
    options = {"cwd": folder, "env": os.environ | {"PATH": PATH, "no_proxy": "*"}, "text": True}

    def moved(code):
        return code.replace("8470", str(ports[0])).replace("8471", str(ports[1]))

    def run_example(language, code):
        if language == "python":
            return run(code=moved(code), **options).stdout
        if re.fullmatch(r"(shardwell [^\n|\\]*\n)+", code):
            return "".join(
                run(*shlex.split(line)[1:], **options).stdout for line in moved(code).splitlines()
            )
        return subprocess.check_output(["bash", "-ec", moved(code)], **options)

    (up,) = [code for _, code in examples(PAGES[0]) if code.startswith("shardwell up")]
    with subprocess.Popen(shlex.split(moved(up)), stdout=subprocess.PIPE, **options) as cluster:
        try:
            assert "ready" in cluster.stdout.readline()
            # Other pages use its table, also where the README's PyTorch example cannot run.
            run_example(*next(each for each in examples(PAGES[0]) if "import numpy" in each[1]))
            yield run_example
        finally:
            cluster.send_signal(signal.SIGTERM)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(run_example, page):
    if any("import torch" in code for _, code in examples(page)):
        needs.module("torch")
    for language, code in examples(page) * (2 if page == PAGES[0] else 1):  # the README's, twice
        if not code.startswith(("make ", "shardwell up")):
            output = run_example(language, code)
            for promised in re.findall(r"print\(.*\)  # (.*)", code):
                assert promised in output.splitlines()


@pytest.mark.slow
def test_make_demo_runs_the_main_job(tmp_path):
    # -o: this environment is in use, so make must not install into it again.
    make = [needs.program("make"), "demo", f"VENV={sys.prefix}", "-o", f"{sys.prefix}/installed"]
    options = {"cwd": ROOT, "env": os.environ | {"SHARDWELL_CHECKPOINTS": str(tmp_path)}}
    assert "reloaded into 3 shards" in subprocess.check_output(make, text=True, **options)
    assert list(tmp_path.glob("*/manifest.json"))


def test_the_wire_page_lists_every_error_code_under_its_status():
    rows = re.findall(r"^\| (\d{3}) \| (.*)", (ROOT / "docs/wire.md").read_text(), re.MULTILINE)
    listed = {code: int(status) for status, row in rows for code in re.findall(r"`(\w+)`", row)}
    assert listed | {"still_running": 202} == STATUSES


def test_the_commands_page_has_every_command_and_every_flag_of_serve():
    page, commands = (ROOT / "docs/commands.md").read_text(), typer.main.get_command(app).commands
    flags = [each.opts[0] for each in commands["serve"].params if not each.hidden]
    names = [name for name, command in commands.items() if not command.hidden]
    assert [name for name in [*names, *flags] if not re.search(f"`{name}[` ]", page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / file if file else page).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings),
        ]


@pytest.mark.slow
def test_the_api_reference_is_current():
    needs.module("torch")
    written = subprocess.check_output([sys.executable, ROOT / "docs/write_api.py"], text=True)
    assert written == (ROOT / "docs/api.md").read_text()


def undefined_types(reference):
    """Return the client's classes and aliases that the reference mentions but does not define."""
    source = "".join(path.read_text() for path in (ROOT / "client").rglob("*.py"))
    definition = r"^(?:class )?(_?[A-Z]\w*)(?:[(:]| = )"
    stubs = "".join(re.findall(r"^```py\n(.*?)^```", reference, re.MULTILINE | re.DOTALL))
    docstring = re.compile(r'""".*?"""', re.DOTALL)
    quoted = re.findall(r"`(\w+)", "".join(docstring.findall(stubs)))
    mentioned = {*re.findall(r"(?<![\w.])\w+", docstring.sub("", stubs)), *quoted}
    mentioned |= set(re.findall(r"\b[a-z_]+(?<!nn)\.([A-Z]\w*)", docstring.sub("", stubs)))
    defined = set(re.findall(definition, stubs, re.MULTILINE))
    defined |= {f"Sync{name}" for name in defined if f"`Sync{name}`" in reference}
    return (mentioned & set(re.findall(definition, source, re.MULTILINE))) - defined


def test_the_api_reference_defines_every_type_of_ours_that_it_mentions():
    reference = (ROOT / "docs/api.md").read_text()
    assert undefined_types(reference) == set()
    for name in ("CacheStats", "Gradients", "Progress", "Format", "SparseSpec"):
        without_it = re.sub(rf"^(class )?{name}\b", "", reference, flags=re.MULTILINE)
        assert undefined_types(without_it) == {name}


def test_troubleshooting_explains_every_error_code_and_no_other():
    page = (ROOT / "docs/troubleshooting.md").read_text()
    entries = re.findall(r"^- ((?:`\w+`,? ?)+)(?:\(retried\))?: ", page, re.MULTILINE)
    assert sorted(re.findall(r"\w+", " ".join(entries))) == sorted(STATUSES)


def build_site(root, site):
    needs.installed("sphinx", "myst_parser", "furo")
    command = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning"]
    command += ["--conf-dir", ROOT / "docs/site", root, site]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
def test_the_site_has_every_page_no_broken_link_and_a_search_by_code(tmp_path):
    built = build_site(ROOT, tmp_path)
    assert built.returncode == 0, built.stderr
    index = json.loads((tmp_path / "searchindex.js").read_text().partition("(")[2][:-1])
    assert {str(page.relative_to(ROOT)) for page in PAGES} <= set(index["filenames"])
    for word in ("out_of_memori", "table_lost", "idempot", "atom", "authent", "wal"):  # stems
        assert word in index["terms"]
    reference = index["filenames"].index("docs/api.md")
    for name in ("verify_checkpoint", "paddled2sumadam", "syncmemb", "rows_per_shard"):
        pages = index["terms"][name]
        assert reference in (pages if isinstance(pages, list) else [pages])


@pytest.mark.slow
def test_the_site_refuses_a_broken_link(tmp_path):
    (tmp_path / "docs/site").mkdir(parents=True)
    (tmp_path / "docs/site/contents.rst").write_text(".. toctree::\n\n   /README\n   /docs/page\n")
    (tmp_path / "README.md").write_text("# A\n[a](docs/no-page.md) [b](docs/page.md#no-heading)")
    (tmp_path / "docs/page.md").write_text("# Heading")
    built = build_site(tmp_path, tmp_path / "build")
    assert built.returncode and "no-page" in built.stderr and "no-heading" in built.stderr
