"""`sw.launch` on one machine, and in jobs whose nodes are network namespaces."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import shardwell as sw
from shardwell.runtime import checksummed_json
from support import needs
from support.hosts import hosts
from support.launched_job import KEYS, push_once
from support.shards import ROOT, http, run, wait_for

PROGRAM = str(ROOT / "tests/support/launched_job.py")
WAIT_S = 400


@pytest.fixture
def options(tmp_path):
    return {"checkpoints": str(tmp_path / "store"), "data_dir": str(tmp_path / "data")}


class Job:
    """A process with `options` for its `launch`, whose descendants are all killed at the end."""

    def __init__(self, command, options, host=None, **variables):
        self._output = tempfile.NamedTemporaryFile("a+")  # noqa: SIM115
        self._mark = self._output.name
        variables |= {"OPTIONS": json.dumps(options), "LAUNCHED_BY_TEST": self._mark}
        inside = [needs.program("nsenter"), f"--net={host.path}"] if host else []
        self.process = subprocess.Popen(
            [*inside, *command],
            env=os.environ | variables,
            stdout=self._output,
            stderr=self._output,
        )

    def output(self):
        return Path(self._output.name).read_text()

    def reports(self):
        return [json.loads(line) for line in self.output().splitlines() if '{"pushes"' in line]

    def wait_for_report(self):
        wait_for(lambda: self.reports() or self.process.poll() is not None)
        assert self.reports(), self.output()

    def finish(self, status=0):
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(WAIT_S)
        assert self.process.poll() == status, self.output()[-6000:]
        return self.reports()

    def processes(self, word=""):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                is_ours = process.environ().get("LAUNCHED_BY_TEST") == self._mark
                if is_ours and any(word in argument for argument in process.cmdline()):
                    found.append(process)
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()
        self._output.close()


def alone(options, *arguments, **variables):
    return Job([sys.executable, PROGRAM, "as_one_process", *arguments], options, **variables)


@contextmanager
def nodes(count):
    with hosts(count) as made, ExitStack() as stack:
        yield made, stack.enter_context


@pytest.mark.parametrize(
    "wrong",
    [
        {"shards_per_node": 0},
        {"shards_per_node": 1.5},
        {"name": "../up"},
        {"name": ""},
        {"checkpoints": ""},
        {"max_memory": "lots"},
        {"save_every_s": 0},
        {"timeout_s": 0},
        {"in_memory": True, "spill": True},
    ],
    ids=str,
)
def test_a_bad_argument_is_named_and_leaves_nothing(options, tmp_path, wrong):
    with pytest.raises(sw.InvalidInputError, match=list(wrong)[-1]), sw.launch(**options | wrong):
        pass
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_on_one_machine_the_shards_are_private_supervised_and_resumed(options, caplog):
    before = set(psutil.Process().children(recursive=True))
    with sw.launch(name="ctr", shards_per_node=2, **options) as ps:
        assert "job 'ctr' starts empty" in caplog.text
        table, urls = push_once(ps), ps.shards()[0].peers
        assert [url.rpartition(":")[0] for url in urls] == ["http://127.0.0.1"] * 2
        assert [http.get(f"{url}/v1/cluster").status_code for url in urls] == [401] * 2
        token_file = Path(caplog.text.split("SHARDWELL_TOKEN_FILE=")[1].strip())
        token = token_file.read_text().strip()
        assert token_file.parent.stat().st_mode & 0o077 == 0
        started = set(psutil.Process().children(recursive=True)) - before
        assert token not in str([(each.cmdline(), each.environ()) for each in started])
        with sw.connect_sync(urls[0], token=token, namespace="other") as other:
            push_once(other)

        for process in started:  # as Slurm warns of a preemption
            process.send_signal(signal.SIGUSR1)
            process.send_signal(
                signal.SIGKILL if "--shard=1" in process.cmdline() else signal.SIGTERM
            )
        push_once(ps)
        assert table.pull(KEYS).ravel().tolist() == [2] * 8
    assert set(psutil.Process().children(recursive=True)) <= before
    assert not token_file.parent.exists()

    caplog.clear()
    with sw.launch(name="ctr", **options) as ps:
        assert "job 'ctr' resumes from ctr-" in caplog.text
        assert ps.table("pushes").pull(KEYS).ravel().tolist() == [2] * 8
        token = Path(caplog.text.split("SHARDWELL_TOKEN_FILE=")[1].strip()).read_text().strip()
        with sw.connect_sync(ps.shards()[0].peers[0], token=token, namespace="other") as other:
            assert other.table("pushes").pull(KEYS).ravel().tolist() == [1] * 8
    assert len(list(Path(options["data_dir"]).glob("*/*"))) == 1  # the earlier folders are gone

    shutil.rmtree(options["checkpoints"])
    with pytest.raises(sw.ClusterError, match="has rows in"), sw.launch(name="ctr", **options):
        pass


@pytest.mark.slow
def test_a_killed_job_leaves_no_shard_and_has_every_write_on_another_count(options):
    with alone(options, HANG="1") as job:
        job.wait_for_report()
        assert len(job.processes("--shard=")) == 1
        with alone(options) as second:
            assert second.finish(1) == []
            assert f"as process {job.process.pid} on {socket.gethostname()}." in second.output()
        job.process.send_signal(signal.SIGKILL)
        wait_for(lambda: not job.processes("--shard=") and not job.processes("job-agent"), 30)
        assert job.processes("as_one_process")  # the forked worker did not keep them alive

    with alone(options, "--lr=0.2") as job:
        assert job.finish(1) == []
        assert "another command line started. Give launch name='launched_job'" in job.output()

    with alone(options | {"shards_per_node": 2}) as job:
        ((pushes, urls),) = map(dict.values, job.finish())
        assert (pushes, len(urls)) == (2, 2)
    assert json.loads(Path(options["checkpoints"], ".jobs/launched_job.json").read_text())["saved"]


@pytest.mark.slow
def test_without_its_folders_a_job_loads_its_last_save_or_raises(options, tmp_path, caplog):
    elsewhere = options | {"name": "ctr", "data_dir": str(tmp_path / "other-disk")}
    store = Path(options["checkpoints"])
    with alone(options | {"name": "ctr", "save_every_s": 0.5}, HANG="1") as job:
        job.wait_for_report()
        with pytest.raises(sw.ConflictError, match="still running"), sw.launch(**elsewhere):
            pass
        wait_for(lambda: len(list(store.glob("ctr-*/manifest.json"))) > 1)
    shutil.copytree(store / ".jobs", tmp_path / "no-saves/.jobs")
    unsaved = elsewhere | {"checkpoints": tmp_path / "no-saves"}
    with pytest.raises(sw.ClusterError, match="no scheduled save"), sw.launch(**unsaved):
        pass
    (unreadable := store / f"{saves_in(options)[-1].parent.name}@exp").mkdir()
    (unreadable / "manifest.json").write_text("{")
    with pytest.raises(sw.ClusterError, match="@exp' is damaged"), sw.launch(**elsewhere):
        pass
    unreadable.rename(store / f"{unreadable.name[:-23]}29990101-000000-000")
    with sw.launch(**elsewhere) as ps:
        assert "without any later write; checkpoint 'ctr-" in caplog.text
        assert ps.table("pushes").pull(KEYS).ravel().tolist() == [1] * 8


def run_once(options, **changes):
    """Run the job `ctr` to its end, and return how many pushes it has made in all."""
    with sw.launch(name="ctr", **options | changes) as ps:
        return push_once(ps).pull([0]).item()


def saves_in(options):
    return sorted(Path(options["checkpoints"]).glob("ctr-*/manifest.json"))


@pytest.mark.slow
def test_a_job_resumes_although_its_final_save_is_gone(options, tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("SHARDWELL_QUANTIZE", "int8")  # of a serving shard in the same container
    (other := Path(options["checkpoints"], "other")).mkdir(parents=True)
    (other / "manifest.json").write_text("{")
    assert run_once(options) == 1
    saves_in(options)[-1].unlink()
    assert run_once(options, shards_per_node=2) == 2  # from its data folders

    # The schedule may save again, and prune the final save, before the shards have stopped.
    final = saves_in(options)[-1].parent
    run("checkpoints", "copy", final.name, final.parent, "--checkpoints", final.parent,
        "--name", final.name[:-19] + "29990101-000000-000")  # fmt: skip
    shutil.rmtree(final)
    assert run_once(options, data_dir=tmp_path / "second-disk") == 3
    assert "other" not in capfd.readouterr().err

    for manifest in saves_in(options):
        manifest.write_text("{")
    with pytest.raises(sw.ClusterError, match=r"its last save is lost: .* is damaged"):
        run_once(options, data_dir=tmp_path / "third-disk")


@pytest.mark.slow
def test_a_job_on_a_copy_of_its_store_leaves_the_original_s_rows_alone(options, tmp_path):
    assert run_once(options) == 1
    assert (
        run_once(options, checkpoints=shutil.copytree(options["checkpoints"], tmp_path / "copy"))
        == 2
    )
    assert run_once(options) == 2


@pytest.mark.slow
def test_a_job_never_takes_an_old_save_with_a_later_date_for_its_final_one(options, tmp_path):
    def postdate_last_save():
        fields = checksummed_json.decode((manifest := saves_in(options)[-1]).read_bytes())
        manifest.write_bytes(checksummed_json.encode(fields | {"created": "2999-01-01T00:00:00Z"}))

    run_once(options)
    postdate_last_save()
    run_once(options)
    postdate_last_save()
    assert run_once(options, data_dir=tmp_path / "second-disk") == 3
    assert run_once(options, data_dir=tmp_path / "third-disk") == 4


@pytest.mark.slow
def test_torchrun_restarts_a_job_on_two_nodes_and_one_node_then_takes_over(options, tmp_path):
    needs.installed("torch")
    with nodes(2) as (made, enter):
        jobs = []
        for node, host in enumerate(made):
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            torchrun += [f"--node-rank={node}", f"--master-addr={made[0].address}"]
            torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint={made[0].address}:29400"]
            torchrun += [f"--rdzv-conf=is_host={int(node == 0)}", f"--local-addr={host.address}"]
            torchrun += ["--max-restarts=1", PROGRAM, "under_torchrun"]
            local = options | {"data_dir": str(tmp_path / f"disk-{node}")}
            jobs.append(enter(Job(torchrun, local, host, GLOO_SOCKET_IFNAME="eth0")))
        for job in jobs:
            ((pushes, urls),) = map(dict.values, job.finish())
            assert pushes == 4  # two ranks in each of two attempts
            assert sorted(url.split(":")[1][2:] for url in urls) == [host.address for host in made]
            assert job.processes() == []
        assert "resumes from its data folders" in "".join(job.output() for job in jobs)
    with sw.launch(name="launched_job", **options) as ps:
        assert ps.table("pushes").pull(KEYS).ravel().tolist() == [4] * 8


@pytest.mark.slow
def test_the_tasks_of_a_slurm_step_start_one_agent_on_each_node(options):
    needs.installed("torch")
    step = {"SLURM_JOB_ID": "41", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "10.77.0.[1-2]"}
    step |= {"SLURM_NTASKS": "3", "SLURM_STEP_NUM_TASKS": "3"}
    command = [sys.executable, PROGRAM, "under_slurm"]
    with nodes(2) as (made, enter):
        tasks = [
            enter(Job(command, options | {"in_memory": True}, host, SLURM_PROCID=str(rank), **step))
            for rank, host in enumerate([made[0], made[1], made[1]])
        ]
        for task in tasks:
            ((pushes, urls),) = map(dict.values, task.finish())
            assert (pushes, len(urls)) == (3, 2)
    assert not Path(options["data_dir"]).exists()


@pytest.mark.slow
def test_ray_train_restarts_its_workers_with_their_rows(options, tmp_path):
    needs.installed("torch", "ray")
    # Ray's sockets need a short path.
    with nodes(1) as ((host,), enter), tempfile.TemporaryDirectory() as ray_dir:
        host.run("ip route add default dev eth0")  # from which Ray learns its address
        variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": ray_dir}
        variables["RAY_worker_niceness"] = "0"  # at Ray's default, the other tests starve them
        command = [sys.executable, PROGRAM, "under_ray"]
        job = enter(Job(command, options, host, GLOO_SOCKET_IFNAME="eth0", **variables))
        job.finish()
        assert job.processes("--shard=") == []
    assert [(tmp_path / f"pushes-{rank}").read_text() for rank in (0, 1)] == ["4.0"] * 2
    assert Path(options["checkpoints"], ".jobs/ranker.json").exists()
