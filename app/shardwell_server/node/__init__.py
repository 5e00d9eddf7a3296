"""A running shard: its parts put together, and what answers each request."""
