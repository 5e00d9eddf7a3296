"""`launch`: shards inside a training job. The job's ranks relay messages between node agents."""
