"""Tables: rows, optimizer state and the kernels that change them. They know nothing of HTTP.

The rest of a shard uses `table`, `table_set`, `kinds` and some of `spill`, and nothing else here.
"""
