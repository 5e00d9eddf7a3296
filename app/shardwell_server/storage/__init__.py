"""Checkpoints and the stores that hold them."""
