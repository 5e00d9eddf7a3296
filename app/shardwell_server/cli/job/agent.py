"""The life of a job's cluster. Every node's agent runs this, and node 0's writes the job record.

The job's rows are in its data folders, or else in the checkpoints that its record names. The record
points to new folders only once they hold the rows, so a kill at any step loses nothing.
"""

import glob
import secrets
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from shardwell.protocol.errors import (
    CheckpointError,
    ClusterError,
    ConflictError,
    InvalidInputError,
    ShardwellError,
)
from shardwell.protocol.job import Access, AgentMessage, AgentStart
from shardwell.protocol.limits import SHARDS_MAX
from shardwell.protocol.model import split_name
from shardwell_server.cli.job import channel, saves
from shardwell_server.cli.job.placement import follow_folders, spread_evenly
from shardwell_server.cli.job.record import (
    JobRecord,
    new_record,
    read_record,
    record_key,
    write_record,
)
from shardwell_server.cli.job.shards import RunningCluster, running_cluster
from shardwell_server.launcher import shard_dir
from shardwell_server.stores.locations import open_store, require_writable, store_id
from shardwell_server.wal.identity import IDENTITY_FILE

_HEARTBEAT_EVERY_S = 2
_SILENCE_S = 3 * _HEARTBEAT_EVERY_S  # after which a run whose folders are out of sight is dead


def run_agent() -> None:
    # Slurm warns of a preemption by signalling every process of the job. The program must still be
    # able to save then, so only SIGHUP stops this process.
    signal.signal(signal.SIGHUP, _exit_once)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # which the shards inherit
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)  # which they do not, since SIGTERM must stop them
    start = channel.read_start()
    try:
        _Job(start).run()
    except ShardwellError as error:
        message = AgentMessage(error=error.to_problem())
    else:
        message = AgentMessage(is_last=True)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # no shard is left to stop
    channel.send(message)


def _exit_once(number: int, _: object) -> None:
    """Unwind, which stops the shards. A second signal must not interrupt that."""
    signal.signal(number, lambda *_: None)
    sys.exit(128 + number)


