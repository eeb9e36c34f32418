"""Every private torch API that diffparams uses; `tests/core/test_private.py` pins each one.

The compiler stack is imported inside the functions that need it: it takes seconds to load.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._C import _autograd, _functorch
from torch._functorch import vmap
from torch._functorch.autograd_function import custom_function_call
from torch._functorch.eager_transforms import enable_inplace_requires_grad, grad_increment_nesting
from torch._functorch.pyfunctorch import retrieve_all_functorch_interpreters
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

WEIGHT_NORM = torch._weight_norm
MASK_FITS_NESTED_TENSOR = torch._nested_tensor_from_mask_left_aligned
IS_ALL_TRUE = torch._is_all_true
"""`all`, which under `vmap` also reduces over the clients, so that Python can read it."""
BatchNorm = _BatchNorm
DispatchMode = TorchDispatchMode
CUSTOM_FUNCTION_CALL = custom_function_call
"""What a function mode sees when a custom `autograd.Function` runs under a transform."""

# torch.func's stack of transforms

transforms_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
any_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled


class Transforms(NamedTuple):
    """How many levels of each kind enclose the running code."""

    vmap: int
    grad: int
    jvp: int


def transforms() -> Transforms:
    """Count the active transforms; dual tensors count as one `jvp`."""
    kinds = [level.key() for level in _functorch.get_interpreter_stack() or ()]
    kind = _functorch.TransformType
    jvp = kinds.count(kind.Jvp) or int(forward_mode_active())
    return Transforms(kinds.count(kind.Vmap), kinds.count(kind.Grad), jvp)


def innermost_level() -> int:
    """The number of the innermost transform, or 0 if there is none."""
    return _functorch.maybe_current_level() or 0


def forward_mode_active() -> bool:
    """Whether tensors may carry tangents."""
    return forward_ad._current_level >= 0


SET_GRAD_ENABLED = torch._C._set_grad_enabled
"""What a function mode sees when `torch.no_grad()` and its kin begin and end."""
set_forward_grad: Callable[[bool], None] = torch._C._set_fwd_grad_enabled
forward_grad = forward_ad._set_fwd_grad_enabled
"""A context in which tangents pass, or do not; restores the setting at its end."""


def batched_scalar(device: torch.device) -> Tensor:
    """A zero that every enclosing `vmap` maps over."""
    zero = torch.zeros((), device=device)
    level: Any
    for level in retrieve_all_functorch_interpreters():
        if level.key() == _functorch.TransformType.Vmap:
            with _outside_transforms():
                zeros = torch.zeros(level.batch_size(), device=device)
                mapped = _functorch._add_batch_dim(zeros, 0, level.level())
            zero = zero + mapped
    return zero


_outside_transforms = torch._C._DisableFuncTorch


def _layers(tensor: Tensor) -> Iterator[Tensor]:
    yield tensor
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
        yield tensor


def flat_vmap(fn: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
    """`torch.func.vmap(fn, randomness="different")(*inputs)`, without its pytrees and checks."""
    vmap.lazy_load_decompositions()
    size = inputs[0].shape[0]
    with vmap.vmap_increment_nesting(size, "different") as level:
        outputs = fn(*[_functorch._add_batch_dim(tensor, 0, level) for tensor in inputs])
        return [_functorch._remove_batch_dim(tensor, level, size, 0) for tensor in outputs]


def needs_grad(tensor: Tensor) -> bool:
    """Whether plain autograd, or any level of `torch.func.grad`, is recording for the tensor."""
    return any(layer.requires_grad for layer in _layers(tensor))


def on_plain(fn: Callable[..., Any], *tensors: Tensor) -> Any:
    """`fn` of the `unwrapped` tensors, out of sight of the transforms and of autograd."""
    with _outside_transforms(), torch.no_grad():
        return fn(*map(unwrapped, tensors))


def unwrapped(tensor: Tensor) -> Tensor:
    """The plain tensor inside every transform's wrapper, with all the mapped axes."""
    *_, plain = _layers(tensor)
    return plain


