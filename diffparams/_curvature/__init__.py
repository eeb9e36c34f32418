"""Layer 2: Kronecker-factored curvature."""
