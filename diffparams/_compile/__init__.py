"""Turn a function into native code, and decide when that code may be used again.

A *program* is a traced function with its backward pass. A *runner* is one of its graphs, built for
inputs of one layout. A *stand-in* is a fake tensor, which has a shape and no values.

There are three ways in: `function` runs a program once, `sweep` for each step of a loop, and
`per_client` for each client. Each passes through these modules in order:

- `cache.find` returns the program that is valid for the call, and traces the function if none is.
- `tracing` records the function and its backward pass as one graph, with the help of `refusals`,
  `gates` and `strides`.
- `partition` cuts that graph into a forward graph and backward graphs.
- `program.Program` runs those graphs as one op of autograd's.
- `backends` builds each graph with Inductor, after the passes of `bounds` and `inlining`; or has
  `background` do so in another process.

`native/` only makes compiled CPU code quicker. It is reached through `accelerator`, and may be
deleted.
"""
