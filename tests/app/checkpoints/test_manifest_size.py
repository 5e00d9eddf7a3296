"""A manifest does not grow with the number of saves that it builds on."""

import numpy as np
import pytest

import shardwell as sw
from shardwell.protocol.model import new_save_id
from shardwell.protocol.replies import Piece, SavedPart, SavedPieces
from shardwell.protocol.requests import Save
from shardwell.protocol.shard_requests import SavePart
from shardwell_server.checkpoints.manifest import encode
from shardwell_server.checkpoints.reader import CheckpointReader
from shardwell_server.coordinator.manifest_assembly import assemble

TABLES, SHARDS, DELTAS = 500, 16, 100


@pytest.mark.slow
def test_500_tables_on_16_shards_after_100_deltas(connect):
    """Shard 0's own code puts it together, from replies such as the shards give."""
    stats = connect("local").create_table(sw.SparseSpec("t", 64, sw.Adam())).stats()
    tables = {f"embedding_of_feature_{number}": stats for number in range(TABLES)}
    origins = dict.fromkeys(tables, ("0" * 32, "0" * 32))
    covers = [new_save_id() for _ in range(15)]

    def replies(is_change):
        files = [f"table499-shard{shard}-01234567-0.rows" for shard in range(SHARDS)]
        pieces = [Piece(file, n, 30_000, 8 << 20, "f" * 16) for n, file in enumerate(files)]
        parts = [SavedPart([each], 10**6, is_change, [0.98] * is_change, covers) for each in pieces]
        return [SavedPieces(dict.fromkeys(tables, part)) for part in parts]

    def saved(base, parts):
        bases = dict.fromkeys(tables, base.manifest.save_id) if base else {}
        order = SavePart("model", new_save_id(), dict.fromkeys(tables, "g"), bases)
        request = Save("model", base=base and "model")
        return CheckpointReader(
            None, "model", assemble(request, order, tables, origins, parts, base)
        )

    changes, last = replies(True), saved(None, replies(False))
    for _ in range(DELTAS):
        last = saved(last, changes)
    assert len(last.manifest.layers) == DELTAS
    assert len(encode(last.manifest)) < 3_000_000


def test_a_real_line_grows_by_little_and_starts_afresh_after_100_deltas(tmp_path):
    with sw.connect_sync("local", checkpoints=tmp_path) as ps:
        tables = [ps.create_table(sw.SparseSpec(f"t{n}", 4)) for n in range(3)]
        sizes, folders = [], []
        for step in range(DELTAS + 2):
            ps.push({table.spec.name: ([step], np.ones((1, 4))) for table in tables})
            ps.save("model", base="model" if step else None)
            sizes.append((tmp_path / "model/manifest.json").stat().st_size)
            folders.append(len(list(tmp_path.glob("model/save-*"))))
            if step == DELTAS:
                assert ps.load_table("t2", "model", into="t3").digest() == tables[2].digest()
                ps.drop_table("t3")
    assert max(sizes) - sizes[1] < 120 * DELTAS
    assert folders == [*range(1, DELTAS + 2), 1]
