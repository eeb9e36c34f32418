"""Checks, explanations, plots and the demo."""
