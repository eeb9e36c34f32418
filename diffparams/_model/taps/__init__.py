"""Intermediate tensors and their gradients."""
