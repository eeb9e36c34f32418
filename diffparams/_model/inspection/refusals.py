"""Refuse a loss that no way of running it would get right, going by its run in plain torch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from diffparams._model import trees
from diffparams._model.inspection.plain_run import PlainCall, PlainRun, run_plain, run_watched
from diffparams._model.module_spec import ModuleSpec
from diffparams._ops.protection import refuse_write
from diffparams._torch import engine, functorch, internals
from diffparams._utils import numerics, reachability
from diffparams._utils.pytrees import PyTree


def check_any_call(call: PlainCall, run: PlainRun) -> None:
    """Raise if the loss writes to a parameter, or goes round the copy of the module."""
    for name, before, after in zip(call.spec.names, call.tensors, run.parameters, strict=False):
        if type(before) is not Tensor:
            continue
        is_copy = functorch.storage_id(before) != functorch.storage_id(after)
        if is_copy and not _equal(before, after):
            refuse_write("An op in the loss", name)
    named = _tensors_named_by(call)
    _check_paths(call.spec, run, named)
    _check_identity(call, run, named)


def check_training(call: PlainCall, run: PlainRun) -> None:
    """Raise if the loss leaves something for its next step that the steps cannot pass on."""
    _check_weight_classes(call.spec)
    _check_late_buffers(call, run)
    _check_attributes(call, run)
    _check_other_modules(call, run)


def _equal(a: Tensor, b: Tensor) -> bool:
    a = a.detach().to_dense()
    b = b.detach().to_dense()
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _original_parameters(spec: ModuleSpec) -> dict[str, Tensor]:
    """Return the parameters of the user's module that are still alive, by name."""
    originals = {}
    for name, source in zip(spec.names, spec.sources[: spec.frozen.stop], strict=False):
        parameter = source()
        if parameter is not None:
            originals[name] = parameter
    return originals


def _tensors_named_by(call: PlainCall) -> list[Tensor]:
    """Return the tensors that the loss itself refers to. It may read the original module."""
    tensors: list[Tensor] = []
    for value in reachability.reachable([call.loss, call.args]):
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, nn.Module):
            tensors += value.parameters()
    return tensors


def _check_paths(spec: ModuleSpec, run: PlainRun, named: list[Tensor]) -> None:
    """Look in the graph for a way to the original parameters that the copy has missed."""
    if not isinstance(run.value, Tensor):
        return
    names = {id(parameter): name for name, parameter in _original_parameters(spec).items()}
    allowed = set(map(id, named))
    seen: set[Node | None] = {None, *(tensor.grad_fn for tensor in named)}
    # Each node comes with whether the way to it led through a node from before the run.
    pending: list[tuple[Any, bool]] = [(run.value.grad_fn, False)]
    while pending:
        node, is_old = pending.pop()
        if node in seen:
            continue
        if node.next_functions:
            seen.add(node)
            is_old |= engine.node_number(node) < run.first_node
            pending += [(parent, is_old) for parent, _ in node.next_functions]
            continue
        leaf = id(node.variable)
        if leaf in names and (is_old or leaf not in allowed):
            link = "another object"
            if is_old:
                link = "a tensor that was computed from it earlier"
            raise RuntimeError(
                f"The loss reaches the parameter {names[leaf]!r} of your own module through "
                f"{link}, such as a view or a distribution made in __init__, or a global table. "
                "The call runs on a copy, and would lose that part of the gradient. Read it from "
                "self in forward(), or detach() it if it is meant as a constant."
            )


def _check_identity(call: PlainCall, run: PlainRun, named: list[Tensor]) -> None:
    """Raise if the loss notices that a copy's parameters are other objects, as `id(p)` does."""
    originals = list(_original_parameters(call.spec).values())
    if not originals or len(originals) != call.spec.frozen.stop:
        return
    names_originals = not set(map(id, originals)).isdisjoint(map(id, named))
    if not names_originals and "id" not in run.names:
        return

    others = call.tensors[len(originals) :]
    on_copies = call._replace(tensors=[*originals, *others])
    try:
        expected = run_plain(on_copies._replace(on_originals=True)).seen.transcript
        actual = run_plain(on_copies).seen.transcript
        # A loss that differs from one run to the next proves nothing.
        if actual == expected or actual != run_plain(on_copies).seen.transcript:
            return
    except Exception:
        return
    raise RuntimeError(
        "The loss tells parameters apart by their identity, as with id(p) or a set of them, "
        "but it runs on a copy of the module. Go by the names from net.named_parameters(), or "
        "by an attribute of the parameter."
    )


def _check_weight_classes(spec: ModuleSpec) -> None:
    """Raise for a weight whose class changes ops, since an updated weight would lack the class."""
    for name, kind in zip(spec.param_names, spec.kinds, strict=False):
        if not issubclass(kind.cls, nn.Parameter) and internals.changes_functions(kind.cls):
            raise TypeError(
                f"The parameter {name!r} is a {kind.cls.__name__}, whose __torch_function__ the "
                "steps would lose when they update it. Derive that class from nn.Parameter, move "
                "what it does into forward() or a torch.nn.utils.parametrize, or freeze it."
            )


