"""Rows on disk, under a cache of the rows in use. docs/disk.md has the format.

The shard uses `cache`, `folder` and `record`, and nothing else here.
"""
