"""The order of a shard's writes, and how it outlives the process."""
