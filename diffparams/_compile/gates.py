"""Note in a traced backward pass from which outputs autograd reaches each gradient.

The pass is traced once, with a cotangent for every output, and later cut down to the outputs that
got one. The flow of data tells what to cut from torch's formulas. It does not tell for a constant
that a hook or a custom backward pass returns, nor for the zeros that autograd gives such a pass in
place of an absent gradient. Those go through a *gate*: an identity that lists its outputs.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.autograd.graph import Node, get_gradient_edge

from diffparams._compile import nodes
from diffparams._torch import absent_gradients, engine, faking, graphs
from diffparams._torch.absent_gradients import Gradients

_library = torch.library.Library("diffparams", "FRAGMENT")
_library.define("gate(Tensor grad, int[] outputs) -> Tensor")
_library.impl("gate", lambda grad, outputs: grad.clone(), "CompositeExplicitAutograd")
_GATE = torch.ops.diffparams.gate.default


def is_gate(node: fx.Node) -> bool:
    """Return whether `node` is a gate."""
    return node.target is _GATE


def is_open(gate: fx.Node, present: Sequence[bool]) -> bool:
    """Return whether autograd gets to `gate` from the outputs whose cotangents are `present`."""
    outputs = gate.args[1]
    assert isinstance(outputs, list)
    return any(is_present and index in outputs for index, is_present in enumerate(present))


class GatedPass(NamedTuple):
    """The result of a traced backward pass.

    Attributes:
        grads: The gradient of each variable, or None if it has none.
        may_pass_none: Whether some choice of outputs would give a Function None for one gradient
            and a tensor for another. The graph then leaves out what that gradient feeds.
    """

    grads: list[Tensor | None]
    may_pass_none: bool


def trace_backward(
    outputs: list[Tensor], variables: list[Tensor], cotangents: list[Tensor]
) -> GatedPass:
    """Run `torch.autograd.grad` with gates, while a graph is being recorded."""
    placer = _GatePlacer(outputs, cotangents)
    with contextlib.ExitStack() as hooks:
        # They run after the user's hooks, being added later.
        for node in set(graphs.nodes(outputs)):
            hooks.enter_context(node.register_prehook(functools.partial(placer.before, node)))
            hooks.enter_context(node.register_hook(functools.partial(placer.after, node)))
        raw_grads = torch.autograd.grad(outputs, variables, cotangents, allow_unused=True)

    grads: list[Tensor | None] = []
    for variable, grad in zip(variables, raw_grads, strict=True):
        grads += placer.gate_all(get_gradient_edge(variable).node, [grad])
    return GatedPass(grads=grads, may_pass_none=bool(placer.nodes_taking_none))


class _GatePlacer:
    """Follows autograd from node to node, and gates the gradients that enter and leave each.

    Attributes:
        nodes_taking_none: The Functions that may get None for some of their gradients.
    """

    def __init__(self, outputs: list[Tensor], cotangents: list[Tensor]) -> None:
        self.nodes_taking_none: set[Node] = set()
        # For each node, and each of its incoming gradients, the outputs that reach it.
        self._reach: dict[Node | None, dict[int, set[int]]] = collections.defaultdict(dict)
        for index, output in enumerate(outputs):
            self._add_reach(output.grad_fn, output.output_nr, {index})
        # The graph's nodes that are computed from a cotangent or a gate, up to `_last_scanned`.
        self._varying = {faking.node_of(cotangent) for cotangent in cotangents}
        self._last_scanned = max(self._varying)

    def before(self, node: Node, grads: Gradients) -> tuple[Tensor | None, ...]:
        """Gate the gradients that enter `node`."""
        if absent_gradients.can_probe(node):
            reach = self._reach_of(node)
            for slot, grad in enumerate(grads):
                if grad is not None and self._reach[node].get(slot) != reach:
                    choose = functools.partial(self._gate_optional, node, grads)
                    return absent_gradients.probe(node, grads, slot, choose)
        return self.gate_all(node, grads)

    def after(self, node: Node, grads: Gradients, _: Gradients) -> tuple[Tensor | None, ...]:
        """Gate the gradients that leave `node`."""
        absent_gradients.check_probe_ended(node)
        reach = self._reach_of(node)
        for parent, slot in node.next_functions:
            self._add_reach(parent, slot, reach)
        return self.gate_all(node, grads)

    def gate_all(self, node: Node, grads: Gradients) -> tuple[Tensor | None, ...]:
        """Gate each of `grads` that the flow of data does not tie to the outputs behind `node`."""
        is_opaque = engine.is_foreign(node) and node not in self.nodes_taking_none
        gated = []
        for grad in grads:
            if grad is not None and (is_opaque or not self._varies(grad)):
                grad = self._gate(grad, self._reach_of(node))
            gated.append(grad)
        return tuple(gated)

    def _gate_optional(self, node: Node, grads: Gradients, gets_zeros: bool) -> Gradients:
        """Gate the gradients of a Function of which some may be absent while others are not."""
        if gets_zeros:
            return self.gate_all(node, grads)
        self.nodes_taking_none.add(node)
        gated = list(grads)
        for slot, grad in enumerate(grads):
            if grad is not None:
                gated[slot] = self._gate(grad, self._reach[node].get(slot, set()))
        return gated

    def _gate(self, grad: Tensor, outputs: set[int]) -> Tensor:
        gated = _GATE(grad, sorted(outputs))
        self._varying.add(faking.node_of(gated))
        return gated

    def _add_reach(self, node: Node | None, slot: int, outputs: set[int]) -> None:
        self._reach[node].setdefault(slot, set()).update(outputs)

    def _reach_of(self, node: Node) -> set[int]:
        return set().union(*self._reach[node].values())

    def _varies(self, grad: Tensor) -> bool:
        """Return whether `grad` is computed from a cotangent, or from what has passed a gate."""
        if not faking.is_fake(grad):
            return False
        source = faking.node_of(grad)
        while self._last_scanned < source:
            self._last_scanned = self._last_scanned.next
            if not self._varying.isdisjoint(nodes.value_inputs(self._last_scanned)):
                self._varying.add(self._last_scanned)
        return source in self._varying
