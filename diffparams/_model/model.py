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
from diffparams._model.batches import shared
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

    A *stack* is a Model of which some tensors have an axis 0 of members; all members share the
    others. It has a `len`, `models[i]` is one member, and `models[ids]` is a smaller stack.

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
        """The trainable parameters, in `named_parameters()` order; tied ones appear once.

        In a stack each has the member axis, as an expanded view if the members share it. Later
        calls use these very tensors, so a result can be differentiated by them.
        """
        spec = self._module_spec
        members = self.batch_shape
        if members and not all(stacked_flags(spec, self._tensors[spec.params])):
            with torch.enable_grad():
                expanded = with_tensors(self, params=_params_of_members(self))
            if not call_context.is_eager():
                # What a transform or a trace has made must not outlive it.
                return expanded._named(spec.params)
            self._tensors = expanded._tensors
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

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        batch_shape = self.batch_shape
        if not batch_shape:
            raise TypeError("This is one Model and not a stack, so it has no members.")
        return batch_shape[0]

    def __getitem__(self, ids: int | slice | Sequence[int] | Tensor) -> Model:
        # That module builds on this one, so it cannot be imported at the top.
        from diffparams._model import members

        return members.pick(self, ids)

    def __iter__(self) -> Iterator[Model]:
        from diffparams._model import members

        return members.each(self)

    @opaque
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return the module's output on these tensors, and drop its buffer updates.

        In a stack, member `i` gets entry `i` of every tensor among the arguments that is not inside
        `shared`, and the outputs are stacked. The members run together where that gives what a loop
        over them would, and each draws its own random numbers.

        Example:
            >>> models = dp.stack([nn.Linear(4, 3) for _ in range(5)])
            >>> models(torch.randn(5, 8, 4)).shape, models(dp.shared(torch.randn(8, 4))).shape
            (torch.Size([5, 8, 3]), torch.Size([5, 8, 3]))
        """
        output, _ = self._run(_call_module, args, kwargs, keep_buffers=False)
        return output

    @opaque
    def run(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> tuple[T, Model]:
        """Return `fn(net, *args, **kwargs)`, and a Model with the buffers that it left behind.

        `net` is a private instance of the module's class that holds this Model's tensors. A stack
        runs `fn` for each member, and treats the arguments and the outputs as its call does.

        Example:
            >>> model = dp.functional(nn.BatchNorm1d(1))
            >>> _, after = model.run(lambda net, x: net(x), torch.tensor([[1.0], [3.0]]))
            >>> model.buffers["running_mean"], after.buffers["running_mean"]
            (tensor([0.]), tensor([0.2000]))
        """
        return self._run(fn, args, kwargs, keep_buffers=True)

    def _run(
        self,
        fn: Callable[..., T],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        keep_buffers: bool,
    ) -> tuple[T, Model]:
        check_pins(self)
        if self.batch_shape:
            from diffparams._model import members

            return members.run_each(self, fn, args, kwargs, keep_buffers=keep_buffers)
        args, kwargs = shared.unmarked((args, kwargs))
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

        Names, shapes and devices are checked. `params` may also name frozen parameters. A tensor
        with a further axis 0 makes the result a stack, whose members share the tensors without one.

        Example:
            >>> models = dp.functional(nn.Linear(4, 3)).replace(params={"bias": torch.randn(5, 3)})
            >>> len(models), models[0].params["weight"].shape
            (5, torch.Size([3, 4]))
        """
        spec = self._module_spec
        tensors = list(self._tensors)
        params, buffers = shared.unmarked((params or {}, buffers or {}))
        for name, tensor in named_tensors(params, "replace()'s parameters").items():
            tensors[_index_of(spec, name, "parameter", "replace()")] = tensor
        for name, tensor in named_tensors(buffers, "replace()'s buffers").items():
            tensors[_index_of(spec, name, "buffer", "replace()")] = tensor
        _check_replacement(spec, self._tensors, tensors, "replace()")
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
        members = self.batch_shape
        pairs = zip(_params_of_members(self), _param_sizes(self._module_spec), strict=True)
        return torch.cat([param.reshape(*members, size) for param, size in pairs], dim=-1)

    def unflatten(self, vectors: Tensor) -> Model:
        """Return the Model whose trainable weights are `vectors`: the inverse of `flat`.

        Args:
            vectors: Shape `[parameters]` for one model, or `[members, parameters]` for a stack. The
                new parameters are views of it, and keep its graph.

        Example:
            >>> hypernet, net = nn.Linear(2, 15), nn.Linear(4, 3)
            >>> models = dp.functional(net).unflatten(hypernet(torch.randn(5, 2)))
            >>> models.params["weight"].shape
            torch.Size([5, 3, 4])
        """
        spec = self._module_spec
        sizes = _param_sizes(spec)
        _check_vectors(vectors, sum(sizes))
        members = vectors.shape[:-1]
        pieces = zip(vectors.split(sizes, dim=-1), spec.shapes, strict=False)
        params = [piece.reshape(members + shape) for piece, shape in pieces]
        dtypes = [param.dtype for param in params_of(self)]
        if len(set(dtypes)) > 1:
            # `flat` has promoted them to one dtype.
            params = [param.to(dtype) for param, dtype in zip(params, dtypes, strict=True)]

        model = with_tensors(self, params=params)
        _check_replacement(spec, self._tensors, model._tensors, "unflatten()")
        if model.batch_shape != members:
            raise ValueError(
                "unflatten() got one vector, but each member of this stack has its own buffers or "
                "frozen parameters. Choose whose to keep, as in models[0].unflatten(vector)."
            )
        return model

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


