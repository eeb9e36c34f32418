"""Record a function and its backward pass as one functional graph of ATen ops."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from diffparams._compile import gates, reads, strides
from diffparams._compile.nodes import views_to_reshapes
from diffparams._model import trees
from diffparams._model.gradient import uncached_autocast
from diffparams._model.inspection.aliases import Aliases
from diffparams._model.inspection.reference import generators_in
from diffparams._model.trees import Constant, Opened, TreeSpec
from diffparams._ops import Rewrites
from diffparams._torch import engine, faking, graphs, internals
from diffparams._utils import generators, objects, recording, scope


class CapturedGradient(Exception):
    """The function's result depends on a tensor that requires grad and is not an argument."""


class Trace(NamedTuple):
    """The graph maps `(*inputs, *constants, *cotangents)` to `(*outputs, *gradients)`.

    There is one cotangent per index in `differentiable`, and one gradient per index in `reached`.
    """

    graph: fx.GraphModule
    constants: list[Tensor]
    """The real tensors that the function used without getting them as arguments."""
    tree_spec: TreeSpec
    sources: list[int]
    """For each tensor of the result, its index in `(*inputs, *outputs)`."""
    outputs: list[Tensor]
    """Stand-ins for the graph's outputs."""
    differentiable: list[int]
    inputs_with_gradient: list[int]
    transcript: list[str]
    """The forward pass's ops with their Python arguments, to compare with a `rehearse`."""
    reads_layout: bool
    """Whether it holds only for inputs that lie in memory as the stand-ins do."""


def trace(
    fn: Callable[..., Any], tensors: Sequence[Tensor], tree_spec: TreeSpec, log: reads.Reads
) -> Trace:
    """Trace `fn(*skeleton.fill(tensors))`, without running a kernel.

    Any exception means that the function cannot be compiled, or has a bug.
    """
    if any(tensor.layout != torch.strided for tensor in tensors):
        raise RuntimeError("it takes a sparse tensor.")
    _check_plain(tensors)
    graphed = torch.is_grad_enabled()
    found: dict[str, Any] = {}

    def joint(*inputs: Tensor) -> list[Tensor]:
        with log.recording.on():
            result, found["transcript"], aliases = _run(fn, inputs, tree_spec)
        returned, found["tree_spec"] = trees.split(result)
        aliases.read(returned)
        if aliases.fallback_reason:
            raise scope.Unsafe(aliases.fallback_reason)
        found["reads_layout"] = aliases.reads_layout
        _check_pure(inputs, returned, found["tree_spec"])
        unique = {id(t): t for t in (*inputs, *returned)}
        places = {key: index for index, key in enumerate(unique)}
        outputs = list(unique.values())[len(inputs) :]
        found["sources"] = [places[id(tensor)] for tensor in returned]
        found["differentiable"] = [i for i, t in enumerate(outputs) if graphed and t.requires_grad]
        gradients = _backward([outputs[i] for i in found["differentiable"]], inputs, found, log)
        found["outputs"] = outputs
        return [*outputs, *gradients]

    values = [leaf.value for leaf in tree_spec.leaves if isinstance(leaf, Constant)]
    module_specs = [leaf.module_spec for leaf in tree_spec.leaves if isinstance(leaf, Opened)]
    marks = generators.Marks([torch.default_generator, *generators_in([fn, *values], module_specs)])
    with _tracing():
        try:
            graph = faking.record_graph(joint, _stand_ins(tensors))
        finally:
            drawn = marks.rewind(log.recording)
    if generators.is_seeded(log.recording):
        raise RuntimeError("it sets the state of torch's generator, which a graph cannot do.")
    if any(isinstance(generator, ModuleType) for generator in drawn):
        raise RuntimeError("it draws from Python's or NumPy's generator; draw from torch's.")
    # The check of a new loss would run it, and use that generator's numbers up.
    if scope.current().unchecked and any(own is not torch.default_generator for own in drawn):
        raise RuntimeError("it draws from a generator of its own; draw from torch's default one.")
    markers = found.pop("markers")
    constants = _lift_inputs(graph, markers)
    _check_plain(constants)
    like = [*tensors, *constants, *(found["outputs"][i] for i in found["differentiable"])]
    return Trace(_functional(graph, like), constants, **found)


def rehearse(fn: Callable[..., Any], tensors: Sequence[Tensor], tree_spec: TreeSpec) -> list[str]:
    """Run the function once more, to see whether its side effects change what it does."""
    inputs = _stand_ins(tensors)
    with _tracing(), faking.fake_mode_of(inputs):
        return _run(fn, inputs, tree_spec)[1]


def _check_plain(tensors: Sequence[Tensor]) -> None:
    for tensor in filter(internals.has_own_ops, tensors):
        raise RuntimeError(f"it reads a {type(tensor).__name__}, a tensor with ops of its own.")


