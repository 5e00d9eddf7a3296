"""Top-K search, sampling, and the comparison of a table with a checkpoint, on one shard."""
