"""The async client: connecting, and the calls about several tables, checkpoints and the cluster."""

import logging
import os
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, Self, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwell.cluster import attachments as attachment_io
from shardwell.cluster import resizing
from shardwell.cluster.connection import ClusterConnection
from shardwell.cluster.options import ConnectOptions, Dialer
from shardwell.cluster.resizing import ResizeCallback
from shardwell.cluster.state import describe_cluster, seconds_between
from shardwell.exchange.options import ExportOptions, ImportOptions, Transfer, require_known
from shardwell.protocol import requests, shard_requests
from shardwell.protocol.arrays import from_tensor
from shardwell.protocol.errors import (
    AccessError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
)
from shardwell.protocol.limits import METADATA_DEPTH_MAX
from shardwell.protocol.model import checkpoint_in
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.paths import expand_home
from shardwell.protocol.replies import Checkpoint, Release, ShardInfo, TableStats
from shardwell.protocol.requests import Missing
from shardwell.protocol.resize_requests import CancelResize, Resize
from shardwell.protocol.spec_changes import require_same_table
from shardwell.protocol.specs import DenseSpec, SparseSpec, Spec
from shardwell.runtime.threads import in_thread
from shardwell.tables import inputs
from shardwell.tables.handles import DenseTable, SparseTable
from shardwell.tables.planner import Fetch, Planner
from shardwell.transport.link import replica_urls

Gradients = Mapping[str, tuple[ArrayLike, ArrayLike] | ArrayLike]


class PushOptions(TypedDict, total=False):
    lr: float | Mapping[str, float | None] | None
    shows: Mapping[str, ArrayLike] | None
    clicks: Mapping[str, ArrayLike] | None
    slots: Mapping[str, ArrayLike] | None
    missing: Missing


def connect(target: str | Sequence[str], **options: Unpack[ConnectOptions]) -> "Client":
    """Return a client for any one shard's URL, a list of all of them, or `"local"` (in-process).

    Use it with `async with`, or await it and call `close()`.
    """
    return Client(target, **options)


