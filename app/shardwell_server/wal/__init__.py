"""Durability for one shard: the commit pipeline, the write-ahead log, snapshots and recovery."""
