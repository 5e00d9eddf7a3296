"""Matches a changed model's tables and optimizer state to those of a checkpoint, by name.

A *path* is an object's key and then a module's or parameter's name in it, such as `model.users`.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from shardwell.torch.checkpoints.state import SavedNames
from shardwell.torch.checkpoints.wrappers import unwrapped
from shardwell.torch.modules.base import TableModule
from shardwell.torch.naming import table_name


def names_in(objects: Mapping[str, Any]) -> SavedNames:
    """Return the names by which a later load can recognize the parts of these objects."""
    models = {
        key: unwrapped(target)
        for key, target in objects.items()
        if isinstance(target, torch.nn.Module)
    }
    paths = {
        id(parameter): path
        for key, model in models.items()
        for path, parameter in model.named_parameters(key)
    }
    tables: dict[str, Any] = {
        path: module.table
        for key, model in models.items()
        for path, module in model.named_modules(prefix=key)
        if isinstance(module, TableModule)
    }
    for target in objects.values():
        if dense := getattr(getattr(target, "optimizer", target), "dense_tables", None):
            pairs = zip(dense.parameters, dense.tables, strict=True)
            tables |= {paths.get(id(parameter), table.name): table for parameter, table in pairs}
    return SavedNames(
        tables={path: table.name for path, table in tables.items()},
        optimizer_kinds={table.name: table.spec.optimizer.kind for table in tables.values()},
        parameters={
            key: [
                [paths.get(id(parameter)) for parameter in group["params"]]
                for group in optimizer.param_groups
            ]
            for key, optimizer in objects.items()
            if isinstance(optimizer, torch.optim.Optimizer)
        },
    )


def infer_names(states: Mapping[str, Any], saved_tables: Collection[str]) -> SavedNames:
    """Work out the tables' paths in a checkpoint from before 0.3, from how `offload` names them."""
    tables = {}
    for key, state in states.items():
        for name in state if isinstance(state, Mapping) else ():
            module, _, leaf = str(name).rpartition(".")
            if leaf == "anchor":
                ending = table_name("", module)
                if candidates := [table for table in saved_tables if table.endswith(ending)]:
                    tables[f"{key}.{module}".rstrip(".")] = min(candidates, key=len)
    return SavedNames(tables=tables, optimizer_kinds={}, parameters={})


def match_tables(
    live_names: SavedNames,
    saved_names: SavedNames,
    live_tables: Collection[str],
    saved_tables: Collection[str],
) -> dict[str, str]:
    """Map each live table to the saved one of its name, or else to the one at its path."""
    by_name = {table: table for table in live_tables if table in saved_tables}
    by_path = {
        table: saved_names.tables[path]
        for path, table in live_names.tables.items()
        if path in saved_names.tables and saved_names.tables[path] not in by_name
    }
    return by_path | by_name


def match_optimizer_state(
    live: dict[str, Any],
    saved: dict[str, Any],
    live_paths: list[list[str | None]],
    saved_paths: list[list[str | None]],
    sources: Mapping[str, str],
) -> tuple[dict[str, Any], bool]:
    """Return an optimizer's `live` state, updated with whatever in `saved` matches it.

    A table's group matches that of the saved table in `sources`, and another group matches the
    first with which it shares a parameter. Also return whether all groups matched in order.
    """
    saved_groups, numbers, group_of_path = saved["param_groups"], {}, {}
    group_of_table = {group.get("table"): index for index, group in enumerate(saved_groups)}
    for index, (group, paths) in enumerate(zip(saved_groups, saved_paths, strict=True)):
        for number, path in zip(group["params"], paths, strict=True):
            if path is not None and "table" not in group:
                numbers[path], group_of_path[path] = number, index

    state, groups, matches = dict(live["state"]), [], []
    for group, paths in zip(live["param_groups"], live_paths, strict=True):
        if "table" in group:
            match = group_of_table.get(sources.get(group["table"], ""))
        else:
            match = next((group_of_path[path] for path in paths if path in group_of_path), None)
            for number, path in zip(group["params"], paths, strict=True):
                if path is not None and numbers.get(path) in saved["state"]:
                    state[number] = saved["state"][numbers[path]]
        members = {key: group[key] for key in ("params", "param_names", "table") if key in group}
        groups.append(group if match is None else saved_groups[match] | members)
        matches.append(match)
    return {"state": state, "param_groups": groups}, matches == list(range(len(saved_groups)))
