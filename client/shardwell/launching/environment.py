"""Reads what torchrun, Slurm and Ray Train tell a process about its job."""

import hashlib
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from shardwell.protocol.job import JOB_NAME, JOB_NAME_LENGTH_MAX

_SLURM_PORTS = range(20_000, 30_000)  # below those that Linux gives to outgoing connections


class Master(NamedTuple):
    """The address of the job's key-value store, and this process's place in the job."""

    host: str
    port: int
    rank: int
    size: int


def slurm_master() -> Master | None:
    """Return where the tasks of an `srun` step meet, or None outside a step of several tasks.

    A batch script also has SLURM_PROCID and SLURM_NTASKS, although it is a single process.
    """
    size = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if size == 1:
        return None
    step = int(os.environ["SLURM_JOB_ID"]) * 101 + int(os.environ["SLURM_STEP_ID"])
    return Master(
        os.environ.get("MASTER_ADDR") or first_host(os.environ["SLURM_STEP_NODELIST"]),
        int(os.environ.get("MASTER_PORT") or _SLURM_PORTS[step % len(_SLURM_PORTS)]),
        int(os.environ["SLURM_PROCID"]),
        size,
    )


def first_host(node_list: str) -> str:
    """Return the first name of a Slurm host list: `gpu03` for `gpu[03-07,09],cpu1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def default_identity() -> tuple[str, str | None]:
    """Return the job's default name, and a digest of the command line that it stands for.

    A Ray Train run has a name of its own, so it needs no digest. The schedulers' job ids cannot
    serve, because a job that is submitted again gets a new one.
    """
    if run_name := ray_run_name():
        return _as_name(run_name), None
    name = Path(sys.argv[0]).resolve().parent.name if _is_package() else Path(sys.argv[0]).stem
    if task := os.environ.get("SLURM_ARRAY_TASK_ID"):
        name += f"-{task}"
    return _as_name(name), _digest("\0".join([os.path.realpath(sys.argv[0]), *sys.argv[1:]]))


def _is_package() -> bool:
    return Path(sys.argv[0]).name == "__main__.py"


def ray_run_name() -> str | None:
    """Return the name of the Ray Train run that this process works for, if any."""
    train = sys.modules.get("ray.train")
    try:
        return str(train.get_context().get_experiment_name()) if train else None
    except RuntimeError:  # this process is not one of Ray Train's workers
        return None


def _as_name(text: str) -> str:
    """Return `text` if it is a valid name, or else a valid one that no other text gives."""
    if re.fullmatch(JOB_NAME, text):
        return text
    stem = re.sub(r"[^A-Za-z0-9_]+", "_", text).strip("_") or "job"
    return f"{stem[: JOB_NAME_LENGTH_MAX - 9]}-{_digest(text)[:8]}"


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()
