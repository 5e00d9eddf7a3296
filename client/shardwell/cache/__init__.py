"""The trainer's row cache, which trains rows in this process and writes them back to the shards."""
