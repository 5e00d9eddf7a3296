"""Imported once by the process that shards are forked from, which saves each of them seconds."""

import gc

import ml_dtypes  # noqa: F401

import shardwell_server.http.server  # noqa: F401
import support.shards  # noqa: F401
from shardwell.runtime.jit import warm_kernels

warm_kernels()
gc.freeze()
