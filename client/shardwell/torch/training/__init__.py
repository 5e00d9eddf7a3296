"""The optimizer, the prefetcher, and work that all ranks do together."""
