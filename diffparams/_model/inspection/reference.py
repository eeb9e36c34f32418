"""One client's loss in plain torch, watched for what a faster path would get wrong."""

from __future__ import annotations

import contextlib
import dataclasses
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from diffparams._model import binding, trees
from diffparams._model.inspection.aliases import Aliases
from diffparams._model.module_copy import Call
from diffparams._model.module_spec import ModuleSpec
from diffparams._ops.backward import Pass
from diffparams._torch import engine, functorch, internals
from diffparams._utils import generators, objects, recording, scope
from diffparams._utils.numerics import epsilon, is_differentiable

_CHANGES_TENSOR = ("backward", "register_hook", "register_post_accumulate_grad_hook", "__set__")


@dataclasses.dataclass
class Run:
    """What one run has shown.

    Attributes:
        start: The number of its first autograd node.
        filled: The buffers that were None, by name.
        transcript: Its ops, with the Python numbers among their arguments.
        names: All that the user's code in it may name.
        epsilon: The coarsest rounding of any op.
        is_random: Whether it drew from torch's generator.
        setback: Why the clients must not run together, if they must not.
    """

    value: Tensor
    grads: Sequence[Tensor | None]
    start: int
    buffers: list[Tensor]
    filled: dict[str, Tensor]
    transcript: list[Any]
    names: set[str]
    epsilon: float
    is_random: bool
    fallback_reason: scope.FallbackReason | None


class _Watch(Aliases):
    def __init__(self, marks: generators.Marks, spared: Sequence[Tensor]) -> None:
        super().__init__()
        self.transcript: list[Any] = []
        self.epsilon = 0.0
        self._marks, self._spared = marks, spared

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if self._spared and name in _CHANGES_TENSOR:
            raise RuntimeError("This run is on the user's own parameters.")
        if (generator := (kwargs or {}).get("generator")) is not None:
            self._marks.add(generator)
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, Tensor):
            self.transcript.append((name, *(x for x in args if isinstance(x, int | float))))
            if is_differentiable(result):
                self.epsilon = max(self.epsilon, epsilon(result))
        return result


def generators_in(values: Sequence[Any], module_specs: Sequence[ModuleSpec]) -> Iterator[Any]:
    """The random generators that these values, and the code of these modules, can reach."""
    roots = [*values, *(part.others for module_spec in module_specs for part in module_spec.parts)]
    for base in {base for one in module_specs for cls in one.classes for base in cls.__mro__}:
        if not objects.is_library(base.__module__):
            roots += vars(base).values()
    for value in objects.reachable(roots):
        owner = value.__self__ if isinstance(value, types.MethodType) else value
        if isinstance(owner, generators.KINDS):
            yield owner


def run(
    loss: Callable[..., Any],
    module_spec: ModuleSpec,
    tensors: list[Tensor],
    inputs: tuple[Any, ...],
    *,
    backward: bool = False,
    times: int = 1,
    own: bool = False,
) -> Run:
    """Of `loss(net, *inputs)`, so many `times` on one copy. Every generator is left as it was.

    With `own`, the parameters are the user's. The caller has stepped `functorch.aside`.
    """
    defaults = generators.default_generators(tensors[0].device)
    marks = generators.Marks([*defaults, *generators_in([loss, *inputs[1:]], [module_spec])])
    params, log = tensors[module_spec.params], recording.Recording()
    watch, filled = _Watch(marks, params if own else ()), dict[str, Tensor]()

    def watched(net: nn.Module) -> Tensor:
        fn, batch, *args = trees.isolated((loss, *inputs))
        empty = [
            (f"{path}.{name}".lstrip("."), module, name)
            for path, module in net.named_modules()
            for name in internals.empty_buffers(module)
        ]
        for _ in range(times):
            own_batch = trees.map_tensors(torch.clone, batch)
            with watch, log.on():
                out = fn(net, own_batch, *args)
        watch.read([out, *net.buffers()])
        now = ((path, getattr(module, name, None)) for path, module, name in empty)
        filled.update((path, buffer) for path, buffer in now if isinstance(buffer, Tensor))
        return out[0] if isinstance(out, tuple) else out

    try:
        with _plain_autograd(), Pass(params, lambda: trees.split(inputs)[0]) as step:
            if not own:
                binding.as_parameters(module_spec, params)
            outcome = binding.run(module_spec, tensors, lambda _: Call(watched), passes=1)
            value, buffers = outcome.output, outcome.buffers
            with engine.without_autocast():
                grads = step.gradients(value, params, retain_graph=True) if backward else ()
    finally:
        moved = marks.rewind(log)
    reason = None
    if generators.is_seeded(log):
        reason = "it sets the state of torch's generator, which vmap does once for all clients."
    elif not all(any(generator is default for default in defaults) for generator in moved):
        reason = "it draws from a generator that is not torch's default one."
    fallback_reason = watch.fallback_reason or (
        scope.FallbackReason(RuntimeError(reason), loss) if reason else None
    )
    facts = watch.transcript, log.names(), watch.epsilon, bool(moved or reason), fallback_reason
    return Run(value, grads, step.start, buffers, filled, *facts)


@contextlib.contextmanager
def _plain_autograd() -> Iterator[None]:
    """What it saves must not count in a checkpointed block, nor what it marks for any `Taps`."""
    hidden = engine.without_checkpointing() if engine.checkpointing() else contextlib.nullcontext()
    here, token = torch.autograd.set_multithreading_enabled(False), scope.probes.set(())
    try:
        with hidden, here, torch.enable_grad(), scope.Scope(differentiable=True):
            yield
    finally:
        scope.probes.reset(token)


def sample(tensor: Tensor) -> Tensor:
    """The first client's value, as a leaf."""
    plain = functorch.first_sample(tensor)
    return plain.requires_grad_() if functorch.needs_grad(tensor) else plain
