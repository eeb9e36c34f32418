"""Layer 1: intermediate tensors, and the uses of a weight."""
