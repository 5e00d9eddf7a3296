"""The measurements behind `shardwell bench`."""
