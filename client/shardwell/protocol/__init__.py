"""What clients and shards share: specs, messages, the wire format and errors."""
