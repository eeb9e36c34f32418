"""One call that the ranks of a group make together, each on its own clients."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diffparams._map.distributed import crossing, leaks, replicas
from diffparams._map.distributed.collectives import ProcessGroup, Ranks
from diffparams._map.distributed.meeting import Meeting
from diffparams._model import trees
from diffparams._model.model import Model
from diffparams._torch import engine
from diffparams._utils import pytrees, scope
from diffparams._utils.numerics import is_differentiable

_calls = itertools.count(1)
_ALONE = contextlib.nullcontext()


class Joined(NamedTuple):
    """The result of `Joint.finish`."""

    clients: int
    """The number of clients of all ranks."""
    sums: list[Tensor]
    gathered: list[list[Tensor]]
    """For each rank, the tensors that it gave."""
    notes: list[Any]
    local: Any

    def rows(self, index: int) -> Tensor:
        """One of the gathered tensors, joined along axis 0 in the order of the ranks."""
        found = [own[index] for own in self.gathered if own]
        return found[0] if len(found) == 1 else torch.cat(found)


class Joint(Meeting):
    """A context in which a verb declares its inputs, does its own work, and calls `finish`.

    Args:
        like: A model, or a pytree of tensors, from whose device the tensors travel.
    """

    def __init__(self, group: ProcessGroup, verb: str, like: Any) -> None:
        if not scope.is_eager():
            raise RuntimeError(
                f"{verb} cannot take group= inside compile(), a torch.func transform or forward "
                "mode, which do not follow a collective. Call it outside, with its own "
                "compile=True, and differentiate with backward() or torch.autograd.grad."
            )
        super().__init__(Ranks(group, verb, _device(like)))
        self._link = crossing.Link(self.ranks)
        self._start = engine.next_node_number()
        self._tokens: list[Tensor] = []
        self._own: list[Tensor] = []
        self._replicated: list[Tensor] = []

    def agree(self, **named: Any) -> None:
        """These options or constants must be the same on every rank."""
        self.facts |= replicas.describe(named)

    def replicated(self, **named: Any) -> list[Any]:
        """The trees, which must be the same on every rank, and get the whole gradient on each.

        Call it once. The stacked tensors of a model are this rank's own.
        """
        self.agree(**{"keeping a graph": torch.is_grad_enabled()}, **named)
        if not torch.is_grad_enabled():
            return list(named.values())
        split = [trees.split(tree) for tree in named.values()]
        places = []
        for at, (tensors, tree_spec) in enumerate(split):
            for index, stacked in enumerate(tree_spec.mapped(tensors, outside=False)):
                if stacked:
                    self.own(tensors[index])
                elif tensors[index].requires_grad:
                    places.append((at, index))
        if places:
            self._replicated = [split[at][0][index] for at, index in places]
            token, own = crossing.spread(self._link, self._replicated)
            self._tokens.append(token)
            for (at, index), tensor in zip(places, own, strict=True):
                split[at][0][index] = tensor
        changed = {at for at, _ in places}
        rows = enumerate(zip(named.values(), split, strict=True))
        return [shape.fill(new) if at in changed else old for at, (old, (new, shape)) in rows]

    def own(self, tree: Any) -> None:
        """The tensors of `tree` belong to this rank, and so do their gradients."""
        if torch.is_grad_enabled():
            self._own += [tensor for tensor in trees.split(tree)[0] if tensor.requires_grad]

    def check_declared(self, results: Sequence[Tensor], more: Sequence[Tensor] = ()) -> None:
        """The graph of `results` begins at the declared inputs, or at `more`."""
        leaks.check_nothing_captured(results, [*self._tokens, *self._own, *more], self._start)

    def finish(
        self,
        count: int,
        *,
        sums: Sequence[Tensor] = (),
        gathered: Sequence[Tensor] = (),
        local: Any = None,
        tied: Sequence[Tensor] = (),
        note: Any = None,
        weighted: bool = False,
    ) -> Joined:
        """Meet the other ranks, and make one differentiable all-reduce.

        Args:
            count: How many clients this rank has.
            sums: To be added up; of the same shapes and dtypes on every rank.
            gathered: For every rank to have; any number of them, of any shapes.
            local: A pytree of results that stay on this rank.
            tied: Those in `local` that must have a graph if anything on any rank has.
            note: JSON for every rank to have.
            weighted: Whether `weights` were given.
        """
        tensors, tree_spec = trees.split(local)
        recording = torch.is_grad_enabled()
        live = [t for t in (*sums, *gathered, *tensors) if recording and t.requires_grad]
        if live:
            self.check_declared(live)
            leaks.check_independent(self._own, self._replicated)
        self.facts["the size of the result"] = str([(tuple(t.shape), t.dtype) for t in sums])
        declaration = _Declaration(
            next(_calls),
            count,
            weighted,
            bool(live),
            crossing.bits(tensor.requires_grad for tensor in sums),
            [(t.shape, str(t.dtype).removeprefix("torch."), t.requires_grad) for t in gathered],
            note,
        )
        declarations = [_Declaration(*fields) for fields in self.meet(declaration)]
        self._check_clients(declarations)
        self._link.number = declarations[0].call

        shared = [*sums, *self._among_zeros(gathered, declarations)]
        if recording and any(declaration.has_graph for declaration in declarations):
            flags = crossing.on_any((declaration.live for declaration in declarations), len(sums))
            flags += [flag for declaration in declarations for _, _, flag in declaration.gathered]
            forced = {id(t) for t in (tied if count else tensors) if is_differentiable(t)}
            chosen = [i for i, t in enumerate(tensors) if t.requires_grad or id(t) in forced]
            own = crossing.Parts(shared, [tensors[i] for i in chosen], self._tokens, self._own)
            totals, passed = crossing.combine(self._link, own, flags)
            for index, tensor in zip(chosen, passed, strict=True):
                tensors[index] = tensor
            local = tree_spec.fill(tensors)
        else:
            totals = self.ranks.add_up(shared)
        rest = iter(totals[len(sums) :])
        everyone = [[next(rest) for _ in declaration.gathered] for declaration in declarations]
        notes = [declaration.note for declaration in declarations]
        return Joined(
            sum(r.size for r in declarations), totals[: len(sums)], everyone, notes, local
        )

    def _among_zeros(
        self, own: Sequence[Tensor], declarations: list[_Declaration]
    ) -> Iterator[Tensor]:
        """Adding zeros to each rank's tensors gathers them, in the same all-reduce."""
        for index, declaration in enumerate(declarations):
            if index == self.ranks.index:
                yield from own
                continue
            for shape, name, _ in declaration.gathered:
                zero = torch.zeros((), dtype=getattr(torch, name), device=self.ranks.device)
                yield zero.expand(shape)

    def _check_clients(self, declarations: list[_Declaration]) -> None:
        pairs = zip(self.ranks.names, declarations, strict=True)
        kinds = {declaration.weighted: rank for rank, declaration in pairs if declaration.size}
        if not kinds:
            raise ValueError(
                f"No rank has any clients or tasks in {self.ranks.verb}. If they come from "
                "generators, those may be spent."
            )
        if len(kinds) > 1:
            raise ValueError(
                f"The ranks disagree in {self.ranks.verb}: rank {kinds[True]} has weights, but "
                f"rank {kinds[False]} has none. Give every rank's clients weights, or none."
            )


def joint_if_any(
    group: ProcessGroup | None, verb: str, like: Any
) -> contextlib.AbstractContextManager[Joint | None]:
    """A `Joint`; or with no group, a context that gives None."""
    return _ALONE if group is None else Joint(group, verb, like)


class _Declaration(NamedTuple):
    call: int
    size: int
    weighted: bool
    has_graph: bool
    live: str
    gathered: list[tuple[Sequence[int], str, bool]]
    note: Any


def _device(like: Any) -> torch.device | None:
    """It must not raise for a bad argument: the other ranks have yet to be told."""
    tensors: list[Tensor] = []
    for leaf in pytrees.flatten(like)[0]:
        if isinstance(leaf, (Model, nn.Module)):
            tensors += itertools.islice((p for _, p in leaf.named_parameters()), 1)
        elif isinstance(leaf, Tensor):
            tensors.append(leaf)
    # A scalar may be on the CPU beside tensors on a GPU.
    return min((t.device for t in tensors), key=lambda device: device.type == "cpu", default=None)
