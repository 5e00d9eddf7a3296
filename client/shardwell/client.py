"""The client: connecting, tables and checkpoints."""

import logging
import os
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwell.cluster import attachments as attached
from shardwell.cluster import resizing
from shardwell.cluster.catalog import seconds_between, survey
from shardwell.cluster.connection import Connection
from shardwell.cluster.options import Dialer, Options
from shardwell.exchange.options import ExportOptions, ImportOptions, Transfer, require_known
from shardwell.network.link import replica_urls
from shardwell.protocol import requests, shard_requests
from shardwell.protocol.arrays import from_tensor
from shardwell.protocol.errors import (
    ClusterError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
)
from shardwell.protocol.limits import METADATA_DEPTH_MAX
from shardwell.protocol.model import EVERY_NAMESPACE, checkpoint_in
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.replies import Checkpoint, Release, ShardInfo, TableStats
from shardwell.protocol.requests import Missing
from shardwell.protocol.resize_requests import CancelResize, Resize
from shardwell.protocol.spec_changes import require_same_spec
from shardwell.protocol.specs import DenseSpec, SparseSpec, Spec
from shardwell.runtime.threads import in_thread
from shardwell.tables import inputs
from shardwell.tables.handles import DenseTable, SparseTable
from shardwell.tables.planner import Fetch, Planner

Gradients = Mapping[str, tuple[ArrayLike, ArrayLike] | ArrayLike]


class PushOptions(TypedDict, total=False):
    lr: float | Mapping[str, float | None] | None
    shows: Mapping[str, ArrayLike] | None
    clicks: Mapping[str, ArrayLike] | None
    slots: Mapping[str, ArrayLike] | None
    missing: Missing


def connect(target: str | Sequence[str], **options: Unpack[Options]) -> "Client":
    """A client for any one shard's URL, a list of all of them, or `"local"` (in this process).

    Use it with `async with`, or await it and call `close()`.
    """
    return Client(target, **options)


