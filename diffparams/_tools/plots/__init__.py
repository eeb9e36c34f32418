"""The figures of `diffparams.plot`."""
