"""Paddle's table settings and file formats. Paddle itself is not needed."""

from shardwell.paddle.parameters import read_dense
from shardwell.paddle.settings import table_spec
from shardwell.protocol.specs import PaddleSpec

__all__ = ["PaddleSpec", "read_dense", "table_spec"]
