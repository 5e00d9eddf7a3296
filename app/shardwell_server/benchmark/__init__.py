"""What `shardwell bench` measures."""
