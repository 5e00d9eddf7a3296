"""Finds NaN and infinity among the weights that a checkpoint would load."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from shardwell.protocol.errors import CheckpointError
from shardwell_server.checkpoints.reader import CheckpointReader, SaveLayer
from shardwell_server.checkpoints.torch_state import TorchState

_NO_KEYS = np.empty(0, np.uint64)


def row_mask(weights: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Return, for each row, whether any of its weights is NaN or infinite."""
    finite = np.isfinite(weights)
    # Reducing along short rows is slow, and almost every piece is entirely finite.
    return np.zeros(len(weights), np.bool_) if finite.all() else np.asarray(~finite.all(axis=1))


def is_finite(reader: CheckpointReader) -> bool | None:
    """Return whether all rows and dense weights are finite, or None if damage hides that.

    The pieces' counts decide for the rows, and pieces saved before 0.3 count as finite. Rows are
    read only if an earlier layer has bad ones, which a later layer may have corrected. This blocks.
    """
    if any(piece.non_finite for piece in reader.manifest.pieces):
        return False
    try:
        saves = _doubtful_saves(reader)
        had_bad_rows = any(piece.non_finite for save in saves for piece in save.pieces)
        if had_bad_rows and rows_by_table(reader):
            return False
        return not TorchState(reader).non_finite_weights()
    except CheckpointError as error:
        if error.code != "checkpoint_damaged":
            raise
        return None


def rows_by_table(reader: CheckpointReader) -> dict[str, int]:
    """Count the non-finite rows of each table that has any. This blocks.

    A save records a count for each piece, so no piece of a healthy checkpoint is read. A later
    piece can overwrite or delete a bad row, so from the first bad piece on, the pieces of that
    shard are replayed until no bad key is left. Pieces without a count are always read.
    """
    bad_keys: dict[tuple[str, int], NDArray[np.uint64]] = {}  # by table and shard
    for save in _doubtful_saves(reader):
        for table, delta in save.deltas.items():
            for piece in delta.pieces:
                earlier = bad_keys.get((table, piece.shard), _NO_KEYS)
                if piece.non_finite != 0 or earlier.size:
                    chunk = reader.read_rows(save.folder, piece)
                    remaining = earlier[~np.isin(earlier, chunk.keys)] if earlier.size else earlier
                    added = chunk.keys[row_mask(chunk.weights)]
                    bad_keys[table, piece.shard] = np.concatenate([remaining, added])
    counts = Counter[str]()
    for (table, _), keys in bad_keys.items():
        counts[table] += keys.size
    return dict(+counts)


def _doubtful_saves(reader: CheckpointReader) -> Iterable[SaveLayer]:
    """Return the layers of the tables that the manifest does not know to be finite."""
    tables = [name for name, saved in reader.manifest.tables.items() if not saved.is_finite]
    return reader.saves(tables) if tables else ()
