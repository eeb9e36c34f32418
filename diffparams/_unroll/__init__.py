"""Layer 2: differentiable loops."""
