"""The `shardwell` command, which also builds and connects the server's components."""
