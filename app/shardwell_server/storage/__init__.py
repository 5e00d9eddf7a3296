"""A shard's tables: rows, optimizer state and the kernels that change them.

The rest of a shard uses `table`, `table_set`, `change_feed` and `factory`. Only its storage engine
also uses `spilled`, `spilled_set` and the LSM tree in `lsm`. Nothing here takes a table's lock:
callers do.
"""
