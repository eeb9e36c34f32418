"""What plain torch gives on the user's module, with no copy, mode or transform of ours.

It shares no code with the inspection, so that `check` still fails where that has a gap.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from diffparams._model import trees
from diffparams._model.gradient import Loss
from diffparams._torch import graphs, internals
from diffparams._utils import objects, reachability
from diffparams._utils.pytrees import PyTree

_MODULE_TABLES = frozenset(vars(nn.Module())) - {"training"}


class FlatGradient(NamedTuple):
    """A loss, and its gradient as one vector."""

    loss: Tensor
    gradient: Tensor


class Oracle:
    """Runs `loss(net, batch, *args)` and `backward()`, and can put the module back as it was.

    Attributes:
        params: The module's parameters with the given `names`, by which it differentiates.
        has_aux: Whether the loss has returned a pair.
        changed_attributes: Those that a pass has set, which are neither parameters nor buffers.
    """

    def __init__(
        self,
        loss: Loss,
        net: nn.Module,
        batch: PyTree,
        args: tuple[PyTree, ...],
        *,
        names: Collection[str],
    ) -> None:
        self._loss = loss
        self._net = net
        self._batch = batch
        self._args = args
        self.params = [param for name, param in net.named_parameters() if name in names]
        self.has_aux = False
        self.changed_attributes: set[str] = set()

    def run(self) -> FlatGradient:
        """Run one forward and one backward pass."""
        batch = trees.map_tensors(_fresh_leaf, self._batch)
        with torch.enable_grad():
            output = self._loss(self._net, batch, *self._args)
        self.has_aux = isinstance(output, tuple)
        value = output[0] if self.has_aux else output

        pieces = []
        for param, grad in zip(self.params, self._backward(value), strict=True):
            if grad is None:
                grad = torch.zeros_like(param)
            pieces.append(grad.to_dense().flatten())
        return FlatGradient(loss=value.detach(), gradient=torch.cat(pieces))

    def _backward(self, value: Tensor) -> Sequence[Tensor | None]:
        """Return the parameters' gradients, and leave every `.grad` as it was."""
        leaves = list({id(leaf): leaf for leaf in (*self.params, *graphs.leaves([value]))}.values())
        earlier_grads = [leaf.grad for leaf in leaves]
        try:
            for leaf in leaves:
                leaf.grad = None
            # The graph of a tensor that the module made earlier is the user's to free.
            if any(map(internals.has_hooks, leaves)) or _is_distributed(self._net):
                # Such hooks may step an optimiser or wait for other processes.
                return torch.autograd.grad(value, self.params, retain_graph=True, allow_unused=True)
            value.backward(retain_graph=True)
            return [param.grad for param in self.params]
        finally:
            for leaf, grad in zip(leaves, earlier_grads, strict=True):
                leaf.grad = grad

    def step(self, rate: float) -> Tensor:
        """Take one step of SGD in place, and return the loss before it."""
        result = self.run()
        pieces = result.gradient.split([param.numel() for param in self.params])
        for param, piece in zip(self.params, pieces, strict=True):
            param.data.sub_(piece.view(param.shape).to(param.dtype), alpha=rate)
        return result.loss

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Afterwards, put back the module and any that the loss or its arguments hold."""
        held = list(objects.nested([vars(module) for module in self._modules()], set()))
        tables = [(table, objects.contents(table)) for table in held if _is_mutable_table(table)]
        tensors = [tensor for tensor in held if _may_be_written(tensor)]
        memories = [tensor.data for tensor in tensors]
        values = [tensor.detach().clone() for tensor in tensors]
        before = self._attribute_summaries()
        frozen = [param for param in self.params if not param.requires_grad]
        try:
            for param in frozen:
                param.requires_grad = True
            yield
            for name, summary in self._attribute_summaries().items():
                if name not in before or not _are_equal(before[name], summary):
                    self.changed_attributes.add(name)
        finally:
            for param in frozen:
                param.requires_grad = False
            for table, items in tables:
                table.clear()
                objects.fill(table, items)
            for tensor, memory, value in zip(tensors, memories, values, strict=True):
                if tensor.layout == torch.strided and 0 not in memory.stride():
                    tensor.data = memory.copy_(value)

    def _modules(self) -> Iterator[nn.Module]:
        yield from self._net.modules()
        for value in reachability.reachable([self._loss, self._args]):
            if isinstance(value, nn.Module):
                yield from value.modules()

    def _attribute_summaries(self) -> dict[str, list[object]]:
        summaries = {}
        for path, module in self._net.named_modules():
            for name, value in vars(module).items():
                if name not in _MODULE_TABLES:
                    summaries[f"{path}.{name}".lstrip(".")] = _summary(value)
        return summaries


def _fresh_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _may_be_written(value: object) -> TypeGuard[Tensor]:
    """Return whether `value` is a tensor, but no frozen and packed weight, which has few ops."""
    if not isinstance(value, Tensor):
        return False
    is_frozen = isinstance(value, nn.Parameter) and not value.requires_grad
    return not (is_frozen and type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__)


def _is_mutable_table(value: object) -> bool:
    holds_hooks = isinstance(value, dict) and type(value).__module__ == "collections"
    return holds_hooks or type(value) in (list, dict, set)


def _is_distributed(net: nn.Module) -> bool:
    return any(isinstance(module, nn.parallel.DistributedDataParallel) for module in net.modules())


def _summary(value: object) -> list[object]:
    """Describe the present value of an attribute, as far as a comparison needs it."""
    if objects.is_atom(value):
        return [repr(value)]
    summary: list[object] = []
    for part in objects.nested(value, set()):
        if isinstance(part, objects.CONTAINERS):
            summary.append(len(part))
            summary += [repr(item) for item in objects.items_of(part) if objects.is_atom(item)]
        elif isinstance(part, Tensor) and not isinstance(part, nn.Parameter):
            summary.append(part.detach().to_dense().clone())
    return summary


def _are_equal(old_summary: list[object], new_summary: list[object]) -> bool:
    if len(old_summary) != len(new_summary):
        return False
    for old, new in zip(old_summary, new_summary, strict=True):
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            if not torch.equal(old, new):
                return False
        elif type(old) is not type(new) or old != new:
            return False
    return True
