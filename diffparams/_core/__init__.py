"""Layer 0: trees, models as values, and one safe gradient."""
