"""The table that a read-only shard with `--quantize int8` serves from."""

from shardwell.protocol.specs import Spec
from shardwell_server.storage.row_table import RowTable
from shardwell_server.storage.rows import int8_codes
from shardwell_server.storage.rows.int8_segment import Int8Segment
from shardwell_server.storage.rows.row_segment import RowSegment


class QuantizedTable(RowTable):
    """A plain sparse table whose rows are 8-bit codes, each with a scale and a bias."""

    @staticmethod
    def saves_memory(spec: Spec) -> bool:
        """Return whether quantized rows are smaller. Narrow ones are not, and so stay exact."""
        (weights,) = spec.weight_groups
        size_bytes = weights.width * (4 if weights.dtype == "float32" else 2)
        return 4 * int8_codes.words_for(weights.width) < size_bytes

    def _segment_class(self) -> type[RowSegment]:
        return Int8Segment
