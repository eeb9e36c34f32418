"""The ways to differentiate a loop that keep no graph of its steps.

Each runs the loop on detached tensors, and then attaches a backward pass of its choice. So a step
that closes over a tensor which needs a gradient is noticed, and refused.
"""
