"""The coordinator, which runs on shard 0, and the long table jobs that it starts on every shard."""
