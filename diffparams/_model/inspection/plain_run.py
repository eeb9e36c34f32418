"""Run one client's loss in plain torch, and watch for what a faster path would get wrong."""

from __future__ import annotations

import contextlib
import dataclasses
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diffparams._model import binding, trees
from diffparams._model.inspection import sizes
from diffparams._model.inspection.aliases import Aliases
from diffparams._model.inspection.effects import Randomness, SideEffects
from diffparams._model.model import Model, spec_and_tensors
from diffparams._model.module_copy import UserCall
from diffparams._model.module_spec import ModuleSpec
from diffparams._ops.backward import GradientPass
from diffparams._ops.needs import Needs
from diffparams._ops.uses import GRAPH_ACCESS
from diffparams._ops.watch import Arguments, Keywords, TorchFunction, Watch
from diffparams._torch import engine, functorch, internals, mode_stack, samples
from diffparams._utils import call_context, numerics, objects, reachability, recording
from diffparams._utils.call_context import CallContext
from diffparams._utils.fallbacks import FallbackReason
from diffparams._utils.pytrees import PyTree

_COPIED_BYTES = 2**26
"""A model up to this size runs on copies of its parameters, to which any write then shows."""
_CHANGES_A_TENSOR = ("backward", "register_hook", "register_post_accumulate_grad_hook", "__set__")
_CUDNN_LAYERS = sizes.CONVOLUTIONS | sizes.TRANSPOSED_CONVOLUTIONS | sizes.RECURRENT_LAYERS
_MODULE_TABLES = frozenset(vars(nn.Module())) - {"training"}


class LossCall(NamedTuple):
    """A call `loss(net, batch, *args)` for one client. Its tensors may be those of a transform."""

    loss: Callable[..., Any]
    model: Model
    batch: PyTree
    args: tuple[PyTree, ...]


class PlainCall(NamedTuple):
    """A LossCall on ordinary tensors.

    Attributes:
        tensors: The model's tensors, in the order of `spec`.
        on_originals: Whether the parameters among them are those of the user's module.
    """

    loss: Callable[..., Any]
    spec: ModuleSpec
    tensors: list[Tensor]
    batch: PyTree
    args: tuple[PyTree, ...]
    on_originals: bool = False

    @classmethod
    def for_client(cls, call: LossCall, client: int) -> PlainCall:
        """Take one client's values out of `call`. The caller has stepped `functorch.aside`."""

        def as_leaf(tensor: Tensor) -> Tensor:
            leaf = samples.sample_at(tensor, client)
            return leaf.requires_grad_(functorch.needs_grad(tensor))

        def as_constant(tensor: Tensor) -> Tensor:
            return samples.sample_at(tensor, client)

        batch, args = trees.map_tensors(as_leaf, (call.batch, call.args), keep_factors=True)
        # Of weights that are kept as factors, only this client's are formed.
        model = trees.map_tensors(as_constant, call.model, keep_factors=True)
        spec, tensors = spec_and_tensors(model)
        loss = users_loss(call.loss)
        return cls(loss=loss, spec=spec, tensors=list(tensors), batch=batch, args=args)

    def side_effects(self) -> SideEffects:
        """Save what a run of this call may change."""
        return SideEffects([self.loss, self.args, self.spec], [self.tensors[0].device])


def users_loss(loss: Callable[..., Any]) -> Callable[..., Any]:
    """Return the loss that the user gave, if `loss` is the method of a probe that wraps it."""
    if type(loss) is types.MethodType and type(loss.__self__).__module__.startswith("diffparams."):
        return getattr(loss.__self__, "untapped", loss)
    return loss


@dataclasses.dataclass
class Observations:
    """What the forward pass of a plain run has shown.

    Attributes:
        transcript: Its ops, with the Python numbers among their arguments.
        epsilon: The coarsest rounding of any of them.
        reads_graph: Whether it looked at the autograd graph, or took a gradient.
        layout_hazard: A write whose effect depends on the memory layout, if there was one.
        filled_buffers: The buffers that were None and now are not, by name.
        changed_attributes: The attributes of the model that it has set or changed.
    """

    profile: sizes.Profile = dataclasses.field(default_factory=sizes.Profile)
    transcript: list[tuple[object, ...]] = dataclasses.field(default_factory=list)
    epsilon: float = 0.0
    reads_graph: bool = False
    layout_hazard: FallbackReason | None = None
    filled_buffers: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    changed_attributes: list[str] = dataclasses.field(default_factory=list)


