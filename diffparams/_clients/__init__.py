"""Layer 2: gradients of many clients at once."""