def _stand_ins(tensors: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(faking.stand_ins(tensors), tensors, strict=True)
    return [fake.requires_grad_(torch.is_grad_enabled() and t.requires_grad) for fake, t in pairs]


def _run(fn: Callable[..., Any], inputs: Sequence[Tensor], tree_spec: TreeSpec) -> tuple[Any, ...]:
    rewrites = Rewrites(int(torch.is_grad_enabled()))
    with _NoValueOps() as ops, _NoValueReads(), Aliases() as aliases, rewrites.applied():
        return fn(*tree_spec.fill(inputs)), ops.transcript, aliases


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    with (
        scope.Scope(differentiable=True, tracing=True),
        uncached_autocast(),
        torch.autograd.set_multithreading_enabled(False),
        # It would look for NaNs in the stand-ins.
        torch.autograd.set_detect_anomaly(False),
    ):
        yield


def _backward(
    outputs: list[Tensor], inputs: Sequence[Tensor], found: dict[str, Any], log: reads.Reads
) -> list[Any]:
    if not all(map(faking.is_fake, graphs.leaves(outputs))):
        raise CapturedGradient
    # The cotangents' shapes are known only now. `_lift_inputs` turns these nodes into inputs.
    cotangents = [torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in outputs]
    found["markers"] = [faking.node_of(cotangent) for cotangent in cotangents]
    wanted = [index for index, tensor in enumerate(inputs) if outputs and tensor.requires_grad]
    gradients: Sequence[Any] = ()
    if wanted:
        with engine.without_autocast(), _NoValueOps(), _NoValueReads(), log.recording.on():
            gated = gates.trace_backward(outputs, [inputs[index] for index in wanted], cotangents)
        gradients = gated.grads
        if gated.may_pass_none and "set_materialize_grads" in log.recording.names():
            raise RuntimeError("a Function with set_materialize_grads(False) may get None.")
    found["inputs_with_gradient"] = [
        i for i, grad in zip(wanted, gradients, strict=True) if grad is not None
    ]
    return [grad for grad in gradients if grad is not None]


def _check_pure(inputs: Sequence[Tensor], returned: list[Tensor], result: TreeSpec) -> None:
    if any(engine.version(tensor) for tensor in inputs):
        raise RuntimeError(_WRITES)
    for leaf in result.leaves:
        if isinstance(leaf, Opened) and not leaf.is_model:
            raise RuntimeError("it returns a module; return a Model.")
        if isinstance(leaf, Constant) and not objects.is_atom(leaf.value):
            raise RuntimeError(f"it returns a {type(leaf.value).__name__}, which is no pytree.")
    if any(tensor.layout != torch.strided for tensor in returned):
        raise RuntimeError("it returns a sparse tensor.")


_WRITES = "it writes in place to an argument or a captured tensor."


def _lift_inputs(module: fx.GraphModule, markers: list[fx.Node]) -> list[Tensor]:
    """Turn the graph's tensor constants, then the `markers`, into further inputs."""
    graph = module.graph
    anchor = next(node for node in graph.nodes if node.op != "placeholder")
    attributes = [node for node in graph.nodes if node.op == "get_attr"]
    constants: dict[int, tuple[Tensor, fx.Node]] = {}
    replacements = {}
    with graph.inserting_before(anchor):
        for node in attributes:
            value = getattr(module, node.target)
            if not isinstance(value, Tensor) or faking.is_fake(value):
                raise RuntimeError(f"it uses a {type(value).__name__} that a graph cannot hold.")
            if id(value) not in constants:
                constants[id(value)] = value, graph.placeholder(f"constant_{len(constants)}")
            replacements[node] = constants[id(value)][1]
        replacements |= {
            node: graph.placeholder(f"cotangent_{i}") for i, node in enumerate(markers)
        }
    for node, placeholder in replacements.items():
        node.replace_all_uses_with(placeholder)
        graph.erase_node(node)
    module.recompile()
    return [value for value, _ in constants.values()]


def _functional(module: fx.GraphModule, like: Sequence[Tensor]) -> fx.GraphModule:
    """The same graph without in-place ops."""
    with torch.no_grad(), engine.without_autocast():
        result = faking.record_graph(torch.func.functionalize(module), faking.stand_ins(like))
        if strides.replace_strided(result):
            result = faking.record_graph(views_to_reshapes(result), faking.stand_ins(like))
    if result.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        raise RuntimeError(_WRITES)
    return result


class _NoValueOps(faking.DispatchMode):
    """Refuses the ops whose result a trace would freeze at a captured tensor's present value."""

    def __init__(self) -> None:
        super().__init__()
        self.transcript: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with recording.paused():
            operands = [t for t in objects.nested([args, kwargs], set()) if isinstance(t, Tensor)]
            if faking.has_tag(func, torch.Tag.data_dependent_output):
                _refuse_read(operands)
            if func is not torch.ops.prim.device.default:
                self.transcript.append(f"{func} {_described(func, [*args, *kwargs.values()])}")
            if func is torch.ops.aten.lift_fresh.default or all(map(faking.is_fake, operands)):
                return func(*args, **kwargs)
            # Fake mode really runs some ops on captured tensors alone, and remembers the result.
            if faking.is_mutating(func) and not faking.is_fake(kwargs.get("out", operands[0])):
                raise RuntimeError(_WRITES)
            return faking.without_value(func(*args, **kwargs))


def _described(op: Any, value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_described(op, item) for item in value]
    if not isinstance(value, Tensor):
        return value
    if faking.is_fake(value):
        return value.shape
    # `torch.tensor(number)` makes a new real tensor each time; a captured one stays the same.
    return faking.digest(value) if op is torch.ops.aten.lift_fresh.default else id(value)


class _NoValueReads(TorchFunctionMode):
    """The same for what never reaches the dispatcher, and for changes to `.grad`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS:
            _refuse_read(args[:1])
        elif func in _FACTORIES and args and not isinstance(args[-1], Tensor):
            _refuse_read([t for t in objects.nested(args[-1], set()) if isinstance(t, Tensor)])
        elif func in _GRAD_ACCESS:
            raise RuntimeError("it uses backward() or .grad; keep those outside compiled code.")
        return func(*args, **(kwargs or {}))


_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.__dlpack__}
_FACTORIES = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_GRAD_ACCESS = {
    *(Tensor.backward, torch.autograd.backward),
    *(Tensor.grad.__get__, Tensor.grad.__set__, Tensor.data.__set__),  # type: ignore[union-attr, attr-defined]
}


def _refuse_read(tensors: Sequence[Tensor]) -> None:
    if not all(map(faking.is_literal, tensors)):
        raise RuntimeError("Python reads or branches on a tensor's value.")
