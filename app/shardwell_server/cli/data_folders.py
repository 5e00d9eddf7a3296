"""Where `up` and `serve` keep their data when no flag says so."""

from pathlib import Path

import typer

from shardwell_jobs.cli.options import is_on_command_line

DEFAULT_STORE = "checkpoints"


def default_data_dir(port: int) -> Path:
    """Return a folder for each `--port`, so that clusters can share a working directory."""
    return Path("shardwell-data", f"port-{port}")


def choose_data_dir(
    requested: Path | None, default: Path, *, in_memory: bool, context: typer.Context
) -> Path | None:
    """Return the data folder, or None for a shard that keeps none.

    A flag overrides the environment, because the image sets SHARDWELL_DATA_DIR for every command.
    """
    if not in_memory:
        return requested or default
    if not is_on_command_line(context, "data_dir"):
        return None
    if is_on_command_line(context, "in_memory") or context.params.get("read_only"):
        raise typer.BadParameter(
            "--data-dir cannot be used with --in-memory, or with --read-only and no --spill"
        )
    return requested


def describe_storage(data_dir: Path | None, store: str | None) -> str:
    """Return the start-up line that says where the data is."""
    if data_dir is None:
        rows = "data is in memory only, so a restart loses every unsaved write"
    else:
        rows = f"data is in {data_dir.absolute()}"
    if not store:
        return f"{rows}; there is no checkpoint store"
    return f"{rows}; checkpoints are in {describe_store(store)}"


def describe_store(store: str) -> str:
    """Return a store's URL, or its absolute path."""
    from shardwell.protocol.paths import expand_home

    return store if "://" in store else str(expand_home(store).absolute())
