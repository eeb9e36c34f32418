"""A module's tensors as a value."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from diffparams._model import binding, sharing
from diffparams._model.module_copy import UserCall
from diffparams._model.module_spec import ModuleSpec, Pin
from diffparams._model.take_apart import take_apart
from diffparams._torch import engine
from diffparams._torch.dynamo import opaque
from diffparams._utils import call_context, pytrees, tables
from diffparams._utils.numerics import is_differentiable

T = TypeVar("T")

_HINTS = {
    "parameters": "Its parameters are model.params.values(). Give an optimiser the module's own.",
    "eval": "It never changes: write model = model.replace(training=False).",
    "train": "It never changes: write model = model.replace(training=True).",
    "load_state_dict": "It never changes: write model = model.replace(params=..., buffers=...).",
    "zero_grad": "The gradients go to the module that it came from; call zero_grad() on that.",
    **dict.fromkeys(("cuda", "cpu", "float", "double", "half"), "Write model = model.to(...)."),
}
"""What to write in place of the methods of a module that a newcomer tries first."""
_MOST_NAMES_SHOWN = 8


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
        """Return a group of tensors for the user. Our own code reads them by `tensors_of`."""
        return dict(zip(self._module_spec.names[group], self._tensors[group], strict=True))

    @property
    def params(self) -> dict[str, Tensor]:
        """The trainable parameters, in `named_parameters()` order; tied ones appear once."""
        return self._named(self._module_spec.params)

    @property
    def frozen(self) -> dict[str, Tensor]:
        """The parameters that did not require grad when the Model was made."""
        check_pins(self)
        return self._named(self._module_spec.frozen)

    @property
    def buffers(self) -> dict[str, Tensor]:
        """The buffers, such as BatchNorm's running statistics."""
        return self._named(self._module_spec.buffers)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """`()` for one model, `(clients,)` for a stack of them."""
        # A stack may share any of its tensors among its members, so each has to be asked.
        for tensor, shape in zip(self._tensors, self._module_spec.shapes, strict=False):
            if tensor.ndim > len(shape):
                return tuple(_client_axes(tensor, shape))
        return ()

    @opaque
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return the module's output on these tensors, and drop its buffer updates."""
        output, _ = self.run(lambda net: net(*args, **kwargs))
        return output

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
        check_pins(self)
        call = UserCall(functools.partial(fn, **kwargs), args)
        passes = binding.passes_of_caller()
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
        spec = self._module_spec
        tensors = list(self._tensors)
        for name, tensor in named_tensors(params or {}, "replace()'s parameters").items():
            tensors[_index_of(spec, name, slice(0, spec.frozen.stop), "parameter")] = tensor
        for name, tensor in named_tensors(buffers or {}, "replace()'s buffers").items():
            tensors[_index_of(spec, name, spec.buffers, "buffer")] = tensor
        _check_replacement(spec, self._tensors, tensors)
        if training is not None:
            spec = spec.with_training(training)
        return Model(spec, tensors)

    def __getattr__(self, name: str) -> NoReturn:
        """Say what to write instead. Only the attributes that a Model lacks come here."""
        message = f"A Model has no attribute {name!r}."
        if name in _HINTS:
            message += f" {_HINTS[name]}"
        elif not name.startswith("_"):
            root = self._module_spec.parts[0]
            if callable(getattr(root.cls, name, None)):
                message += _hint_to_run(f"net.{name}(...)")
            elif root.has_attribute(name):
                message += _hint_to_run(f"net.{name}")
        raise AttributeError(message)

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Return an iterator over the items of `params`, which leaves frozen parameters out."""
        return iter(self.params.items())

    def flat(self) -> Tensor:
        """Return the trainable weights as `[parameters]`, or a stack's as `[clients, parameters]`.

        It is a copy that keeps the graph, in the order of `ravel` and of `ClientGrads.flat`.
        """
        spec = self._module_spec
        if not spec.param_names:
            raise ValueError(f"This {spec.class_name} has no trainable parameter.")
        clients = self.batch_shape
        vectors = []
        for param, shape in zip(self.params.values(), spec.shapes, strict=False):
            stacked = param.expand((*clients, *shape))
            vectors.append(stacked.reshape(*clients, shape.numel()))
        return torch.cat(vectors, dim=-1)

    def to(self, *args: Any, **kwargs: Any) -> Model:
        """Return a Model that is moved or cast as by `nn.Module.to`, and keeps the graph."""

        def convert(tensor: Tensor) -> Tensor:
            if is_differentiable(tensor):
                return tensor.to(*args, **kwargs)
            # Integers keep their dtype, so ask an empty tensor which device is meant.
            moved = tensor.new_empty(0, dtype=torch.float32).to(*args, **kwargs)
            return tensor.to(moved.device)

        check_pins(self)
        return Model(self._module_spec, [convert(tensor) for tensor in self._tensors])

    def state_dict(self) -> dict[str, Any]:
        """Return detached tensors under exactly the module's keys, for its `load_state_dict`."""
        check_pins(self)
        # A member of a stack is a view, and `torch.save` would write all members' weights.
        copies = self._module_spec.build([sharing.compact(tensor) for tensor in self._tensors])
        return copies[0].state_dict()

    def __repr__(self) -> str:
        spec = self._module_spec
        counts = ", ".join(
            f"{len(self._tensors[getattr(spec, group)])} {group}"
            for group in ("params", "frozen", "buffers")
        )
        # `tree_map` may have put anything in the tensors' places.
        if all(isinstance(tensor, Tensor) for tensor in self._tensors):
            counts += f", batch_shape={self.batch_shape}"
        return f"Model({self._module_spec.class_name}, {counts})"

    _repr_html_ = tables.table

    def _sections(self) -> list[tables.Section]:
        spec = self._module_spec
        entries = []
        for name, tensor, shape in zip(spec.names, self._tensors, spec.shapes, strict=False):
            is_stacked = isinstance(tensor, Tensor) and tensor.ndim > len(shape)
            entries.append(tables.Entry(name, tensor, is_stacked))
        return [
            tables.Section("params", entries[spec.params]),
            tables.Section("frozen", entries[spec.frozen]),
            tables.Section("buffers", entries[spec.buffers]),
        ]


