"""Note in a traced backward pass from which outputs autograd reaches a gradient.

The pass is traced once, with a cotangent for every output, and later cut down to the outputs that
got one. The flow of data tells what to cut from torch's own formulas. It does not for a constant
that a hook or a custom backward pass returns, nor for the zeros that autograd gives such a pass in
place of an absent gradient. Those go through a gate: an identity that lists its outputs.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import get_gradient_edge

from diffparams._compile import linearity
from diffparams._torch import engine, faking, graphs

_library = torch.library.Library("diffparams", "FRAGMENT")
_library.define("gate(Tensor grad, int[] outputs) -> Tensor")
_library.impl("gate", lambda grad, outputs: grad.clone(), "CompositeExplicitAutograd")
_GATE = torch.ops.diffparams.gate.default


def is_gate(node: fx.Node) -> bool:
    return node.target is _GATE


def is_open(gate: Any, present: Sequence[bool]) -> bool:
    """Whether autograd gets there from the outputs that are `present`."""
    return any(present[index] for index in gate.args[1])


def gradients(
    outputs: list[Tensor], variables: list[Tensor], cotangents: list[Tensor]
) -> list[Tensor | None]:
    """`torch.autograd.grad` with gates, while a graph is recorded."""
    keeper = _Keeper(outputs, cotangents)
    with keeper.hooks():
        found = torch.autograd.grad(outputs, variables, cotangents, allow_unused=True)
    leaves = [get_gradient_edge(variable).node for variable in variables]
    return [keeper.gated(leaf, grad) for leaf, grad in zip(leaves, found, strict=True)]


class _Keeper:
    """Follows autograd from node to node."""

    def __init__(self, outputs: list[Tensor], cotangents: list[Tensor]) -> None:
        self._nodes = list(graphs.nodes(outputs))
        self._reach: dict[Any, set[int]] = collections.defaultdict(set)
        for index, output in enumerate(outputs):
            self._reach[output.grad_fn].add(index)
        self._varying = set(map(faking.node_of, cotangents))
        self._last = max(self._varying)

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        """They run after the user's own, being added later."""
        with contextlib.ExitStack() as stack:
            for node in self._nodes:
                stack.enter_context(node.register_prehook(functools.partial(self._passed, node)))
                stack.enter_context(node.register_hook(functools.partial(self._after, node)))
            yield

    def _passed(self, node: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        return tuple(self.gated(node, grad) for grad in grads)

    def _after(self, node: Any, grads: Sequence[Tensor | None], _: Any) -> Any:
        for parent, _ in node.next_functions:
            self._reach[parent] |= self._reach[node]
        return self._passed(node, grads)

    def gated(self, node: Any, grad: Tensor | None) -> Tensor | None:
        """A gradient that enters or leaves the node, behind a gate if it needs one."""
        if grad is None or (not engine.is_foreign(node) and self._varies(grad)):
            return grad
        grad = _GATE(grad, sorted(self._reach[node]))
        self._varying.add(faking.node_of(grad))
        return grad

    def _varies(self, grad: Tensor) -> bool:
        """Whether it is computed from a cotangent, or from what has passed a gate."""
        if not faking.is_fake(grad):
            return False
        source = faking.node_of(grad)
        while self._last < source:
            self._last = self._last.next
            if not self._varying.isdisjoint(linearity.operands(self._last)):
                self._varying.add(self._last)
        return source in self._varying
