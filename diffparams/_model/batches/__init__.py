"""The data of a call: clients, steps and stacks, and the checks on them."""
