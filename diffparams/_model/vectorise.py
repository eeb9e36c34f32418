"""The library's wrapper of `torch.func.vmap`, and the fallback to a loop where that fails."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._model import trees
from diffparams._model.batches import rows
from diffparams._model.batches.shared import is_repeated
from diffparams._model.model import Model
from diffparams._torch import functorch
from diffparams._utils import call_context
from diffparams._utils.fallbacks import FallbackReason, Unsupported, raise_interruption
from diffparams._utils.pytrees import PyTree


class ClientInputs(NamedTuple):
    """What one client has for itself; or what several have, stacked along axis 0.

    Attributes:
        model: Its weights. In a stack, the tensors that all clients share have no client axis.
        batch: Its data.
        client_args: Its part of the verb's `client_args`.
        extras: Its part of whatever else the verb has for each client, such as a weight.
    """

    model: Model
    batch: PyTree
    client_args: tuple[PyTree, ...] = ()
    extras: PyTree = None


class VmapCall(NamedTuple):
    """A call of `torch.func.vmap` on flat lists of tensors.

    Attributes:
        run: Makes the call, and returns its flat outputs.
        unflatten: Builds the function's stacked result from those.
    """

    run: Callable[[], list[Tensor]]
    unflatten: Callable[[list[Tensor]], PyTree]


def vmapped(fn: Callable[..., PyTree], inputs: PyTree, *shared: PyTree) -> PyTree:
    """Stack `fn(inputs[i], *shared)` over the clients `i`, each with its own random numbers.

    Unlike `torch.func.vmap`, it takes and returns Models, modules and Python values. Every tensor
    of `inputs` has the client axis, except those that a Model shares between its clients.

    Raises:
        Unsupported: `fn` raised an error, which it might not raise in a loop.
    """
    with vmap_call(fn, inputs, *shared) as call:
        return call.unflatten(call.run())


@contextlib.contextmanager
def vmap_call(
    fn: Callable[..., PyTree], inputs: PyTree, *shared: PyTree, randomness: str = "different"
) -> Iterator[VmapCall]:
    """Prepare `vmapped` for a caller that runs it, and so keeps the stack above the loss short."""
    tensors, input_spec = trees.split(inputs, keep_factors=True)
    tensors, mapped = _select_mapped(tensors, input_spec)
    output_specs = []

    def inputs_with(client_tensors: Iterable[Tensor]) -> PyTree:
        return input_spec.fill(trees.put(tensors, mapped, client_tensors))

    def flattened(result: PyTree) -> list[Tensor]:
        outputs, output_spec = trees.split(result)
        output_specs.append(output_spec)
        return outputs

    def run() -> list[Tensor]:
        stacked = [tensors[index] for index in mapped]
        axes = {tensor.shape[:1] for tensor in stacked}
        if len(axes) != 1 or () in axes or not functorch.has_vmap_levels():
            # torch's own function also has the errors for axes that do not fit.
            return torch.func.vmap(
                lambda *own: flattened(fn(inputs_with(own), *shared)), randomness=randomness
            )(*stacked)
        # That function's pytrees would make a small call of a stack a fifth slower.
        with functorch.vmap_level(stacked[0].shape[0], randomness) as level:
            result = fn(inputs_with(map(level.wrap, stacked)), *shared)
            return [level.unwrap(output) for output in flattened(result)]

    try:
        yield VmapCall(run=run, unflatten=lambda outputs: output_specs[0].fill(outputs))
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        raise_interruption(error)
        raise Unsupported(error) from error


def _select_mapped(tensors: list[Tensor], spec: trees.TreeSpec) -> tuple[list[Tensor], list[int]]:
    """Return the tensors to give to the clients, and the indices of those that `vmap` is to map.

    Data that `shared` has expanded is not mapped, so work on it alone is done once for all clients.
    """
    mapped = [index for index, is_mapped in enumerate(spec.mapped(tensors)) if is_mapped]
    repeated = [index for index in mapped if is_repeated(tensors[index])]
    if not repeated or len(repeated) == len(mapped):
        return tensors, mapped
    in_models = spec.mapped(tensors, outside=False)
    repeated = [index for index in repeated if not in_models[index]]
    tensors = trees.put(tensors, repeated, [tensors[index][0] for index in repeated])
    return tensors, [index for index in mapped if index not in repeated]


def vmap_has_failed(key: Hashable) -> bool:
    """Return whether `vmap` has failed for `key` earlier in the running call."""
    return key in call_context.current().looping


def record_vmap_failure(error: Unsupported, key: Hashable) -> FallbackReason:
    """Note that `key` must loop for the rest of the running call, and return why.

    The caller runs its loop before it reports the reason. A bug in the user's code is then raised
    by that loop, once and in plain PyTorch's words.
    """
    context = call_context.current()
    if context.tracing:
        # A graph with a copy of the loss for each client would take far too long to compile.
        raise error
    context.looping.add(key)
    return error.reason


def report_fallback(
    reason: FallbackReason, *, required: bool = False, unit: str = "clients"
) -> None:
    """Warn that a loop ran in place of `vmap`; or raise, if the user `required` vmap."""
    if required:
        raise RuntimeError(
            f"vmap=True, but {reason.place} cannot be vectorised: {reason.text} "
            "Leave vmap out, or pass vmap=False to loop with no warning."
        )
    call_context.report(reason, f"in a loop over the {unit}")


def vmap_or_loop(
    fn: Callable[..., PyTree],
    *inputs: PyTree,
    key: Hashable,
    vmap: bool | None = None,
    randomness: str = "different",
    unit: str = "clients",
    names_failures: bool = False,
) -> PyTree:
    """Stack `fn(*inputs[i])` over `i`, for a small function that needs no plan.

    Args:
        key: Names the user's function, so that `vmap` is tried on it only once in a call.
        vmap: True vectorises or raises, and False loops. None loops if `vmap` fails.
        randomness: As in `torch.func.vmap`.
        unit: What the warning about a loop calls the rows.
        names_failures: Whether the rows are numbered as the user's, so that an error may name one.
    """
    with call_context.CallContext():
        reason = None
        if vmap is not False and not vmap_has_failed(key):
            try:
                with vmap_call(lambda row: fn(*row), inputs, randomness=randomness) as call:
                    return call.unflatten(call.run())
            except Unsupported as error:
                reason = record_vmap_failure(error, key)

        results = []
        for index, row in enumerate(rows.each(inputs)):
            try:
                results.append(([index], fn(*row)))
            except Exception as error:
                if names_failures:
                    error.add_note(f"This happened for {unit.removesuffix('s')} {index}.")
                raise
        if reason is not None:
            report_fallback(reason, required=vmap is True, unit=unit)
    return rows.stacked(results, "result")
