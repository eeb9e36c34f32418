"""Pytrees, the context of the running call, random state, numerics, and how values show."""