def _hint_to_run(expression: str) -> str:
    return f" To use the module's own, write model.run(lambda net: {expression})[0]."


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
        check_pins(module)
        return module
    if not isinstance(module, nn.Module):
        raise TypeError(f"model must be an nn.Module or a Model, not {type(module).__name__}.")
    spec, tensors = take_apart(module)
    return Model(spec, tensors[: spec.attributes.stop])


def spec_and_tensors(model: Model) -> tuple[ModuleSpec, Sequence[Tensor]]:
    """Return the model's spec and its tensors."""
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
    """Return the model with all its trainable parameters or buffers replaced, without checks."""
    tensors = list(model._tensors)
    if params is not None:
        tensors[model._module_spec.params] = params
    if buffers is not None:
        tensors[model._module_spec.buffers] = buffers
    return Model(model._module_spec, tensors)


def pin_frozen(model: Model) -> Model:
    """Return the model as a snapshot, which raises if used after a frozen weight has changed.

    Frozen weights may be large, so a snapshot shares them with the module and does not copy them.
    """
    spec, tensors = spec_and_tensors(model)
    if spec.frozen.start == spec.frozen.stop or not call_context.is_eager():
        return model
    pins = [
        Pin(position=position, tensor=weakref.ref(tensor), version=engine.version(tensor))
        for position, tensor in enumerate(tensors[spec.frozen], start=spec.frozen.start)
        if not tensor.is_inference()
    ]
    return Model(spec.with_pins(pins), tensors)


def check_pins(model: Model) -> None:
    """Raise if the model is a snapshot, and a frozen weight that it shares has changed."""
    spec, tensors = spec_and_tensors(model)
    for pin in spec.pins:
        tensor = pin.tensor()
        if tensor is None or tensor is not tensors[pin.position]:
            continue
        if engine.version(tensor) != pin.version:
            raise RuntimeError(
                f"This Model shares the frozen parameter {spec.names[pin.position]!r} with its "
                "module, which has changed it since. To keep a frozen weight that will change, "
                "take the snapshot of copy.deepcopy(module)."
            )


def stacked_flags(spec: ModuleSpec, tensors: Sequence[Tensor]) -> list[bool]:
    """Return for each tensor of a Model whether it has a client axis."""
    return [tensor.ndim > len(shape) for tensor, shape in zip(tensors, spec.shapes, strict=False)]


def _client_axes(tensor: Tensor, shape: torch.Size) -> torch.Size:
    """Return the sizes of the axes that `tensor` has before those of one model's `shape`."""
    return tensor.shape[: tensor.ndim - len(shape)]


def check_single(model: Model, verb: str) -> None:
    """Raise if `verb` was given a stack of models."""
    if model.batch_shape:
        raise ValueError(
            f"{verb} takes one model, but got a stack of {model.batch_shape[0]}. "
            "Use client_grads() or torch.func.vmap on it, or unstack() it."
        )


def named_tensors(given: object, what: str) -> Mapping[str, Tensor]:
    """Return `given` if it maps names to tensors. Otherwise raise an error that calls it `what`."""
    if not isinstance(given, Mapping):
        message = f"{what} must map names to tensors, not be a {type(given).__name__}."
        if hasattr(given, "grads"):
            message += " Pass its .grads."
        raise TypeError(message)
    for name, value in given.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{what} must be tensors, but {name!r} is a {type(value).__name__}.")
    return given


