"""An accelerator that is not there: the device type "sim", whose kernels are the CPU's.

Unlike fake and meta tensors, its tensors have values, so the library's checks run as they do on a
GPU. Like CUDA it refuses tensors of the CPU other than scalars and indices, has a generator of its
own, and has a thread of its own for backward passes. It logs its kernels, and the host's waits.

`install` cannot be undone, and must come before the process's first backward pass.
"""

import collections
import contextlib
import functools
import types

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten

waits = []
"""The ops at which the host would have waited for the device."""
launches = collections.deque(maxlen=10**6)
"""The latest ops that would have launched a kernel."""
generator = torch.Generator()
_generators = {}

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_HOST = torch.device("cpu")
_COPIES = {aten.copy_.default, aten._to_copy.default}
_INDEXING = {aten.index.Tensor, aten._index_put_impl_.default, aten._unsafe_index.Tensor}
_HOST_OPERANDS = {aten._ctc_loss.Tensor, aten._ctc_loss_backward.Tensor}
_BINARY = {"add", "sub", "rsub", "mul", "div", "floor_divide", "remainder", "fmod", "pow", "xlogy"}
_BINARY |= {"maximum", "minimum", "clamp_min", "clamp_max", "eq", "ne", "lt", "le", "gt", "ge"}
_BINARY |= {f"{kind}_{op}" for kind in ("bitwise", "logical") for op in ("and", "or", "xor")}
_HOST_GENERATOR = torch.default_generator
_NO_NUMBERS = {aten.remainder.Tensor, aten.bitwise_and.Tensor, aten.bitwise_or.Tensor}
_WAITING = {aten._linalg_check_errors.default, aten._linalg_eigh.default, aten._linalg_svd.default}
_NO_KERNEL = {aten.empty, aten.empty_strided, aten.resize_, aten._local_scalar_dense}
# Their generic kernels would ask for a back end's own entry points.
_GENERIC = [aten.convolution.default, aten.convolution_backward.default, aten.clone.default]
_GENERIC += [*_COPIES, aten._linalg_check_errors.default]


def _on_device(value):
    return isinstance(value, torch.Tensor) and not value.is_cpu


def _map(fn, value):
    return type(value)([fn(item) for item in value]) if type(value) in (list, tuple) else fn(value)


def _flat(values):
    return [item for v in values for item in (v if type(v) in (list, tuple) else (v,))]


def _flagged(tensor, like):
    if like.is_conj() or like.is_neg():
        torch._C._set_conj(tensor, like.is_conj())
        torch._C._set_neg(tensor, like.is_neg())
    return tensor


