"""Full rows: all that a shard stores for a key, as a trainer's cache reads and writes it.

A full row is a vector of 32-bit words: the weights, the optimizer's state, the counts as a shard
packs them, and a status. A bundle holds such rows if its plan selects "full". A dense table's rows
are its blocks.
"""

from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.specs import Spec

# The status, as a float32. Unless it is STORED, the row has its initial weights and state.
ABSENT, WAITING, STORED = range(3)  # a waiting key has counts, but is not admitted yet


def is_supported(spec: Spec) -> bool:
    return spec.kind == "dense" or (spec.kind == "sparse" and spec.dtype == "float32")


def width(spec: Spec) -> int:
    """Return the number of words in a full row, or raise if this kind of table has none."""
    if not is_supported(spec):
        raise InvalidInputError(
            f"table {spec.name!r} cannot be cached: only a DenseSpec or a float32 SparseSpec can"
        )
    (weights,) = spec.weight_groups
    # The first two counts are float64.
    count_words = spec.count_columns and spec.count_columns + 2
    return weights.width + spec.optimizer.initial_state(weights.width).size + count_words + 1
