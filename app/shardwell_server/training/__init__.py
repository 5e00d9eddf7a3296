"""The click model that `shardwell train` trains."""
