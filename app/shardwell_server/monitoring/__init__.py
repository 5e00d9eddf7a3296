"""Reports on a cluster's state and risks, for `status`, `doctor` and a shard's home page."""
