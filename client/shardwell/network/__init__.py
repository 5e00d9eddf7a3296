"""How a request reaches its shards: links, retries and fan-out."""
