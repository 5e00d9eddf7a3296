"""The job record: a file in the checkpoint store that says where a job's latest rows are."""

import secrets
from typing import Any

from shardwell.protocol.errors import CheckpointError
from shardwell.protocol.model import Model, Name
from shardwell.runtime import checksummed_json
from shardwell_server.stores.store import CheckpointStore

VERSION = 1


class JobRecord(Model):
    """The content of `.jobs/NAME.json`, which stores these field names.

    Shard `N`'s data folder is `<data_dir>/<home>/<folders>/shard-N`. `folders` changes whenever
    the job starts on empty ones, so an outdated folder is never mistaken for a current one.
    `home` depends on the store's location, so a copy of the store gets folders of its own.
    """

    home: Name
    save_name: Name  # the prefix of the job's scheduled saves
    command: str | None  # as in `JobSettings`
    folders: Name | None = None  # None until the job has first started
    shards: int = 0
    # The checkpoints, one for each namespace, that hold all of the rows. It is None from the start
    # of training until the job has ended with a save.
    saved: list[Name] | None = None
    run: str = ""  # a random id of the latest start
    heartbeat: int = 0  # grows while the job runs

    @property
    def job_id(self) -> str:
        return self.save_name.rpartition("-")[2]

    @property
    def run_id(self) -> tuple[str, str]:
        """What tells two starts apart, also before either has chosen its `run`."""
        return self.job_id, self.run


def new_record(name: str, home_prefix: str, command: str | None) -> JobRecord:
    job_id = secrets.token_hex(4)
    return JobRecord(f"{home_prefix}{job_id}", f"{name}-{job_id}", command, saved=[])


def record_key(name: str) -> str:
    return f".jobs/{name}.json"


def read_record(store: CheckpointStore, name: str) -> JobRecord | None:
    """Return the record, or None if the job is new. Raise if it is damaged or too new."""
    key = record_key(name)
    if (content := store.get(key)) is None:
        return None
    try:
        fields: dict[str, Any] = checksummed_json.decode(bytes(content), required_since=0)
        if fields.pop("version") <= VERSION:
            return JobRecord(**fields)
    except (ValueError, TypeError):
        raise CheckpointError(
            f"{key} in the checkpoint store is damaged. Give launch another name=, and load "
            f"one of the checkpoints {name}-*"
        ) from None
    raise CheckpointError(f"{key} was written by a newer Shardwell", "checkpoint_too_new")


def write_record(store: CheckpointStore, name: str, record: JobRecord) -> None:
    content = checksummed_json.encode({"version": VERSION, **record.model_dump()})
    store.put(record_key(name), [memoryview(content)])
