"""A shard's two replicas, and the Lease that says which is primary."""
