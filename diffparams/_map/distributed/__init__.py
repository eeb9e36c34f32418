"""How the ranks of a process group agree on inputs, report failures and combine results."""