def _layout(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _to_host(value):
    """The same memory, as a tensor of the CPU."""
    if not _on_device(value):
        return _HOST if isinstance(value, torch.device) else value
    empty = torch.empty(0, dtype=value.dtype, device=_HOST)
    storage = getattr(value.untyped_storage(), "host", None)
    return empty if storage is None else _flagged(empty.set_(storage, *_layout(value)), value)


def _storage(host):
    place = host.data_ptr(), torch.device("sim", 0), host.nbytes()
    storage = torch._C._construct_storage_from_data_pointer(*place)
    storage.host = host
    return storage


def _to_device(value, tensor=None):
    """The inverse of `_to_host`, as a new tensor or in `tensor`."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided:
        raise NotImplementedError("The simulated device has no sparse tensors.")
    storage = _storage(value.untyped_storage())
    tensor = torch._C._acc.create_empty_tensor((0,), value.dtype) if tensor is None else tensor
    aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *_layout(value))
    return _flagged(tensor, value)


def _check(op, args, kwargs):
    tensors = [t for t in _flat([*args, *kwargs.values()]) if isinstance(t, torch.Tensor)]
    hosts = [t for t in tensors if not _on_device(t)]
    if kwargs.get("generator") is not None and kwargs["generator"]._cdata not in _generators:
        raise RuntimeError(f"{op}: expected a generator of the device, but found the CPU's")
    if op in _COPIES:
        leaves = kwargs.get("device") is not None and kwargs["device"].type != "sim"
        background = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
        if leaves or (hosts and not (background and hosts[0] is tensors[-1])):
            waits.append(op)
    elif op in _INDEXING:
        if not _on_device(args[0]):
            raise RuntimeError(f"{op}: indices should be on the CPU, like the indexed tensor")
        indices = [index for index in args[1] if index is not None]
        if any(not _on_device(index) or index.dtype == torch.bool for index in indices):
            waits.append(op)
    elif op in _HOST_OPERANDS:
        waits.append(op)
    elif hosts and (any(t.ndim for t in hosts) or not _takes_scalars(op, args, hosts)):
        raise RuntimeError(f"{op}: expected all tensors on one device, but found sim and cpu")
    elif _reads_values(op) or (hosts and op is aten.where.self):
        waits.append(op)


def _takes_scalars(op, args, hosts):
    name = op.overloadpacket.__name__.rstrip("_")
    if name in ("lerp", "addcmul", "masked_fill"):
        return all(host is args[2] for host in hosts)
    return name in _BINARY or name in ("fill", "where")


@functools.cache
def _reads_values(op):
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return op in _WAITING or not tags.isdisjoint(op.tags)


@functools.cache
def _is_random(op):
    return torch.Tag.nondeterministic_seeded in op.tags


@contextlib.contextmanager
def _own_generator():
    # The library would take a call of `torch.set_rng_state` for the user's.
    state = _HOST_GENERATOR.get_state()
    _HOST_GENERATOR.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(_HOST_GENERATOR.get_state())
        _HOST_GENERATOR.set_state(state)


def _launch(op, args, kwargs):
    if not _is_random(op) or kwargs.get("generator") is not None:
        return op(*args, **kwargs)
    with _own_generator():
        return op(*args, **kwargs)


def _kernel_count(op, args):
    if not op.__name__.startswith("_foreach_"):
        return int(op.overloadpacket not in _NO_KERNEL)
    # CUDA has one kernel only for lists whose tensors are laid out alike.
    lists = [arg for arg in args if isinstance(arg, list) and isinstance(arg[0], torch.Tensor)]
    layouts = {tuple(map(_strides, tensors)) for tensors in lists}
    return 1 if len(layouts) == 1 else len(args[0])


def _strides(tensor):
    return tuple(step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)


def _run(op, *args, **kwargs):
    if op in _NO_NUMBERS and not isinstance(args[1], torch.Tensor):
        op = op.overloadpacket.Scalar
    if op is aten._efficientzerotensor.default:
        op = aten.zeros.default
    _check(op, args, kwargs)
    launches.extend([op] * _kernel_count(op, args))
    originals = {}

    def down(value):
        host = _to_host(value)
        originals[id(host)] = value
        return host

    def up(result):
        original = originals.get(id(result))
        if not isinstance(original, torch.Tensor):
            return _to_device(result)
        layouts = [(t.shape, t.stride(), t.data_ptr()) for t in (original, result)]
        return original if layouts[0] == layouts[1] else _to_device(result, original)

    own = [_map(down, arg) for arg in args], {k: _map(down, v) for k, v in kwargs.items()}
    result = _launch(op, *own)
    leaves = op is aten._to_copy.default and kwargs.get("device") == _HOST
    return result if leaves else _map(up, result)


def _kernel(op):
    only_a_layout = op.is_view or op.overloadpacket is aten.set_

    def kernel(*args, **kwargs):
        with (
            torch._C.DisableTorchFunction(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            torch._C._DisableAutocast(),
        ):
            if only_a_layout:
                return op.redispatch(_CPU, *args, **kwargs)
            return _run(op, *args, **kwargs)

    return kernel


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, value):
        return isinstance(value, torch._C.Generator)

    def __call__(cls, device="cpu"):
        made = torch._C.Generator()
        if torch.device(device).type == "sim":
            _generators[made._cdata] = made
        return made


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    """A back end that is written in Python cannot make generators, so it gets some of the CPU's."""


def _fused_lstm(from_input, from_hidden, memory, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden + (0 if input_bias is None else input_bias + hidden_bias)
    enter, forget, candidate, leave = gates.chunk(4, 1)
    memory = forget.sigmoid() * memory + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * memory.tanh(), memory, gates


def _fused_gru(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    x, h = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    new = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return new + (x[1] + h[1]).sigmoid() * (hidden - new), new


def _through_the_host(method):
    """The device has no allocator, which copying, saving and loading a storage would use."""

    def replaced(storage, *args):
        if not hasattr(storage, "host"):
            return method(storage, *args)
        result = method(storage.host, *args)
        return None if result is None else _storage(result)

    return replaced


def _module():
    return types.SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda _: contextlib.nullcontext(),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # The same seed gives other numbers than on the CPU.
        manual_seed_all=lambda seed: generator.manual_seed(seed + 1),
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
        get_device_properties=lambda device: types.SimpleNamespace(total_memory=2**34),
    )


def _op_named(qualified):
    name, _, overload = qualified.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, name), overload or "default")


@functools.cache
def install():
    """Register the device. The result keeps its kernels alive."""
    _setup_privateuseone_for_python_backend("sim", _module())
    torch.Generator = _Generator
    for name in ("clone", "_write_file", "_set_from_file"):
        setattr(torch.UntypedStorage, name, _through_the_host(getattr(torch.UntypedStorage, name)))
    torch.serialization.register_package(
        0, lambda _: None, lambda s, place: _storage(s) if place.startswith("sim") else None
    )
    library = torch.library.Library("aten", "IMPL")
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    # The CPU has no kernels of its own for these, and would launch one for each tensor.
    fused = {name for name in torch._C._dispatch_get_all_op_names() if "::_foreach_" in name}
    ops = {_op_named(name) for name in fused.union(names) if "aten::" in name}
    for op in ops.union(_GENERIC):
        if not op.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
            library.impl(op, _kernel(op), "PrivateUse1")
    library.impl("_thnn_fused_lstm_cell", _fused_lstm, "AutogradPrivateUse1")
    library.impl("_thnn_fused_gru_cell", _fused_gru, "AutogradPrivateUse1")
    return library
