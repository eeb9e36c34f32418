"""Checks, explanations, plots and the demo."""

from diffparams._tools import views

__all__ = ["views"]
