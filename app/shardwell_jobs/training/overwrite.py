"""Keeps a run from destroying a model that exists under its name.

- A new run refuses a name that has a checkpoint or live tables.
- A run that is told to replace a model trains under a staging name, and takes the real name only
  after its last epoch. Until then the old checkpoint and the old live tables are untouched.
- A run loads a checkpoint over live tables only if that loses nothing but its own unsaved steps.
- A run refuses a name that a channel has published. If the last step of a replacement is refused,
  the old checkpoint and the old live tables stay as they were.
"""

import glob
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import shardwell as sw
from shardwell_jobs.training.model_config import (
    ModelConfig,
    same_shape,
    table_names,
)
from shardwell_jobs.training.model_store import STAGING_SUFFIX, list_checkpoints
from shardwell_jobs.training.run_state import is_finished


def staging_name(name: str) -> str:
    return name + STAGING_SUFFIX


async def describe_existing(ps: sw.Client, name: str) -> str | None:
    """Return a phrase for what already uses the model name, or None if the name is free."""
    try:
        checkpoints = await list_checkpoints(ps)
    except sw.CheckpointError as error:
        if error.code != "no_checkpoint_store":
            raise
    else:
        for taken in (name, staging_name(name)):
            if taken in checkpoints:
                return f"checkpoint {taken!r}"
        if await _is_unreadable(ps, name):
            return f"checkpoint {name!r}, which cannot be read"
    if live := await _live_tables(ps, name):
        return f"the cluster's table {next(iter(live))!r}"
    return None


async def require_free_name(ps: sw.Client, name: str) -> None:
    if existing := await describe_existing(ps, name):
        raise sw.ConflictError(
            f"the name {name!r} is taken by {existing}. Choose another --name, or give --replace. "
            f"If the model has a checkpoint, --resume continues its run, and --from {name} trains "
            "it on new data"
        )


async def require_unpublished(ps: sw.Client, name: str, source: str | None = None) -> None:
    """Raise if a channel protects the checkpoint `name` from being replaced.

    The error suggests training from the checkpoint `source`, if one is given.
    """
    if name not in await list_checkpoints(ps):
        return
    try:
        # With `keep=0`, a dry run omits only the checkpoints that a channel protects.
        if await ps.prune(glob.escape(name), keep=0, dry_run=True):
            return
    except (sw.AccessError, sw.CheckpointError):
        return  # no admin token, or a damaged channel: the save will decide
    raise _published_error(name, source)


async def require_saved(ps: sw.Client, name: str, resumed: sw.Checkpoint | None = None) -> None:
    """Raise if the model's live tables have changes that are in no checkpoint.

    The steps that an interrupted run took after its checkpoint `resumed` do not count, since
    resuming repeats them. Neither do tables that have lost a shard, which cannot be saved.
    """
    async with _snapshot(ps, name) as snapshot:
        if snapshot is not None:
            await _require_saved_elsewhere(ps, snapshot, resumed)


async def discard_staging(ps: sw.Client, name: str) -> None:
    """Remove the tables and the checkpoint that an interrupted replacement of `name` left."""
    staging = staging_name(name)
    await _drop_tables(ps, staging)
    if staging in await list_checkpoints(ps):
        await ps.delete_checkpoint(staging)


async def promote_staging(
    ps: sw.Client,
    name: str,
    config: ModelConfig,
    metadata: Mapping[str, Any],
    *,
    discard_unsaved: bool,
) -> None:
    """Give the finished model in the staging checkpoint its real name.

    The staging checkpoint is deleted last, so `--resume` completes a promotion that was interrupted
    or refused. Unless `discard_unsaved` is set, unsaved changes to the live tables refuse it.
    """
    staging = staging_name(name)
    specs: Sequence[sw.SparseSpec | sw.DenseSpec] = config.table_specs(name)
    try:
        await require_unpublished(ps, name)
        async with _snapshot(ps, name) as snapshot:
            if snapshot is not None and not discard_unsaved:
                await _require_saved_elsewhere(ps, snapshot)
            await _drop_tables(ps, staging)  # frees their memory for the load
            # A checkpoint names its tables as they are live, so the swap must precede the save.
            async with _restore_on_error(ps, name, snapshot):
                for source, spec in zip(table_names(staging), specs, strict=True):
                    await _load_over(ps, staging, source, spec)
                attachments = config.as_attachments()
                await ps.save(
                    name, tables=table_names(name), metadata=metadata, attachments=attachments
                )
    except sw.ConflictError as error:
        if error.code == "published":
            cause, remedy = _published_error(name, staging), ""
        else:
            cause, remedy = error, ", and the same command with --resume then gives it its name"
        raise sw.ConflictError(
            f"{cause}. The finished run is in checkpoint {staging!r}{remedy}", error.code
        ) from None
    await ps.delete_checkpoint(staging)


