"""The `shardwell` command: where everything is wired together."""
