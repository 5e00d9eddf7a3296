"""Imported once by the process that shards are forked from, which saves each of them seconds."""

import gc

import support.shards  # noqa: F401
from shardwell.runtime.jit import warm_kernels

warm_kernels()
gc.freeze()
