"""The trial run that finds out what a loss needs."""
