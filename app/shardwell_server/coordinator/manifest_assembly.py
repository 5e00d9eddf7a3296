"""Builds a checkpoint's manifest from the pieces that the shards report; see docs/formats.md.

An incremental save holds only the changes since its base checkpoint. Its manifest lists the earlier
saves that a load must read first, which are called layers.
"""

from datetime import UTC, datetime

from shardwell.protocol import requests
from shardwell.protocol.errors import CheckpointError
from shardwell.protocol.model import split_name
from shardwell.protocol.replies import SavedPart, SavedPieces, TableStats
from shardwell.protocol.shard_requests import SavePart
from shardwell_server.checkpoints import repository
from shardwell_server.checkpoints.manifest import BaseUpdate, Layer, Manifest, SavedTable
from shardwell_server.checkpoints.reader import CheckpointReader

_RECENT_ANCESTORS = 1000  # this many are listed even if their checkpoints have been deleted
_LOOKUPS_MAX = 16


def assemble(
    request: requests.Save,
    command: SavePart,
    tables: dict[str, TableStats],
    origins: dict[str, tuple[str, str]],
    shard_replies: list[SavedPieces],
    base: CheckpointReader | None,
) -> Manifest:
    """Return the manifest of a save. `origins` has each table's origin and fingerprint.

    Each shard chooses for each table whether to save only its changes. If it did, its rows start
    in the same layer as in the base. If it saved them in full, they start in this save.
    """
    layers = [*base.manifest.layers, base.manifest.as_layer(base.name)] if base else []
    start_layers: dict[str, list[int]] = {}  # by table, and then by shard
    for table in command.bases:
        assert base is not None
        base_starts = base.manifest.tables[bare_name(table)].since
        base_starts = base_starts or [len(layers) - 1] * len(shard_replies)
        start_layers[table] = [
            start if reply.tables[table].is_change else len(layers)
            for start, reply in zip(base_starts, shard_replies, strict=True)
        ]
    first_needed = min(map(min, start_layers.values()), default=len(layers))

    saved_tables = {}
    for table, stats in tables.items():
        name, (origin, fingerprint) = bare_name(table), origins[table]
        parts = [reply.tables[table] for reply in shard_replies]
        incremental_parts = [part for part in parts if part.is_change]
        pieces = [piece for part in parts for piece in part.pieces]
        since, base_rows, is_finite = [], 0, all(piece.non_finite == 0 for piece in pieces)
        if base and incremental_parts:
            since = [start - first_needed for start in start_layers[table]]
            base_rows = base.manifest.tables[name].stored_rows
            is_finite &= base.manifest.tables[name].is_finite
        saved_tables[name] = SavedTable(
            spec=stats.spec.with_changes({"name": name}),
            optimizer=stats.optimizer,
            pieces=pieces,
            decays=_common_decays(table, incremental_parts),
            covers=_common_covers(parts) if len(incremental_parts) == len(parts) else [],
            update=_update_of(parts, base),
            live_rows=sum(part.rows for part in parts),
            origin=origin,
            stamp=fingerprint,
            since=since,
            stored_rows=base_rows + sum(piece.rows for piece in pieces),
            is_finite=is_finite,
        )
    return Manifest(
        save_id=command.save_id,
        created=datetime.now(UTC),
        shards=len(shard_replies),
        tables=saved_tables,
        metadata=request.metadata,
        base=base.name if base else None,
        root=(base.manifest.root or base.name) if base else None,
        layers=layers[first_needed:],
        ancestors=_ancestors(base, layers[first_needed:]) if base else [],
        attachments=request.attachments,
        saved_as=request.name,
    )


def bare_name(name: str) -> str:
    """Strip the namespace. A manifest names its tables so, which lets any namespace load it."""
    return split_name(name).bare


def _ancestors(base: CheckpointReader, layers: list[Layer]) -> list[str]:
    """Return the earlier checkpoints in the chain of bases that no other manifest field names.

    A serving cluster that follows one of them needs this list to recognize the new checkpoint as a
    descendant, once the checkpoints in between have been deleted.
    """
    manifest = base.manifest
    chain = [*manifest.ancestors, *(layer.name for layer in manifest.layers), manifest.base]
    named_elsewhere = {base.name, manifest.root, *(layer.name for layer in layers)}
    names = [name for name in dict.fromkeys(chain) if name and name not in named_elsewhere]
    old, recent = names[:-_RECENT_ANCESTORS], names[-_RECENT_ANCESTORS:]
    if len(old) > _LOOKUPS_MAX:
        existing = set(repository.list_names(base.store))
    else:  # usually there is one, and a listing would cost each save the size of the whole store
        existing = {name for name in old if repository.save_folders(base.store, name)}
    return [*(name for name in old if name in existing), *recent]


def _common_covers(parts: list[SavedPart]) -> list[str]:
    return sorted(set.intersection(*(set(part.covers) for part in parts)))


def _update_of(parts: list[SavedPart], base: CheckpointReader | None) -> BaseUpdate | None:
    """Return the update beside a full table, if every shard has written its share of one."""
    if any(part.update is None for part in parts) or not (covers := _common_covers(parts)):
        return None
    pieces = [piece for part in parts for piece in part.update or ()]
    return BaseUpdate(pieces, covers, base.name if base else None)


def _common_decays(table: str, parts: list[SavedPart]) -> list[float]:
    """Return the decay factors of the shrinks since the base, on which the shards must agree."""
    if any(part.decays != parts[0].decays for part in parts):
        detail = f"a shrink of table {table!r} has reached only some shards: save it with no base"
        raise CheckpointError(detail, "store_failed").with_table(table)
    return parts[0].decays if parts else []
