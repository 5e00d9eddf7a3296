"""A change of the shard count while training goes on; docs/architecture.md has its steps."""