def _call_module(net: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return net(*args, **kwargs)


def _params_of_members(model: Model) -> list[Tensor]:
    """Return the trainable parameters, of which a stack's shared ones are expanded."""
    members = model.batch_shape
    params = []
    for param, shape in zip(params_of(model), model._module_spec.shapes, strict=False):
        if param.ndim < len(members) + len(shape):
            param = param.expand(*members, *shape)
        params.append(param)
    return params


def _param_sizes(spec: ModuleSpec) -> list[int]:
    """Return how many entries each trainable parameter has, and refuse a model without any."""
    if not spec.param_names:
        raise ValueError(f"This {spec.class_name} has no trainable parameter.")
    return [shape.numel() for shape in spec.shapes[spec.params]]


def _check_vectors(vectors: object, size: int) -> None:
    if not isinstance(vectors, Tensor):
        raise TypeError(f"unflatten() takes a tensor, not a {type(vectors).__name__}.")
    if vectors.ndim not in (1, 2) or vectors.shape[-1] != size:
        raise ValueError(
            f"unflatten() takes a tensor of shape ({size},) or (members, {size}), not "
            f"{tuple(vectors.shape)}."
        )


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
            "Use client_grads() on it, or pick one member with [i]."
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


def _index_of(spec: ModuleSpec, name: str, kind: str, method: str) -> int:
    """Return the index of the "parameter" or "buffer" `name`, which `method` was given."""
    group = spec.buffers if kind == "buffer" else slice(0, spec.frozen.stop)
    index = spec.slots.get(name)
    if index is not None and group.start <= index < group.stop:
        return index
    if name in spec.aliases:
        hint = f"It is tied to {spec.aliases[name]!r}: use that name."
    else:
        hint = did_you_mean(name, spec.names[group])
    raise ValueError(f"{method} got {name!r}, which is not a {kind} of {spec.class_name}. {hint}")


def _check_replacement(
    spec: ModuleSpec, old: Sequence[Tensor], new: Sequence[Tensor], method: str
) -> None:
    """Raise unless the tensors `new`, from `method`, fit the model that has the tensors `old`."""
    changed = [index for index in range(len(old)) if new[index] is not old[index]]
    for index in changed:
        shape = new[index].shape
        if spec.shapes[index] not in (shape, shape[1:]) and shape != old[index].shape:
            raise ValueError(
                f"{method} got {spec.names[index]!r} with shape {tuple(shape)}, "
                f"but it has shape {tuple(old[index].shape)}."
            )
    _check_one_length(spec, new, method)

    for index in changed:
        if new[index].device == old[index].device:
            continue
        if len({tensor.device for tensor in new[: spec.buffers.stop]}) > 1:
            raise ValueError(
                f"{method} got {spec.names[index]!r} on device {new[index].device}, but the "
                f"model is on {old[index].device}. Move the whole model with to()."
            )


def _check_one_length(spec: ModuleSpec, tensors: Sequence[Tensor], method: str) -> None:
    """Raise unless all tensors that have a client axis have as many clients."""
    names_by_axes: dict[torch.Size, str] = {}
    for name, tensor, shape in zip(spec.names, tensors, spec.shapes, strict=False):
        if tensor.ndim > len(shape):
            names_by_axes.setdefault(_client_axes(tensor, shape), name)
    if len(names_by_axes) > 1:
        (axes, name), (other_axes, other_name), *_ = names_by_axes.items()
        raise ValueError(
            f"{method} leaves {name!r} with {axes.numel()} members and {other_name!r} with "
            f"{other_axes.numel()}. The client axis must have one length."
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
