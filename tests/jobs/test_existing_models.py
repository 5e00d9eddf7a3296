"""No job destroys a model or a file that it was not told to replace."""

import json
import signal
import socket
import stat
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwell as sw
from support.shards import SHARDWELL, Shards, run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("logs")]

# Runs the command with another default URL, so that it reaches only a port of the test's.
WITH_DEFAULT_URL = """
from shardwell_jobs.cli import predict
from shardwell_server.cli.main import main
predict.DEFAULT_URL = {!r}
main()
"""
# Dies at the first save within an epoch, before or after that save has been made.
CRASHING = """
import os
from shardwell_jobs.training.job import TrainJob
from shardwell_server.cli.main import main
save = TrainJob._save
async def save_and_die(self, communicator, trainer):
    if trainer.position.examples and not {saves}:
        os._exit(1)
    await save(self, communicator, trainer)
    if trainer.position.examples:
        os._exit(1)
TrainJob._save = save_and_die
main()
"""
# Acts as another user of the cluster would, just before a function of `overwrite` runs.
BEFORE_STEP = """
import os
from shardwell_jobs.training import overwrite
from shardwell_server.cli.main import main
step = overwrite.{step}
async def act_first(ps, *args, **options):
    {statement}
    await step(ps, *args, **options)
overwrite.{step} = act_first
main()
"""
# Saves the checkpoint `fm` anew, after the command has read its description and before it loads it.
REPLACED_BEFORE_LOAD = """
import shardwell as sw
from shardwell_server.cli.main import main
load = sw.Client.load
async def save_first(ps, *args, **options):
    async with sw.connect({url!r}) as other:
        old = await other.checkpoint("fm")
        attachments = {{name: await other.attachment("fm", name) for name in old.attachments}}
        await other.save("fm", metadata=old.metadata, attachments=attachments)
    return await load(ps, *args, **options)
sw.Client.load = save_first
main()
"""


@pytest.fixture
def logs(in_tmp_path):
    """Odd users click in odd.csv and even ones in even.csv, so the AUC identifies a model."""
    for parity, name in enumerate(("even.csv", "odd.csv")):
        rows = (f"{int(n % 2 == parity)},u{n % 20}\n" for n in range(1000))
        Path(name).write_text("click,user\n" + "".join(rows))


@pytest.fixture
def cluster(tmp_path):
    with Shards(2, tmp_path / "store") as shards, sw.connect_sync(shards.url) as ps:
        yield f"--url={shards.url}", ps


