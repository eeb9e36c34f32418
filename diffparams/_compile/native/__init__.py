"""Code that only makes compiled CPU graphs quicker. `_compile/accelerator.py` is the way in."""
