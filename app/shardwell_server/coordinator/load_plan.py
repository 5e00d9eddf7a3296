"""Decides which live table each table of a checkpoint becomes, or why it cannot. No I/O."""

from shardwell.cluster.state import ClusterState
from shardwell.protocol.errors import InvalidInputError, NotFoundError
from shardwell.protocol.model import is_temporary, qualified
from shardwell.protocol.requests import Load
from shardwell.protocol.shard_requests import TableLoad
from shardwell.protocol.spec_changes import (
    can_keep_state,
    describe_dense_resize,
    layout_mismatch,
    require_same_rows,
)
from shardwell_server.checkpoints.manifest import Manifest


def plan_load(request: Load, manifest: Manifest, cluster_state: ClusterState) -> list[TableLoad]:
    """Return the name, spec and optimizer that each requested table will have after the load."""
    default_tables = (table for table in manifest.tables if not is_temporary(table))
    sources = list(request.tables or default_tables)
    targets = request.targets or [
        request.into or qualified(source, request.namespace) for source in sources
    ]
    if request.targets and (
        request.into or not len(set(targets)) == len(targets) == len(request.tables or ())
    ):
        raise InvalidInputError("`targets` takes a different name for each of `tables`")
    if len(set(sources)) != 1 and (request.into or request.optimizer):
        raise InvalidInputError("a load with `into` or `optimizer` must be of exactly one table")
    return [
        _plan_table(source, name, request, manifest, cluster_state)
        for name, source in dict(zip(targets, sources, strict=True)).items()
    ]


def _plan_table(
    source: str, name: str, request: Load, manifest: Manifest, cluster_state: ClusterState
) -> TableLoad:
    saved = manifest.tables.get(source)
    if saved is None:
        raise NotFoundError(
            f"checkpoint {request.name!r} has no table {source!r} "
            f"(tables: {', '.join(list(manifest.tables)[:20])})",
            "table_not_found",
        )
    weights_only = request.weights_only or request.optimizer is not None
    spec, optimizer = saved.spec.with_changes({"name": name}), saved.optimizer

    live = cluster_state.tables.get(name)
    if live is not None and live.spec.layout != spec.layout:
        if not request.resize:
            raise layout_mismatch(live.spec, spec, f"checkpoint {request.name!r}")
        describe_dense_resize(spec, live.spec, merge=request.merge)  # raises if it is impossible
        if not weights_only:
            require_same_rows(live.spec, spec)
        spec = live.spec
    if live is not None and (weights_only or request.merge):
        spec, optimizer = live.spec, live.optimizer
    elif live is not None and live.spec != spec and name in (request.keep_specs or ()):
        weights_only = not can_keep_state(live.spec, spec)
        spec, optimizer = live.spec, live.optimizer
    if request.optimizer is not None:
        spec, optimizer = spec.with_changes({"optimizer": request.optimizer}), request.optimizer

    if live is not None and request.merge:
        cluster_state.healthy_table(name)  # raises if a shard has lost its part
        if request.optimizer is not None:
            raise InvalidInputError(
                "a merge keeps the live table's optimizer: leave out `optimizer`"
            )
        if not weights_only:
            require_same_rows(live.spec, saved.spec)
    return TableLoad(source, spec, optimizer, weights_only)
