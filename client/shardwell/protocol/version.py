"""The version of the protocol between Shardwell's own clients and shards.

Both sides name their version in a header, and refuse any other. Pulls, pushes and sets do not carry
it, because a client has made other requests before them. The routes in docs/wire.md need no version
at all, so that callers in other languages work with every release.
"""

from shardwell.protocol.errors import ClusterError

PROTOCOL_VERSION = 3
PROTOCOL_HEADER = b"shardwell-protocol"
PROTOCOL_VALUE = b"%d" % PROTOCOL_VERSION


def protocol_mismatch(*, shard: bytes | None, caller: bytes | None) -> ClusterError:
    """Build the refusal from the two sides' headers. Releases before 0.3 send none."""
    # A client of 0.2 takes `upgrade_needed` for an older shard's answer, and tries another route.
    # It would then train, and be refused only when it came to save its dense weights.
    code = "cluster_mismatch" if caller is None else "upgrade_needed"
    return ClusterError(
        f"the shard speaks protocol version {_describe(shard)}, and its caller speaks version "
        f"{_describe(caller)}: run one release of Shardwell on all shards, backups and clients",
        code,
    )


def _describe(header: bytes | None) -> str:
    if header is None:
        return "2 or earlier (Shardwell 0.2 or earlier)"
    return header.decode() if header.isdigit() and len(header) < 10 else "unknown"
