import json
import signal
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import make_dataclass
from unittest.mock import Mock

import numpy as np
import psutil
import pytest

import shardwell as sw
from shardwell.data import Batch, Ragged
from shardwell_jobs.training import run_state
from shardwell_jobs.training.features import KEYS, LABEL, NUMBERS, one_per_row
from shardwell_jobs.training.model import FactorizationMachine
from shardwell_jobs.training.settings import TrainSettings
from support import needs
from support.errors import raises_code
from support.shards import SHARDWELL, run, running, wait_for

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def train(*flags):
    return json.loads(run("train", "--json", *flags).stdout)


# Each reference is scikit-learn's L2 logistic regression on one-hot features with the same split,
# at the better of C = 0.1 and 1 on the scored rows. Our own defaults were chosen on the last fifth
# of the training rows.
# The data is not part of this project, and is read from the folder in SHARDWELL_TEST_DATA. The
# Criteo and Avazu samples are `data/criteo` and `data/avazu` (train, then test) in the GitHub
# repository Lapis-Hong/Wide-ResDNN. MovieLens comes from GroupLens, under its own terms.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "examples", "positives", "auc_min"),
    [
        ("criteo_10k.tsv", 10_000, 2182, 0.7436 - 0.01),
        ("avazu_10k.csv", 9999, 1706, 0.7267 - 0.01),
        ("ml-100k/u.data", 100_000, 55_375, 0.7741 - 0.005),
    ],
)
def test_real_data(clusters, connect, file, examples, positives, auc_min):
    connect(2)
    report = train("--data", needs.public_data(file), "--url", clusters[2].url)
    assert (report["examples"], report["positives"]) == (examples, positives)
    assert report["auc_after_reload"] == report["auc"] >= auc_min
    if file.startswith("criteo"):
        report = train("--data", needs.public_data(file), "--url", clusters[2].url, "--cache=0")
        for half in ("float16", "bfloat16"):
            flags = [f"--dtype={half}", f"--transfer={half}", "--url", clusters[2].url]
            halved = train("--data", needs.public_data(file), *flags)
            assert halved["auc"] == pytest.approx(report["auc"], abs=0.002)
            assert halved["bytes_sent"] < 0.8 * report["bytes_sent"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainers", "mode"), [(2, "sync"), (3, "half-async"), (2, "async"), (4, "geo")]
)
def test_every_mode_learns_as_well_as_one_trainer(clusters, connect, trainers, mode):
    connect(2)
    data = needs.public_data("ml-100k/u.data")
    report = train(
        "--data",
        data,
        "--url",
        clusters[2].url,
        "--trainers",
        trainers,
        "--mode",
        mode,
        "--batch=1024",
        "--geo-steps=10",  # as many examples in a round as the defaults give
    )
    assert report["auc_after_reload"] == report["auc"] > 0.7878 - 0.01  # one trainer's


@pytest.mark.slow
def test_geo_is_as_good_as_one_trainer_at_half_of_sync_s_bytes(clusters, connect):
    connect(2)
    flags = ["--data", needs.public_data("ml-100k/u.data"), "--url", clusters[2].url]
    sync = train(*flags, "--trainers=4")  # in sync mode, four trainers make one's model
    # The order in which the trainers' rounds arrive differs from run to run, and the AUC with it.
    geo = [train(*flags, "--trainers=4", "--mode=geo") for _ in range(3)]
    assert np.median([each["auc"] for each in geo]) > sync["auc"] - 0.002
    traffic = [each["bytes_sent"] + each["bytes_received"] for each in (sync, *geo)]
    assert max(traffic[1:]) < traffic[0] / 2


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "half-async", "async", "geo"])
def test_a_busy_machine_is_no_fault(clusters, connect, tmp_path, mode):
    connect(2)
    flags = ["--url", clusters[2].url, "--epochs=1", "--batch=1024", "--geo-steps=5"]
    with ExitStack() as loops:
        for _ in range(3):
            loops.enter_context(
                running([sys.executable, "-c", "while True: pass"], tmp_path / "log")
            )
        report = train(*flags, "--trainers=3", f"--mode={mode}")
    assert report["auc_after_reload"] == report["auc"] > 0.72


