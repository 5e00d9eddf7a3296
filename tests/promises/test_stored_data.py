"""What earlier releases stored still opens, with the contents that those releases reported.

`scenarios.py` describes each fixture, and `generate.py` says how to write new ones.
"""

import json
import shlex
import shutil
import tarfile
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest

import shardwell as sw
from promises import workload
from promises.cluster import FolderCluster, fixed_ports_lock, http
from promises.workload import connect, observe
from support import needs
from support.launching import launch
from support.shards import Forked, free_ports, run, status_of, wait_for

STORED = Path(__file__).with_name("stored")
RELEASES = sorted(path.parent.name for path in STORED.glob("*/everything.tar.xz"))
PENDING = sorted(path.name.removesuffix(".tar.xz") for path in STORED.glob("0.2/pending-*"))
every_release = pytest.mark.parametrize("release", RELEASES)


@pytest.fixture
def unpack(tmp_path):
    """Extracts a fixture into `tmp_path`, and returns what its release reported about it."""

    def unpack(release, name):
        with tarfile.open(STORED / release / f"{name}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        return json.loads((tmp_path / "expected.json").read_text())

    return unpack


def narrowed(actual, expected):
    """Return `actual` without the fields that later releases have added."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: narrowed(actual[key], expected[key]) for key in expected if key in actual}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(narrowed, actual, expected))
    return actual


def assert_tables(actual, expected):
    assert actual.keys() == expected.keys()
    assert narrowed(actual, expected) == expected


def started(folder, processes, shard_count=None, flags=()):
    return FolderCluster(Forked, folder, free_ports(processes), shard_count, flags)


@contextmanager
def reopened(folder, expected, flags=()):
    """Start a shard on each data folder, on the original ports if the logs name those."""
    with ExitStack() as stack:
        if ports := expected.get("ports"):
            stack.enter_context(fixed_ports_lock())
        ports = ports or free_ports(len(list(folder.glob("shard-*"))))
        cluster = FolderCluster(Forked, folder, ports, expected.get("flagged_shards"), flags)
        yield stack.enter_context(cluster)


def assert_recovers_and_resumes(cluster, expected):
    namespaces = expected["namespaces"]
    assert_tables(observe(cluster.url, namespaces), expected["recovered"])
    assert http.get(f"{cluster.url}/v1/cluster").json()["shards"] == expected["shards"]
    workload.resume(cluster.url)
    assert_tables(observe(cluster.url, namespaces), expected["resumed"])
    cluster.restart()  # the log now has records of both releases
    assert_tables(observe(cluster.url, namespaces), expected["resumed"])


@pytest.mark.parametrize(
    ("release", "name"),
    [
        pytest.param("0.1", "everything", marks=pytest.mark.slow),
        pytest.param("0.1", "half-applied-push", marks=pytest.mark.slow),
        ("0.2", "everything"),
        pytest.param("0.2", "resized-2-to-3", marks=pytest.mark.slow),
        pytest.param("0.2", "resized-3-to-2", marks=pytest.mark.slow),
    ],
)
def test_data_folders_open(unpack, tmp_path, release, name):
    expected = unpack(release, name)
    with reopened(tmp_path, expected) as cluster:
        assert_recovers_and_resumes(cluster, expected)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--spill"], []], ids=["on disk", "back in memory"])
def test_rows_on_disk_open(unpack, tmp_path, flags):
    expected = unpack("0.2", "spilled")
    with reopened(tmp_path, expected, flags) as cluster:
        assert_recovers_and_resumes(cluster, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", PENDING)
def test_a_cluster_change_that_was_cut_off_is_finished_or_undone(unpack, tmp_path, name):
    expected = unpack("0.2", name)
    wanted = expected["recovered"]

    def has_recovered():
        try:
            state = observe(cluster.url)
        except sw.ShardwellError:  # the shards disagree until shard 0 has acted
            return False
        shard = http.get(f"{cluster.url}/v1/shard").json()
        is_busy = shard["resizing"] or shard["staged"]
        has_same_tables = state.keys() == wanted.keys()
        return not is_busy and has_same_tables and narrowed(state, wanted) == wanted

    with reopened(tmp_path, expected) as cluster:
        wait_for(has_recovered, timeout_s=60)
        assert_recovers_and_resumes(cluster, expected)


@pytest.mark.slow
@every_release
def test_a_write_that_was_applied_is_not_applied_again(unpack, tmp_path, release):
    expected = unpack(release, "everything")
    with reopened(tmp_path, expected) as cluster:
        for write in expected["writes"]:
            answer = workload.send(cluster.urls, write["request"])
            assert narrowed(answer, write["answer"]) == write["answer"], write
        assert_tables(observe(cluster.url, expected["namespaces"]), expected["recovered"])


@pytest.mark.slow
@every_release
def test_data_folders_are_resized(unpack, tmp_path, release):
    expected = unpack(release, "everything")
    with started(tmp_path, 3, shard_count=2) as cluster, connect(cluster.url) as ps:
        ps.resize(cluster.urls)
        assert_recovers_and_resumes(cluster, expected | {"shards": 3})


@pytest.mark.slow
@every_release
def test_the_same_program_trains_to_the_same_bits(unpack, tmp_path, release):
    expected = unpack(release, "everything")
    with started(tmp_path / "today", 2) as cluster:
        program = workload.Workload(release, cluster.urls, cluster.folder)
        program.run()
        assert program.checkpoints.keys() == expected["checkpoints"].keys()
        for name, tables in expected["checkpoints"].items():
            assert_tables(program.checkpoints[name], tables)
        assert_recovers_and_resumes(cluster, expected)


def test_a_folder_that_0_1_could_not_read_itself_opens(unpack, tmp_path):
    unpack("0.1", "long-header")
    with started(tmp_path, 1) as cluster, connect(cluster.url) as ps:
        assert ps.table("t").pull(range(501))[:, 0].tolist() == [1] * 500 + [0]


@pytest.mark.slow
def test_a_push_that_0_1_logged_and_was_about_to_refuse_is_dropped(unpack, tmp_path):
    unpack("0.1", "large-last-push")
    # With this little memory, the last record is one that would have been refused.
    with started(tmp_path, 1, flags=["--max-memory=350Mi"]) as cluster, connect(cluster.url) as ps:
        assert ps.table("t").stats().rows == 1


def remove_data_folders(folder):
    for data_folder in folder.glob("shard-*"):
        shutil.rmtree(data_folder)


@pytest.mark.parametrize("shard_count", [1, pytest.param(3, marks=pytest.mark.slow)])
@every_release
def test_checkpoints_load(unpack, tmp_path, release, shard_count):
    expected = unpack(release, "everything")
    remove_data_folders(tmp_path)
    with started(tmp_path, shard_count) as cluster:
        for path, answer in expected["answers"].items():
            assert narrowed(http.get(cluster.url + path).json(), answer) == answer
        for qualified_name, tables in expected["checkpoints"].items():
            namespace, name = qualified_name.split("/")
            with connect(cluster.url, namespace) as ps:
                ps.verify_checkpoint(name)
                metadata = ps.load(name)
                assert_tables(observe(cluster.url, [namespace]), tables)
                if not namespace:
                    assert metadata == {"name": name, "nested": [1, {"é": None}]}
                if not namespace and release != "0.1":
                    attachments = {key: ps.attachment(name, key) for key in workload.ATTACHMENTS}
                    assert attachments == workload.ATTACHMENTS


@pytest.mark.slow
@every_release
def test_a_new_save_builds_on_an_old_one_and_outlives_it(unpack, tmp_path, release):
    expected = unpack(release, "everything")
    with reopened(tmp_path, expected) as cluster, connect(cluster.url) as ps:
        ps.save("next", base="last")
        ps.delete_checkpoint("last")
        for table in ps.tables():
            ps.drop_table(table)
        ps.load("next")
        assert_tables(observe(cluster.url, expected["namespaces"]), expected["recovered"])


@pytest.mark.slow
def test_a_channel_is_served_and_rolled_back_further(unpack, tmp_path):
    expected = unpack("0.2", "everything")
    (port,) = free_ports(1)
    url, store = f"http://127.0.0.1:{port}", f"--checkpoints={tmp_path / 'store'}"
    shard = Forked(["serve", f"--port={port}", "--read-only", "--channel=prod", store])

    def served_version():
        with connect(url) as ps:
            ps.table("plain").pull([1])
            return ps.version

    def rows_of(state):  # a serving shard has no optimizer state, which a digest covers
        return state["/plain"]["sha256"], state["/dense"]["sha256"]

    try:
        wait_for(lambda: status_of(f"{url}/readyz") == 200)
        assert served_version() == "changes"  # "last" was published, and rolled back
        assert rows_of(observe(url)) == rows_of(expected["checkpoints"]["/changes"])
        run("rollback", store)
        wait_for(lambda: served_version() == "whole", timeout_s=60)
        assert rows_of(observe(url)) == rows_of(expected["checkpoints"]["/whole"])
    finally:
        shard.kill()
        shard.wait()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ended", "interrupted"])
def test_a_launched_job_finds_its_rows_by_its_record(unpack, tmp_path, name):
    rows = unpack("0.3", "launched-jobs")[name]
    if name == "ended":  # so that its rows come from its last save
        shutil.rmtree(tmp_path / "jobs")
    with sw.launch(name=name, checkpoints=tmp_path / "store", data_dir=tmp_path / "jobs") as ps:
        assert ps.table("rows").pull([0, 1]).tolist() == rows


@every_release
def test_exports_are_imported(unpack, tmp_path, release):
    expected = unpack(release, "everything")
    with started(tmp_path / "today", 1) as cluster, connect(cluster.url) as ps:
        for file, tables in expected["imports"].items():
            workload.import_file(ps, tmp_path / file)
            assert_tables(observe(cluster.url), tables)
            ps.drop_table("imported")


@pytest.mark.slow
def test_a_model_of_0_1_scores_files_after_the_command_that_predict_advises(unpack, tmp_path):
    trained = unpack("0.1", "click-model")
    store, data = f"--checkpoints={tmp_path / 'store'}", f"--data={tmp_path / 'all.csv'}"
    predict = ["predict", store, tmp_path / "held-out.csv", "--json"]
    advice = run(*predict, check=False).stderr.split("`")[1]
    again = json.loads(run(*shlex.split(advice)[1:], store, data, "--shards=1", "--json").stdout)
    assert again["digests"] == trained["digests"]
    assert json.loads(run(*predict).stdout)["log_loss"] == pytest.approx(trained["log_loss"])


@pytest.mark.slow
def test_a_model_of_0_2_scores_files(unpack, tmp_path):
    trained = unpack("0.2", "click-model")
    predict = ["predict", "held-out.csv", "--checkpoints=store", "--name=old", "--json"]
    scored = json.loads(run(*predict, cwd=tmp_path).stdout)
    assert scored["log_loss"] == pytest.approx(trained["log_loss"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "savers"),
    [
        ("0.1", ["shardwell", "state_dict"]),
        ("0.2", ["shardwell", "state_dict"]),
        ("0.2", ["lightning", "accelerate"]),
    ],
    ids=str,
)
def test_pytorch_state_loads_and_training_resumes(unpack, tmp_path, release, savers):
    for package in {"lightning", "accelerate"} & set(savers):
        if find_spec(package) is None:
            needs.lacking(f"the package {package}")
    expected = unpack(release, "torch")
    with started(tmp_path, 1) as cluster:
        program = Path(__file__).with_name("programs") / "torch_state.py"
        output = launch(program, "load", cluster.url, tmp_path, *savers)
    weights = json.loads(output.splitlines()[-1])
    for saver in savers:
        assert weights[saver] == pytest.approx(expected[saver], rel=1e-5, abs=1e-6), saver
