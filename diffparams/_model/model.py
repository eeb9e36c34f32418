"""A module's tensors as a value."""

from __future__ import annotations

import dataclasses
import difflib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from diffparams._model import binding
from diffparams._model.module_copy import Call
from diffparams._model.module_spec import ModuleSpec
from diffparams._model.take_apart import take_apart
from diffparams._torch.dynamo import opaque
from diffparams._utils import pytrees, tables
from diffparams._utils.numerics import is_differentiable

T = TypeVar("T")

_INSTEAD = {
    "parameters": "Its parameters are model.params.values(). Give an optimiser the module's own.",
    "eval": "It never changes: write model = model.replace(training=False).",
    "train": "It never changes: write model = model.replace(training=True).",
    "load_state_dict": "It never changes: write model = model.replace(params=..., buffers=...).",
    **dict.fromkeys(("cuda", "cpu", "float", "double", "half"), "Write model = model.to(...)."),
    "zero_grad": "The gradients go to the module that it came from; call zero_grad() on that.",
}
"""For the methods of a module that a newcomer tries first."""


class Model:
    """A module's tensors as a value that no diffparams call changes.

    Make one with `functional`. It is a pytree for `torch.func` and, in the namespace
    `"diffparams"`, for optree; its leaves are `params`, `frozen` and `buffers`.

    Example:
        >>> model = dp.functional(nn.Linear(2, 1))
        >>> model = model.replace(params={"weight": torch.ones(1, 2), "bias": torch.zeros(1)})
        >>> model(torch.tensor([3.0, 4.0]))
        tensor([7.])
    """

    __slots__ = ("_module_spec", "_tensors")

    def __init__(self, module_spec: ModuleSpec, tensors: Sequence[Tensor]) -> None:
        self._module_spec = module_spec
        self._tensors = tensors

    def _named(self, group: slice) -> dict[str, Tensor]:
        return dict(zip(self._module_spec.names[group], self._tensors[group], strict=True))

    @property
    def params(self) -> dict[str, Tensor]:
        """The trainable parameters, in `named_parameters()` order; tied ones appear once."""
        return self._named(self._module_spec.params)

    @property
    def frozen(self) -> dict[str, Tensor]:
        """The parameters that did not require grad when the Model was made."""
        return self._named(self._module_spec.frozen)

    @property
    def buffers(self) -> dict[str, Tensor]:
        """The buffers, such as BatchNorm's running statistics."""
        return self._named(self._module_spec.buffers)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """`()` for one model, `(clients,)` for a stack of them."""
        for tensor, shape in zip(self._tensors, self._module_spec.shapes, strict=False):
            if tensor.ndim > len(shape):
                return tuple(tensor.shape[: tensor.ndim - len(shape)])
        return ()

    @opaque
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return the module's output on these tensors, and drop its buffer updates."""
        return self.run(lambda net: net(*args, **kwargs))[0]

    @opaque
    def run(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> tuple[T, Model]:
        """Return `fn(net, *args, **kwargs)`, and a Model with the buffers that it left behind.

        `net` is a private instance of the module's class that holds this Model's tensors.

        Example:
            >>> model = dp.functional(nn.BatchNorm1d(1))
            >>> _, after = model.run(lambda net, x: net(x), torch.tensor([[1.0], [3.0]]))
            >>> model.buffers["running_mean"], after.buffers["running_mean"]
            (tensor([0.]), tensor([0.2000]))
        """
        check_single(self, "A call")
        call = Call(functools.partial(fn, **kwargs), args)
        passes = 1 if torch.is_grad_enabled() else 0
        outcome = binding.run(self._module_spec, self._tensors, lambda _: call, passes=passes)
        return outcome.output, with_tensors(self, buffers=outcome.buffers)

    def replace(
        self,
        *,
        params: Mapping[str, Tensor] | None = None,
        buffers: Mapping[str, Tensor] | None = None,
        training: bool | None = None,
    ) -> Model:
        """Return a Model with some tensors, or the train/eval mode, replaced.

        Names, shapes and devices are checked. To add or remove a client axis, replace all of
        `params` or all of `buffers` at once. `params` may also name frozen parameters.
        """
        module_spec, tensors = self._module_spec, list(self._tensors)
        parameters = slice(0, module_spec.frozen.stop)
        groups = (("parameter", parameters, params), ("buffer", module_spec.buffers, buffers))
        for kind, group, given in groups:
            for name, tensor in named_tensors(given or {}, f"replace()'s {kind}s").items():
                tensors[_slot(module_spec, group, name, kind)] = tensor
        _check_replacement(self, tensors)
        return Model(
            module_spec if training is None else module_spec.with_training(training), tensors
        )

    def __getattr__(self, name: str) -> NoReturn:
        """Only what a Model lacks comes here."""
        hint = _INSTEAD.get(name)
        if hint is None and not name.startswith("_"):
            root = self._module_spec.parts[0]
            is_method = callable(getattr(root.cls, name, None))
            if is_method or root.has_attribute(name):
                read = f"net.{name}{'(...)' * is_method}"
                hint = f"To use the module's own, write model.run(lambda net: {read})[0]."
        raise AttributeError(f"A Model has no attribute {name!r}. {hint or ''}".rstrip())

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Return an iterator over the items of `params`, which leaves frozen parameters out."""
        return iter(self.params.items())

    def flat(self) -> Tensor:
        """Return the trainable weights as `[parameters]`, or a stack's as `[clients, parameters]`.

        It is a copy that keeps the graph, in the order of `ravel` and of `ClientGrads.flat`.
        """
        lead, pairs = (
            self.batch_shape,
            zip(self.params.values(), self._module_spec.shapes, strict=False),
        )
        if not self._module_spec.param_names:
            raise ValueError(f"This {self._module_spec.class_name} has no trainable parameter.")
        return torch.cat([p.expand((*lead, *s)).reshape(*lead, s.numel()) for p, s in pairs], -1)

    def to(self, *args: Any, **kwargs: Any) -> Model:
        """Return a Model that is moved or cast as by `nn.Module.to`, and keeps the graph."""

        def convert(tensor: Tensor) -> Tensor:
            if is_differentiable(tensor):
                return tensor.to(*args, **kwargs)
            return tensor.to(tensor.new_empty(0, dtype=torch.float32).to(*args, **kwargs).device)

        return Model(self._module_spec, [convert(tensor) for tensor in self._tensors])

    def state_dict(self) -> dict[str, Any]:
        """Return detached tensors under exactly the module's keys, for its `load_state_dict`."""
        return self._module_spec.build(self._tensors)[0].state_dict()

    def __repr__(self) -> str:
        counts = (
            f"{len(self.params)} params, {len(self.frozen)} frozen, {len(self.buffers)} buffers"
        )
        # `tree_map` may have put anything in the tensors' places.
        if all(isinstance(tensor, Tensor) for tensor in self._tensors):
            counts += f", batch_shape={self.batch_shape}"
        return f"Model({self._module_spec.class_name}, {counts})"

    _repr_html_ = tables.table

    def _sections(self) -> list[tables.Section]:
        module_spec = self._module_spec
        entries = [
            tables.Entry(name, tensor, getattr(tensor, "ndim", 0) > len(shape))
            for name, tensor, shape in zip(
                module_spec.names, self._tensors, module_spec.shapes, strict=False
            )
        ]
        groups = ("params", "frozen", "buffers")
        return [tables.Section(group, entries[getattr(module_spec, group)]) for group in groups]


@opaque
def functional(module: nn.Module | Model) -> Model:
    """View a module as a `Model`.

    The Model shares the module's tensors, so it sees an optimiser's steps and `.backward()` reaches
    the module. The structure, the train/eval mode and what is frozen are those of this moment.

    Returns:
        A `Model` of the module's own tensors. A Model is returned as it is.

    Example:
        >>> net = nn.Linear(2, 1)
        >>> dp.functional(net)(torch.ones(2)).sum().backward()
        >>> net.weight.grad
        tensor([[1., 1.]])
    """
    if isinstance(module, Model):
        return module
    if not isinstance(module, nn.Module):
        raise TypeError(f"model must be an nn.Module or a Model, not {type(module).__name__}.")
    module_spec, tensors = take_apart(module)
    return Model(module_spec, tensors[: module_spec.attributes.stop])


def parts(model: Model) -> tuple[ModuleSpec, Sequence[Tensor]]:
    """What `Model(...)` was made from."""
    return model._module_spec, model._tensors


def spec_of(model: Model) -> ModuleSpec:
    """Return all of the model's module but its tensors."""
    return model._module_spec


def tensors_of(model: Model) -> Sequence[Tensor]:
    """Return the model's tensors as it stores them, in the order of its spec's names."""
    return model._tensors


def params_of(model: Model) -> Sequence[Tensor]:
    """Return the trainable parameters as the model stores them, without their names."""
    return model._tensors[model._module_spec.params]


def with_tensors(
    model: Model, *, params: Sequence[Tensor] | None = None, buffers: Sequence[Tensor] | None = None
) -> Model:
    """`replace` for whole groups, in order, without its checks."""
    tensors = list(model._tensors)
    if params is not None:
        tensors[model._module_spec.params] = params
    if buffers is not None:
        tensors[model._module_spec.buffers] = buffers
    return Model(model._module_spec, tensors)


def stacked_flags(module_spec: ModuleSpec, tensors: Sequence[Tensor]) -> list[bool]:
    """For each tensor of a Model, whether it has a client axis."""
    return [t.ndim > len(shape) for t, shape in zip(tensors, module_spec.shapes, strict=False)]


def check_single(model: Model, verb: str) -> None:
    """Refuse a stack of models."""
    if model.batch_shape:
        raise ValueError(
            f"{verb} takes one model, but got a stack of {model.batch_shape[0]}. "
            "Use client_grads() or torch.func.vmap on it, or unstack() it."
        )


def named_tensors(given: Any, what: str) -> Mapping[str, Tensor]:
    """`given`, if it maps names to tensors."""
    if not isinstance(given, Mapping):
        hint = " Pass its .grads." * hasattr(given, "grads")
        raise TypeError(f"{what} must map names to tensors, not be a {type(given).__name__}.{hint}")
    for name, value in given.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{what} must be tensors, but {name!r} is a {type(value).__name__}.")
    return given


def did_you_mean(name: Any, known: Sequence[str]) -> str:
    """The end of an error about an unknown name."""
    close = difflib.get_close_matches(str(name), known, n=1)
    if close:
        return f"Did you mean {close[0]!r}?"
    return f"It has {', '.join(map(repr, known[:8])) or 'none'}{', ...' * (len(known) > 8)}."


def _slot(module_spec: ModuleSpec, group: slice, name: str, kind: str) -> int:
    index = module_spec.slots.get(name, -1)
    if group.start <= index < group.stop:
        return index
    hint = did_you_mean(name, module_spec.names[group])
    if name in module_spec.aliases:
        hint = f"It is tied to {module_spec.aliases[name]!r}: use that name."
    raise ValueError(
        f"replace() got {name!r}, which is not a {kind} of {module_spec.class_name}. {hint}"
    )


def _check_replacement(model: Model, tensors: list[Tensor]) -> None:
    """Each tensor has its declared shape, after a client axis that its whole group agrees on."""
    module_spec = model._module_spec
    changed = [i for i, old in enumerate(model._tensors) if tensors[i] is not old]
    for index in changed:
        name, shape, new = module_spec.names[index], module_spec.shapes[index], tensors[index]
        if shape not in (new.shape, new.shape[1:]) and new.shape != model._tensors[index].shape:
            raise ValueError(
                f"replace() got {name!r} with shape {tuple(new.shape)}, "
                f"but it has shape {tuple(model._tensors[index].shape)}."
            )

    def lead(index: int) -> torch.Size:
        return tensors[index].shape[: tensors[index].ndim - len(module_spec.shapes[index])]

    everything = range(len(tensors))
    clients = next((lead(i) for i in everything if lead(i)), None)
    if clients is not None:
        stacked_params = all(lead(i) for i in everything[module_spec.params])
        groups = [
            everything[module_spec.params],
            *[everything[module_spec.buffers]] * (not stacked_params),
        ]
        uneven = [group for group in groups if len(set(map(lead, group))) > 1]
        for index in changed + list(everything):
            if any(index in group for group in uneven) or lead(index) not in ((), clients):
                raise ValueError(
                    f"replace() leaves {module_spec.names[index]!r} with shape "
                    f"{tuple(tensors[index].shape)}, where one model's is "
                    f"{tuple(module_spec.shapes[index])}. A client axis must be on all of the "
                    "params, or all of the buffers, with one length."
                )
    devices = {t.device for t in tensors[: module_spec.buffers.stop]}
    if len(devices) > 1 and (moved := [i for i in changed if _moved(model, tensors, i)]):
        index = moved[0]
        raise ValueError(
            f"replace() got {module_spec.names[index]!r} on device {tensors[index].device}, but "
            f"the model is on {model._tensors[index].device}. Move the whole model with to()."
        )


def _moved(model: Model, tensors: list[Tensor], index: int) -> bool:
    return tensors[index].device != model._tensors[index].device


@dataclasses.dataclass(frozen=True)
class _Rest:
    """What a Model has besides its pytree leaves."""

    module_spec: ModuleSpec
    attributes: Sequence[Tensor] = dataclasses.field(compare=False, repr=False)


def _flatten(model: Model) -> tuple[list[Any], _Rest]:
    module_spec, tensors = model._module_spec, model._tensors
    leaves = list(tensors[: module_spec.buffers.stop])
    if all(isinstance(leaf, Tensor) for leaf in leaves) and (clients := model.batch_shape):
        # `vmap` and `tree_map` expect the client axis on every leaf, shared ones included.
        flags = stacked_flags(module_spec, tensors)
        if any(flags[module_spec.attributes]):
            name = module_spec.names[flags.index(True, module_spec.attributes.start)]
            raise ValueError(
                f"The stacked models differ in the plain tensor attribute {name!r}, which is not a "
                "pytree leaf. Make it one with register_buffer()."
            )
        leaves = [
            t if own else t.expand(*clients, *t.shape)
            for t, own in zip(leaves, flags, strict=False)
        ]
    return leaves, _Rest(module_spec, tensors[module_spec.attributes])


pytrees.register(
    Model,
    _flatten,
    lambda rest, leaves: Model(rest.module_spec, [*leaves, *rest.attributes]),
    lambda rest: rest.module_spec.names[: rest.module_spec.buffers.stop],
    by_attribute=False,
)
