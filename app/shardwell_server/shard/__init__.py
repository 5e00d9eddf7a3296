"""One shard's in-memory state: its tables, their locks, its memory budget and its dedup table."""
