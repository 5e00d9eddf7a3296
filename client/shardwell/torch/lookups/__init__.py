"""From ids to rows in the forward pass, and back to gradients in the backward pass."""