def beneath_transforms(fn: Callable[..., Tensor], x: Tensor, shared: Tensor, *args: Any) -> Tensor:
    """`fn(x, shared, *args)` on plain tensors, with no graph, under at most one `vmap`.

    If `x` is mapped, `fn` gets all of it, and keeps the mapped axis first.
    """
    mapped = next((t for t in _layers(x) if _functorch.is_batchedtensor(t)), None)
    x, shared = unwrapped(x), unwrapped(shared)
    with _outside_transforms(), torch.no_grad():
        if mapped is None:
            return fn(x, shared, *args)
        out = fn(x.movedim(_functorch.maybe_get_bdim(mapped), 0), shared, *args)
        return _functorch._add_batch_dim(out, 0, _functorch.maybe_get_level(mapped))


def is_abstract(tensor: Tensor) -> bool:
    """Whether Python cannot read the value, because it is mapped over or being traced."""
    return any(_functorch.is_batchedtensor(t) or is_fake(t) for t in _layers(tensor))


def is_batched(tensor: Tensor) -> bool:
    """Whether any enclosing `vmap` maps over the tensor."""
    return any(map(_functorch.is_batchedtensor, _layers(tensor)))


def unbatched(tensor: Tensor) -> Tensor:
    """The tensor below the innermost `vmap`s, with their axes."""
    return next(t for t in _layers(tensor) if not _functorch.is_batchedtensor(t))


def assert_all(condition: Tensor, message: str) -> None:
    """Raise unless `condition` holds everywhere, for every client; in a trace, when it is run."""
    plain = unwrapped(condition)
    with _outside_transforms():
        torch._assert_async(plain.all(), message)


def watch(tensor: Tensor) -> Tensor:
    """`requires_grad_()` on the innermost level of `torch.func.grad`."""
    if _functorch.maybe_get_level(tensor) != _functorch.maybe_current_level():
        raise RuntimeError("requires_grad_() would mutate a captured Tensor.")
    with enable_inplace_requires_grad(True):
        return tensor.requires_grad_()


def storage_id(tensor: Tensor) -> int:
    """A number that a tensor shares with its views and its wrappers under any transform."""
    plain = unwrapped(tensor)
    return plain.untyped_storage()._cdata if plain.layout == torch.strided else id(plain)


def has_own_ops(tensor: Tensor) -> bool:
    """Whether its class computes each op itself, as a quantised one does. It may have no memory."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def written_out(tensor: Tensor) -> Tensor:
    """The tensor with its values in memory: autograd's lazy zeros have none, and some views only
    note a change of sign."""
    lazy = tensor._is_zerotensor() or tensor.is_neg() or tensor.is_conj()
    return tensor.clone() if lazy else tensor


def version(tensor: Tensor) -> int:
    """How often the tensor has been written in place."""
    return tensor._version


class GradLevel(NamedTuple):
    """A level of `torch.func.grad`, on which `torch.autograd.grad` can be called directly.

    `torch.func.grad` itself hides which inputs were unused, always builds a second-order graph,
    and forbids activation checkpointing.
    """

    level: int

    def variable(self, tensor: Tensor) -> Tensor:
        with enable_inplace_requires_grad(True):
            return _functorch._wrap_for_grad(tensor, self.level).requires_grad_()

    def unwrap(self, tensor: Tensor) -> Tensor:
        return _functorch._unwrap_for_grad(tensor, self.level)


@contextlib.contextmanager
def grad_level() -> Iterator[GradLevel]:
    """Enter a new level; the levels below it record only if grad mode is on at entry."""
    with grad_increment_nesting() as level, torch.enable_grad():
        yield GradLevel(level)


# Autograd's graph


def next_node_number() -> int:
    """Autograd nodes that this thread makes from now on are numbered from here."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    """The number of an autograd node; those of leaves are the largest."""
    return node._sequence_nr()


running_node: Callable[[], Any] = torch._C._current_autograd_node
"""The node whose backward pass this thread is running, or None."""
backward_pass_id: Callable[[], int] = torch._C._current_graph_task_id


def will_run(node: Any) -> bool:
    """Whether the running backward pass gives a gradient to the leaf that `node` belongs to."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:
        # It declines to answer just when `torch.autograd.grad` was asked for this leaf.
        return True


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor of which autograd takes this one for a view."""
    return tensor._base


def custom_function_of(node: Any) -> Any:
    """The `autograd.Function` subclass behind an autograd node, or None."""
    return getattr(node, "_forward_cls", None)


def graph_is_retained() -> bool:
    """Whether the running backward pass has `retain_graph=True`."""
    return _autograd._get_current_graph_task_keep_graph()


def in_legacy_vmap() -> bool:
    """Whether `is_grads_batched` or `vectorize` is mapping the running backward pass."""
    return torch._C._dispatch_tls_is_dispatch_key_included(_VMAP_MODE)


_VMAP_MODE = torch._C._dispatch_key_parse("VmapMode")


def checkpointing() -> bool:
    """Whether `torch.utils.checkpoint` is discarding the tensors that ops save."""
    hooks = _autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


@contextlib.contextmanager
def without_checkpointing() -> Iterator[None]:
    """Let ops save their tensors in spite of the innermost `torch.utils.checkpoint`."""
    hooks = _autograd._top_saved_tensors_default_hooks(True)
    _autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        _autograd._push_saved_tensors_default_hooks(*hooks)


def cancel_checkpoint() -> None:
    """Make the rest of the innermost checkpointed block save its tensors. Not under transforms."""
    _autograd._pop_saved_tensors_default_hooks()
    _autograd._push_saved_tensors_default_hooks(Tensor.detach, lambda tensor: tensor)


@contextlib.contextmanager
def allowing_checkpoints() -> Iterator[None]:
    """Lift, for this thread, the ban of `torch.func.grad` on saved-tensor hooks."""
    ban = _autograd._saved_tensors_hooks_get_disabled_error_message()
    _autograd._saved_tensors_hooks_enable()
    try:
        yield
    finally:
        if ban is not None:
            _autograd._saved_tensors_hooks_disable(ban)


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    """Turn autocast off on every device type."""
    return torch._C._DisableAutocast() if any_autocast() else contextlib.nullcontext()


def guard(tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool]:
    """A native test that tensors are like these in all but values, under the same global modes.

    It may say no where it need not, as for one tensor given twice or a change of strides.
    """
    guards: Any = torch._C._dynamo.guards
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    alike = guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    modes, count = guards.GlobalStateGuard(), len(tensors)
    return lambda others: len(others) == count and modes.check() and alike.check(*others)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, for use outside `torch.func` alone."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def default_device() -> torch.device | None:
    """What `torch.set_default_device` chose, if anything; quicker than torch's own getter."""
    return torch.get_default_device() if torch._C._len_torch_function_stack() else None


