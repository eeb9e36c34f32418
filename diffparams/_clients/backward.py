"""The backward pass of the clients' mean loss, a chunk at a time, so that each graph is freed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from diffparams._map.job import Job
from diffparams._model import trees
from diffparams._model.batches.rows import Part
from diffparams._torch import engine, graphs, references
from diffparams._utils import scope


class Backward:
    """Encloses a call that adds to `.grad`. If the call raises, every `.grad` is as it was.

    The chunks run on leaves of our own, so the graph behind the inputs, their hooks and the sum
    over the ranks run once. A tensor that the loss closes over gets each chunk's share directly.
    """

    def __init__(self, verb: str) -> None:
        self._verb = verb
        self._pairs: dict[int, tuple[Tensor, Tensor]] = {}
        """By an input's id, that input and the leaf that stands for it."""
        # Weak, since an inner gradient makes leaves of the model's size, which go with its chunk.
        self._earlier: Any = WeakTensorKeyDictionary()
        self._totals: list[Tensor] = []
        self._count, self._has_graph = 1, False

    def check(self) -> None:
        """Refuse the places where `backward()` cannot run."""
        if not scope.is_eager() or scope.in_differentiable_scope():
            raise RuntimeError(
                f"{self._verb} changes .grad, which it cannot do under a torch.func transform or "
                "forward mode, in compiled code or in another loss. Leave backward=True out, and "
                "differentiate the losses."
            )
        if not torch.is_grad_enabled():
            raise RuntimeError(
                f"{self._verb} needs gradients, but they are off. To evaluate under no_grad(), "
                "leave backward=True out."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with torch.no_grad():
            for leaf, old in list(self._earlier.items()):
                if failure is not None or leaf.grad is None:
                    leaf.grad = old
                elif old is not None:
                    leaf.grad = leaf.grad + old if old.is_sparse else old.add_(leaf.grad)

    def cut(self, tree: Any) -> Any:
        """`tree`, with a leaf of our own for each tensor that requires grad."""
        tensors, tree_spec = trees.split(tree)
        for tensor in tensors:
            if tensor.requires_grad and id(tensor) not in self._pairs:
                self._pairs[id(tensor)] = tensor, tensor.detach().requires_grad_()
        if not any(tensor.requires_grad for tensor in tensors):
            return tree
        return tree_spec.fill([self._pairs[id(t)][1] if t.requires_grad else t for t in tensors])

    def through(self, job: Job, parts: Iterable[Part]) -> Iterator[Part]:
        """Differentiate the `losses` of each part, and give it back with no graph."""
        self._count = job.expected[0] if job.expected else 1
        ours, start = [leaf for _, leaf in self._pairs.values()], engine.next_node_number()
        for positions, found in parts:
            if found.losses.requires_grad:
                self._has_graph = True
                if job.joint is not None:
                    job.joint.check_declared([found.losses], ours)
                # The next chunk needs the graph behind a tensor that the loss closes over.
                shared = references.reach_outside([found.losses], ours, start)
                self._run(found.losses.sum() / self._count, retain_graph=shared)
            found = trees.map_tensors(Tensor.detach, found)
            yield positions, found
            start = engine.next_node_number()

    def attached(self, losses: Tensor) -> Tensor:
        """This process's losses, with a graph that hands the chunks' gradients to the inputs."""
        reached = []
        for tensor, leaf in self._pairs.values():
            if leaf.grad is not None:
                reached.append(tensor)
                self._totals.append(leaf.grad)
                leaf.grad = None
        return _Known.apply(self._totals, losses, *reached)

    def finish(self, losses: Tensor) -> Tensor:
        """Differentiate the mean of all processes' `attached` losses, and return them detached."""
        if not (self._has_graph or losses.requires_grad):
            raise RuntimeError(
                f"{self._verb} found nothing that requires grad. Pass the module and not "
                "detach(module), or an updater with parameters."
            )
        if len(losses) != self._count:
            # A generator's clients and those of other ranks were not counted in advance.
            for total in (*self._totals, *(leaf.grad for leaf in self._earlier)):
                if total is not None:
                    total.mul_(self._count / len(losses))
        if losses.requires_grad:
            self._run(losses.mean(), retain_graph=False)
        return losses.detach()

    def _run(self, value: Tensor, *, retain_graph: bool) -> None:
        ours = {id(leaf) for _, leaf in self._pairs.values()}
        for leaf in graphs.leaves([value]):
            if id(leaf) not in ours and leaf not in self._earlier:
                self._earlier[leaf], leaf.grad = leaf.grad, None
        with engine.without_autocast():
            value.backward(retain_graph=retain_graph)


class _Known(torch.autograd.Function):
    """Gives the inputs gradients that are known already, whatever the cotangent."""

    @staticmethod
    def forward(ctx: Any, totals: list[Tensor], losses: Tensor, *inputs: Tensor) -> Tensor:
        ctx.totals = totals
        return losses.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        totals = tuple(ctx.totals)
        # With no other holder, each becomes a `.grad` without a copy.
        ctx.totals.clear()
        return None, None, *totals
