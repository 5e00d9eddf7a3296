"""One shard process: how its parts are wired together, started and stopped."""
