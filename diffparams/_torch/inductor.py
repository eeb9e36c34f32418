"""Inductor's entry points.

Each function imports the compiler stack itself, because that takes seconds to load.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch
from torch import Tensor, fx

from diffparams._torch import faking, private, versions
from diffparams._torch.faking import Op, TensorLayout

if TYPE_CHECKING:
    from torch._inductor import ir
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen

CFunction: TypeAlias = "ctypes._NamedFuncPointer"
KernelsByName: TypeAlias = Callable[[str], CFunction]
KernelBuilder: TypeAlias = Callable[[str], KernelsByName | None]
"""A function of a graph's generated code. It compiles the kernels, or leaves that to Inductor."""

_HEADER = "torch/csrc/inductor/cpp_prefix.h"
_FOLDER_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_NO_PROBES = {"cpp.vec_isa_ok": True}
"""Inductor would compile and load a trial program for each set of instructions that the CPU has,
which takes longer than our kernels do. A compiler that can read torch's headers knows them all."""

_inline_declarations: set[str] = set()
"""What the ops given to `lower_to_cpp` need before their kernels."""


def inductor_decompositions() -> dict[Op, Callable[..., object]]:
    """Return the ops that Inductor expects to find written in terms of simpler ones."""
    # The decomposition of max pooling reads this module, which it does not import.
    import torch._inductor.lowering  # noqa: F401
    from torch._inductor.decomposition import select_decomp_table

    return dict(select_decomp_table())


def has_cpp_compiler() -> bool:
    """Return whether Inductor finds a working C++ compiler."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError:
        return False
    return True


def settings() -> str:
    """Return Inductor's options as text. A user may have changed them."""
    from torch._inductor import config

    return repr(sorted(config.save_config_portable().items()))


def cache_folder() -> Path:
    """Return the folder of Inductor's cache, which exists."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


def header_folder() -> Path:
    """Return the folder in which Inductor keeps precompiled headers, wherever its cache is."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return Path(default_cache_dir())


def set_cache_folder(folder: Path) -> None:
    """Have Inductor keep its cache in `folder` from now on."""
    os.environ[_FOLDER_VARIABLE] = str(folder)


@contextlib.contextmanager
def without_precompiled_headers() -> Iterator[None]:
    """Keep Inductor from reading its `header_folder`."""
    from torch._inductor import config

    with config.patch(cpp_cache_precompile_headers=False):
        yield


@functools.cache
def cpu_allocator() -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """Return a function of a shape, strides and a dtype that makes an empty CPU tensor."""
    # It takes a third of the time of `torch.empty_strided`.
    path = "_C._dynamo.guards._empty_strided_cpu"
    if private.trusted(path):
        return private.find(path)

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")

    return allocate


class Operand(NamedTuple):
    """Where a C++ kernel finds an input: from its pointer plus `offset`, by `strides`."""

    dtype: torch.dtype
    shape: list[int]
    strides: list[int]
    offset: int


def lower_to_cpp(op: Op, declarations: str, write_body: Callable[..., str]) -> None:
    """Have Inductor's C++ wrapper run `op` as inline C++, with no call into torch.

    Args:
        declarations: The C++ that must come before the kernel.
        write_body: Is called with an `Operand` list and the op's other arguments. It returns C++
            that reads the pointers `in0`, `in1`, ... and fills the contiguous `out`. All of these
            have one dtype.
    """
    from torch._inductor import ir
    from torch._inductor.lowering import register_lowering
    from torch._inductor.virtualized import V

    # Code from Inductor's cache is not generated anew, and its `preamble` needs them all the same.
    _inline_declarations.add(declarations)

    class InlineKernel(ir.ExternKernelOut):
        def codegen(self, wrapper: PythonWrapperCodegen) -> None:
            _emit_inline_kernel(self, wrapper, declarations, write_body)

    @register_lowering(op, type_promotion_kind=None)
    def lower(*args: object) -> object:
        result = faking.fake_tensor(V.graph.current_node)
        layout = ir.FixedLayout(result.device, result.dtype, list(result.shape))
        inputs = []
        constants = []
        for argument in args:
            if isinstance(argument, ir.TensorBox):
                inputs.append(InlineKernel.realize_input(argument))
            elif argument is not None:
                constants.append(argument)
        return ir.TensorBox.create(InlineKernel(layout, inputs, constants, op_overload=op))


def _emit_inline_kernel(
    kernel: ir.ExternKernelOut,
    wrapper: PythonWrapperCodegen,
    declarations: str,
    write_body: Callable[..., str],
) -> None:
    """Write a call of `kernel` into the `wrapper`, and its definition if that is new."""
    from torch._inductor import ir
    from torch._inductor.codegen.cpp_utils import DTYPE_TO_CPP

    inputs = [node for node in kernel.inputs if isinstance(node, ir.IRNode)]
    body = write_body([_operand(node) for node in inputs], *kernel.constant_args)
    pointer = f"{DTYPE_TO_CPP[kernel.get_dtype()]}*"

    if body not in wrapper.src_to_kernel:
        name = f"inline_{wrapper.next_kernel_suffix()}"
        wrapper.src_to_kernel[body] = name
        parameters = "".join(f"const {pointer} in{index}, " for index in range(len(inputs)))
        signature = f'extern "C" void {name}({parameters}{pointer} out)'
        code = f"{declarations}\n{signature} {{ {body} }}\n"
        wrapper.define_kernel(name, code, gpu=False, cpp_definition=f"{signature};\n")

    buffers = [node.get_name() for node in (*inputs, kernel)]
    wrapper.generate_kernel_call(
        wrapper.src_to_kernel[body], buffers, triton=False, arg_types=[pointer] * len(buffers)
    )