class PlainRun(NamedTuple):
    """The results of one run in plain torch.

    Attributes:
        value: What the loss returned, without any `aux`. It has its graph.
        outputs: All the tensors that it returned.
        grads: The gradient by each trainable parameter, if the run had a backward pass.
        parameters: The tensors that stood for the parameters.
        first_node: The number of its first autograd node.
        names: All that the user's code in it may name.
        changed_outside: Whether it wrote to anything but the copy of the model. That was undone.
    """

    value: Any
    outputs: list[Tensor]
    grads: list[Tensor | None]
    parameters: list[Tensor]
    buffers: list[Tensor]
    first_node: int
    needs: Needs
    seen: Observations
    names: set[str]
    randomness: Randomness
    changed_outside: bool
    advances_an_iterator: bool


def run_plain(call: PlainCall, *, backward: bool = False) -> PlainRun:
    """Run `call` and undo its side effects. The caller has stepped `functorch.aside`."""
    effects = call.side_effects()
    try:
        return run_watched(call, effects, backward=backward)
    finally:
        effects.undo()


def run_watched(call: PlainCall, effects: SideEffects, *, backward: bool = False) -> PlainRun:
    """Run `call`, and leave it to the caller to undo the `effects`."""
    spec = call.spec
    tensors = call.tensors
    if not call.on_originals:
        tensors = _variables(spec, tensors)
    params = tensors[spec.params]
    forward = _WatchedForward(call, effects)

    def inputs() -> list[Tensor]:
        return trees.tensors_in((call.batch, call.args))

    grads: list[Tensor | None] = []
    gradient_pass = GradientPass(params, inputs, originals=spec.sources[spec.params])
    with _plain_autograd(), effects.watching(), gradient_pass:
        outcome = binding.run(spec, tensors, lambda needs: UserCall(forward), passes=1)
        forward.seen.reads_graph |= gradient_pass.has_hooks
        value = outcome.output
        if isinstance(value, tuple):
            value = value[0]
        if backward:
            with engine.without_autocast():
                grads = gradient_pass.gradients(value, params, retain_graph=True)
    return PlainRun(
        value=value,
        outputs=trees.tensors_in(outcome.output),
        grads=grads,
        parameters=tensors[: spec.frozen.stop],
        buffers=outcome.buffers,
        first_node=gradient_pass.first_node,
        needs=outcome.needs,
        seen=forward.seen,
        names=effects.recording.names(),
        randomness=effects.randomness(),
        changed_outside=effects.changed_anything(),
        advances_an_iterator=effects.advances_an_iterator(),
    )


def _variables(spec: ModuleSpec, values: list[Tensor]) -> list[Tensor]:
    """Return the model's tensors, with a new leaf for each parameter."""
    tensors = list(values)
    parameters = values[: spec.frozen.stop]
    is_small = sum(tensor.numel() * tensor.itemsize for tensor in parameters) <= _COPIED_BYTES
    for index, parameter in enumerate(parameters):
        leaf = parameter.detach()
        if is_small and type(leaf) is Tensor:
            leaf = leaf.clone()
        tensors[index] = leaf.requires_grad_(index < spec.trainable_count)
    binding.as_parameters(spec, tensors[: spec.frozen.stop])

    # A buffer that the module computed from its parameters keeps its graph, so that this shows.
    for index in range(spec.frozen.stop, len(spec.sources)):
        source = spec.sources[index]()
        if source is None or source.grad_fn is None:
            continue
        if functorch.storage_id(source) == functorch.storage_id(values[index]):
            tensors[index] = source
    return tensors


@contextlib.contextmanager
def _plain_autograd() -> Iterator[None]:
    """Turn autograd on, out of sight of an enclosing checkpoint and of any `Taps`."""
    with contextlib.ExitStack() as stack:
        stack.callback(call_context.probes.reset, call_context.probes.set(()))
        stack.enter_context(engine.without_checkpointing())
        # A checkpointed block of the model needs hooks, which the user's `torch.func.grad` bans.
        stack.enter_context(engine.allowing_checkpoints())
        stack.enter_context(torch.autograd.set_multithreading_enabled(mode=False))
        # In inference mode nothing is recorded, but a Function would try to save its inputs.
        stack.enter_context(torch.set_grad_enabled(not torch.is_inference_mode_enabled()))
        stack.enter_context(CallContext(differentiable=True))
        yield


