"""Pytrees, the context of the running call, random state, numerics and tables."""