class _Job:
    def __init__(self, start: AgentStart) -> None:
        self._start, self._settings, self._name = start, start.settings, start.settings.name
        self._is_first = start.node == 0
        self._run = secrets.token_hex(8)
        self._record_lock = threading.Lock()
        self._store = open_store(self._settings.checkpoints)
        self._home_prefix = f"{self._name}-{store_id(self._settings.checkpoints)[:8]}-"
        if start.nodes * self._settings.shards_per_node > SHARDS_MAX:
            raise InvalidInputError(f"a cluster is limited to {SHARDS_MAX} shards")
        self._placement = spread_evenly(start.nodes, self._settings.shards_per_node)

    def run(self) -> None:
        self._require_shared_store()
        if self._settings.in_memory:
            with running_cluster(self._start, self._placement, None, []) as cluster:
                self._serve(cluster, "starts empty, in memory")
            return
        record = self._find_record()
        placement = self._locate_folders(record)
        # If the store has moved, it may be a copy, whose original still needs those folders.
        owns_folders = record.home.startswith(self._home_prefix)
        if placement is not None and owns_folders and sorted(placement) == self._placement:
            with self._cluster(record, placement) as cluster:
                self._train(cluster, record, "resumes from its data folders")
        elif placement is not None and not self._has_final_saves(record):
            with self._cluster(record, placement) as cluster:  # only to save the latest rows
                record = self._save(cluster, record)
            self._train_on_new_folders(record)
        else:
            self._train_on_new_folders(record)

    def _require_shared_store(self) -> None:
        """Raise unless all nodes see a file that node 0 writes."""
        probe = channel.all_gather(f".probe-{self._run}")[0]
        require_writable(self._settings.checkpoints)
        try:
            if self._is_first:
                self._store.put(probe, [memoryview(b"probe")])
            channel.all_gather()
            is_visible = channel.all_gather(self._store.get(probe) is not None)
        finally:
            if self._is_first:
                self._store.delete(probe)
        if not all(is_visible):
            raise InvalidInputError(
                f"node {is_visible.index(False)} does not see the files that node 0 writes to "
                f"{self._settings.checkpoints}: give checkpoints= a shared folder or s3://"
            )

    def _find_record(self) -> JobRecord:
        """Return the job's record, or a new one. Raise if the name may mean another job."""
        name, settings, prefix = self._name, self._settings, self._home_prefix
        stored = read_record(self._store, name) if self._is_first else None
        proposal = stored or new_record(name, prefix, settings.command)
        fields, is_new = channel.all_gather([proposal.model_dump(), stored is None])[0]
        record = JobRecord(**fields)
        if settings.command not in (None, record.command):
            raise ConflictError(
                f"{settings.checkpoints} has a job {name!r} that another command line started. "
                f"Give launch name={name!r} to resume it, or another name to start empty",
                "job_conflict",
            )
        if is_new:
            for home in Path(settings.data_dir).glob(f"{glob.escape(prefix)}*"):
                raise ClusterError(
                    f"job {name!r} has rows in {home}, but {settings.checkpoints} lacks "
                    f"{record_key(name)}. Restore the store, or delete that folder to start empty",
                    "job_lost",
                )
            self._write(record)  # before any folder exists, which would then lack a record
        return record

    def _locate_folders(self, record: JobRecord) -> list[int] | None:
        """Return a node for each shard that has its data folder, or None if any is missing."""
        if record.folders is None:
            return None
        visible = [
            shard
            for shard in range(record.shards)
            if (shard_dir(self._folders(record), shard) / IDENTITY_FILE).exists()
        ]
        return follow_folders(record.shards, channel.all_gather(visible))

    def _has_final_saves(self, record: JobRecord) -> bool:
        """Return whether the last run ended with saves that the store still has."""
        names = None
        if self._is_first and record.saved is not None:
            names = self._list_saves(record).standing_for(record.saved)
        return channel.all_gather(names)[0] is not None

    def _train_on_new_folders(self, record: JobRecord) -> None:
        names, state = self._choose_saves(record) if self._is_first else ([], "")
        folders = channel.all_gather(secrets.token_hex(4))[0]
        home = self._home_prefix + record.job_id
        record = record.with_changes(
            {"home": home, "folders": folders, "shards": len(self._placement)}
        )
        with self._cluster(record, self._placement) as cluster:
            if self._is_first:
                saves.load_all(cluster, names)
            self._train(cluster, record, state)

    def _choose_saves(self, record: JobRecord) -> tuple[list[str], str]:
        """Return the checkpoints to load, and what to tell the user. Raise if rows have none."""
        if record.saved is None:
            return self._choose_scheduled_saves(record)
        stored = self._list_saves(record)
        if (names := stored.standing_for(record.saved)) is None:
            lost = [name for name in record.saved if name not in stored.readable]
            causes = [stored.unreadable.get(name, f"the store has no {name}") for name in lost]
            raise self._lost(record, f"its last save is lost: {'; '.join(causes)}")
        return names, f"resumes from {', '.join(names)}" if names else "starts empty"

    def _choose_scheduled_saves(self, record: JobRecord) -> tuple[list[str], str]:
        """Like `_choose_saves`, for a run that did not reach its final save."""
        time.sleep(_SILENCE_S)
        if read_record(self._store, self._name) != record:
            raise ConflictError(
                f"job {self._name!r} is still running on other nodes. Stop it, or give launch "
                "another name=",
                "job_conflict",
            )
        stored = self._list_saves(record)
        latest = stored.latest()
        for name, cause in stored.unreadable.items():
            if split_name(name).namespace not in latest:  # it would start empty
                raise self._lost(record, f"it was interrupted, and {cause}")
        if not latest:
            raise self._lost(record, "it was interrupted with no scheduled save yet")
        state = (
            f"was interrupted, and these nodes lack a data folder in {self._folders(record)}. It "
            f"resumes from {', '.join(latest.values())}, without any later write"
        )
        return list(latest.values()), "; ".join([state, *stored.unreadable.values()])

    def _list_saves(self, record: JobRecord) -> saves.StoredSaves:
        return saves.list_saves(self._settings.checkpoints, record.save_name)

    def _lost(self, record: JobRecord, cause: str) -> ClusterError:
        return ClusterError(
            f"these nodes lack a data folder of job {self._name!r} in {self._folders(record)}, and "
            f"{cause}. Run it on the nodes that have its folders, or give launch another name= and "
            "load a checkpoint of yours",
            "job_lost",
        )

    def _train(self, cluster: RunningCluster, record: JobRecord, state: str) -> None:
        """Let the ranks train, and save when they have all finished."""
        previous, record = record, record.with_changes({"saved": None, "run": self._run})
        self._replace(previous, record)
        channel.all_gather()
        for outdated in self._folders(record).parent.iterdir():
            if outdated.name != record.folders:
                shutil.rmtree(outdated, ignore_errors=True)  # another node may be deleting it too
        with self._heartbeats(record):
            self._serve(cluster, state)
            self._save(cluster, record)

    def _serve(self, cluster: RunningCluster, state: str) -> None:
        """Hand the cluster to the ranks, and return when they have all left the block."""
        notice = (
            f"job {self._name!r} {state}. Shards: {len(self._placement)}, at "
            f"SHARDWELL_URL={cluster.url} SHARDWELL_TOKEN_FILE={cluster.tokens_dir / 'admin'}"
        )
        fields: dict[str, Any] = {"access": Access(cluster.url, cluster.token), "notice": notice}
        channel.all_gather(**(fields if self._is_first else {}))

    def _save(self, cluster: RunningCluster, record: JobRecord) -> JobRecord:
        """Save all rows, and return the record that says so."""
        if self._is_first:
            names = saves.save_all(cluster, record.save_name)
            previous, record = record, record.with_changes({"saved": names})
            self._replace(previous, record)
        return JobRecord(**channel.all_gather(record.model_dump())[0])

    @contextmanager
    def _heartbeats(self, record: JobRecord) -> Iterator[None]:
        """Rewrite the record periodically, so that a second run can tell that this one lives."""
        stopping = threading.Event()

        def beat() -> None:
            while self._is_first and not stopping.wait(_HEARTBEAT_EVERY_S):
                with suppress(CheckpointError), self._record_lock:
                    stored = read_record(self._store, self._name)
                    if stored is not None and stored.run == record.run and stored.saved is None:
                        self._write(stored.with_changes({"heartbeat": stored.heartbeat + 1}))

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            stopping.set()

    def _replace(self, previous: JobRecord, record: JobRecord) -> None:
        """Write `record`, unless another run with this name has started since `previous`."""
        with self._record_lock:
            stored = read_record(self._store, self._name) if self._is_first else None
            if stored is not None and stored.run_id != previous.run_id:
                rows = f"This run's rows are in {record.saved}. " if record.saved else ""
                raise ConflictError(
                    f"another run has taken the name {self._name!r}. {rows}Give each its own name=",
                    "job_conflict",
                )
            self._write(record)

    def _write(self, record: JobRecord) -> None:
        if self._is_first:
            write_record(self._store, self._name, record)

    def _cluster(
        self, record: JobRecord, placement: list[int]
    ) -> AbstractContextManager[RunningCluster]:
        flags = [
            f"--save-every={self._settings.save_every_s}",
            f"--save-name={record.save_name}",
            f"--keep={saves.SAVES_KEPT}",
        ]
        return running_cluster(self._start, placement, self._folders(record), flags)

    def _folders(self, record: JobRecord) -> Path:
        return Path(self._settings.data_dir, record.home, record.folders or "")
