"""A shard's state for groups of trainers: membership, barriers, sync steps and mailboxes.

Everything in this package runs on the event loop, so requests interleave only at an `await`.
"""
