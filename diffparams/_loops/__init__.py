"""Loops over steps, and the ways to differentiate them. `scan` runs every one of them."""
