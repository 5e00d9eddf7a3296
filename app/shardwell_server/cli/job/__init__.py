"""`job-agent`: the process that `sw.launch` starts on each node of a job, to run its shards."""


def job_agent() -> None:
    """Run one node's shards for `sw.launch`, which talks to this process on stdin and stdout."""
    from shardwell_server.cli.job.agent import run_agent

    run_agent()
