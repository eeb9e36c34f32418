"""Layer 3: training loops, composed from the layers below."""
