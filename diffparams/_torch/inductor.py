"""Inductor's entry points. Each imports the compiler stack itself: that takes seconds to load."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode

from diffparams._torch import private, versions
from diffparams._torch.faking import fake_value, record_graph, stand_ins_in

Builder = Callable[[str], Callable[[str], Any] | None]
"""Gets a graph's generated code. If it compiles the kernels itself, it gives them by name."""

_PREFIX = "torch/csrc/inductor/cpp_prefix.h"
_UNPROBED = {"cpp.vec_isa_ok": True}
"""Inductor would compile and load a trial program for each set of instructions that the CPU has,
which takes longer than our kernels do. A compiler that can read torch's headers knows them all."""
_declarations: set[str] = set()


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


def lower_to_cpp(op: Any, declarations: str, source: Callable[..., str]) -> None:
    """Have Inductor's C++ wrapper run `op` as inline C++, with no call into torch.

    `source(operands, *other_args)` gives a body that reads the pointers `in0`, `in1`, ... and fills
    the contiguous `out`. All have one dtype. The `declarations` go before it.
    """
    from torch._inductor import ir
    from torch._inductor.codegen.cpp_utils import DTYPE_TO_CPP
    from torch._inductor.lowering import register_lowering
    from torch._inductor.virtualized import V

    # Code from Inductor's cache is not generated anew, and its `preamble` needs them all the same.
    _declarations.add(declarations)

    def operand(node: Any) -> Operand:
        layout = node.get_layout()
        sizes, strides = list(map(int, layout.size)), list(map(int, layout.stride))
        return Operand(layout.dtype, sizes, strides, int(layout.offset))

    class Inline(ir.ExternKernelOut):
        def codegen(self, wrapper: Any) -> None:
            inputs: Any = self.inputs
            body = source([operand(node) for node in inputs], *self.constant_args)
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


@functools.cache
def cpu_allocator() -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """What makes a tensor of a shape, strides and a dtype; torch's own in a third of the time."""
    if private.trusted(path := "_C._dynamo.guards._empty_strided_cpu"):
        return private.find(path)
    return lambda size, strides, dtype: torch.empty_strided(
        size, strides, dtype=dtype, device="cpu"
    )


def cache_folder() -> str:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()


def settings() -> str:
    """Inductor's options, which a user may have changed."""
    from torch._inductor import config

    return repr(sorted(config.save_config_portable().items()))


def preamble(wrapper: str) -> str:
    """What the kernels in this generated code need before them."""
    return "\n".join([f"#include <{_PREFIX}>", *sorted(d for d in _declarations if d in wrapper)])


def load_kernels(caller: str, parts: Sequence[str]) -> list[ctypes.CDLL]:
    """Compile these at once. The `parts` start with a `preamble`, whose header is precompiled."""
    from torch._inductor.codecache import CppCodeCache

    class WithHeader(CppCodeCache):
        @classmethod
        def _get_uncompiled_header(cls, device: str) -> str:
            return _PREFIX

    with ThreadPoolExecutor(1 + len(parts)) as pool:
        waits = [CppCodeCache.load_async(caller, "cpu", pool.submit)]
        waits += [WithHeader.load_async(part, "cpu", pool.submit) for part in parts]
        return [wait() for wait in waits]


def file_of(library: ctypes.CDLL) -> Path:
    return Path(library._name)


class Compiled(NamedTuple):
    """A graph with none of AOTAutograd's wrappers, which cost more than a small one's kernels.

    Attributes:
        call: Empties the list that it is given. Its outputs have the strides that eager ops give.
            It is None if a `Builder` has compiled the kernels.
        source: The generated code.
        kernel: With a C++ wrapper, it gives each kernel by the name that `source` has for it.
    """

    call: Callable[[list[Tensor]], Sequence[Tensor]] | None
    source: str
    kernel: Callable[[str], Any]


class _Built(BaseException):
    """Takes a `Builder`'s result out of Inductor, which would wrap an ordinary exception."""


@contextlib.contextmanager
def _offering(builder: Builder | None) -> Iterator[None]:
    """Show `builder` the code that this thread generates, before Inductor compiles it."""
    from torch._inductor.graph import GraphLowering

    earlier, thread = GraphLowering.save_output_code, threading.get_ident()

    def generated(source: str) -> None:
        if earlier:
            earlier(source)
        if builder and threading.get_ident() == thread and (kernel := builder(source)):
            raise _Built(Compiled(None, source, kernel))

    GraphLowering.save_output_code = generated
    try:
        yield
    finally:
        GraphLowering.save_output_code = earlier


@contextlib.contextmanager
def _without_idle_warning() -> Iterator[None]:
    """torch 2.12 says that it skips CUTLASS for each batched product, even on a CPU."""
    with contextlib.ExitStack() as stack:
        if versions.RUNNING == "2.12":
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "CUTLASS backend is not supported")
        yield


def inductor_compile(
    graph: fx.GraphModule,
    inputs: Sequence[Tensor],
    options: dict[str, Any],
    builder: Builder | None = None,
) -> Compiled:
    """Compile a functional, decomposed graph, through Inductor's cache on disk."""
    from torch._guards import TracingContext, tracing
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.virtualized import V
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    # The cache is bypassed without a shape environment.
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    fakes = stand_ins_in(inputs, mode, keep_strides=True)
    graph = record_graph(graph, fakes)
    output = graph.graph.output_node()
    output.meta["user_visible_output_idxs"] = list(range(len(output.args[0])))  # type: ignore[arg-type]
    settings, quiet = config.patch(options | _UNPROBED), _without_idle_warning()
    with settings, quiet, tracing(TracingContext(mode)), V.set_fake_mode(mode), _offering(builder):
        try:
            compiled: Any = compile_fx_inner(
                graph, fakes, cpp_wrapper=config.cpp_wrapper, is_inference=True, layout_opt=False
            )
        except _Built as built:
            return built.args[0]
    call = compiled.current_callable

    def kernel(name: str) -> Any:
        return ctypes.CDLL(call.__globals__["inductor_entry"].__self__.__file__)[name]

    return Compiled(call, compiled.source_code, kernel)
