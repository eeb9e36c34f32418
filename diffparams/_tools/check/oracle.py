"""What plain torch gives on the user's own module, with no copy, mode or transform of ours."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diffparams._model import trees
from diffparams._torch import graphs, internals
from diffparams._utils import objects

_MUTABLE = (list, dict, set)


class Pass(NamedTuple):
    """A loss, and its gradient as one vector."""

    loss: Tensor
    gradient: Tensor


class Oracle:
    """Runs `loss(net, batch, *args)` and `backward()`, and can put the module back as it was."""

    def __init__(self, loss: Any, net: nn.Module, batch: Any, args: tuple[Any, ...]) -> None:
        self._loss, self._net, self._batch, self._args = loss, net, batch, args
        self.params = [p for p in net.parameters() if p.requires_grad]
        self.has_aux = False
        self.changed: set[str] = set()
        """The attributes that a pass has set, which are neither parameters nor buffers."""

    def run(self) -> Pass:
        def fresh(tensor: Tensor) -> Tensor:
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)

        with torch.enable_grad():
            out = self._loss(self._net, trees.map_tensors(fresh, self._batch), *self._args)
        self.has_aux = isinstance(out, tuple)
        value = out[0] if self.has_aux else out
        leaves = list({id(t): t for t in (*self.params, *graphs.leaves([value]))}.values())
        held = [leaf.grad for leaf in leaves]
        grads: Any
        try:
            for leaf in leaves:
                leaf.grad = None
            # The graph of a tensor that the module made earlier is the user's to free.
            if any(map(internals.has_hooks, leaves)) or _is_distributed(self._net):
                # Such hooks may step an optimiser or wait for other processes.
                grads = torch.autograd.grad(
                    value, self.params, retain_graph=True, allow_unused=True
                )
            else:
                value.backward(retain_graph=True)
                grads = tuple(p.grad for p in self.params)
        finally:
            for leaf, grad in zip(leaves, held, strict=True):
                leaf.grad = grad
        pairs = zip(self.params, grads, strict=True)
        dense = [torch.zeros_like(p) if g is None else g.to_dense() for p, g in pairs]
        return Pass(value.detach(), torch.cat([grad.flatten() for grad in dense]))

    def step(self, rate: float) -> Tensor:
        """One step of SGD in place; returns the loss before it."""
        found = self.run()
        pieces = found.gradient.split([p.numel() for p in self.params])
        for param, piece in zip(self.params, pieces, strict=True):
            param.data.sub_(piece.view(param.shape).to(param.dtype), alpha=rate)
        return found.loss

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Afterwards the module, and any among the arguments, are as they were."""
        others = (
            x for x in objects.reachable([self._loss, self._args]) if isinstance(x, nn.Module)
        )
        states = [vars(m) for root in (self._net, *others) for m in root.modules()]
        held = list(objects.nested(states, set()))
        tables = [(x, copy.copy(x)) for x in held if type(x) in _MUTABLE or _is_hooks(x)]
        tensors = [(t, t.data, t.detach().clone()) for t in held if isinstance(t, Tensor)]
        before = dict(self._attributes())
        try:
            yield
            now = self._attributes()
            self.changed |= {name for name, value in now if _differs(before.get(name), value)}
        finally:
            for table, saved in tables:
                table.clear()
                (table.extend if isinstance(table, list) else table.update)(saved)
            for tensor, memory, value in tensors:
                if tensor.layout == torch.strided and 0 not in memory.stride():
                    tensor.data = memory.copy_(value)

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        for path, module in self._net.named_modules():
            for name, value in vars(module).items():
                if name not in _MODULE:
                    yield f"{path}.{name}".lstrip("."), _summary(value)


_MODULE = frozenset(vars(nn.Module())) - {"training"}


def _is_hooks(value: Any) -> bool:
    return type(value).__module__ == "collections" and isinstance(value, dict)


def _is_distributed(net: nn.Module) -> bool:
    return any(isinstance(m, nn.parallel.DistributedDataParallel) for m in net.modules())


def _summary(value: Any) -> list[Any]:
    """Its value now, as far as a comparison needs it."""
    if objects.is_atom(value):
        return [repr(value)]
    found: list[Any] = []
    for item in objects.nested(value, set()):
        if isinstance(item, objects.CONTAINERS):
            found += [len(item), *map(repr, filter(objects.is_atom, objects.items_of(item)))]
        elif isinstance(item, Tensor) and not isinstance(item, nn.Parameter):
            found.append(item.detach().clone())
    return found


def _differs(old: list[Any] | None, new: list[Any]) -> bool:
    def same(a: Any, b: Any) -> bool:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return a.shape == b.shape and torch.equal(a.to_dense(), b.to_dense())
        return type(a) is type(b) and a == b

    return old is None or len(old) != len(new) or not all(map(same, old, new))
