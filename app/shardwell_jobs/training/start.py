"""Decides what a run starts from: new tables, an interrupted run, or the model in `--from`."""

from collections.abc import Set
from dataclasses import dataclass, replace

import shardwell as sw
from shardwell_jobs.training import overwrite
from shardwell_jobs.training.model_config import ModelConfig, read_config, table_names
from shardwell_jobs.training.model_store import (
    find_model,
    get_checkpoint,
    list_checkpoints,
    require_not_displaced,
)
from shardwell_jobs.training.settings import RunOptions, TrainSettings


@dataclass(frozen=True)
class StartPoint:
    """The state that a run starts from. At most one of `resumed` and `source` is set."""

    name: str  # of the finished model
    is_staged: bool = False  # the run replaces a model, and so trains under the staging name
    config: ModelConfig | None = None  # None for a new model, and for a run of Shardwell 0.1
    resumed: sw.Checkpoint | None = None
    source: sw.Checkpoint | None = None  # the checkpoint given with --from
    source_model: str = ""  # the name of the model within `source`

    @property
    def working_name(self) -> str:
        """The name of the tables and the checkpoint while the run is in progress."""
        return overwrite.staging_name(self.name) if self.is_staged else self.name

    def apply_to(self, settings: TrainSettings, explicit_flags: Set[str]) -> TrainSettings:
        """Return the settings with an existing model's shape, or raise if a flag contradicts it."""
        if (config := self.config) is None:
            return settings
        for flag in explicit_flags & {"factors", "dtype"}:
            if (saved := getattr(config, flag)) != (given := getattr(settings, flag)):
                raise sw.ConflictError(
                    f"cannot continue the model: it had {flag} {saved}, not {given}"
                )
        if config.is_geo != (settings.mode == "geo"):
            how = "with" if config.is_geo else "without"
            raise sw.ConflictError(
                f"the model was trained {how} --mode geo, and can only continue that way"
            )
        return replace(settings, factors=config.factors, dtype=config.dtype)

    def resume_if_trained_on(self, fingerprint: str) -> "StartPoint":
        """Turn `--from X --name X --resume` into a resume if X has already seen this data.

        Otherwise repeating the command after it has finished would train on the data twice.
        """
        source = self.source
        if source and source.name == self.name and source.metadata.get("data") == fingerprint:
            return StartPoint(self.name, config=self.config, resumed=source)
        return self


async def find_start(ps: sw.Client, name: str, options: RunOptions) -> StartPoint:
    """Decide how the run starts, or raise if it would overwrite a model. Nothing is changed."""
    needs_store = options.resume or options.replace or options.source
    checkpoints = await list_checkpoints(ps) if needs_store else {}
    may_replace = options.replace or options.source == name
    if options.resume:
        staged = checkpoints.get(overwrite.staging_name(name))
        if resumed := staged or (None if may_replace else checkpoints.get(name)):
            require_not_displaced(checkpoints, resumed)
            await overwrite.require_unpublished(ps, name, resumed.name)
            return StartPoint(name, staged is not None, await read_config(ps, resumed), resumed)
    if may_replace:
        await overwrite.require_unpublished(ps, name, options.source)
        is_staged = await overwrite.describe_existing(ps, name) is not None
    else:
        await overwrite.require_free_name(ps, name)
        is_staged = False
    if options.source is None:
        return StartPoint(name, is_staged)
    source = get_checkpoint(checkpoints, options.source)
    model, config = await find_model(ps, checkpoints, source)
    return StartPoint(name, is_staged, config, source=source, source_model=model)


async def load_start(ps: sw.Client, start: StartPoint, options: RunOptions) -> None:
    """Load the starting weights, if any, into the working tables. Only rank 0 calls this."""
    name, working_tables = start.name, table_names(start.working_name)
    if start.is_staged and not options.replace:
        await overwrite.require_saved(ps, name)
    if start.resumed is not None:
        if not (start.is_staged and options.replace):
            await overwrite.require_saved(ps, start.working_name, start.resumed)
        await ps.load(start.resumed.name, tables=working_tables, save_id=start.resumed.save_id)
        return
    if start.is_staged:
        await overwrite.discard_staging(ps, name)
    else:
        # Another run may have taken the name while this one was reading its files.
        await overwrite.require_free_name(ps, name)
    if start.source is not None:
        tables = dict(zip(working_tables, table_names(start.source_model), strict=True))
        await ps.load(start.source.name, tables=tables, save_id=start.source.save_id)