def did_you_mean(name: object, known: Sequence[str]) -> str:
    """Return the end of an error about a `name` that is not among the `known` ones."""
    similar = difflib.get_close_matches(str(name), known, n=1)
    if similar:
        return f"Did you mean {similar[0]!r}?"
    shown = [repr(known_name) for known_name in known[:_MOST_NAMES_SHOWN]]
    if len(known) > _MOST_NAMES_SHOWN:
        shown.append("...")
    return f"It has {', '.join(shown) or 'none'}."


def _index_of(spec: ModuleSpec, name: str, group: slice, kind: str) -> int:
    """Return the index of the tensor `name`, which must be a `kind` and so in `group`."""
    index = spec.slots.get(name)
    if index is not None and group.start <= index < group.stop:
        return index
    if name in spec.aliases:
        hint = f"It is tied to {spec.aliases[name]!r}: use that name."
    else:
        hint = did_you_mean(name, spec.names[group])
    raise ValueError(f"replace() got {name!r}, which is not a {kind} of {spec.class_name}. {hint}")


def _check_replacement(spec: ModuleSpec, old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
    """Raise unless the tensors `new` fit the model that has the tensors `old`."""
    changed = [index for index in range(len(old)) if new[index] is not old[index]]
    for index in changed:
        shape = new[index].shape
        if spec.shapes[index] not in (shape, shape[1:]) and shape != old[index].shape:
            raise ValueError(
                f"replace() got {spec.names[index]!r} with shape {tuple(shape)}, "
                f"but it has shape {tuple(old[index].shape)}."
            )
    _check_client_axes(spec, new, changed)

    devices = {tensor.device for tensor in new[: spec.buffers.stop]}
    for index in changed:
        if len(devices) > 1 and new[index].device != old[index].device:
            raise ValueError(
                f"replace() got {spec.names[index]!r} on device {new[index].device}, but the "
                f"model is on {old[index].device}. Move the whole model with to()."
            )


def _check_client_axes(spec: ModuleSpec, tensors: Sequence[Tensor], changed: list[int]) -> None:
    """Raise unless a client axis has one length, and is on all parameters or on all buffers."""
    axes = list(map(_client_axes, tensors, spec.shapes))
    clients = next((tensor_axes for tensor_axes in axes if tensor_axes), None)
    if clients is None:
        return

    indices = range(len(tensors))
    misfits = {index for index in indices if axes[index] not in ((), clients)}
    if len(set(axes[spec.params])) > 1:
        misfits.update(indices[spec.params])
    if not all(axes[spec.params]) and len(set(axes[spec.buffers])) > 1:
        misfits.update(indices[spec.buffers])

    # Blame a tensor that the user has just given, if there is one.
    for index in [*changed, *indices]:
        if index in misfits:
            raise ValueError(
                f"replace() leaves {spec.names[index]!r} with shape {tuple(tensors[index].shape)}, "
                f"where one model's is {tuple(spec.shapes[index])}. A client axis must be on all "
                "of the params, or all of the buffers, with one length."
            )


@dataclasses.dataclass(frozen=True)
class _PytreeContext:
    """What a Model has besides its pytree leaves."""

    module_spec: ModuleSpec
    attributes: Sequence[Tensor] = dataclasses.field(compare=False, repr=False)


def _flatten(model: Model) -> tuple[list[Tensor], _PytreeContext]:
    spec, tensors = spec_and_tensors(model)
    leaves = list(tensors[: spec.buffers.stop])
    # `tree_map` may have put anything in the tensors' places.
    if all(isinstance(leaf, Tensor) for leaf in leaves) and model.batch_shape:
        leaves = _leaves_of_stack(model)
    return leaves, _PytreeContext(module_spec=spec, attributes=tensors[spec.attributes])


def _leaves_of_stack(model: Model) -> list[Tensor]:
    """Expand the shared tensors, since `vmap` and `tree_map` expect the axis on every leaf."""
    spec, tensors = spec_and_tensors(model)
    clients = model.batch_shape
    leaves = []
    for index, is_stacked in enumerate(stacked_flags(spec, tensors)):
        tensor = tensors[index]
        if index < spec.buffers.stop:
            if not is_stacked:
                tensor = tensor.expand(*clients, *tensor.shape)
            leaves.append(tensor)
        elif is_stacked:
            raise ValueError(
                f"The stacked models differ in the plain tensor attribute {spec.names[index]!r}, "
                "which is not a pytree leaf. Make it one with register_buffer()."
            )
    return leaves


def _unflatten(context: _PytreeContext, leaves: Sequence[Tensor]) -> Model:
    return Model(context.module_spec, [*leaves, *context.attributes])


def _leaf_names(context: _PytreeContext) -> list[str]:
    spec = context.module_spec
    return spec.names[: spec.buffers.stop]


pytrees.register(Model, _flatten, _unflatten, _leaf_names, by_attribute=False)
