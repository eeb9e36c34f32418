"""Turn a function into native code, and decide when that code may be used again.

A call passes through these modules in order:

- `function.compiled` runs a function by its program, or else uncompiled.
- `cache.find` returns the program that is valid for the call, and traces the function if none is.
- `tracing` records the function and its backward pass as one graph.
- `partition` cuts that graph into a forward graph and backward graphs.
- `program.Program` runs those graphs as one op of autograd's.
- `backends` builds each graph with Inductor, or has `background` do so in another process.

`native/` only makes compiled CPU code quicker. It is reached through `accelerator`, and may be
deleted.
"""