def _operand(node: ir.IRNode) -> Operand:
    layout = node.get_layout()
    return Operand(
        dtype=layout.dtype,
        shape=[int(size) for size in layout.size],
        strides=[int(stride) for stride in layout.stride],
        offset=int(layout.offset),
    )


def lower_to_buffer(op: Op) -> None:
    """Have Inductor take `op` for the identity, on a tensor that it may not inline."""
    from torch._inductor.lowering import register_lowering

    @register_lowering(op, type_promotion_kind=None)
    def lower(tensor: ir.TensorBox) -> ir.TensorBox:
        tensor.realize()
        return tensor


def preamble(source: str) -> str:
    """Return the C++ that the kernels in the generated `source` need before them."""
    needed = sorted(text for text in _inline_declarations if text in source)
    return "\n".join([f"#include <{_HEADER}>", *needed])


def load_kernels(driver: str, parts: Sequence[str]) -> list[ctypes.CDLL]:
    """Compile several C++ sources side by side, and return their libraries in order.

    Args:
        driver: A source that needs none of torch's headers.
        parts: Sources that start with a `preamble`, whose header is precompiled.
    """
    from torch._inductor import config
    from torch._inductor.codecache import CppCodeCache

    class CacheWithHeader(CppCodeCache):
        @classmethod
        def _get_uncompiled_header(cls, device: str) -> str:
            return _HEADER

    with config.patch(_NO_PROBES), ThreadPoolExecutor(1 + len(parts)) as pool:
        loaders = [CppCodeCache.load_async(driver, "cpu", pool.submit)]
        for part in parts:
            loaders.append(CacheWithHeader.load_async(part, "cpu", pool.submit))
        return [load() for load in loaders]


def file_of(library: ctypes.CDLL) -> Path:
    """Return the file from which `library` was loaded."""
    return Path(library._name)


class NativeCode(NamedTuple):
    """A compiled graph without AOTAutograd's wrappers, which cost more than small kernels do.

    Attributes:
        call: Runs the graph, and empties the list that it is given. The outputs have the strides
            that eager ops give. It is None if a `KernelBuilder` has compiled the kernels.
        source: The generated code.
        kernel: With a C++ wrapper, it returns each kernel by the name that `source` has for it.
    """

    call: Callable[[list[Tensor]], Sequence[Tensor]] | None
    source: str
    kernel: KernelsByName


def inductor_compile(
    graph: fx.GraphModule,
    inputs: Sequence[TensorLayout],
    options: Mapping[str, object],
    builder: KernelBuilder | None = None,
) -> NativeCode:
    """Compile a functional, decomposed graph, through Inductor's cache on disk."""
    from torch._guards import TracingContext, tracing
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.output_code import CompiledFxGraph
    from torch._inductor.virtualized import V
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    # The cache is bypassed without a shape environment.
    mode = faking.FakeMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    fakes = faking.strided_stand_ins(inputs, mode)
    graph = faking.record_graph(graph, fakes)
    output = graph.graph.output_node()
    (results,) = output.args
    assert isinstance(results, (list, tuple))
    output.meta["user_visible_output_idxs"] = list(range(len(results)))

    with (
        config.patch({**options, **_NO_PROBES}),
        _without_cutlass_warning(),
        tracing(TracingContext(mode)),
        V.set_fake_mode(mode),
        _offering_code_to(builder),
    ):
        try:
            compiled = compile_fx_inner(
                graph, fakes, cpp_wrapper=config.cpp_wrapper, is_inference=True, layout_opt=False
            )
        except _KernelsBuilt as built:
            return built.code

    assert isinstance(compiled, CompiledFxGraph)
    call = compiled.current_callable
    assert call is not None

    def kernel(name: str) -> CFunction:
        extension = call.__globals__["inductor_entry"].__self__
        return ctypes.CDLL(extension.__file__)[name]

    return NativeCode(call=call, source=compiled.source_code, kernel=kernel)


class _KernelsBuilt(BaseException):
    """Takes a `KernelBuilder`'s result out of Inductor, which would wrap an ordinary exception."""

    def __init__(self, code: NativeCode) -> None:
        self.code = code


@contextlib.contextmanager
def _offering_code_to(builder: KernelBuilder | None) -> Iterator[None]:
    """Show `builder` the code that this thread generates, before Inductor compiles it."""
    from torch._inductor.graph import GraphLowering

    earlier_hook = GraphLowering.save_output_code
    thread = threading.get_ident()

    def on_code(source: str) -> None:
        if earlier_hook is not None:
            earlier_hook(source)
        if builder is None or threading.get_ident() != thread:
            return
        kernel = builder(source)
        if kernel is not None:
            raise _KernelsBuilt(NativeCode(call=None, source=source, kernel=kernel))

    GraphLowering.save_output_code = on_code
    try:
        yield
    finally:
        GraphLowering.save_output_code = earlier_hook


@contextlib.contextmanager
def _without_cutlass_warning() -> Iterator[None]:
    """Hide that torch 2.12 skips CUTLASS, which it says of each batched product, even on a CPU."""
    with contextlib.ExitStack() as stack:
        if versions.RUNNING == "2.12":
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "CUTLASS backend is not supported")
        yield
