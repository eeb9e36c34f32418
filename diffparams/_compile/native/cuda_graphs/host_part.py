"""Take the CPU's scalars, such as a learning rate, out of a graph that runs on an accelerator.

A kernel gets such a scalar by value when it is launched, so a CUDA graph would keep the first one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from diffparams._compile.backends import Runner
from diffparams._torch import engine, faking

aten = torch.ops.aten

Values = dict[fx.Node, list[Tensor]]


def values_of(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> Values:
    """Stand-ins for the tensors that each node gives."""
    fakes = faking.stand_ins(inputs, keep_strides=True)
    interpreter = fx.Interpreter(graph, garbage_collect_values=False)
    with faking.fake_mode_of(fakes), torch.no_grad(), engine.without_autocast():
        interpreter.run(*fakes)
    found = {n: v if isinstance(v, (list, tuple)) else [v] for n, v in interpreter.env.items()}
    return {
        n: [t for t in v if isinstance(t, Tensor)] for n, v in found.items() if n.op != "output"
    }


def separable(values: Values) -> bool:
    """Whether the CPU's part needs nothing from the device, and hands it only scalars."""
    for node, own in values.items():
        operands = [t for parent in node.all_input_nodes for t in values[parent]]
        hosts = [t for t in operands if t.is_cpu]
        if any(t.is_cpu for t in own):
            if not all(t.is_cpu for t in own + operands):
                return False
        elif hosts and (any(t.ndim for t in hosts) or not _takes_scalars(node.target)):
            return False
    return True


def _takes_scalars(op: Any) -> bool:
    """Other ops may want a tensor on the CPU, and read it there."""
    return op in _COPIES or faking.has_tag(op, torch.Tag.pointwise)


_COPIES = (aten._to_copy.default, aten.copy.default, aten.fill.Tensor, aten.masked_fill.Tensor)


class Split:
    """A `separable` graph in two parts.

    Attributes:
        graph: The device's part. It takes the inputs that are on the device, then the scalars.
        placed: For each of the whole graph's outputs, whether that part gives it.
    """

    def __init__(self, whole: fx.GraphModule, values: Values, device: torch.device) -> None:
        host = [node for node, own in values.items() if any(t.is_cpu for t in own)]
        on_host, inputs = set(host), whole.graph.find_nodes(op="placeholder")
        rest = [node for node in values if node not in on_host]
        scalars = [n for n in host if any(u in values and u not in on_host for u in n.users)]
        outputs: Any = whole.graph.output_node().args[0]
        self.placed = [node not in on_host for node in outputs]
        self._device, self._scalars = device, len(scalars)
        self._from_host = [node in on_host for node in inputs]
        self._host = _part(
            [n for n in inputs if n in on_host],
            host,
            scalars + [n for n in outputs if n in on_host],
        )
        self.graph = _part(
            [n for n in inputs if n not in on_host] + scalars,
            rest,
            [n for n in outputs if n not in on_host],
        )

    def prepare(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
        """Run the CPU's part. Return the inputs of the other, and the outputs on the CPU."""
        pairs = list(zip(inputs, self._from_host, strict=True))
        found = self._host.forward(*[tensor for tensor, host in pairs if host])
        # Unlike a copy, a fill does not wait for the device.
        scalars = [
            torch.full((), t.item(), dtype=t.dtype, device=self._device)
            for t in found[: self._scalars]
        ]
        return [tensor for tensor, host in pairs if not host] + scalars, found[self._scalars :]

    def joined(self, runner: Runner) -> Runner:
        """The runner of the whole graph, from that of the device's part."""

        def run(inputs: list[Tensor]) -> list[Tensor]:
            own, found = self.prepare(inputs)
            inputs.clear()
            sources = iter(found), iter(runner(own))
            return [next(sources[placed]) for placed in self.placed]

        return run


def _part(inputs: list[fx.Node], nodes: list[fx.Node], outputs: list[fx.Node]) -> fx.GraphModule:
    graph = fx.Graph()
    new = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node in nodes:
        if node not in new:
            new[node] = graph.node_copy(node, new.__getitem__)
    graph.output(tuple(new[node] for node in outputs))
    return fx.GraphModule(torch.nn.Module(), graph)
