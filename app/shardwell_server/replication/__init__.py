"""Primary-backup replication of one shard, with a Kubernetes Lease that elects the primary."""