def report(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def refusal(*arguments):
    done = run(*arguments, check=False)
    assert done.returncode and "Traceback" not in done.stderr and "epoch 1" not in done.stderr
    return done.stderr


def crash(*arguments, saves):
    done = run(*arguments, "--save-steps=2", code=CRASHING.format(saves=saves), check=False)
    assert done.returncode == 1 and "error" not in done.stderr.lower(), done.stderr


def auc_on_odd(*flags):
    return report("predict", "odd.csv", *flags)["auc"]


def digests(ps):
    return {name: ps.table(name).digest() for name in ps.tables()}


def files_under(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def interrupt_after_an_epoch(*arguments):
    with subprocess.Popen(
        [SHARDWELL, *arguments, "--epochs=100000"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stderr if line.startswith("epoch 1/"))
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()


@contextmanager
def url_with_no_server():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def test_plain_train_keeps_every_model_and_plain_predict_finds_the_latest(tmp_path, cluster):
    done = run("train", "even.csv", "--shards=1", "--json")
    first = json.loads(done.stdout)["checkpoint"]
    assert f"{first} in {tmp_path / 'checkpoints'}" in done.stderr
    second = report("train", "odd.csv", "--shards=1")["checkpoint"]
    interrupt_after_an_epoch("train", "even.csv", "--shards=1")

    def plain_predict(default_url, *flags):
        scored = report("predict", "odd.csv", *flags, code=WITH_DEFAULT_URL.format(default_url))
        return scored["model"], scored["auc"]

    with url_with_no_server() as url:
        assert plain_predict(url) == (second, 1)
        assert plain_predict(url, f"--name={first}") == (first, 0)
    url = cluster[0].removeprefix("--url=")
    assert plain_predict(url) == (second, 1)
    run("train", "even.csv", cluster[0], "--name=live")
    assert plain_predict(url) == ("live", 0)


def test_a_name_in_use_is_refused_and_nothing_changes(cluster):
    url, ps = cluster
    run("train", "odd.csv", url, "--name=fm")
    run("train", "odd.csv", url, "--name=other")
    live, stored = digests(ps), files_under("store")
    for flags in (
        [url],
        [url, "--trainers=2"],
        [url, "--from=other"],
        ["--checkpoints=store", "--shards=1"],
    ):
        assert "--replace" in refusal("train", "even.csv", "--name=fm", *flags)
    refusal("train", "even.csv", url, "--name=fm", "--from=other", "--resume")
    assert (digests(ps), files_under("store")) == (live, stored)

    for table in live:
        ps.drop_table(table)
    Path("store/fm/manifest.json").write_text("damaged")
    assert "--replace" in refusal("train", "even.csv", url, "--name=fm")
    assert Path("store/fm/manifest.json").read_text() == "damaged"


@pytest.mark.parametrize("how", [["--replace", "--factors=2"], ["--from=fm", "--lr=5"]])
def test_the_old_model_stays_until_its_replacement_has_finished(cluster, how):
    url, ps = cluster
    run("train", "odd.csv", url, "--name=fm")
    live, stored = digests(ps), files_under("store/fm")
    expected = report("train", "even.csv", url, "--name=reference", *how)["digests"]
    replace = ["train", "even.csv", url, "--name=fm", *how]

    interrupt_after_an_epoch(*replace)
    crash(*replace, saves=True)  # this one starts over
    assert live.items() <= digests(ps).items() and files_under("store/fm") == stored
    assert auc_on_odd(url, "--name=fm") == auc_on_odd("--checkpoints=store", "--name=fm") == 1

    done = run(*replace, "--resume", "--json")
    assert "after 0 epochs and 512 examples" in done.stderr
    assert json.loads(done.stdout)["digests"] == expected
    assert ps.table("fm.embeddings").digest() == expected["embeddings"]
    assert auc_on_odd(url, "--name=fm") == auc_on_odd("--checkpoints=store") == 0
    assert not [
        name
        for name in [*ps.tables(), *map(str, Path("store").glob("*/manifest.json"))]
        if "unfinished" in name
    ]
    assert report(*replace, "--resume")["digests"] == expected  # as a restarted job would


def test_several_trainers_replace_a_model_in_a_store():
    train = ["train", "--name=fm", "--shards=1", "--trainers=2", "--mode=geo", "--replace"]
    assert report(*train, "odd.csv")["checkpoint"] == "fm"
    assert report(*train, "even.csv")["auc_after_reload"] == 1
    assert auc_on_odd("--checkpoints=checkpoints") == 0


def test_live_tables_with_unsaved_changes_are_not_overwritten(cluster):
    url, ps = cluster
    train = ["train", "odd.csv", url, "--name=fm"]

    def assert_refused(*flag_lists):
        live, checkpoints = digests(ps), ps.checkpoints()
        for flags in flag_lists:
            assert "fm.embeddings" in refusal(*train, *flags)
        assert (digests(ps), ps.checkpoints()) == (live, checkpoints)

    def make_unrelated_table():
        ps.create_table(sw.SparseSpec("fm.embeddings", 9)).push([1], np.ones((1, 9)))

    make_unrelated_table()
    assert_refused([], ["--resume"])

    ps.drop_table("fm.embeddings")
    crash(*train, saves=True)
    ps.drop_table("fm.embeddings")
    make_unrelated_table()
    assert_refused(["--resume"], ["--from=fm"])

    ps.drop_table("fm.embeddings")
    run(*train, "--resume")
    with sw.connect_sync(url.removeprefix("--url=")) as tuner:
        tuner.table("fm.embeddings").push([1], np.ones((1, 9)))
        assert_refused(["--resume", "--epochs=4"], ["--from=fm"])
        tuner.save("tuned")
    assert report(*train, "--resume", "--epochs=4")["auc"] == 1


def test_a_job_that_always_gives_resume_survives_any_restart(cluster):
    url, _ = cluster
    train = ["train", "odd.csv", url, "--name=job", "--resume"]
    expected = report("train", "odd.csv", url, "--epochs=2")["digests"]
    crash(*train, "--epochs=1", saves=False)
    assert "no trained weights" in refusal(
        "predict", "odd.csv", "--checkpoints=store", "--name=job"
    )
    crash(*train, "--epochs=1", saves=False)
    run(*train, "--epochs=1")
    crash(*train, "--epochs=2", saves=False)
    assert report(*train, "--epochs=2")["digests"] == expected
    assert report(*train, "--epochs=2")["digests"] == expected


def test_predict_and_bench_leave_a_cluster_as_it_was(cluster):
    url, ps = cluster
    run("train", "odd.csv", url, "--name=fm")
    ps.table("fm.dense").push(np.ones(1))  # so that a load of the checkpoint would show
    live, stored = digests(ps), files_under("store")
    run("predict", "even.csv", url)
    run("predict", "even.csv", "--checkpoints=store")
    sizes = ["--keys=100", "--dim=4", "--batch=4096", "--distribution=uniform", "--seconds=0.05"]
    run("bench", url, *sizes)
    assert (digests(ps), files_under("store")) == (live, stored)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_scores_are_private_and_overwrite_only_scores(cluster, suffix):
    run("train", "odd.csv", cluster[0])
    output = Path(f"out/scores.{suffix}")
    predict = ["predict", "odd.csv", cluster[0], "--output", output]
    code = "import os; os.umask(0)\nfrom shardwell_server.cli.main import main; main()"
    for flags in ([], ["--id=user"], []):
        run(*predict, *flags, code=code)
    assert list(output.parent.iterdir()) == [output]
    assert not output.stat().st_mode & stat.S_IRWXO

    if suffix == "csv":
        output.write_text("student,score\nada,10\n")
    else:
        pq.write_table(pa.table({"student": ["ada"], "score": [10]}), output)
    unrelated = output.read_bytes()
    notes = run(*predict).stderr
    (kept,) = set(output.parent.iterdir()) - {output}
    assert kept.read_bytes() == unrelated != output.read_bytes() and kept.name in notes


def test_a_job_never_loads_another_save_than_the_one_that_it_examined(cluster):
    url, ps = cluster
    run("train", "odd.csv", url, "--name=fm", "--epochs=1")
    live, code = digests(ps), REPLACED_BEFORE_LOAD.format(url=url.removeprefix("--url="))
    for command in (
        ["predict", "--checkpoints=store", "--name=fm"],
        ["train", url, "--from=fm", "--name=next"],
        ["train", url, "--name=fm", "--resume", "--epochs=2"],
    ):
        done = run(*command, "odd.csv", code=code, check=False)
        assert done.returncode and "replaced" in done.stderr and "Traceback" not in done.stderr
        assert digests(ps) == live


def before_promotion(step, statement):
    """Return a program that runs `statement` before a step of a replacing run's promotion."""
    return BEFORE_STEP.format(step=step, statement=statement)


def test_a_replacing_run_keeps_changes_made_while_it_was_stopped_or_training(cluster):
    url, ps = cluster
    run("train", "odd.csv", url, "--name=fm")
    train = ["train", "even.csv", url, "--name=fm", "--from=fm", "--lr=5"]
    crash(*train, saves=True)
    ps.table("fm.embeddings").push([1], np.ones((1, 9)))
    live = digests(ps)
    assert "fm.embeddings" in refusal(*train, "--resume")
    assert digests(ps) == live

    ps.save("first-change")
    stored = files_under("store/fm")
    push = before_promotion("promote_staging", "await ps.push({'fm.dense': [1.0]})")
    done = run(*train, "--resume", code=push, check=False)
    assert done.returncode and "fm.dense" in done.stderr and "fm.unfinished" in done.stderr
    assert digests(ps)["fm.embeddings"] == live["fm.embeddings"]
    assert digests(ps)["fm.dense"] != live["fm.dense"] and files_under("store/fm") == stored

    ps.save("second-change")
    # This run is killed between the loads of its two tables, which are not unsaved changes.
    die = before_promotion("_load_over", "args[1].endswith('dense') and os._exit(1)")
    assert run(*train, "--resume", code=die, check=False).returncode == 1
    assert digests(ps)["fm.embeddings"] != live["fm.embeddings"]
    run(*train, "--resume")
    assert auc_on_odd(url) == 0


def test_a_published_name_is_refused_before_training(cluster):
    url, ps = cluster
    train = ["train", "odd.csv", url, "--name=fm"]
    run(*train)
    ps.publish("fm")
    live, stored = digests(ps), files_under("store")
    assert "--name" in refusal(*train, "--replace")
    assert "--from fm" in refusal(*train, "--from=fm")
    assert "--from fm" in refusal(*train, "--resume", "--epochs=4", "--save-steps=0")
    assert (digests(ps), files_under("store")) == (live, stored)


def test_a_name_published_during_the_promotion_keeps_its_tables_and_checkpoint(cluster):
    url, ps = cluster
    run("train", "odd.csv", url, "--name=fm")
    ps.table("fm.embeddings").push([1], np.ones((1, 9)))
    live, stored = digests(ps), files_under("store/fm")
    replace = ["train", "even.csv", url, "--name=fm", "--replace", "--factors=2"]
    publish = before_promotion("_load_over", "await ps.publish('fm')")
    done = run(*replace, code=publish, check=False)
    assert done.returncode and "--from fm.unfinished" in " ".join(done.stderr.split())
    # The refused save leaves its uploaded attachment, which a later cleanup removes.
    assert digests(ps) == live and stored.items() <= files_under("store/fm").items()
    assert {saved.name for saved in ps.checkpoints()} == {"fm", "fm.unfinished"}
    assert auc_on_odd("--checkpoints=store") == 1

    assert "--from fm.unfinished" in " ".join(refusal(*replace, "--resume").split())
    run("train", "even.csv", url, "--from=fm.unfinished", "--name=new")
    assert auc_on_odd(url, "--name=new") == 0


def test_a_save_of_several_models_under_the_name_of_one(cluster):
    url, ps = cluster
    run("train", "even.csv", url, "--name=other")
    run("train", "odd.csv", url, "--name=fm")
    run("save", "fm", url)
    (kept,) = {saved.name for saved in ps.checkpoints()} - {"fm", "other"}
    assert auc_on_odd("--checkpoints=store", "--name=fm") == auc_on_odd("--checkpoints=store") == 1
    for flags in ([], ["--name=fm"]):
        assert kept in refusal("train", "odd.csv", url, "--resume", *flags)
    for n, source in enumerate(("fm", kept)):
        # The rate is too small to learn anything, so the AUC is that of the source.
        flags = [f"--from={source}", f"--name=new{n}", "--lr=1e-9"]
        assert report("train", "odd.csv", url, *flags)["auc"] == 1


def test_new_folders_for_scores_are_private(cluster):
    run("train", "odd.csv", cluster[0])
    Path("public").mkdir()
    Path("public").chmod(0o755)
    code = "import os; os.umask(0o022)\nfrom shardwell_server.cli.main import main; main()"
    run("predict", "odd.csv", cluster[0], "--output=public/new/folder/scores.csv", code=code)
    folders = map(Path, ("public", "public/new", "public/new/folder"))
    assert [stat.S_IMODE(folder.stat().st_mode) for folder in folders] == [0o755, 0o750, 0o750]