@pytest.mark.slow
def test_its_own_shard_that_dies_is_not_waited_for():
    command = [SHARDWELL, "train", "--epochs=1000", "--shards=1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("epoch 1"))
        psutil.Process(process.pid).children()[0].kill()
        assert "shards [0] have ended" in process.stderr.read()


@pytest.mark.slow
def test_two_trainers_match_one_and_geo_sends_less(clusters, connect):
    connect(2)
    flags = ["--epochs=1", "--url", clusters[2].url]
    one, two, geo = (
        train(*flags, *more) for more in ([], ["--trainers=2"], ["--trainers=2", "--mode=geo"])
    )
    assert two["auc"] == pytest.approx(one["auc"], abs=1e-4)
    assert geo["auc"] > 0.7 and 0 < geo["bytes_sent"] < two["bytes_sent"] / 3


@pytest.mark.slow
def test_without_data_it_says_so_and_keeps_the_model(tmp_path):
    done = run("train", "--epochs=1", "--profile", "--name=demo", "--checkpoints", tmp_path)
    assert "synthetic" in done.stderr and "held-out AUC 0.7" in done.stderr
    assert "on 2 shards" in done.stdout and "into 3 shards" in done.stdout
    assert all(phase in done.stdout for phase in ("read", "pull", "compute", "push"))
    assert (tmp_path / "demo/manifest.json").exists()


@pytest.mark.slow
def test_several_trainers_need_no_cluster_or_store_to_be_given(tmp_path):
    report = train("--epochs=2", "--batch=2048", "--trainers=2")
    assert report["auc_after_reload"] == report["auc"] > 0.7
    assert (tmp_path / "checkpoints" / report["checkpoint"] / "manifest.json").exists()


def test_only_the_last_fifth_is_scored_on_a_given_cluster(tmp_path, clusters, connect):
    connect(2)
    rows = [f"{(n % 2) ^ (n >= 800)},{n % 2}\n" for n in range(1000)]  # the rule flips at 80%
    for part, name in ((rows[:300], "a.csv"), (rows[300:], "b.csv")):
        (tmp_path / name).write_text("y,x\n" + "".join(part))
    files = [tmp_path / "a.csv", tmp_path / "b.csv"]
    report = train("--data", *files, "--label=y", "--url", clusters[2].url)
    assert (report["examples"], report["auc"], report["auc_after_reload"]) == (1000, 0, 0)


@pytest.mark.slow
def test_a_bad_row_stops_it_before_any_training(tmp_path):
    (tmp_path / "log.csv").write_text("label,x\n1,a\n0,b\nmaybe,c\n")
    done = run("train", "--data", tmp_path / "log.csv", check=False)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].endswith("log.csv, line 4: label is 'maybe', not 0 or 1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop", "after"),
    [(signal.SIGINT, "starting"), (signal.SIGINT, "epoch 1"), (signal.SIGKILL, "epoch 1")],
)
def test_no_process_is_left_behind(tmp_path, stop, after):
    command = [SHARDWELL, "train", "--epochs=1000", "--trainers=2", "--checkpoints", tmp_path]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stderr if line.startswith(after))
        parent = psutil.Process(process.pid)
        wait_for(lambda: len(parent.children()) == 3)
        shards = parent.children()
        process.send_signal(stop)
        assert "Traceback" not in process.stderr.read()  # returns once the shards let go of it
    assert process.returncode in (130, -signal.SIGKILL)
    wait_for(lambda: not any(map(is_alive, shards)), timeout_s=10)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_the_model_s_gradients_are_pytorch_s(rng):
    torch = needs.module("torch")
    rows, dense, numbers = (rng.standard_normal(s, "f4") for s in ((9, 3), (3,), (4, 2)))
    labels, amounts, offsets = (
        np.float32([0, 1, 1, 0]),
        rng.random(9, "f4"),
        np.array([0, 4, 4, 6, 9]),
    )
    columns = {
        LABEL: one_per_row(labels),
        KEYS: Ragged(np.arange(9, dtype="u8"), offsets, amounts),
        NUMBERS: Ragged(numbers.ravel(), np.arange(0, 10, 2)),
    }
    machine = FactorizationMachine(Batch.of(columns, np.arange(4, dtype="u8")), 4, 2)
    r, d = torch.tensor(rows, requires_grad=True), torch.tensor(dense, requires_grad=True)
    bags = (r * torch.tensor(amounts)[:, None]).split(np.diff(offsets).tolist())
    own = [bag[:, 0].sum() + (bag[:, 1:] @ bag[:, 1:].T).triu(1).sum() / 3 for bag in bags]
    expected = d[0] + torch.tensor(numbers) @ d[1:] / 10 + torch.stack(own)
    torch.nn.BCEWithLogitsLoss(reduction="sum")(expected, torch.tensor(labels)).backward()
    logits = machine.forward(rows, dense)
    ours = logits, *machine.backward(logits)
    for found, wanted in zip(ours, (expected.detach(), r.grad, d.grad), strict=True):
        np.testing.assert_allclose(found, wanted.numpy(), atol=1e-5)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_model(clusters, connect, name):
    ps = connect(2)
    flags = ["--url", clusters[2].url, "--epochs=2", "--batch=1024", "--trainers=2"]
    unbroken = train(*flags)
    flags += [f"--name={name}", "--save-steps=7"]

    def is_in_second_epoch():
        saved = [each.metadata["position"] for each in ps.checkpoints() if each.name == name]
        return saved and saved[0][-2] == 1 and saved[0][-1] > 0

    with subprocess.Popen([SHARDWELL, "train", *flags], stderr=subprocess.DEVNULL) as process:
        wait_for(is_in_second_epoch)
        process.kill()
    assert "had lr None, not 1" in run("train", *flags, "--resume", "--lr=1", check=False).stderr
    done = run("train", "--json", *flags, "--resume", "--geo-steps=5")  # unused in sync mode
    assert "after 1 epochs" in done.stderr and "epoch 1/2" not in done.stderr
    assert json.loads(done.stdout)["digests"] == unbroken["digests"]


