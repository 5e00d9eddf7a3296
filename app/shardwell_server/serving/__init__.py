"""A read-only shard: which checkpoint it is to serve, and how it moves from one to the next."""