# CUDA graphs

copy_all: Callable[[list[Tensor], list[Tensor]], Any] = torch._foreach_copy_
"""`copy_` for each pair, in one launch if all have one dtype and each pair has equal strides."""


def stop_allocating_to(pool: Any, device: torch.device) -> None:
    """What a capture that fails leaves undone, in some releases: others may then use its pool."""
    if device.type == "cuda":
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device.index, pool)


# Modules, functions and pytrees


def function_modes() -> list[Any]:
    """The active `TorchFunctionMode`s."""
    return torch.overrides._get_current_function_mode_stack()


GLOBAL_MODULE_HOOKS: list[dict[int, Any]] = [
    getattr(torch.nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether hooks of its own run before or after this optimiser's `step`."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def is_compiled_wrapper(module: torch.nn.Module) -> bool:
    """Whether `torch.compile(module)` made this module; its one child is the original."""
    return type(module).__module__ == "torch._dynamo.eval_frame"


def compiler_stance() -> Any:
    """The class whose `stance` says if `torch.compile` compiles; None before its first use."""
    return getattr(sys.modules.get("torch._dynamo.eval_frame"), "DynamoStance", None)


def tracing_through_compiled_functions() -> contextlib.AbstractContextManager[Any]:
    """Have a trace run the original of a function that `torch.compile` made, and not raise."""
    from torch._dynamo import config

    return config.patch(error_on_nested_fx_trace=False)


def call_override(module: torch.nn.Module) -> Any:
    """What `module(...)` runs in place of `plain_call`, or None. `Module.compile` sets it."""
    return module._compiled_call_impl


def set_call_override(module: torch.nn.Module, call: Any) -> None:
    if call is None:
        vars(module).pop("_compiled_call_impl", None)
    else:
        vars(module)["_compiled_call_impl"] = call


def plain_call(module: torch.nn.Module) -> Callable[..., Any]:
    """The module's `forward` with its hooks."""
    return module._call_impl


def running_modules() -> Iterator[torch.nn.Module]:
    """The modules that this thread is in a call of, the innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code is torch.nn.Module._call_impl.__code__:
            yield frame.f_locals["self"]


@functools.cache
def see_through(function: Any) -> Callable[..., Any]:
    """A `torch.nn.functional` function that shows a function mode its inner ops, not itself."""
    names = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    scope = function.__globals__ | dict.fromkeys(names, lambda *tensors: False)
    return types.FunctionType(function.__code__, scope, None, function.__defaults__)


def register_torch_pytree(
    cls: type, flatten: Callable[[Any], Any], unflatten: Callable[[Any, Any], Any]
) -> None:
    """Make `cls` a container for `torch.func`."""
    _pytree.register_pytree_node(cls, flatten, unflatten)


# Tracing and Inductor


def is_fake(tensor: Tensor) -> bool:
    """Whether the tensor is a trace's stand-in, with a shape but no values."""
    return isinstance(tensor, FakeTensor)


def is_literal(tensor: Tensor) -> bool:
    """Whether a trace knows the value, because it was computed from Python numbers alone."""
    return isinstance(tensor, FakeTensor) and tensor.constant is not None


def without_value(result: Any) -> Any:
    """An op's result, no longer `is_literal`."""
    if isinstance(result, FakeTensor):
        result.constant = None
    return result


def stand_ins(tensors: Sequence[Tensor], *, keep_strides: bool = False) -> list[Tensor]:
    """Distinct fake tensors like `tensors`, in one new fake mode."""
    return _stand_ins(tensors, FakeTensorMode(allow_non_fake_inputs=True), keep_strides)


def _stand_ins(tensors: Sequence[Tensor], mode: FakeTensorMode, keep_strides: bool) -> list[Tensor]:
    with mode:
        return [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device)
            if keep_strides
            else torch.empty(t.shape, dtype=t.dtype, device=t.device)
            for t in tensors
        ]


def fake_mode_of(inputs: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """The mode in which these `stand_ins` live, and in which new tensors are fake too."""
    return inputs[0].fake_mode if inputs else FakeTensorMode(allow_non_fake_inputs=True)


def digest(tensor: Tensor) -> int:
    """A hash of a real tensor's values, taken without a trace noticing."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return hash(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())


def record_graph(
    function: Callable[..., Any], inputs: Sequence[Tensor], decompositions: Any = None
) -> fx.GraphModule:
    """The ATen ops that `function` runs on `stand_ins`; `fake_value` gives each node's shape."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch.fx.experimental.proxy_tensor import make_fx

    dispatcher = enable_python_dispatcher() if decompositions else contextlib.nullcontext()
    with fake_mode_of(inputs), dispatcher:
        return make_fx(function, decomposition_table=decompositions)(*inputs)


def fake_value(node: fx.Node) -> Any:
    """The stand-in that a node of `record_graph` produced."""
    return node.meta.get("val")


def node_of(tensor: Tensor) -> fx.Node:
    """During `record_graph`, the node that produced `tensor`."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    return get_proxy_slot(tensor, get_proxy_mode().tracer).proxy.node  # type: ignore[union-attr]


def is_view(op: Any) -> bool:
    """Whether an ATen op returns a view of its first argument."""
    return isinstance(op, torch._ops.OpOverload) and op.is_view


def is_mutating(op: Any) -> bool:
    """Whether an ATen op writes to an argument."""
    return op._schema.is_mutable


def inductor_decompositions() -> dict[Any, Callable[..., Any]]:
    """The ops that Inductor expects to find written in terms of simpler ones."""
    # That of max pooling reads this module, which it does not import.
    import torch._inductor.lowering  # noqa: F401
    from torch._inductor.decomposition import select_decomp_table

    return dict(select_decomp_table())


def has_cpp_compiler() -> bool:
    """Whether Inductor finds a working C++ compiler."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError:
        return False
    return True


class Operand(NamedTuple):
    """Where a C++ kernel finds an input: from its pointer plus `offset`, by `strides`."""

    dtype: torch.dtype
    shape: list[int]
    strides: list[int]
    offset: int


def lower_to_cpp(op: Any, source: Callable[..., tuple[str, str]]) -> None:
    """Have Inductor's C++ wrapper run `op` as inline C++, with no call into torch.

    `source(operands, *other_args)` gives declarations, and a body that reads the pointers `in0`,
    `in1`, ... and fills the contiguous `out`. All have one dtype.
    """
    from torch._inductor import ir
    from torch._inductor.codegen.cpp_utils import DTYPE_TO_CPP
    from torch._inductor.lowering import register_lowering
    from torch._inductor.virtualized import V

    def operand(node: Any) -> Operand:
        layout = node.get_layout()
        sizes, strides = list(map(int, layout.size)), list(map(int, layout.stride))
        return Operand(layout.dtype, sizes, strides, int(layout.offset))

    class Inline(ir.ExternKernelOut):
        def codegen(self, wrapper: Any) -> None:
            inputs: Any = self.inputs
            declarations, body = source([operand(node) for node in inputs], *self.constant_args)
            pointer = f"{DTYPE_TO_CPP[self.get_dtype()]}*"
            if body not in wrapper.src_to_kernel:
                name = wrapper.src_to_kernel[body] = f"inline_{wrapper.next_kernel_suffix()}"
                parameters = "".join(f"const {pointer} in{i}, " for i in range(len(inputs)))
                signature = f'extern "C" void {name}({parameters}{pointer} out)'
                code = f"{declarations}\n{signature} {{ {body} }}\n"
                wrapper.define_kernel(name, code, gpu=False, cpp_definition=f"{signature};\n")
            buffers = [node.get_name() for node in (*inputs, self)]
            kinds = [pointer] * len(buffers)
            wrapper.generate_kernel_call(
                wrapper.src_to_kernel[body], buffers, triton=False, arg_types=kinds
            )

    @register_lowering(op, type_promotion_kind=None)
    def lower(*args: Any) -> Any:
        result = fake_value(V.graph.current_node)
        layout = ir.FixedLayout(result.device, result.dtype, list(result.shape))
        inputs = [Inline.realize_input(a) for a in args if isinstance(a, ir.TensorBox)]
        others = [a for a in args if a is not None and not isinstance(a, ir.TensorBox)]
        return ir.TensorBox.create(Inline(layout, inputs, others, op_overload=op))


def lower_to_buffer(op: Any) -> None:
    """Have Inductor take `op` for the identity, on a tensor that it may not inline."""
    from torch._inductor.lowering import register_lowering

    @register_lowering(op, type_promotion_kind=None)
    def lower(tensor: Any) -> Any:
        tensor.realize()
        return tensor


empty_on_cpu: Callable[..., Tensor] = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
"""`(shape, strides, dtype)`, the first two as tuples, in a third of `torch.empty`'s time."""


def load_cpp(source: str, *flags: str) -> ctypes.CDLL:
    """Compile a shared library with Inductor's compiler and its cache on disk."""
    from torch._inductor.codecache import CppCodeCache

    return CppCodeCache.load(source, "cpu", extra_flags=flags)


class Compiled(NamedTuple):
    """A graph with none of AOTAutograd's wrappers, which cost more than a small one's kernels.

    Attributes:
        call: Empties the list that it is given. Its outputs have the strides that eager ops give.
        source: The generated code.
    """

    call: Callable[[list[Tensor]], Sequence[Tensor]]
    source: str

    def library(self) -> ctypes.CDLL:
        """With a C++ wrapper, what exports the kernels under the names that `source` has."""
        return ctypes.CDLL(self.call.__globals__["inductor_entry"].__self__.__file__)


def inductor_compile(
    graph: fx.GraphModule, inputs: Sequence[Tensor], options: dict[str, Any]
) -> Compiled:
    """Compile a functional, decomposed graph, through Inductor's cache on disk."""
    from torch._guards import TracingContext, tracing
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.virtualized import V
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    # The cache is bypassed without a shape environment.
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    fakes = _stand_ins(inputs, mode, keep_strides=True)
    graph = record_graph(graph, fakes)
    output = graph.graph.output_node()
    output.meta["user_visible_output_idxs"] = list(range(len(output.args[0])))  # type: ignore[arg-type]
    with config.patch(options), tracing(TracingContext(mode)), V.set_fake_mode(mode):
        compiled: Any = compile_fx_inner(
            graph, fakes, cpp_wrapper=config.cpp_wrapper, is_inference=True, layout_opt=False
        )
    return Compiled(compiled.current_callable, compiled.source_code)