class _WatchedForward:
    """The forward pass as a function of the copy of the module, which fills in `seen`."""

    def __init__(self, call: PlainCall, effects: SideEffects) -> None:
        self._call = call
        self._effects = effects
        self.seen = Observations()

    def __call__(self, net: nn.Module) -> object:
        call = self._call
        loss, args = trees.isolated((call.loss, call.args))
        batch = trees.map_tensors(torch.clone, call.batch)
        # A restart begins the observations anew.
        self.seen = Observations()
        self._counter = _size_counter(call.spec, net)
        empty_buffers = _empty_buffers(net)
        attributes = _attribute_states(net)

        watch = Watch(before=self._before_op, after=self._after_op, inside_attention=True)
        with Aliases() as aliases, watch:
            output = loss(net, batch, *args)

        aliases.read([output, *net.buffers()])
        self.seen.layout_hazard = aliases.fallback_reason
        self.seen.profile = self._counter.profile()
        for name, buffer in net.named_buffers(remove_duplicate=False):
            if name in empty_buffers:
                self.seen.filled_buffers[name] = buffer
        for name, state in _attribute_states(net).items():
            if state != attributes.get(name):
                self.seen.changed_attributes.append(name)
        return output

    def _before_op(self, func: TorchFunction, args: Arguments, kwargs: Keywords) -> None:
        if self._call.on_originals and getattr(func, "__name__", "") in _CHANGES_A_TENSOR:
            raise RuntimeError("This run is on the parameters of the user's module.")
        if kwargs.get("generator") is not None:
            self._effects.include_generator(kwargs["generator"])
        if func in GRAPH_ACCESS:
            self.seen.reads_graph = True

    def _after_op(
        self, func: TorchFunction, args: Arguments, kwargs: Keywords, result: object
    ) -> None:
        # Each look at a shape would otherwise pass through every mode, and be recorded.
        with recording.paused(), mode_stack.unseen():
            self._counter.count(func, args, kwargs, result)
            self._note_op(func, args, result)

    def _note_op(self, func: TorchFunction, args: Arguments, result: object) -> None:
        output = result
        if func in sizes.RECURRENT_LAYERS and isinstance(result, tuple):
            output = result[0]
        if not isinstance(output, Tensor):
            return
        numbers = [arg for arg in args if isinstance(arg, int | float)]
        self.seen.transcript.append((getattr(func, "__name__", ""), *numbers))
        if numerics.is_differentiable(output):
            epsilon = numerics.epsilon(output, convolves=func in _CUDNN_LAYERS)
            self.seen.epsilon = max(self.seen.epsilon, epsilon)


def _size_counter(spec: ModuleSpec, net: nn.Module) -> sizes.SizeCounter:
    held = dict(net.named_parameters())
    weights = [held[name] for name in spec.names[: spec.frozen.stop]]
    return sizes.SizeCounter(weights, trainable=spec.params.stop)


def _empty_buffers(net: nn.Module) -> set[str]:
    names = set()
    for path, module in net.named_modules():
        for name in internals.empty_buffers(module):
            names.add(f"{path}.{name}".lstrip("."))
    return names


def _attribute_states(net: nn.Module) -> dict[str, list[object]]:
    """Describe each attribute that is no parameter or buffer, so that a change of it shows."""
    states = {}
    for path, module in net.named_modules():
        for name, value in vars(module).items():
            if name not in _MODULE_TABLES:
                states[f"{path}.{name}".lstrip(".")] = _state_of(value)
    return states


def _state_of(value: object) -> list[object]:
    state: list[object] = []
    for part in reachability.reachable([[value]]):
        items: Iterable[object] = ()
        if isinstance(part, objects.CONTAINERS):
            items = objects.items_of(part)
        elif isinstance(part, Tensor) and not part.is_inference():
            state.append(engine.version(part))
        elif objects.is_plain_instance(part) and not isinstance(part, nn.Module):
            items = objects.attributes_of(part).values()
        state += [repr(item) if objects.is_atom(item) else id(item) for item in items]
    return state
