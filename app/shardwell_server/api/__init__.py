"""The HTTP face of a shard: decode, call, encode."""
