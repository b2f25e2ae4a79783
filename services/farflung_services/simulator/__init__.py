"""Hardware failures at any scale, and what they cost each way of training."""
