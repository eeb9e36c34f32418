"""Hessian and Fisher matrices, their Kronecker-factored approximations, and the K-FAC optimiser.

`curvature` makes one of two kinds of matrix, both from `passes` over the clients. The vectors that
a matrix is multiplied by at one time are its *queries*.

- The exact ones (`repeated`) run a pass for each product (`products`), and solve by `conjugate`.
- K-FAC and EK-FAC (`kronecker`) run their passes once, and keep the eigenvectors (`eigen`).

A *block* is the part of the Fisher matrix for one layer's weight and bias (`layout`). `observer`
finds its uses, and `moments` adds those up to its two *Kronecker factors*. The optimiser in `kfac/`
shares these three modules.
"""