def _perturbed(tensor: Tensor) -> Tensor:
    if numerics.is_differentiable(tensor) and tensor.layout == torch.strided:
        return tensor * 0.9 + 0.01
    return tensor


def _as_a_later_step(call: PlainCall, *, reuse_modules: bool = False) -> PlainRun | None:
    """Run `call` on a copy that has seen another batch. Return None if the loss then raises.

    What the steps do pass on is put back in between: the buffers, and all outside the model.

    Args:
        reuse_modules: Give both passes the same copies of the modules in the loss and in `args`.
    """
    effects = call.side_effects()

    def two_passes(net: nn.Module, batch: PyTree, *args: PyTree) -> object:
        buffers = []
        for module in net.modules():
            for name, buffer in module.named_buffers(recurse=False):
                buffers.append((module, name, buffer.clone()))
        loss, first_args = trees.isolated((call.loss, args))
        loss(net, trees.map_tensors(torch.clone, trees.map_tensors(_perturbed, batch)), *first_args)

        effects.undo()
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
        if reuse_modules:
            return loss(net, batch, *first_args)
        return trees.isolated(call.loss)(net, batch, *args)

    try:
        return run_watched(call._replace(loss=two_passes), effects)
    except Exception:
        return None
    finally:
        effects.undo()


def _check_late_buffers(call: PlainCall, run: PlainRun) -> None:
    """Raise for a buffer that starts as None or with other axes, unless it is only a cache."""
    spec = call.spec
    buffers = zip(spec.names[spec.buffers], call.tensors[spec.buffers], run.buffers, strict=True)
    late = [name for name, before, after in buffers if before.ndim != after.ndim]
    if run.seen.filled_buffers:
        params = [_perturbed(param) for param in call.tensors[spec.params]]
        later = _as_a_later_step(call._replace(tensors=params + call.tensors[spec.params.stop :]))
        if later is not None:
            late += _filled_differently(run, later)
    if late:
        raise ValueError(
            f"The buffer {late[0]!r} gets its value or its axes only in the first forward pass, "
            "so the steps could not pass it on. Run the module on one batch first, or register the "
            "buffer with its final shape."
        )


def _filled_differently(run: PlainRun, later: PlainRun) -> list[str]:
    """Return the buffers that `run` has filled, and that would hold other values in `later`."""
    names = []
    for name, buffer in run.seen.filled_buffers.items():
        later_buffer = later.seen.filled_buffers.get(name)
        if later_buffer is None or not _equal(buffer, later_buffer):
            names.append(name)
    return names


def _check_attributes(call: PlainCall, run: PlainRun) -> None:
    """Raise if a forward pass reads what an earlier one has left in the model's attributes."""
    if not run.seen.changed_attributes or run.advances_an_iterator:
        return
    later = _as_a_later_step(call)
    if later is not None and not _has_same_value(later, run):
        names = ", ".join(map(repr, sorted(run.seen.changed_attributes)))
        raise ValueError(
            f"The forward pass sets {names} on the model, and the next one then gives another "
            "loss. Each step runs on a fresh copy, and would lose that state. Keep it in a buffer, "
            "with register_buffer()."
        )


def _check_other_modules(call: PlainCall, run: PlainRun) -> None:
    """Raise if a pass reads what an earlier one has left in a module that is not the model."""
    _, tree_spec = trees.split((call.loss, call.args))
    if not tree_spec.has_modules or run.advances_an_iterator:
        return
    later = _as_a_later_step(call, reuse_modules=True)
    if later is None or _has_same_value(later, run):
        return
    # A loss that differs from one run to the next proves nothing.
    control = _as_a_later_step(call)
    if control is not None and _has_same_value(control, run):
        raise ValueError(
            "The loss, or a module in args, keeps state from one pass to the next, and then gives "
            "another loss. Each step runs on a fresh copy of it, and would lose that state. Make "
            "it a submodule of the model, whose buffers the steps pass on, or put it in eval mode."
        )


def _has_same_value(run: PlainRun, other: PlainRun) -> bool:
    """Return whether two runs gave the same loss. One that is no tensor is refused elsewhere."""
    if not (isinstance(run.value, Tensor) and isinstance(other.value, Tensor)):
        return True
    return _is_repeated(run.value, other.value)


def has_same_outputs(run: PlainRun, other: PlainRun) -> bool:
    """Return whether two runs have returned the same tensors, those in an `aux` included."""
    if len(run.outputs) != len(other.outputs):
        return False
    return all(map(_is_repeated, run.outputs, other.outputs))


def _is_repeated(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape:
        return False
    if _equal(a, b):
        return True
    return numerics.is_differentiable(a) and bool(
        numerics.close(a.detach(), b.detach(), same_kernels=True)
    )
