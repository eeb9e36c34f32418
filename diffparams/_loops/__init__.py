"""Loops over steps, and the ways to differentiate them. `scan` runs every one of them.

A `Method` says how a loop is differentiated. The default leaves that to autograd. Those in
`methods/` run the steps without a graph, and attach a backward pass of their own to the result.
It runs steps again, and raises if they do not give what they gave the first time.

`training/` is the step that `adapt`, `maml` and a round share, and `forward_mode/` carries
derivatives along with the steps.
"""
