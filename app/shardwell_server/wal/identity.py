"""The file `shard.json`, which says whose data folder this is, and in which format version."""

from dataclasses import asdict, dataclass

from shardwell.runtime import checksummed_json
from shardwell_server.wal.disk import Disk
from shardwell_server.wal.entry_file import read_small_file, replace_small_file
from shardwell_server.wal.folder_errors import corrupt_error, unusable_error

# Of the folder's format. Version 2 has no `PushSequence` records, no checksum in `shard.json`, and
# other pending transactions (coordinator/transaction_format.py). Version 1 also lacks the files
# `synced` and `spare`.
VERSION = 3
IDENTITY_FILE = "shard.json"


@dataclass(frozen=True)
class FolderIdentity:
    """The content of `shard.json`. The file stores these field names."""

    version: int
    shard: int
    shards: int  # the shard count at the folder's creation. Later resizes are in the log
    # A random id by which the Lease names this copy of the shard's data. It is None while a backup
    # is still receiving its snapshot.
    copy_id: str | None
    lone_after: int | None = None  # the records after this LSN were written without a Lease
    is_damaged: bool = False  # a replica's recovery has lost writes that the other may still have


def read_identity(disk: Disk) -> FolderIdentity:
    """Read the file, which must exist. Raise if it is damaged, or from a newer release."""
    try:
        fields = checksummed_json.decode(read_small_file(disk, IDENTITY_FILE), required_since=3)
        if fields["version"] <= VERSION:
            return FolderIdentity(**fields)
    except (ValueError, TypeError):
        raise corrupt_error(disk, f"{IDENTITY_FILE} is damaged") from None
    raise unusable_error(disk, "it was written by a newer Shardwell. Start that release")


def write_identity(disk: Disk, identity: FolderIdentity) -> None:
    """Replace the file atomically and durably. A failure raises OSError."""
    replace_small_file(disk, IDENTITY_FILE, checksummed_json.encode(asdict(identity)))