class Client:
    """What `connect` gives."""

    def __init__(self, target: str | Sequence[str], **options: Unpack[Options]) -> None:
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
                if (await survey(cluster)).speaks < 2 and self._dialer.namespace not in (
                    "",
                    EVERY_NAMESPACE,
                ):
                    raise ClusterError(
                        "namespaces need newer shards: upgrade the shards first", "upgrade_needed"
                    )
            except BaseException:
                await cluster.close()
                raise
            self._planner = Planner(Connection(cluster, self._dialer.limits.request_bytes_max))
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections. A `"local"` shard's rows are gone."""
        planner, self._planner = self._planner, None
        if planner is not None:
            await planner.connection.cluster.close()

    @property
    def num_shards(self) -> int:
        """How many shards the cluster has."""
        return self._connection.cluster.layout.count

    @property
    def namespace(self) -> str:
        """That of its tables, groups, checkpoints and channels. The default one is empty."""
        return self._dialer.namespace

    @property
    def version(self) -> str | None:
        """On a read-only cluster, the checkpoint that the last pull was answered from."""
        return checkpoint_in(self.planner.version)

    @property
    def traffic(self) -> tuple[int, int]:
        """The bytes of the bodies that this client has sent and received."""
        links = [peer.link for peer in self._connection.cluster.peers]
        return sum(link.bytes_sent for link in links), sum(link.bytes_received for link in links)

    @overload
    async def create_table(self, spec: SparseSpec) -> SparseTable: ...
    @overload
    async def create_table(self, spec: DenseSpec) -> DenseTable: ...
    async def create_table(self, spec: SparseSpec | DenseSpec) -> SparseTable | DenseTable:
        """Create a table, or open the one that has an equal spec: every trainer may call this.

        Another spec is an error that shows the difference.
        """
        request, connection = requests.CreateTable(spec), self._connection
        catalog = await connection.survey(request.table, explains=False)
        connection.require_not_lost([request.table], catalog)
        existing = catalog.tables.get(request.table)
        # Opening needs no turn with shard 0, which may be busy with a long save.
        part = catalog.shards[0].tables.get(request.table)
        if part is not None and part.saved_spec is not None:  # the cluster only serves it
            require_same_spec(part.saved_spec, spec)
        elif existing is None or existing.problem or existing.spec != spec:
            await connection.coordinate(request)
        return await self.table(request.table)

    async def table(self, name: str) -> SparseTable | DenseTable:
        """Open a table that exists."""
        connection = self._connection
        connection.open(name, await connection.survey(requests.GetTable(name).table))
        sparse = isinstance(connection.opened(name).spec, SparseSpec)
        return (SparseTable if sparse else DenseTable)(self.planner, name)

    async def pull(
        self, keys: Mapping[str, ArrayLike | None], *, missing: Missing = "initial"
    ) -> dict[str, NDArray[np.float32]]:
        """Rows of several tables, by name, in one request per shard. A dense table's keys are None.

        Each is as the table's own `pull` gives it.
        """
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
        """Apply gradients to several tables, by name, in one request per shard.

        A sparse table takes `(keys, grads)`, and a dense one its gradient. `lr`, `shows`, `clicks`
        and `slots` map names to what the table's own `push` takes; `lr` may also be one for all.
        With `then_pull` and `missing`, the same requests then do a `pull`, which is returned.
        """
        if unknown := options.keys() - PushOptions.__optional_keys__:
            raise InvalidInputError(f"push takes no option {min(unknown)!r}")
        planner, (names, specs) = self.planner, await self._opened(grads)
        seen = {"shows": options.get("shows"), "clicks": options.get("clicks")}
        seen["slots"] = options.get("slots")
        given = inputs.gradients_by_table(specs, grads, options.get("lr"), seen)
        missing = options.get("missing", "initial")
        if not given:
            return None if then_pull is None else await self.pull(then_pull, missing=missing)
        outgoing = await planner.prepared(planner.connection.plan(names), given)
        if then_pull is None or then_pull == {}:
            await planner.push(outgoing)
            return None if then_pull is None else {}
        return await self._pull(then_pull, missing, partial(planner.push, outgoing))

    async def tables(self) -> dict[str, TableStats]:
        """Every table's statistics, by name."""
        return (await self._connection.survey()).tables

    async def shards(self) -> Sequence[ShardInfo]:
        """Each shard's memory and its share of each table."""
        return (await survey(self._connection.cluster)).shards

    async def drop_table(self, name: str) -> None:
        """Remove a table and free its memory. Checkpoints keep theirs."""
        try:
            await self._connection.coordinate(requests.DropTable(name))
        except NotFoundError:
            if not self._connection.forget(name):
                raise
        self._connection.forget(name)

    async def save(
        self,
        name: str,
        *,
        tables: Sequence[str] | None = None,
        metadata: Mapping[str, Any] | None = None,
        base: str | None = None,
        attachments: Mapping[str, bytes] | None = None,
    ) -> Checkpoint:
        """Save tables with their optimizer state. An older `name` is replaced only once whole.

        With a `base`, which may be `name`, only the changes since that checkpoint are written.
        `metadata` is JSON of up to 1 MiB and 32 levels. `attachments` are kept as they are.
        """
        fields: dict[str, Any] = {
            "tables": tables,
            "metadata": _plain(metadata or {}),
            "base": base,
        }
        if attachments:
            requests.Save(name, metadata=fields["metadata"], base=base)  # before the upload
            fields["attachments"] = await attached.upload(
                self._connection.cluster, name, attachments
            )
        saved = await self._connection.coordinate(requests.Save(name, **fields))
        if saved.warning is not None:
            logging.getLogger("shardwell").warning("%s", saved.warning)
        return saved

    async def attachment(self, checkpoint: str, name: str) -> bytes:
        """One of the `attachments` that a checkpoint was saved with."""
        return await attached.download(self._connection.cluster, checkpoint, name)

    async def load(
        self,
        name: str,
        *,
        tables: Sequence[str] | None = None,
        merge: bool = False,
        resize: bool = False,
    ) -> dict[str, Any]:
        """Replace or create the checkpoint's tables, and return the metadata saved with it.

        With `merge`, saved rows overwrite live ones and the other live rows stay. With `resize`, a
        live dense table of another shape keeps that, and takes the saved weights that fit.
        """
        return await self._load(name=name, tables=tables, merge=merge, resize=resize)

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
        """Load one table, under the name `into` if given, and leave the rest.

        `weights_only` starts optimizer state afresh and keeps a live table's spec. So does
        `optimizer`, which also replaces the table's.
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
        """Replace or create one table from Paddle's files, safetensors or Parquet on this machine.

        Nothing changes unless all of it can be read. docs/import-export.md has the options.
        """
        require_known(options, ImportOptions)
        importing = await in_thread(import_module, "shardwell.exchange.importing")  # slow to import
        source = Path(path).expanduser()
        return await importing.import_table(self._connection, table, source, options)  # type: ignore[no-any-return]

    async def export_table(
        self, table: str, path: str | os.PathLike[str], **options: Unpack[ExportOptions]
    ) -> Transfer:
        """Write one table on this machine, as Paddle's text parts, safetensors or Parquet."""
        require_known(options, ExportOptions)
        exporting = await in_thread(import_module, "shardwell.exchange.exporting")
        target = Path(path).expanduser()
        return await exporting.export_table(await self.table(table), target, options)  # type: ignore[no-any-return]

    async def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints in the store, oldest first. One that cannot be read is logged instead."""
        reply = await self._connection.cluster.peers[0].call(requests.ListCheckpoints())
        for cause in reply.unreadable.values():
            logging.getLogger("shardwell").warning("%s", cause)
        return reply.checkpoints

    async def verify_checkpoint(self, name: str) -> Checkpoint:
        """Have a shard read and check every piece that it needs."""
        return await self._connection.cluster.peers[0].call(requests.VerifyCheckpoint(name))

    async def delete_checkpoint(self, name: str) -> None:
        """Delete it, but for pieces that another checkpoint needs."""
        await self._connection.cluster.peers[0].call(requests.DeleteCheckpoint(name))

    async def prune(self, pattern: str, *, keep: int, dry_run: bool = False) -> list[str]:
        """Delete the checkpoints that match a pattern such as `day-*`, but the newest `keep`.

        It returns their names. A channel's last two releases stay, and if the kept ones are all of
        a model that was trained from nothing, so does the last checkpoint of the model before.
        """
        request = requests.Prune(pattern, keep, dry_run)
        return (await self._connection.cluster.peers[0].call(request)).names

    async def publish(self, name: str, channel: str = "prod") -> Release:
        """Verify a checkpoint, and have every cluster that serves the channel serve it."""
        return await self._connection.cluster.peers[0].call(requests.Publish(channel, name))

    async def rollback(self, channel: str = "prod") -> Release:
        """Withdraw the channel's last release, and return the one before, which is then served."""
        return await self._connection.cluster.peers[0].call(requests.Rollback(channel))

    async def releases(self, channel: str = "prod") -> list[Release]:
        """The channel's releases, oldest first. The last is in force."""
        request = requests.ListReleases(channel)
        return (await self._connection.cluster.peers[0].call(request)).releases

    async def resize(
        self,
        shards: int | Sequence[str],
        *,
        rows_per_second: float | None = None,
        progress: resizing.Progress | None = None,
    ) -> None:
        """Move the rows to other shards while training goes on: to these URLs, or to this many.

        Shards are added, as spares, or removed at the end. `progress` is called now and then with
        the share that is copied and an estimate of the seconds left.
        """
        is_count = not isinstance(shards, Sequence)
        target: dict[str, Any] = {"shards" if is_count else "peers": shards}
        request = Resize(**target, rows_per_second=rows_per_second)
        await resizing.resize(self._connection.cluster, request, progress)

    async def cancel_resize(self) -> None:
        """End the resize that is under way with nothing changed, unless it has committed."""
        await self._connection.cluster.peers[0].call(CancelResize())

    async def start_profiler(self) -> None:
        """Note the time that the shards have spent so far."""
        self._profile_start = await self.shards()

    async def stop_profiler(self) -> list[dict[str, dict[str, float]]]:
        """Seconds since the start, of all clients' requests: by shard, then table, then phase.

        Phases are `queue`, `pull`, `push` and so on.
        """
        start, self._profile_start = self._profile_start, None
        if start is None:
            raise InvalidInputError("the profiler was not started")
        before = {shard.shard: shard for shard in start}  # a resize may have added others
        return [seconds_between(before.get(now.shard), now) for now in await self.shards()]

    async def stop_shards(self) -> None:
        """Stop every shard as SIGTERM does, without saving."""
        with suppress(UnavailableError):  # the others are stopped even if shard 0 is down
            await self._connection.cluster.catch_up()
        if any(len(replica_urls(peer.link.url)) > 1 for peer in self._connection.cluster.peers):
            raise InvalidInputError(
                "backups would take over: stop replicas where they were started"
            )
        await self._connection.cluster.ask_all(shard_requests.StopShard())

    @property
    def planner(self) -> Planner:  # for the rest of the package; it is not public
        if self._planner is None:
            raise InvalidInputError("the client is closed, or was not opened with `async with`")
        return self._planner

    @property
    def _connection(self) -> Connection:
        return self.planner.connection

    async def _opened(self, by_name: Mapping[str, object]) -> tuple[tuple[str, ...], list[Spec]]:
        """Sparse tables first, if they may travel in half precision."""
        if not isinstance(by_name, Mapping):
            raise InvalidInputError(
                f"it takes a mapping by table name, not {type(by_name).__name__}"
            )
        connection = self._connection
        await connection.open_all(by_name)
        specs = [connection.opened(name).spec for name in by_name]
        if self._dialer.limits.transfer == "float32":
            return tuple(by_name), specs
        specs.sort(key=lambda spec: isinstance(spec, DenseSpec))
        return tuple(spec.name for spec in specs), specs

    async def _pull(
        self, keys: Mapping[str, ArrayLike | None], missing: Missing, fetch: Fetch
    ) -> dict[str, NDArray[np.float32]]:
        names, specs = await self._opened(keys)
        wanted = [inputs.wanted(spec, keys[spec.name]) for spec in specs]
        plan = self._connection.plan(names, "weights", inputs.checked_missing(missing))
        pulled = await self.planner.pull(plan, wanted, fetch) if names else []
        # In the caller's order.
        return dict.fromkeys(keys) | dict(zip(names, pulled, strict=True))  # type: ignore[return-value]

    async def _load(self, **fields: Any) -> dict[str, Any]:
        connection = self._connection
        loaded = await connection.coordinate(requests.Load(**fields))
        catalog = await connection.survey()
        for name in loaded.tables:
            connection.open(name, catalog)
        for name, resized in loaded.resized.items():
            logging.getLogger("shardwell").warning("table %r was %s", name, resized)
        return loaded.metadata


def _plain(value: Any, depth: int = METADATA_DEPTH_MAX) -> Any:
    """A loss is usually NumPy's or PyTorch's."""
    if depth and isinstance(value, Mapping):
        return {key: _plain(each, depth - 1) for key, each in value.items()}
    if depth and isinstance(value, list | tuple):
        return [_plain(each, depth - 1) for each in value]
    value = from_tensor(value)
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value
