"""The client's network layer: links to shards, retries, and fan-out to many shards."""
