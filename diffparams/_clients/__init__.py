"""The verbs over clients, and the sums over clients that they return.

Each verb has a file of its name, in which it makes a `Job` and hands one client's function to
`map_clients`. That function is in `tasks` for `maml`, and in `local_training` for a round
and for the `members` of a stack under `adapt`.

- Gradients: `gradient_rows` writes them out, and `gradient_stats` reduces them chunk by chunk.
- Rounds: `rounds` feeds the clients' models to an `average`, measured from one of the `origins`.
- Every sum over clients is a `weighted_sum`, and `nonfinite_policy` says what a NaN does to it.
"""
