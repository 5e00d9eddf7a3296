"""Runs every rank of a group as a thread with a client of its own."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import shardwell as sw


def new_name():
    return f"group-{secrets.token_hex(4)}"


def in_group(target, size, work, name=None, ranks=None, **limits):
    """What `work(ps, member)` returns for each rank."""
    name, limits = name or new_name(), {"timeout_s": 30} | limits

    def run(rank):
        with sw.connect_sync(target) as ps, sw.SyncMember(ps, name, rank, size, **limits) as member:
            return work(ps, member)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, ranks or range(size)))
