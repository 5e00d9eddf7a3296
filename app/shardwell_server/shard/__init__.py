"""One shard in memory: its tables, their turns, its memory and its clients."""
