"""Checkpoints that hold a model's tables together with its PyTorch state."""