class Client:
    """A connection to a cluster."""

    def __init__(self, target: str | Sequence[str], **options: Unpack[ConnectOptions]) -> None:
        self._dialer = Dialer(target, options)
        self._planner: Planner | None = None
        self._profile_start: Sequence[ShardInfo] | None = None

    def __repr__(self) -> str:
        if self._planner is None:
            return "<Client: closed>"
        namespace = f", namespace {self.namespace!r}" if self.namespace else ""
        url = self._connection.cluster.layout.peers[0]
        return f"<Client: {self.num_shards} shards at {url}{namespace}>"

    async def __aenter__(self) -> Self:
        if self._planner is None:
            cluster = await self._dialer.dial()
            try:
                await describe_cluster(cluster)  # raises unless the shards form one cluster
            except BaseException:
                await cluster.close()
                raise
            self._planner = Planner(
                ClusterConnection(cluster, self._dialer.limits.request_bytes_max)
            )
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections. A `"local"` shard's rows are discarded."""
        planner, self._planner = self._planner, None
        if planner is not None:
            for finish in list(planner.connection.before_close):
                await finish()
            await planner.connection.cluster.close()

    @property
    def num_shards(self) -> int:
        """The number of shards."""
        return self._connection.cluster.layout.count

    @property
    def namespace(self) -> str:
        """The namespace that the client works in; "" by default."""
        return self._dialer.namespace

    @property
    def version(self) -> str | None:
        """The checkpoint that answered the last pull, if the cluster is read-only."""
        return checkpoint_in(self.planner.version)

    @property
    def traffic(self) -> tuple[int, int]:
        """The total bytes of request bodies sent, and of reply bodies received."""
        links = [peer.link for peer in self._connection.cluster.peers]
        return sum(link.bytes_sent for link in links), sum(link.bytes_received for link in links)

    @overload
    async def create_table(self, spec: SparseSpec) -> SparseTable: ...
    @overload
    async def create_table(self, spec: DenseSpec) -> DenseTable: ...
    async def create_table(self, spec: SparseSpec | DenseSpec) -> SparseTable | DenseTable:
        """Create a table, or open the one that has an equal spec.

        If only the learning rate differs, the table takes the new one. Any other difference is an
        error.
        """
        request, connection = requests.CreateTable(spec), self._connection
        cluster_state = await connection.describe_cluster(request.table, list_if_missing=False)
        connection.require_not_lost([request.table], cluster_state)
        existing = cluster_state.tables.get(request.table)
        # Open an existing table without the coordinator, which may be busy with a long save.
        part = cluster_state.shards[0].tables.get(request.table)
        if part is not None and part.saved_spec is not None:  # the cluster is read-only
            require_same_table(part.saved_spec, spec, is_read_only=True)
        elif existing is None or existing.problem:
            await connection.call_coordinator(request)
        elif existing.spec != spec:
            require_same_table(existing.spec, spec)
            with suppress(AccessError):  # a client that may not push has no use for the rate
                await connection.call_coordinator(request)
        return await self.table(request.table)

    async def table(self, name: str) -> SparseTable | DenseTable:
        """Open a table that exists."""
        connection = self._connection
        connection.open(name, await connection.describe_cluster(requests.GetTable(name).table))
        sparse = isinstance(connection.opened_table(name).spec, SparseSpec)
        return (SparseTable if sparse else DenseTable)(self.planner, name)

    async def pull(
        self, keys: Mapping[str, ArrayLike | None], *, missing: Missing = "initial"
    ) -> dict[str, NDArray[np.float32]]:
        """Pull from several tables by name, in one request per shard. A dense table takes None."""
        return await self._pull(keys, missing, self.planner.fetch)

    @overload
    async def push(self, grads: Gradients, **options: Unpack[PushOptions]) -> None: ...
    @overload
    async def push(
        self,
        grads: Gradients,
        *,
        then_pull: Mapping[str, ArrayLike | None],
        **options: Unpack[PushOptions],
    ) -> dict[str, NDArray[np.float32]]: ...
    async def push(
        self,
        grads: Gradients,
        *,
        then_pull: Mapping[str, ArrayLike | None] | None = None,
        **options: Unpack[PushOptions],
    ) -> dict[str, NDArray[np.float32]] | None:
        """Push to several tables by name, in one request per shard.

        A sparse table takes `(keys, grads)`. With `then_pull`, the same requests then do a `pull`
        with `missing`, and return its result.
        """
        if unknown := options.keys() - PushOptions.__optional_keys__:
            raise InvalidInputError(f"push takes no option {min(unknown)!r}")
        planner, (names, specs) = self.planner, await self._open_tables(grads)
        counts = {"shows": options.get("shows"), "clicks": options.get("clicks")}
        counts["slots"] = options.get("slots")
        push_inputs = inputs.gradients_by_table(specs, grads, options.get("lr"), counts)
        missing = options.get("missing", "initial")
        if not push_inputs:
            return None if then_pull is None else await self.pull(then_pull, missing=missing)
        routed_push = await planner.prepare_write(planner.connection.plan(names), push_inputs)
        if then_pull is None or then_pull == {}:
            await planner.push(routed_push)
            return None if then_pull is None else {}
        return await self._pull(then_pull, missing, partial(planner.push, routed_push))

    async def tables(self) -> dict[str, TableStats]:
        """Return every table's statistics."""
        return (await self._connection.describe_cluster()).tables

    async def shards(self) -> Sequence[ShardInfo]:
        """Return each shard's state."""
        return (await describe_cluster(self._connection.cluster)).shards

    async def drop_table(self, name: str) -> None:
        """Remove a table, but not its checkpoints."""
        try:
            await self._connection.call_coordinator(requests.DropTable(name))
        except NotFoundError:
            if not self._connection.close_table(name):
                raise
        self._connection.close_table(name)

    async def accept_loss(self, name: str) -> None:
        """Put a table that has lost writes back in service, with the rows that are left."""
        await self._connection.call_coordinator(requests.AcceptLoss(name))
        await self.table(name)

    async def save(
        self,
        name: str,
        *,
        tables: Sequence[str] | None = None,
        metadata: Mapping[str, Any] | None = None,
        base: str | None = None,
        attachments: Mapping[str, bytes] | None = None,
    ) -> Checkpoint:
        """Save tables with their optimizer state, atomically replacing an older `name`.

        If that is an unrelated model, or has tables or attachments that this save lacks, it is kept
        under the name `kept_as`. With a `base`, which may be `name`, only the changes since then
        are written. `metadata` is JSON of up to 1 MiB and 32 levels.
        """
        fields: dict[str, Any] = {
            "tables": tables,
            "metadata": _to_json_value(metadata or {}),
            "base": base,
        }
        if attachments:
            requests.Save(name, metadata=fields["metadata"], base=base)  # validate before uploading
            fields["attachments"] = await attachment_io.upload(
                self._connection.cluster, name, attachments
            )
        saved = await self._connection.call_coordinator(requests.Save(name, **fields))
        if saved.warning is not None:
            logging.getLogger("shardwell").warning("%s", saved.warning)
        return saved

    async def attachment(self, checkpoint: str, name: str) -> bytes:
        """Return one of a checkpoint's `attachments`, byte for byte."""
        return await attachment_io.download(self._connection.cluster, checkpoint, name)

    async def load(
        self,
        name: str,
        *,
        tables: Sequence[str] | Mapping[str, str] | None = None,
        merge: bool = False,
        resize: bool = False,
        save_id: str | None = None,
    ) -> dict[str, Any]:
        """Replace or create the checkpoint's tables, and return its metadata.

        With `merge`, live rows that the checkpoint lacks stay. With `resize`, a live dense table
        keeps its shape, and takes the saved weights that fit. `tables` may map new names to saved
        ones. With a `Checkpoint.save_id`, it raises if another save has replaced that one.
        """
        targets = None
        if isinstance(tables, Mapping):
            targets, tables = list(tables), list(tables.values())
        return await self._load(
            name=name, tables=tables, targets=targets, merge=merge, resize=resize, save_id=save_id
        )

    async def load_table(
        self,
        table: str,
        checkpoint: str,
        *,
        into: str | None = None,
        weights_only: bool = False,
        optimizer: Optimizer | None = None,
        merge: bool = False,
        resize: bool = False,
    ) -> SparseTable | DenseTable:
        """Load one table of a checkpoint, optionally under the name `into`.

        `weights_only` resets the optimizer state, and keeps a live table's spec. `optimizer` does
        the same, and also replaces the table's optimizer.
        """
        await self._load(
            name=checkpoint,
            tables=[table],
            into=into,
            weights_only=weights_only,
            optimizer=optimizer,
            merge=merge,
            resize=resize,
        )
        return await self.table(into or table)

    async def import_table(
        self, table: str, path: str | os.PathLike[str], **options: Unpack[ImportOptions]
    ) -> Transfer:
        """Replace or create one table from local files, atomically: see docs/import-export.md."""
        require_known(options, ImportOptions)
        importing = await in_thread(import_module, "shardwell.exchange.importing")  # slow to import
        source = expand_home(path)
        return await importing.import_table(self._connection, table, source, options)  # type: ignore[no-any-return]

    async def export_table(
        self, table: str, path: str | os.PathLike[str], **options: Unpack[ExportOptions]
    ) -> Transfer:
        """Write one table to local files."""
        require_known(options, ExportOptions)
        exporting = await in_thread(import_module, "shardwell.exchange.exporting")
        target = expand_home(path)
        return await exporting.export_table(await self.table(table), target, options)  # type: ignore[no-any-return]

    async def checkpoints(self) -> list[Checkpoint]:
        """List the checkpoints, oldest first. Unreadable ones are logged instead."""
        reply = await self._connection.cluster.peers[0].call(requests.ListCheckpoints())
        for cause in reply.unreadable.values():
            logging.getLogger("shardwell").warning("%s", cause)
        return reply.checkpoints

    async def checkpoint(self, name: str) -> Checkpoint:
        """Describe one checkpoint. A missing or unreadable one raises."""
        return await self._connection.cluster.peers[0].call(requests.GetCheckpoint(name))

    async def verify_checkpoint(self, name: str) -> Checkpoint:
        """Verify the checksum of every file that the checkpoint needs."""
        return await self._connection.cluster.peers[0].call(requests.VerifyCheckpoint(name))

    async def delete_checkpoint(self, name: str) -> None:
        """Delete a checkpoint, except for the pieces that another one needs."""
        await self._connection.cluster.peers[0].call(requests.DeleteCheckpoint(name))

    async def prune(self, pattern: str, *, keep: int, dry_run: bool = False) -> list[str]:
        """Delete the checkpoints that match a pattern such as `day-*`, except the newest `keep`.

        Returns the deleted names. docs/checkpoints.md says which others are spared.
        """
        request = requests.Prune(pattern, keep, dry_run)
        return (await self._connection.cluster.peers[0].call(request)).names

    async def purge(self) -> None:
        """Remove deleted rows from the shards' disks and from the store, in all namespaces.

        A row remains in the checkpoints that were saved while it existed. Saves and changes to
        tables wait meanwhile.
        """
        await self._connection.cluster.peers[0].call(requests.Purge())

    async def publish(self, name: str, channel: str = "prod", *, force: bool = False) -> Release:
        """Verify a checkpoint, and make it the channel's current release.

        Without `force`, it fails with `unsafe_release` if a weight is NaN or infinite, or if a
        table or the dense weights of the current release are missing.
        """
        request = requests.Publish(channel, name, force=force)
        return await self._connection.cluster.peers[0].call(request)

    async def rollback(self, channel: str = "prod") -> Release:
        """Withdraw the channel's current release, and return the one before."""
        return await self._connection.cluster.peers[0].call(requests.Rollback(channel))

    async def releases(self, channel: str = "prod") -> list[Release]:
        """Return the channel's releases, oldest first. The last is the current one."""
        request = requests.ListReleases(channel)
        return (await self._connection.cluster.peers[0].call(request)).releases

    async def resize(
        self,
        shards: int | Sequence[str],
        *,
        rows_per_second: float | None = None,
        progress: ResizeCallback | None = None,
    ) -> None:
        """Move the rows to these URLs, or to this many shards, while training continues.

        Shards are added or removed at the end of the list, and new ones start as spares. `progress`
        gets the fraction copied and the estimated seconds left.
        """
        is_count = not isinstance(shards, Sequence)
        target: dict[str, Any] = {"shards" if is_count else "peers": shards}
        request = Resize(**target, rows_per_second=rows_per_second)
        await resizing.resize(self._connection.cluster, request, progress)

    async def cancel_resize(self) -> None:
        """Cancel the resize in progress, unless it has committed."""
        await self._connection.cluster.peers[0].call(CancelResize())

    async def start_profiler(self) -> None:
        """Start timing all clients' requests on the shards."""
        self._profile_start = await self.shards()

    async def stop_profiler(self) -> list[dict[str, dict[str, float]]]:
        """Return the seconds since `start_profiler` by shard, table and phase, such as `queue`."""
        start, self._profile_start = self._profile_start, None
        if start is None:
            raise InvalidInputError("the profiler was not started")
        before = {shard.shard: shard for shard in start}  # a resize may have added others
        return [seconds_between(before.get(now.shard), now) for now in await self.shards()]

    async def stop_shards(self) -> None:
        """Stop every shard as SIGTERM does, without saving."""
        with suppress(UnavailableError):  # the others are stopped even if shard 0 is down
            await self._connection.cluster.refresh_layout()
        if any(len(replica_urls(peer.link.url)) > 1 for peer in self._connection.cluster.peers):
            raise InvalidInputError(
                "backups would take over: stop replicas where they were started"
            )
        await self._connection.cluster.call_all(shard_requests.StopShard())

    @property
    def planner(self) -> Planner:  # for the rest of the package; it is not public
        if self._planner is None:
            raise InvalidInputError("the client is closed, or was not opened with `async with`")
        return self._planner

    @property
    def _connection(self) -> ClusterConnection:
        return self.planner.connection

    async def _open_tables(
        self, by_name: Mapping[str, object]
    ) -> tuple[tuple[str, ...], list[Spec]]:
        """Open the named tables, and return their names and specs in the order of the request.

        With half-precision transfer, the frame format needs the sparse tables first.
        """
        if not isinstance(by_name, Mapping):
            raise InvalidInputError(
                f"the call takes a mapping by table name, not {type(by_name).__name__}"
            )
        connection = self._connection
        await connection.open_all(by_name)
        specs = [connection.opened_table(name).spec for name in by_name]
        if self._dialer.limits.transfer == "float32":
            return tuple(by_name), specs
        specs.sort(key=lambda spec: isinstance(spec, DenseSpec))
        return tuple(spec.name for spec in specs), specs

    async def _pull(
        self, keys: Mapping[str, ArrayLike | None], missing: Missing, fetch: Fetch
    ) -> dict[str, NDArray[np.float32]]:
        names, specs = await self._open_tables(keys)
        pull_inputs = [inputs.pull_input(spec, keys[spec.name]) for spec in specs]
        plan = self._connection.plan(names, "weights", inputs.checked_missing(missing))
        pulled = await self.planner.pull(plan, pull_inputs, fetch) if names else []
        # `fromkeys` restores the caller's order of the tables.
        return dict.fromkeys(keys) | dict(zip(names, pulled, strict=True))  # type: ignore[return-value]

    async def _load(self, **fields: Any) -> dict[str, Any]:
        connection = self._connection
        request = requests.Load(**fields, keep_specs=sorted(connection.kept_specs) or None)
        loaded = await connection.call_coordinator(request)
        cluster_state = await connection.describe_cluster()
        for name in loaded.tables:
            connection.open(name, cluster_state)
        for name, resized in loaded.resized.items():
            logging.getLogger("shardwell").warning("table %r was %s", name, resized)
        for name in loaded.reset:
            logging.getLogger("shardwell").warning(
                "table %r was saved with another kind of optimizer, so its own starts afresh", name
            )
        return loaded.metadata


def _to_json_value(value: Any, depth: int = METADATA_DEPTH_MAX) -> Any:
    """Convert NumPy and PyTorch values in metadata, such as a loss, to Python's types."""
    if depth and isinstance(value, Mapping):
        return {key: _to_json_value(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [_to_json_value(item, depth - 1) for item in value]
    value = from_tensor(value)
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value
