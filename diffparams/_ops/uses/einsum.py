"""Read an equation of `torch.einsum` as a linear map of one axis."""

from __future__ import annotations

from typing import NamedTuple


class AxisMap(NamedTuple):
    """An einsum as `linear(input.permute(order), matrix).movedim(-1, place)`.

    Attributes:
        transposed: Whether the matrix is `[in, out]`.
    """

    order: tuple[int, ...]
    place: int
    transposed: bool


def as_axis_map(input: str, matrix: str, output: str, ndim: int) -> AxisMap | None:
    """Return the map that these subscripts describe for an input of `ndim` axes, if they do."""
    # Digits, which are no subscripts, name the axes of an ellipsis.
    unnamed = "0123456789"[: max(0, ndim - len(input.replace("...", "")))]
    input = input.replace("...", unnamed)
    output = output.replace("...", unnamed)
    if len(input) != ndim or len(set(input)) != ndim:
        return None
    summed = [letter for letter in matrix if letter in input and letter not in output]
    made = [letter for letter in matrix if letter in output and letter not in input]
    if len(matrix) != 2 or len(summed) != 1 or len(made) != 1:
        return None

    permuted = output.replace(made[0], "", 1) + summed[0]
    if sorted(permuted) != sorted(input):
        return None
    return AxisMap(
        order=tuple(map(input.index, permuted)),
        place=output.index(made[0]) - len(output),
        transposed=matrix[0] == summed[0],
    )


def subscripts(equation: str) -> tuple[list[str], str]:
    """Return the subscripts of each operand, and those of the output, which may be implied."""
    operands, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow:
        once = sorted(c for c in operands if c.isalpha() and operands.count(c) == 1)
        output = ("..." if "..." in operands else "") + "".join(once)
    return operands.split(","), output
