"""Scripts that keep the notebooks, the reference and the packages in order."""
