"""One call that the ranks of a group make together, each on its own clients."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from diffparams._map.distributed import differentiable, leaks, replicas, summands
from diffparams._map.distributed.collectives import ProcessGroup, Ranks
from diffparams._map.distributed.fields import Placement, placements
from diffparams._map.distributed.meeting import Meeting, digest, pack_flags, set_on_any_rank
from diffparams._map.distributed.outlines import Outline, outline_of
from diffparams._model import trees
from diffparams._model.model import Model
from diffparams._torch import engine
from diffparams._utils import call_context, pytrees
from diffparams._utils.numerics import is_differentiable
from diffparams._utils.pytrees import PyTree

Result = TypeVar("Result")

_call_numbers = itertools.count(1)
_ONE_PROCESS = contextlib.nullcontext()


def join(
    group: ProcessGroup | None, verb: str, inputs: PyTree
) -> contextlib.AbstractContextManager[JointCall | None]:
    """Return a `JointCall`, or with no group a context that gives None."""
    if group is None:
        return _ONE_PROCESS
    return JointCall(group, verb, inputs)


class _Report(NamedTuple):
    """What a rank tells the others of its result.

    Attributes:
        rows: The length of its gathered tensors, or None if the rank has no result.
        layout: A digest of the containers and shapes that all results must have in common.
        has_graph: Whether any tensor of the result requires grad.
        requires_grad: For each annotated field, the packed flags of its tensors.
    """

    call_number: int
    rows: int | None
    layout: str
    has_weights: bool | None
    has_graph: bool
    requires_grad: dict[str, str]


class JointCall(Meeting):
    """A context in which a rank declares its inputs, computes, and combines the ranks' results.

    Args:
        group: The process group.
        verb: What errors call the running function, such as "maml()".
        inputs: A model, or a pytree of tensors, from whose device the tensors travel.
    """

    def __init__(self, group: ProcessGroup, verb: str, inputs: PyTree) -> None:
        if not call_context.is_eager():
            raise RuntimeError(
                f"{verb} cannot take group= inside compile(), a torch.func transform or forward "
                "mode, which do not follow a collective. Call it outside, with its own "
                "compile=True, and differentiate with backward() or torch.autograd.grad."
            )
        device = _device_of(inputs)
        super().__init__(Ranks(group, verb, device))
        self._device = device or self.ranks.device
        self._id = differentiable.CallId(self.ranks)
        self._first_node = engine.next_node_number()
        self._tokens: list[Tensor] = []
        self._local_inputs: list[Tensor] = []
        self._replicated_inputs: list[Tensor] = []

    def agree(self, **inputs: PyTree) -> None:
        """Have the next meeting check that these options or constants are the same on all ranks."""
        self.facts |= replicas.describe(inputs)

    def agree_with_graph(self, inputs: Mapping[str, PyTree]) -> None:
        """As `agree`, for inputs of a computation that keeps a graph on all ranks or on none."""
        self.facts["keeping a graph"] = str(torch.is_grad_enabled())
        self.facts |= replicas.describe(inputs)

    def declare_local(self, tree: PyTree) -> None:
        """Declare that the tensors of `tree` belong to this rank, and so do their gradients."""
        if torch.is_grad_enabled():
            tensors = trees.tensors_in(tree)
            self._local_inputs += [tensor for tensor in tensors if tensor.requires_grad]

    def replicate(self, inputs: Mapping[str, PyTree]) -> dict[str, PyTree]:
        """Return the named trees in a form whose gradients are summed over the ranks.

        They must be the same on every rank, but for the stacked tensors of a model, which are
        local. A call does this once.
        """
        self.agree_with_graph(inputs)
        if not torch.is_grad_enabled():
            return dict(inputs)

        split = {name: trees.split(tree, keep_factors=True) for name, tree in inputs.items()}
        places = []
        for name, (tensors, tree_spec) in split.items():
            for index, is_stacked in enumerate(tree_spec.mapped(tensors, outside=False)):
                if is_stacked:
                    self.declare_local(tensors[index])
                elif tensors[index].requires_grad:
                    places.append((name, index))
                    self._replicated_inputs.append(tensors[index])
        if not places:
            return dict(inputs)

        token, local = differentiable.to_local(self._id, self._replicated_inputs)
        self._tokens.append(token)
        for (name, index), tensor in zip(places, local, strict=True):
            tensors, _ = split[name]
            tensors[index] = tensor
        # The other trees stay the user's objects: filling a tree copies its modules.
        replaced = dict(inputs)
        for name in dict(places):
            tensors, tree_spec = split[name]
            replaced[name] = tree_spec.fill(tensors)
        return replaced

    def check_declared(self, results: Sequence[Tensor], leaves: Sequence[Tensor] = ()) -> None:
        """Raise unless the graph of `results` begins at the declared inputs, or at `leaves`."""
        inputs = [*self._tokens, *self._local_inputs, *leaves]
        leaks.check_nothing_captured(results, inputs, self._first_node)

    def combine(
        self,
        result: Result | None,
        result_type: type[Result],
        *,
        model: Model | None = None,
        has_weights: bool | None = False,
    ) -> Result:
        """Meet the other ranks, and return the whole result, by one differentiable all-reduce.

        Args:
            result: This rank's part, or None if it has no clients.
            result_type: A named tuple, whose annotations say what becomes of each field.
            model: The call's model, from which a rank without clients makes empty stacks.
            has_weights: Whether the clients were given weights, or None if there are no clients.
        """
        record_type: type = result_type
        placed = placements(record_type)
        fields: dict[str, PyTree] = {}
        if isinstance(result, tuple):
            fields = dict(zip(result_type.__annotations__, result, strict=True))
        outlines = {name: outline_of(fields[name]) for name in placed if name in fields}

        report = self._report(fields, outlines, placed, has_weights=has_weights)
        reports = [_Report(*note) for note in self.meet(report)]
        self._check_clients(reports)
        self._id.number = reports[0].call_number
        all_outlines = self._exchange_outlines(outlines, reports)
        summands.check_compatible(all_outlines, placed, self.ranks)

        if result is None:
            template = next(outlines for outlines in all_outlines if outlines)
            fields = summands.empty_fields(template, placed, self._device, model)
        shared = summands.from_fields(
            fields,
            placed,
            rank=self.ranks.index,
            rows=[report.rows or 0 for report in reports],
            outlines=all_outlines,
            device=self._device,
        )
        local = {name: value for name, value in fields.items() if name not in shared}
        if torch.is_grad_enabled() and any(report.has_graph for report in reports):
            return result_type(**self._reduce_with_graph(shared, local, placed, reports))
        tensors, tree_spec = trees.split(shared)
        return result_type(**tree_spec.fill(self.ranks.all_reduce(tensors)), **local)

    def _report(
        self,
        fields: dict[str, PyTree],
        outlines: dict[str, Outline],
        placed: dict[str, Placement],
        *,
        has_weights: bool | None,
    ) -> _Report:
        tensors = {name: trees.split(value)[0] for name, value in fields.items()}
        with_graph = []
        if torch.is_grad_enabled():
            with_graph = [t for t in itertools.chain(*tensors.values()) if t.requires_grad]
        if with_graph:
            self.check_declared(with_graph)
            leaks.check_independent(self._local_inputs, self._replicated_inputs)

        return _Report(
            call_number=next(_call_numbers),
            rows=summands.count_rows(outlines, placed) if fields else None,
            layout=digest(summands.common_layout(outlines, placed)),
            has_weights=has_weights,
            has_graph=bool(with_graph),
            requires_grad={
                name: pack_flags(tensor.requires_grad for tensor in tensors[name])
                for name in outlines
            },
        )

    def _check_clients(self, reports: list[_Report]) -> None:
        ranks_by_weights = {}
        for rank, report in zip(self.ranks.names, reports, strict=True):
            if report.rows is not None and report.has_weights is not None:
                ranks_by_weights[report.has_weights] = rank
        if not ranks_by_weights:
            raise ValueError(
                f"No rank has any clients or tasks in {self.ranks.verb}. If they come from "
                "generators, those may be spent."
            )
        if len(ranks_by_weights) > 1:
            raise ValueError(
                f"The ranks disagree in {self.ranks.verb}: rank {ranks_by_weights[True]} has "
                f"weights, but rank {ranks_by_weights[False]} has none. Give every rank's clients "
                "weights, or none."
            )

    def _exchange_outlines(
        self, outlines: dict[str, Outline], reports: list[_Report]
    ) -> list[dict[str, Outline]]:
        """Return every rank's outlines. They travel only if the ranks' digests differ."""
        if len({report.layout for report in reports}) == 1:
            return [outlines for _ in reports]
        all_outlines = []
        for message in self.ranks.exchange(outlines):
            all_outlines.append({name: Outline(*fields) for name, fields in message.items()})
        return all_outlines

    def _reduce_with_graph(
        self,
        shared: dict[str, PyTree],
        local: dict[str, PyTree],
        placed: dict[str, Placement],
        reports: list[_Report],
    ) -> dict[str, PyTree]:
        """Add up the `shared` fields, and lead the graph of the `local` ones through the sum."""
        shared_tensors, shared_spec = trees.split(shared)
        local_tensors, local_spec = trees.split(local)
        local_flags = _needs_graph(local, placed, reports)
        indices = [index for index, flag in enumerate(local_flags) if flag]
        sums, passed = differentiable.all_reduce(
            self._id,
            shared_tensors,
            differentiable=_needs_graph(shared, placed, reports),
            tokens=self._tokens,
            local_results=[local_tensors[index] for index in indices],
            local_inputs=self._local_inputs,
        )
        for index, tensor in zip(indices, passed, strict=True):
            local_tensors[index] = tensor
        return shared_spec.fill(sums) | local_spec.fill(local_tensors)


def _needs_graph(
    fields: dict[str, PyTree], placed: dict[str, Placement], reports: list[_Report]
) -> list[bool]:
    """Say of each tensor whether it has a graph on any rank, since all must then run backward."""
    flags = []
    for name, value in fields.items():
        tensors, _ = trees.split(value)
        if name not in placed:
            flags += [tensor.requires_grad for tensor in tensors]
        elif placed[name] is Placement.CHAINED:
            flags += [is_differentiable(tensor) for tensor in tensors]
        else:
            packed = [report.requires_grad[name] for report in reports if report.rows is not None]
            on_any_rank = set_on_any_rank(packed, len(tensors))
            for tensor, flag in zip(tensors, on_any_rank, strict=True):
                flags.append(flag and is_differentiable(tensor))
    return flags


def _device_of(inputs: PyTree) -> torch.device | None:
    """Find the device without raising for a bad argument, of which no other rank would hear."""
    tensors: list[Tensor] = []
    leaves, _ = pytrees.flatten(inputs)
    for leaf in leaves:
        if isinstance(leaf, (Model, nn.Module)):
            tensors += [param for _, param in itertools.islice(leaf.named_parameters(), 1)]
        elif isinstance(leaf, Tensor):
            tensors.append(leaf)
    # A scalar may be on the CPU beside tensors on a GPU.
    devices = [tensor.device for tensor in tensors]
    return min(devices, key=lambda device: device.type == "cpu", default=None)
