"""The shards' side of changing the shard count during training; see docs/architecture.md."""