@pytest.mark.slow
def test_a_lone_trainer_s_cache_changes_no_bit_even_after_kill_9(clusters, connect, name):
    ps = connect(2)
    flags = ["--url", clusters[2].url, "--epochs=12"]
    uncached, cached = train(*flags, "--cache=0"), train(*flags)
    assert cached["digests"] == uncached["digests"]
    assert cached["bytes_received"] < uncached["bytes_received"] / 10
    flags += [f"--name={name}", "--save-steps=50"]

    def has_saved_within_an_epoch():
        return any(each.name == name and each.metadata["position"][-1] for each in ps.checkpoints())

    with subprocess.Popen([SHARDWELL, "train", *flags], stderr=subprocess.DEVNULL) as process:
        wait_for(has_saved_within_an_epoch)
        process.kill()
    assert ps.tables()[f"{name}.dense"].leased_to
    assert train(*flags, "--resume")["digests"] == uncached["digests"]


def test_a_run_resumes_after_a_setting_is_added_but_not_in_an_older_release():
    values = ("run", 1, 256, 8, None, 0, 1, "sync", {})
    saved = Mock(metadata=run_state.as_metadata(TrainSettings(*values), "data", (1, 7)))
    later = make_dataclass("Later", [("decay", float, 0.5)], bases=(TrainSettings,), frozen=True)
    assert run_state.resume_position(saved, later(*values), "data") == (1, 7)
    with pytest.raises(sw.ConflictError, match="had decay"):
        run_state.resume_position(saved, later(*values, decay=0.9), "data")
    saved.metadata["version"] += 1
    with raises_code("checkpoint_too_new", sw.CheckpointError):
        run_state.resume_position(saved, TrainSettings(*values), "data")


def test_geo_deltas_need_geo_mode():
    assert "needs --mode geo" in run("train", "--geo-deltas=mean", check=False).stderr
