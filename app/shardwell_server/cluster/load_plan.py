"""Decides what each table of a checkpoint becomes, or why it cannot be loaded."""

from shardwell.cluster.catalog import Catalog
from shardwell.protocol.errors import InvalidInputError, NotFoundError
from shardwell.protocol.model import is_temporary, qualified
from shardwell.protocol.requests import Load
from shardwell.protocol.shard_requests import TableLoad
from shardwell.protocol.spec_changes import other_layout, require_same_rows, resizing
from shardwell_server.checkpoints.manifest import Manifest


def plan_load(request: Load, manifest: Manifest, catalog: Catalog) -> list[TableLoad]:
    every = (table for table in manifest.tables if not is_temporary(table))
    sources = list(dict.fromkeys(request.tables or every))
    if len(sources) != 1 and (request.into or request.optimizer):
        raise InvalidInputError("into and optimizer need exactly one table")
    return [_plan_table(source, request, manifest, catalog) for source in sources]


def _plan_table(source: str, request: Load, manifest: Manifest, catalog: Catalog) -> TableLoad:
    saved = manifest.tables.get(source)
    if saved is None:
        raise NotFoundError(
            f"checkpoint {request.name!r} has no table {source!r} "
            f"(tables: {', '.join(list(manifest.tables)[:20])})",
            "table_not_found",
        )
    name = request.into or qualified(source, request.namespace)
    weights_only = request.weights_only or request.optimizer is not None
    spec, optimizer = saved.spec.changed({"name": name}), saved.optimizer

    live = catalog.tables.get(name)
    if live is not None and live.spec.layout != spec.layout:
        if not request.resize:
            raise other_layout(live.spec, spec, f"checkpoint {request.name!r}")
        resizing(spec, live.spec, merge=request.merge)
        if not weights_only:
            require_same_rows(live.spec, spec)
        spec = live.spec
    if live is not None and (weights_only or request.merge):
        spec, optimizer = live.spec, live.optimizer
    if request.optimizer is not None:
        spec, optimizer = spec.changed({"optimizer": request.optimizer}), request.optimizer

    if live is not None and request.merge:
        catalog.healthy(name)
        if request.optimizer is not None:
            raise InvalidInputError("a merge keeps the live table's optimizer")
        if not weights_only:
            require_same_rows(live.spec, saved.spec)
    return TableLoad(source, spec, optimizer, weights_only)
