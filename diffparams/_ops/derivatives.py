"""Derivatives of a function of flat tensors, as functions of the same kind.

The Functions that run such a function without a graph use these to be differentiable to any order.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from diffparams._torch import engine, faking, functorch
from diffparams._torch.engine import FunctionContext

FlatFunction = Callable[..., Sequence[Any]]
"""Takes tensors or Nones, and returns a sequence of those."""
Grads = list[Tensor | None]
"""A gradient or a cotangent for each of some tensors. None stands for zero."""

MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def one_op(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Have function modes see a call, whose first argument is a tensor, and nothing inside it."""

    @functools.wraps(function)
    def op(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if has_torch_function(args[:1]):
            return handle_torch_function(op, args[:1], *args, **kwargs)
        return function(*args, **kwargs)

    return op


def is_dense(tensor: Tensor) -> bool:
    """Return whether a tensor, or what a trace has in its place, is just strided memory."""
    plain = functorch.unwrapped(tensor)
    has_usual_class = type(plain) in (Tensor, torch.nn.Parameter) or faking.is_fake(plain)
    return has_usual_class and plain.layout == torch.strided and not plain.is_nested


def functions_fail() -> bool:
    """Return whether an `autograd.Function` would silently lose a derivative here."""
    return functorch.transforms().jvp > 1 or functorch.in_legacy_vmap()


def wanted(ctx: FunctionContext, tensors: Sequence[Tensor | None]) -> list[bool]:
    """Return which of a Function's first tensor arguments the running backward pass has a use for.

    `ctx.needs_input_grad` also names those that `torch.autograd.grad` was not asked about.
    """
    # An argument that is None has no edge.
    edges = (node for node, _ in ctx.next_functions)
    nodes = [None if tensor is None else next(edges) for tensor in tensors]
    return [node is not None and engine.will_run(node) for node in nodes]


def leaf(tensor: Tensor) -> Tensor:
    """Return the tensor as the start of a new graph."""
    return tensor.detach().requires_grad_()


def detached(tensors: Sequence[MaybeTensor]) -> list[MaybeTensor]:
    """Detach each tensor, and let None pass."""
    return [tensor if tensor is None else tensor.detach() for tensor in tensors]


def map_present(function: Callable[[Tensor], Tensor], tensors: Sequence[Tensor | None]) -> Grads:
    """Apply `function` to each tensor, and let None pass."""
    return [None if tensor is None else function(tensor) for tensor in tensors]


def with_cotangents(
    outputs: Sequence[Tensor | None], cotangents: Sequence[Tensor | None]
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the outputs that have both a graph and a cotangent, and those cotangents."""
    roots = []
    seeds = []
    for output, cotangent in zip(outputs, cotangents, strict=True):
        if cotangent is not None and output is not None and output.requires_grad:
            roots.append(output)
            seeds.append(cotangent)
    return roots, seeds


def vjp(
    outputs: Sequence[Tensor | None],
    variables: Sequence[Tensor],
    cotangents: Sequence[Tensor | None],
    *,
    create_graph: bool = False,
    retain_graph: bool | None = None,
) -> Grads:
    """Return `torch.autograd.grad`, where outputs may be constant and cotangents may be None."""
    roots, seeds = with_cotangents(outputs, cotangents)
    if not roots:
        return [None] * len(variables)
    grads = torch.autograd.grad(
        roots,
        variables,
        seeds,
        retain_graph=retain_graph,
        create_graph=create_graph,
        allow_unused=True,
    )
    return list(grads)


def pullback(function: FlatFunction, chosen: Sequence[bool]) -> FlatFunction:
    """Return the vector-Jacobian product of `function` by its `chosen` arguments.

    The result takes the arguments and then a cotangent for each output. It returns a gradient or
    None for each argument, with a graph if grad mode is on.
    """

    def pulled(*tensors: Tensor) -> Grads:
        if not any(chosen):
            return [None] * len(chosen)
        arguments = tensors[: len(chosen)]
        cotangents = tensors[len(chosen) :]
        create_graph = torch.is_grad_enabled() or functorch.forward_mode_active()
        if functorch.forward_mode_active() or _needs_grad_level(arguments):
            differentiate = _vjp_on_grad_level
        else:
            differentiate = _plain_vjp

        constants = list(arguments)
        if not create_graph:
            constants = detached(constants)

        def of_chosen(variables: list[Tensor]) -> Sequence[Tensor | None]:
            return function(*_substituted(constants, chosen, variables))

        primals = list(itertools.compress(arguments, chosen))
        grads = differentiate(of_chosen, primals, cotangents, create_graph=create_graph)
        return _substituted([None] * len(chosen), chosen, grads)

    return pulled


def pushforward(function: FlatFunction, chosen: Sequence[bool]) -> FlatFunction:
    """Return the Jacobian-vector product of `function` by its `chosen` arguments.

    The result takes the arguments, their tangents, and then zeros shaped as the outputs. It
    transposes the pullback, since torch cannot enter forward mode from inside a `jvp` rule.
    """
    count = len(chosen)

    def pushed(*tensors: Tensor | None) -> Sequence[Tensor | None]:
        arguments = tensors[:count]
        tangents = tensors[count : 2 * count]
        zeros = tensors[2 * count :]
        by_cotangents = [False] * count + [zero is not None for zero in zeros]
        transposed = pullback(pullback(function, chosen), by_cotangents)
        return transposed(*arguments, *zeros, *tangents)[count:]

    return pushed


def _substituted(
    values: Sequence[Tensor | None], chosen: Sequence[bool], new: Sequence[Tensor | None]
) -> Grads:
    """Return `values` with the `new` ones in the `chosen` places."""
    remaining = iter(new)
    pairs = zip(values, chosen, strict=True)
    return [next(remaining) if is_chosen else value for value, is_chosen in pairs]


def _needs_grad_level(arguments: Sequence[Tensor | None]) -> bool:
    """Return whether a transform concerns the function, and not just its cotangents."""
    if not functorch.transforms_active():
        return False
    if functorch.transforms().grad > 0 or torch.is_grad_enabled():
        return True
    return any(tensor is not None and functorch.is_batched(tensor) for tensor in arguments)


def _plain_vjp(
    function: Callable[[list[Tensor]], Sequence[Tensor | None]],
    primals: list[Tensor],
    cotangents: Sequence[Tensor | None],
    *,
    create_graph: bool,
) -> Grads:
    if functorch.transforms_active():
        # A `vmap` maps only the cotangents, so one run of the function serves them all.
        with torch.enable_grad(), functorch.untransformed():
            variables = [leaf(primal) for primal in primals]
            outputs = function(variables)
        return vjp(outputs, variables, cotangents)

    make_variable = _alias if create_graph else leaf
    with torch.enable_grad():
        variables = [make_variable(primal) for primal in primals]
        if create_graph or functorch.in_legacy_vmap():
            return vjp(function(variables), variables, cotangents, create_graph=create_graph)
        root = seeded_root(list(function(variables)), list(cotangents))
    if root is None:
        return [None] * len(variables)
    return list(torch.autograd.grad(root, variables, allow_unused=True))


def _vjp_on_grad_level(
    function: Callable[[list[Tensor]], Sequence[Tensor | None]],
    primals: list[Tensor],
    cotangents: Sequence[Tensor | None],
    *,
    create_graph: bool,
) -> Grads:
    def gradients(variables: list[Tensor]) -> Grads:
        return vjp(function(variables), variables, cotangents, create_graph=create_graph)

    return functorch.through_vjp(gradients, primals, map_present)


def _alias(tensor: Tensor) -> Tensor:
    """Return a separate variable, even if the tensor is given twice or is made from another."""
    alias = tensor.view_as(tensor)
    if alias.requires_grad:
        return alias
    return leaf(tensor)


def seeded_root(outputs: list[MaybeTensor], cotangents: Grads) -> Tensor | None:
    """Return a scalar whose backward pass gives each output its cotangent, and empty both lists.

    `torch.autograd.grad` holds its arguments until it returns. From this root, each output and each
    cotangent is freed as soon as it has been used. It is for plain autograd only.
    """
    roots, seeds = with_cotangents(outputs, cotangents)
    outputs.clear()
    cotangents.clear()
    if not roots:
        return None
    with torch.enable_grad():
        return _Seed.apply(seeds, *roots)


class _Seed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionContext, cotangents: list[Tensor], *outputs: Tensor) -> Tensor:
        ctx.cotangents = cotangents
        return torch.zeros((), device=outputs[0].device)

    @staticmethod
    def backward(ctx: FunctionContext, *_: Tensor) -> tuple[Tensor | None, ...]:
        cotangents = ctx.cotangents
        ctx.cotangents = None
        return None, *cotangents