def _published_error(name: str, source: str | None) -> sw.ConflictError:
    flags = f"--from {source} --name NEW, without --resume" if source else "another --name"
    return sw.ConflictError(
        f"checkpoint {name!r} is one of a channel's last two releases, and cannot be replaced. "
        f"Give {flags}",
        "published",
    )


@asynccontextmanager
async def _snapshot(ps: sw.Client, name: str) -> AsyncIterator[sw.Checkpoint | None]:
    """Yield a temporary checkpoint of the model's live tables, or None if none can be saved.

    The client learns a live table's origin and fingerprint only from a checkpoint of it.
    """
    live = await _live_tables(ps, name)
    if not live or any(stats.problem for stats in live.values()):
        yield None
        return
    snapshot = await ps.save(f"_probe-{secrets.token_hex(8)}", tables=list(live))
    try:
        yield snapshot
    finally:
        await ps.delete_checkpoint(snapshot.name)


async def _require_saved_elsewhere(
    ps: sw.Client, snapshot: sw.Checkpoint, resumed: sw.Checkpoint | None = None
) -> None:
    """Raise if a table's contents are in no checkpoint but `snapshot`. See `require_saved`."""
    saved_fingerprints = {
        fingerprint
        for checkpoint in await ps.checkpoints()
        if checkpoint.name != snapshot.name
        for fingerprint in checkpoint.stamps.values()
    }
    for table in sorted(snapshot.tables, reverse=True):  # names the embeddings first
        if snapshot.stamps[table] in saved_fingerprints:
            continue
        if resumed is not None and snapshot.origins[table] == resumed.origins.get(table):
            has_no_fingerprint = table not in resumed.stamps  # as in Shardwell 0.1
            if has_no_fingerprint or not is_finished(resumed):
                continue
        raise sw.ConflictError(
            f"the cluster's table {table!r} has changes that are in no checkpoint, and this run "
            "would overwrite them. Keep them with `shardwell save` under another name, or discard "
            "them with `shardwell drop`"
        )


@asynccontextmanager
async def _restore_on_error(
    ps: sw.Client, name: str, snapshot: sw.Checkpoint | None
) -> AsyncIterator[None]:
    """Put the model's live tables back as they are in `snapshot`, if the cluster refuses a step."""
    before = await _live_tables(ps, name)
    try:
        yield
    except sw.UnavailableError:
        raise  # a restore could not reach the cluster either
    except sw.ShardwellError:
        for table in (await _live_tables(ps, name)).keys() - before.keys():
            await ps.drop_table(table)
        if snapshot is not None:
            for table, stats in before.items():
                await _load_over(ps, snapshot.name, table, stats.spec)
        raise


async def _load_over(
    ps: sw.Client, checkpoint: str, source: str, spec: sw.SparseSpec | sw.DenseSpec
) -> None:
    """Load the checkpoint's table `source`, which has the shape of `spec`, as `spec.name`."""
    live = (await ps.tables()).get(spec.name)
    # A load swaps a table atomically, but only for one of the same shape.
    if live is not None and not same_shape(live.spec, spec):
        await ps.drop_table(spec.name)
    await ps.load_table(source, checkpoint, into=spec.name)


async def _live_tables(ps: sw.Client, name: str) -> dict[str, sw.TableStats]:
    tables = await ps.tables()
    return {table: tables[table] for table in table_names(name) if table in tables}


async def _drop_tables(ps: sw.Client, name: str) -> None:
    for table in await _live_tables(ps, name):
        await ps.drop_table(table)


async def _is_unreadable(ps: sw.Client, name: str) -> bool:
    """Return whether a checkpoint that the listing left out exists, but is damaged or too new."""
    try:
        await ps.checkpoint(name)
    except sw.NotFoundError:
        return False
    except sw.CheckpointError as error:
        if error.code not in ("checkpoint_damaged", "checkpoint_too_new"):
            raise
    return True
