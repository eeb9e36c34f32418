"""A weight, a gradient or a momentum in factors, as an update rule sees it.

Sums and multiples of such values stay factored, so a linear rule needs no second version. Any other
op gets the formed tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeGuard, TypeVar

import torch
from torch import Tensor

from diffparams._ops import terms
from diffparams._ops.factored import norms
from diffparams._ops.factored.change import (
    Change,
    Scalar,
    is_one,
    is_zero,
    join,
    join_columns,
    join_products,
    join_rows,
)
from diffparams._ops.terms import LowRank, Rows
from diffparams._ops.watch import Arguments, Keywords, TorchFunction
from diffparams._torch import functorch, mode_stack
from diffparams._torch.hollow import FACTS, REQUIRES_GRAD, HollowTensor
from diffparams._utils import pytrees
from diffparams._utils.pytrees import PyTree

Part: TypeAlias = LowRank | Rows
SomePart = TypeVar("SomePart", LowRank, Rows, Part)


def basis_of(part: Part) -> Tensor:
    """Return the factor that is never scaled: the larger one, or a lookup's ids.

    Parts that have the very same basis add up without a rise in rank. So the rank of a weight and
    of its momentum is the number of rows that the steps have seen.
    """
    if isinstance(part, Rows):
        return part.ids
    return part.left if _is_tall(part) else part.right


def coefficients_of(part: Part) -> Tensor:
    """Return the factor that is not the basis."""
    if isinstance(part, Rows):
        return part.rows
    return part.right if _is_tall(part) else part.left


def with_coefficients(part: SomePart, coefficients: Tensor) -> SomePart:
    """Return the part that has the basis of `part`, and other coefficients."""
    if isinstance(part, Rows):
        return part._replace(rows=coefficients)
    if _is_tall(part):
        return LowRank(part.left, coefficients)
    return LowRank(coefficients, part.right)


def _is_tall(product: LowRank) -> bool:
    return product.left.shape[-2] > product.right.shape[-1]


class FactoredValue(HollowTensor):
    """`scale * base + sum(parts)`, for one client. Nothing may write to it."""

    base: Tensor
    scale: Scalar
    parts: Sequence[Part]

    @classmethod
    def of(cls, base: Tensor, scale: Scalar, parts: Sequence[Part | None]) -> FactoredValue:
        """Return the value with those of the `parts` that are present."""
        value = cls.of_shape(base.shape, base.dtype, base.device)
        value.base = base
        value.scale = scale
        value.parts = [part for part in parts if part is not None]
        return value

    def change(self) -> Change:
        """Return the value without its base, with the parts of each kind joined."""
        products = [part for part in self.parts if isinstance(part, LowRank)]
        lookups = [part for part in self.parts if isinstance(part, Rows)]
        return Change(
            scale=self.scale,
            low_rank=join_products(products) if products else None,
            rows=join_rows(lookups) if lookups else None,
        )

    def change_beside(self, other: FactoredValue, others_change: Change) -> Change:
        """Return `change()` of a value with the bases of `other`, which are joined already."""
        by_basis = {id(basis_of(part)): coefficients_of(part) for part in self.parts}

        def joined(template: SomePart | None) -> SomePart | None:
            if template is None:
                return None
            parts = [part for part in other.parts if type(part) is type(template)]
            blocks = [by_basis[id(basis_of(part))] for part in parts]
            is_left = isinstance(template, LowRank) and not _is_tall(template)
            return with_coefficients(template, join_columns(blocks) if is_left else join(blocks))

        return Change(self.scale, joined(others_change.low_rank), joined(others_change.rows))

    def formed(self) -> Tensor:
        """Return the tensor for which this one stands."""
        return self.change().dense(self.base, self.base.shape)

    def squared_norm(self) -> Tensor:
        """Return the sum of the squared entries, from the factors."""
        term = self.change().term()
        if term is not None:
            stacked = terms.map_tensors(lambda tensor: tensor[None], term)
            return norms.squared_norms_with_base(stacked, self.scale, self.base)[0]
        if is_zero(self.scale):
            return self.base.new_zeros(())
        return self.scale**2 * self.base.square().sum()

    @classmethod
    def __torch_function__(
        cls,
        func: TorchFunction,
        types: object,
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in FACTS:
            with mode_stack.unseen():
                return func(*args, **kwargs)
        rule = _RULES.get(func)
        if rule is not None and kwargs.keys() <= {"alpha"}:
            result = rule(*args, **kwargs)
            if result is not None:
                return result
        leaves, structure = pytrees.flatten((args, kwargs))
        arguments: PyTree = structure.unflatten([formed(leaf) for leaf in leaves])
        args, keywords = arguments
        return func(*args, **keywords)


def formed(value: Tensor) -> Tensor:
    """Return `value`, or the tensor for which it stands."""
    return value.formed() if type(value) is FactoredValue else value


def _is_scalar(value: object) -> TypeGuard[Scalar]:
    if isinstance(value, Tensor):
        return type(value) is not FactoredValue and value.ndim == 0 and not value.is_complex()
    return isinstance(value, int | float)


def _plus_multiple(total: Scalar, factor: Scalar, addend: Scalar) -> Scalar:
    """Return `total + factor * addend`, with as few ops as their values allow."""
    if is_zero(addend):
        return total
    if isinstance(total, Tensor) and isinstance(addend, Tensor) and not isinstance(factor, Tensor):
        return torch.add(total, addend, alpha=factor)
    multiple = addend if is_one(factor) else factor * addend
    return multiple if is_zero(total) else total + multiple


def _combination(*pairs: tuple[object, object]) -> FactoredValue | None:
    """Return the sum of each `factor * value`, or None unless all are values of one base."""
    base = next(value.base for _, value in pairs if type(value) is FactoredValue)
    scale: Scalar = 0.0
    parts: dict[int, Part] = {}
    for factor, value in pairs:
        if not (type(value) is FactoredValue and value.base is base and _is_scalar(factor)):
            return None
        scale = _plus_multiple(scale, factor, value.scale)
        for part in value.parts:
            key = id(basis_of(part))
            earlier = coefficients_of(parts[key]) if key in parts else 0.0
            coefficients = _plus_multiple(earlier, factor, coefficients_of(part))
            assert isinstance(coefficients, Tensor)
            parts[key] = with_coefficients(part, coefficients)
    return FactoredValue.of(base, scale, list(parts.values()))


def _add(first: object, second: object, alpha: float = 1) -> Tensor | None:
    return _combination((1, first), (alpha, second))


def _subtract(first: object, second: object, alpha: float = 1) -> Tensor | None:
    return _combination((1, first), (-alpha, second))


def _multiply(first: object, second: object) -> Tensor | None:
    if type(first) is FactoredValue:
        return _combination((second, first))
    return _combination((first, second))


def _negate(value: FactoredValue) -> Tensor | None:
    return _combination((-1, value))


def _choose(condition: Tensor, first: object = None, second: object = None) -> Tensor | None:
    if type(first) is not FactoredValue or not _is_scalar(condition):
        return None
    chosen = condition.to(first.base.dtype)
    return _combination((chosen, first), (1 - chosen, second))


def _detach(value: FactoredValue) -> Tensor | None:
    """Detach a sum of first-order steps, whose bases are constants already."""
    if not is_zero(value.scale) or any(functorch.needs_grad(basis_of(p)) for p in value.parts):
        return None
    parts = [with_coefficients(part, coefficients_of(part).detach()) for part in value.parts]
    return FactoredValue.of(value.base, value.scale, parts)


def _requires_grad(value: FactoredValue) -> bool:
    return any(functorch.needs_grad(coefficients_of(part)) for part in value.parts)


_RULES: dict[TorchFunction, Callable[..., object]] = {
    **dict.fromkeys([torch.add, Tensor.add, Tensor.__add__], _add),
    **dict.fromkeys([torch.sub, Tensor.sub, Tensor.__sub__], _subtract),
    **dict.fromkeys([torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__], _multiply),
    **dict.fromkeys([torch.neg, Tensor.neg, Tensor.__neg__], _negate),
    torch.where: _choose,
    Tensor.detach: _detach,
    REQUIRES_GRAD: _requires_grad,
}
