"""Find out whether a Function's backward pass gets zeros or None for an absent gradient.

`ctx.set_materialize_grads` has no getter, so the only way to know is to withhold a gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from diffparams._torch import engine

Gradients = Sequence[Tensor | None]


def can_probe(node: Node) -> bool:
    """Return whether autograd runs `node` by calling its Python method `apply`."""
    function = engine.custom_function_of(node)
    return function is not None and not getattr(function, "boxed_grads_call", False)


def probe(
    node: Node, grads: Gradients, slot: int, choose: Callable[[bool], Gradients]
) -> tuple[Tensor | None, ...]:
    """Withhold `grads[slot]` from `node`, and return what its last pre-hook must return for that.

    Args:
        choose: Is told whether autograd filled the slot with zeros. It returns the gradients on
            which the backward pass then runs.
    """
    assert isinstance(node, BackwardCFunction)

    def apply(*filled: Tensor | None) -> object:
        del vars(node)["apply"]
        arguments = list(filled)
        for index, grad in enumerate(choose(filled[slot] is not None)):
            if grad is not None:
                arguments[index] = grad
        return node.apply(*arguments)

    vars(node)["apply"] = apply
    remaining = list(grads)
    remaining[slot] = None
    return tuple(remaining)


def check_probe_ended(node: Node) -> None:
    """Raise if `node` has run without the gradient that `probe` withheld."""
    if isinstance(node, BackwardCFunction) and "apply" in vars(node):
        raise RuntimeError("this release of torch hides how a Function takes absent gradients.")
