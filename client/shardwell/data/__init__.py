"""Click logs as batches of keys, and metrics over them."""
