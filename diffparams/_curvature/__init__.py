"""Hessian and Fisher matrices, their Kronecker-factored approximations, and the K-FAC optimiser."""
