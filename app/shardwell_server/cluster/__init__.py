"""Work for the whole cluster: what shard 0 orders, and the long jobs that follow."""
