"""What a shard runs, and the `shardwell` command. Nothing here is public Python API."""
