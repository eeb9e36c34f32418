"""The backward pass of the clients' mean loss, a chunk at a time, so that each graph is freed."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from diffparams._map import Chunk
from diffparams._map.distributed.call import JointCall
from diffparams._model import trees
from diffparams._torch import engine, graphs, references
from diffparams._torch.engine import FunctionContext
from diffparams._utils import call_context
from diffparams._utils.pytrees import PyTree

_grad_lock = threading.RLock()
"""Is held while a `.grad` of the user's is set aside, so that no other call loses its share."""


def check_can_fill_grads(name: str) -> None:
    """Raise unless the verb that messages call `name` may run a backward pass into `.grad`."""
    if not call_context.is_eager() or call_context.keeps_graphs():
        raise RuntimeError(
            f"{name} changes .grad, which it cannot do under a torch.func transform or "
            "forward mode, in compiled code or in another loss. Leave backward=True out, and "
            "differentiate the losses."
        )
    if not torch.is_grad_enabled():
        raise RuntimeError(
            f"{name} needs gradients, but they are off. To evaluate under no_grad(), "
            "leave backward=True out."
        )


class _Cut(NamedTuple):
    """An input that requires grad, and the leaf that stands for it in the chunks' graphs."""

    input: Tensor
    leaf: Tensor


class ChunkedBackward:
    """Adds the gradient of a mean loss to `.grad`. Until `finish` has ended, no `.grad` changes.

    The chunks run on leaves that are cut off from the inputs. So the graph behind the inputs, their
    hooks and the sum over the ranks run only once. A tensor that the loss closes over cannot be cut
    off, and each chunk's backward pass reaches it.

    Args:
        name: What messages call the verb.
        call: The ranks' joint call, if there is a process group.
    """

    def __init__(self, name: str, call: JointCall | None) -> None:
        self._name = name
        self._call = call
        self._cuts: dict[int, _Cut] = {}
        self._leaves_in_use: dict[int, Tensor] = {}
        self._input_grads: list[Tensor] = []
        # An inner gradient makes leaves of the model's size, which must go with their chunk.
        self._new_grads = WeakTensorKeyDictionary()
        # Each chunk's loss is divided by this number of clients, which `finish` corrects.
        self._assumed_count = 1
        self._has_graph = False

    def cut(self, tree: PyTree) -> PyTree:
        """Return `tree` with a leaf in place of each tensor that requires grad."""
        tensors, tree_spec = trees.split(tree)
        if not any(tensor.requires_grad for tensor in tensors):
            return tree
        return tree_spec.fill([self._leaf_for(tensor) for tensor in tensors])

    def differentiate(self, chunks: Iterable[Chunk], count: int | None) -> Iterator[Chunk]:
        """Run the backward pass of each chunk's `losses`, and yield the chunk without its graph.

        Args:
            count: The number of this process's clients, if it is known.
        """
        self._assumed_count = count or 1
        shared_leaves = dict(self._leaves_in_use)
        first_node = engine.next_node_number()
        for chunk in chunks:
            if chunk.rows.losses.requires_grad:
                self._differentiate_chunk(chunk.rows.losses, first_node)
            chunk = chunk._replace(rows=trees.map_tensors(Tensor.detach, chunk.rows))
            yield chunk
            self._leaves_in_use = dict(shared_leaves)
            first_node = engine.next_node_number()

    def attach(self, losses: Tensor) -> Tensor:
        """Return this process's losses with a graph that hands the gradients on to the inputs."""
        reached = []
        for cut in self._cuts.values():
            if cut.leaf.grad is not None:
                reached.append(cut.input)
                self._input_grads.append(cut.leaf.grad)
                cut.leaf.grad = None
        return _AttachGradients.apply(self._input_grads, losses, *reached)

    def finish(self, losses: Tensor) -> Tensor:
        """Differentiate the mean of all processes' attached losses, and return them detached."""
        if not self._has_graph and not losses.requires_grad:
            raise RuntimeError(
                f"{self._name} found nothing that requires grad. Pass the module and not "
                "detach(module), or an updater with parameters."
            )
        if len(losses) != self._assumed_count:
            for grad in [*self._input_grads, *self._new_grads.values()]:
                grad.mul_(self.correction(len(losses)))
        if losses.requires_grad:
            self._backward(losses.mean(), retain_graph=False)

        _add_to_grads(list(self._new_grads.items()))
        return losses.detach()

    def correction(self, count: int) -> float:
        """Return the factor that makes the chunks' gradients those of a mean of `count` clients.

        A generator's clients and those of other ranks were not counted in advance.
        """
        return self._assumed_count / count

    def _leaf_for(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        if id(tensor) not in self._cuts:
            self._cuts[id(tensor)] = _Cut(input=tensor, leaf=tensor.detach().requires_grad_())
        leaf = self._cuts[id(tensor)].leaf
        self._leaves_in_use[id(leaf)] = leaf
        return leaf

    def _differentiate_chunk(self, losses: Tensor, first_node: int) -> None:
        self._has_graph = True
        leaves = list(self._leaves_in_use.values())
        if self._call is not None:
            self._call.check_declared([losses], leaves)
        # The next chunk needs the graph behind a tensor that the loss closes over.
        is_shared = references.reach_outside([losses], leaves, first_node)
        self._backward(losses.sum() / self._assumed_count, retain_graph=is_shared)

    def _backward(self, value: Tensor, *, retain_graph: bool) -> None:
        """Run `value.backward()`, and add what the user's leaves get to `_new_grads`."""
        leaves = [leaf for leaf in graphs.leaves([value]) if id(leaf) not in self._leaves_in_use]
        so_far = [self._new_grads.pop(leaf, None) for leaf in leaves]
        run = functools.partial(value.backward, retain_graph=retain_graph)
        for leaf, grad in _with_grads_aside(run, leaves, so_far):
            self._new_grads[leaf] = grad


def backward_from(inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
    """Run `torch.autograd.backward(inputs, grads)`. If that raises, no `.grad` has changed."""
    leaves = list(dict.fromkeys(graphs.leaves(inputs)))
    run = functools.partial(engine.backward, inputs, grads)
    _add_to_grads(_with_grads_aside(run, leaves, [None] * len(leaves)))


def _with_grads_aside(
    run: Callable[[], object], leaves: Sequence[Tensor], so_far: Sequence[Tensor | None]
) -> list[tuple[Tensor, Tensor]]:
    """Return the leaves that `run` gives a gradient, each with that plus its gradient `so_far`."""
    with _grad_lock if leaves else contextlib.nullcontext():
        earlier_grads = [leaf.grad for leaf in leaves]
        try:
            for leaf, grad in zip(leaves, so_far, strict=True):
                leaf.grad = grad
            with engine.without_autocast():
                run()
            return [(leaf, leaf.grad) for leaf in leaves if leaf.grad is not None]
        finally:
            for leaf, grad in zip(leaves, earlier_grads, strict=True):
                leaf.grad = grad


def _add_to_grads(new_grads: Sequence[tuple[Tensor, Tensor]]) -> None:
    with _grad_lock, torch.no_grad():
        for leaf, grad in new_grads:
            if leaf.grad is None:
                leaf.grad = grad
            elif leaf.grad.is_sparse:
                leaf.grad = grad + leaf.grad
            else:
                leaf.grad.add_(grad)


class _AttachGradients(torch.autograd.Function):
    """Gives the inputs gradients that are known already, whatever the output's gradient."""

    @staticmethod
    def forward(
        ctx: FunctionContext, grads: list[Tensor], losses: Tensor, *inputs: Tensor
    ) -> Tensor:
        ctx.grads = grads
        return losses.detach()

    @staticmethod
    def backward(ctx: FunctionContext, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        grads = tuple(ctx.grads)
        # With no other holder, each becomes a `.grad` without a copy.
        ctx.grads.clear()
        return None, None, *grads
