"""Training on several ranks of `torch.distributed`."""
