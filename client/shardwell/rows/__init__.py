"""How a row starts, counts and learns. Shards and a trainer's cache share it, and so agree."""

from shardwell.rows import paddle_rules  # noqa: F401 (adds to `rules.RULES`)
