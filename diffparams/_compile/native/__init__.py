"""Code that is only there for speed. `_runtime/accelerators.py` says how it is reached."""
