"""`check`, and what it measures with."""
