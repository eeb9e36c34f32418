"""A module's tensors as a value."""

from __future__ import annotations

import difflib
import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from diffparams._model import binding, member_axes, sharing
from diffparams._model.batches import shared
from diffparams._model.module_copy import UserCall
from diffparams._model.module_spec import ModuleSpec, Pin
from diffparams._model.take_apart import take_apart
from diffparams._ops.factored import Change
from diffparams._ops.low_rank import LowRank
from diffparams._torch import engine, functorch
from diffparams._torch.dynamo import opaque
from diffparams._utils import call_context, pytrees
from diffparams._utils.cells.shown import Shown
from diffparams._utils.numerics import converted
from diffparams._utils.tracebacks import hide_our_frames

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


class Model(Shown):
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

    # `edits`, `indexing` and `members` build on this class, so its methods import them late.

    __slots__ = ("_birthplace", "_module_spec", "_weights")

    def __init__(
        self,
        module_spec: ModuleSpec,
        tensors: Sequence[Tensor],
        changes: Mapping[int, Change] | None = None,
    ) -> None:
        self._module_spec = module_spec
        self._weights = (tensors, changes or {})
        self._birthplace = _place() if changes else None

    @property
    def _tensors(self) -> Sequence[Tensor]:
        """All tensors in the order of the spec's names, with any changes added to their bases."""
        bases, changes = self._weights
        if not changes:
            return bases
        check_pins(self)
        tensors = list(bases)
        # They may be kept, and a later call may need their graph.
        with torch.inference_mode(False), torch.enable_grad(), engine.without_checkpointing():
            for slot, change in changes.items():
                tensors[slot] = change.dense(bases[slot], self._module_spec.shapes[slot])
        if _place() == self._birthplace:
            self._weights = (tensors, {})
        return tensors

    def _named(self, group: slice) -> dict[str, Tensor]:
        """Return a group of tensors for the user. Our own code reads them by `tensors_of`."""
        spec = self._module_spec
        tensors, changes = self._weights
        if any(group.start <= slot < group.stop for slot in changes):
            tensors = self._tensors
        return dict(zip(spec.names[group], tensors[group], strict=True))

    @property
    def params(self) -> dict[str, Tensor]:
        """The trainable parameters, in `named_parameters()` order; tied ones appear once.

        In a stack each has the member axis, as an expanded view if the members share it. Reading
        them forms the weights that `add` has kept as factors. Later calls use these very tensors,
        so a result can be differentiated by them.
        """
        spec = self._module_spec
        params = self._named(spec.params)
        if not self.batch_shape:
            return params
        if not all(stacked_flags(spec, list(params.values()))):
            with torch.inference_mode(False), torch.enable_grad():
                expanded = _expanded(list(params.values()), spec, self.batch_shape)
            # What a transform or a trace has made must not outlive it.
            if call_context.is_eager():
                self._weights = with_tensors(self, params=expanded)._weights
            params = dict(zip(params, expanded, strict=True))
        member_axes.mark(params.values())
        return params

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
        tensors, changes = self._weights
        for tensor, shape in zip(tensors, self._module_spec.shapes, strict=False):
            if tensor.ndim > len(shape):
                return tuple(client_axes(tensor, shape))
        for change in changes.values():
            if change.batch_shape:
                return change.batch_shape
        return ()

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        batch_shape = self.batch_shape
        if not batch_shape:
            raise TypeError("This is one Model and not a stack, so it has no members.")
        return batch_shape[0]

    def __getitem__(self, ids: int | slice | Sequence[int] | Tensor) -> Model:
        from diffparams._model.batches import indexing

        picked: Model = indexing.pick(self, indexing.check_index(ids, len(self)))
        return picked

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
        try:
            if self.batch_shape:
                from diffparams._model import members

                return members.run_each(self, fn, args, kwargs, keep_buffers=keep_buffers)
            return self._run_single(fn, args, kwargs)
        except Exception as error:
            hide_our_frames(error)
            raise

    def _run_single(
        self, fn: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[T, Model]:
        args, kwargs = shared.unmarked((args, kwargs))
        call = UserCall(functools.partial(fn, **kwargs), args)
        passes = binding.passes_of_caller()
        bases, changes = self._weights
        outcome = binding.run(
            self._module_spec, bases, lambda _: call, passes=passes, changes=changes
        )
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
        from diffparams._model import edits

        return edits.replaced(self, params or {}, buffers or {}, training)

    def add(self, changes: Mapping[str, Tensor | LowRank]) -> Model:
        """Return a Model with `changes` added to the parameters of those names, keeping the graph.

        A change with a further axis 0 makes the result a stack, whose members share the other
        parameters. A `LowRank` stays apart from its weight: linear maps, convolutions and lookups
        multiply by the weight and by the factors, and any other op gets the sum.

        Args:
            changes: For trainable or frozen parameters, a tensor of the same shape or a `LowRank`.
                A weight with more than two axes counts as a matrix with a row for each entry of its
                first. All members share one copy of a weight that requires grad. Any other is not
                copied, and the result raises if it is used after a write to that.

        Example:
            >>> model = dp.functional(nn.Linear(4, 3))
            >>> noise = dp.LowRank(torch.randn(100, 3, 1), torch.randn(100, 1, 4))
            >>> population = model.add({"weight": noise})
            >>> population(dp.shared(torch.randn(8, 4))).shape
            torch.Size([100, 8, 3])
        """
        from diffparams._model import edits

        return edits.added(self, changes)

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
        params = _expanded(params_of(self), self._module_spec, members)
        pairs = zip(params, param_sizes(self._module_spec), strict=True)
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
        from diffparams._model import edits

        return edits.unflattened(self, vectors)

    def to(self, *args: Any, **kwargs: Any) -> Model:
        """Return a Model that is moved or cast as by `nn.Module.to`, and keeps the graph."""

        def convert(tensor: Tensor) -> Tensor:
            return converted(tensor, *args, **kwargs)

        check_pins(self)
        bases, changes = self._weights
        new_changes = pytrees.map_nodes(convert, dict(changes), Tensor)
        return Model(self._module_spec, [convert(tensor) for tensor in bases], new_changes)

    def state_dict(self) -> dict[str, Any]:
        """Return detached tensors under exactly the module's keys, for its `load_state_dict`."""
        check_pins(self)
        # A member of a stack is a view, and `torch.save` would write all members' weights.
        copies = self._module_spec.build([sharing.compact(tensor) for tensor in self._tensors])
        return copies[0].state_dict()

    def __repr__(self) -> str:
        spec = self._module_spec
        tensors = bases_of(self)
        counts = ", ".join(
            f"{len(tensors[getattr(spec, group)])} {group}"
            for group in ("params", "frozen", "buffers")
        )
        # `tree_map` may have put anything in the tensors' places.
        if all(isinstance(tensor, Tensor) for tensor in tensors):
            counts += f", batch_shape={self.batch_shape}"
        return f"Model({self._module_spec.class_name}, {counts})"


def _call_module(net: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return net(*args, **kwargs)


def _place() -> tuple[int, bool]:
    """Return the innermost transform and whether a trace is on. Their tensors end with them."""
    return functorch.innermost_level(), call_context.is_tracing()


def _expanded(params: Sequence[Tensor], spec: ModuleSpec, members: tuple[int, ...]) -> list[Tensor]:
    """Return the trainable parameters, each with the axes `members`."""
    expanded = []
    for param, shape in zip(params, spec.shapes, strict=False):
        if param.ndim < len(members) + len(shape):
            param = param.expand(*members, *shape)
        expanded.append(param)
    return expanded


def param_sizes(spec: ModuleSpec) -> list[int]:
    """Return how many entries each trainable parameter has, and refuse a model without any."""
    if not spec.param_names:
        raise ValueError(f"This {spec.class_name} has no trainable parameter.")
    return [shape.numel() for shape in spec.shapes[spec.params]]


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
    """Return the model's spec and `tensors_of` it."""
    return model._module_spec, model._tensors


def spec_of(model: Model) -> ModuleSpec:
    """Return all of the model's module but its tensors."""
    return model._module_spec


def tensors_of(model: Model) -> Sequence[Tensor]:
    """Return the model's tensors in the order of its spec's names, and form any factored ones."""
    return model._tensors


def params_of(model: Model) -> Sequence[Tensor]:
    """Return the trainable parameters among `tensors_of` the model, without their names."""
    return model._tensors[model._module_spec.params]


def unformed(model: Model) -> tuple[Sequence[Tensor], Mapping[int, Change]]:
    """Return the model's tensors, and by their slots the changes that are yet to be added."""
    return model._weights


def bases_of(model: Model) -> Sequence[Tensor]:
    """Return the model's tensors without its changes, for a look at their dtypes or devices."""
    return model._weights[0]


def with_changes(model: Model, changes: Mapping[int, Change]) -> Model:
    """Return the model with other changes to the same bases, without checks."""
    return Model(model._module_spec, model._weights[0], changes)


def with_tensors(
    model: Model, *, params: Sequence[Tensor] | None = None, buffers: Sequence[Tensor] | None = None
) -> Model:
    """Return the model with all its trainable parameters or buffers replaced, without checks."""
    spec = model._module_spec
    bases, changes = model._weights
    tensors = list(bases)
    if params is not None:
        tensors[spec.params] = params
        if changes:
            changes = {slot: change for slot, change in changes.items() if slot >= spec.params.stop}
    if buffers is not None:
        tensors[spec.buffers] = buffers
    return Model(spec, tensors, changes)


def cut_off(model: Model, slots: Collection[int]) -> Model:
    """Return the model with no graph in its factored weights at `slots`.

    An op on a whole weight does that under `no_grad`. One on the factors alone would leave the base
    its graph, and a later gradient would hold a part of the weight's.
    """

    def cut(tensor: Tensor) -> Tensor:
        return functorch.without_graph(tensor) if functorch.needs_grad(tensor) else tensor

    bases, changes = model._weights
    tensors = list(bases)
    new_changes = dict(changes)
    for slot in changes.keys() & slots:
        tensors[slot] = cut(bases[slot])
        new_changes[slot] = pytrees.map_nodes(cut, changes[slot], Tensor)
    return Model(model._module_spec, tensors, new_changes)


def pin_frozen(model: Model) -> Model:
    """Return the model as a snapshot, which raises if used after a frozen weight has changed.

    Frozen weights may be large, so a snapshot shares them with the module and does not copy them.
    """
    spec = model._module_spec
    return pinned(model, range(spec.frozen.start, spec.frozen.stop))


def pinned(model: Model, slots: Collection[int]) -> Model:
    """Return a Model that raises if it is used after a write to one of the tensors at `slots`."""
    if not slots or not call_context.is_eager():
        return model
    spec = model._module_spec
    tensors, changes = model._weights
    pins = [pin for pin in spec.pins if pin.position not in slots]
    for slot in slots:
        tensor = tensors[slot]
        if not tensor.is_inference():
            pins.append(_pin(spec, slot, tensor))
    return Model(spec.with_pins(pins), tensors, changes)


def _pin(spec: ModuleSpec, slot: int, tensor: Tensor) -> Pin:
    checksum = None
    if spec.trainable_count <= slot < len(spec.sources):
        source = spec.sources[slot]()
        if source is not None and sharing.are_aliases(source, tensor):
            checksum = sharing.checksum(source)
    version = engine.version(tensor)
    return Pin(position=slot, tensor=weakref.ref(tensor), version=version, checksum=checksum)


def check_pins(model: Model) -> None:
    """Raise if the model is `pinned`, and a weight that it shares has changed."""
    spec = model._module_spec
    tensors, changes = model._weights
    for pin in spec.pins:
        tensor = pin.tensor()
        if tensor is not tensors[pin.position] or engine.version(tensor) == pin.version:
            continue
        if pin.checksum is not None and sharing.has_checksum(tensor, pin.checksum):
            continue
        name = spec.names[pin.position]
        if pin.position in changes:
            raise RuntimeError(
                f"This Model adds a LowRank to the parameter {name!r}, which it shares and which "
                "has changed since. Call add() again for the new weight; to keep the old one, add "
                "to detach(model), or to a copy.deepcopy of the module if the weight is frozen."
            )
        raise RuntimeError(
            f"This Model shares the frozen parameter {name!r} with its module, which has changed "
            "it since. To keep a frozen weight that will change, take the snapshot of "
            "copy.deepcopy(module)."
        )


def stacked_flags(spec: ModuleSpec, tensors: Sequence[Tensor]) -> list[bool]:
    """Return for each tensor of a Model whether it has a client axis."""
    return [tensor.ndim > len(shape) for tensor, shape in zip(tensors, spec.shapes, strict=False)]


def client_axes(tensor: Tensor, shape: torch.Size) -> torch.Size:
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
