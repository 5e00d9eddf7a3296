"""Read-only shards: choosing the checkpoint to serve, and switching from one to the next."""
