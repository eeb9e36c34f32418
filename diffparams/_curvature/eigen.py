"""A matrix that is diagonal in the eigenvectors of each block's two factors.

For a block with `A = U diag(a) U'` and `G = V diag(g) V'`, it maps a weight's matrix `X` to
`V (values * (V' X U)) U'`. K-FAC has `values = g a'`. EK-FAC (George et al., 2018) has the mean
square of `V' X U` over the clients' gradients `X`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._curvature.layout import BlockLayout, KroneckerFactors


class Eigenbasis(NamedTuple):
    """`U` and `V`, each of shape `[groups, n, n]`, or None where the factor is diagonal."""

    inputs: Tensor | None
    outputs: Tensor | None

    def rotate(self, matrix: Tensor) -> Tensor:
        """Return `V' matrix U`."""
        if self.inputs is not None:
            matrix = matrix @ self.inputs
        if self.outputs is not None:
            matrix = self.outputs.mT @ matrix
        return matrix

    def rotate_back(self, matrix: Tensor) -> Tensor:
        """Return `V matrix U'`."""
        if self.inputs is not None:
            matrix = matrix @ self.inputs.mT
        if self.outputs is not None:
            matrix = self.outputs @ matrix
        return matrix


class Spectrum(NamedTuple):
    """A block's eigenvectors, and its eigenvalues in the shape `[groups, outputs, inputs]`."""

    basis: Eigenbasis
    values: Tensor

    @classmethod
    def of(cls, factors: KroneckerFactors) -> Spectrum:
        """Decompose the Kronecker product of `factors`."""
        input_values, input_vectors = _decompose(factors.inputs)
        output_values, output_vectors = _decompose(factors.grads)
        return cls(
            basis=Eigenbasis(inputs=input_vectors, outputs=output_vectors),
            values=output_values[:, :, None] * input_values[:, None],
        )


def _decompose(factor: Tensor) -> tuple[Tensor, Tensor | None]:
    if factor.ndim == 2:
        return factor, None
    values, vectors = torch.linalg.eigh(factor)
    return values.clamp(min=0), vectors


class KroneckerMatrix:
    """The blocks, and a diagonal matrix for all the entries outside them.

    Args:
        diagonal: For each parameter, the eigenvalue of each of its entries. Those of the entries
            in blocks are overwritten with ones.
    """

    def __init__(self, blocks: dict[BlockLayout, Spectrum], diagonal: dict[str, Tensor]) -> None:
        self._blocks = blocks
        self._diagonal = diagonal
        for layout, block in blocks.items():
            bias = None if layout.bias is None else diagonal[layout.bias]
            layout.write(torch.ones_like(block.values), diagonal[layout.weight], bias)

    def multiply(self, vectors: list[Tensor]) -> list[Tensor]:
        """Return the matrix times `vectors`, which has `[queries, *shape]` for each parameter."""
        return self._scale(vectors, lambda values: values)

    def solve(self, vectors: list[Tensor], damping: float) -> list[Tensor]:
        """Return the inverse of the damped matrix times `vectors`."""
        return self._scale(vectors, lambda values: 1 / (values + damping))

    def singular_parameter(self, damping: float) -> str | None:
        """Return the name of a parameter with a damped eigenvalue that is zero but for rounding."""
        for layout, block in self._blocks.items():
            rounding = torch.finfo(block.values.dtype).eps * block.values.max()
            if block.values.min() + damping <= rounding:
                return layout.weight
        for name, values in self._diagonal.items():
            if (values + damping == 0).any():
                return name
        return None

    def _scale(self, vectors: list[Tensor], fn: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Multiply by the matrix that has these eigenvectors, and `fn` of these eigenvalues."""
        named = dict(zip(self._diagonal, vectors, strict=True))
        products = {name: named[name] * fn(values) for name, values in self._diagonal.items()}
        for layout, block in self._blocks.items():
            rotated = block.basis.rotate(stacked_matrices(layout, named))
            matrices = block.basis.rotate_back(rotated * fn(block.values))
            _write_stacked(layout, matrices, products)
        return list(products.values())


def stacked_matrices(layout: BlockLayout, stacked: Mapping[str, Tensor]) -> Tensor:
    """Return `layout.matrix` of each row of the tensors in `stacked`, which are keyed by name."""
    if layout.bias is None:
        return torch.func.vmap(layout.matrix, in_dims=(0, None))(stacked[layout.weight], None)
    return torch.func.vmap(layout.matrix)(stacked[layout.weight], stacked[layout.bias])


def _write_stacked(layout: BlockLayout, matrices: Tensor, stacked: Mapping[str, Tensor]) -> None:
    def write(matrix: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        layout.write(matrix, weight, bias)
        # `vmap` insists on a result.
        return weight

    if layout.bias is None:
        torch.func.vmap(write)(matrices, stacked[layout.weight])
    else:
        torch.func.vmap(write)(matrices, stacked[layout.weight], stacked[layout.bias])
