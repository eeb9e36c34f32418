"""Read a loop's stride off an index, where Inductor would ask sympy to simplify a difference.

That simplification takes over half of the time in which Inductor writes a graph's kernels.
"""

from __future__ import annotations

from typing import Any


def stride(index: Any, variable: Any) -> Any:
    """By how much a sympy expression grows with the variable; None unless that is plain to see."""
    total = 0 * variable
    for term in index.args if index.is_Add else [index]:
        if term.has(variable):
            factor, rest = term.as_coeff_Mul() if term.is_Mul else (1, term)
            if rest != variable:
                return None
            total += factor
    return total if total.is_Integer else None
