"""`Taps` and `tap`: the values and gradients of intermediate tensors, in ordinary training."""

from __future__ import annotations

import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from diffparams._model import gradient
from diffparams._model.model import did_you_mean
from diffparams._model.taps import calls
from diffparams._model.taps.names import Names, check_names
from diffparams._model.taps.probe import TapProbe
from diffparams._model.taps.records import Call, copied, copies, grad_tree
from diffparams._model.taps.sites import Site
from diffparams._model.taps.watcher import Arguments, Watcher
from diffparams._torch import engine, functorch, internals
from diffparams._utils import pytrees, scope
from diffparams._utils.numerics import is_differentiable

T = TypeVar("T")

_MANY_PASSES, _MANY_CALLS, _MANY_BYTES = 256, 10_000, 2**30
_open: list[weakref.ref[_Recorder]] = []


def tap(tensor: T, name: str) -> T:
    """Mark a tensor, or a pytree of them, for `Taps` or `taps=`; the identity unless watched.

    Go on with the result: a watched tensor that needs no gradient is replaced by one that does.

    Returns:
        A tensor or pytree with the values of `tensor`.

    Example:
        >>> y = torch.tensor(1.0)
        >>> with dp.Taps(None, ["state"]) as taps:
        ...     for _ in range(3):
        ...         y = dp.tap(y, "state") ** 2
        >>> y.backward()
        >>> [call.grad.item() for call in taps["state"]]
        [8.0, 4.0, 2.0]
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {type(name).__name__}. Write tap(tensor, name).")
    if torch.compiler.is_dynamo_compiling():
        return tensor
    if (probes := gradient.running_probes()) is not None:
        watchers: list[Watcher] = [p.watcher for p in probes if isinstance(p, TapProbe)]
    else:
        recorders = [reference() for reference in tuple(_open)]
        watchers = [r for r in recorders if r is not None and r.owns_running_code()]
    for watcher in watchers:
        tensor = watcher.mark(name, tensor)
    return tensor


class Taps(Mapping[str, list[Call]]):
    """Record the inputs, value and gradient of each call of the named parts of a module.

    `taps[name]` lists the records in the order of the calls, each with `.inputs`, `.value` and
    `.grad`. They are copies with no graph, and `.grad` is None until a backward pass reaches it.
    Nothing is recorded under `torch.no_grad()`, and in eval mode only what gets a gradient. Use it
    as a context manager, or call `close()`.

    Args:
        module: The module to watch, or None for names given to `tap` alone.
        names: Each is a submodule, a tensor attribute that `forward` assigns, a parameter, whose
            every use is a call, or a name given to `tap`.

    Example:
        >>> net = nn.Sequential(nn.Linear(2, 3), nn.ReLU(inplace=True), nn.Linear(3, 1))
        >>> with dp.Taps(net, ["0"]) as taps:
        ...     net(torch.ones(5, 2)).sum().backward()
        >>> (call,) = taps["0"]
        >>> torch.allclose(call.grad.T @ call.inputs[0], net[0].weight.grad)
        True
    """

    def __init__(self, module: nn.Module | None, names: Iterable[str]) -> None:
        if module is not None:
            if not isinstance(module, nn.Module):
                raise TypeError(
                    f"module must be an nn.Module, not {type(module).__name__}. "
                    "For a Model, pass taps= to gradient() or client_grads()."
                )
            calls.check_watchable(module)
        self._names = check_names(names, "names")
        kinds = Names(module, self._names)
        kinds.refuse_misspelt()
        self._recorder = _Recorder(module, kinds)
        self._close = weakref.finalize(self, calls.undo_all, self._recorder.undo)

    def __getitem__(self, name: str) -> list[Call]:
        if name not in self._names:
            raise KeyError(f"{name!r} is not watched. {did_you_mean(name, self._names)}")
        return self._recorder.calls(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def clear(self) -> None:
        """Forget the records so far, and go on watching."""
        self._recorder.clear()

    def close(self) -> None:
        """Stop watching, and leave the module as it was. The records stay."""
        self._close()

    def __enter__(self) -> Taps:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Taps({list(self._names)}, {'open' if self._close.alive else 'closed'})"

    def __reduce__(self) -> tuple[Any, ...]:
        # A module that holds its own Taps must still be copied and saved.
        return _closed, (self._names,)

    __eq__, __hash__ = object.__eq__, object.__hash__


def _closed(names: tuple[str, ...]) -> Taps:
    taps = Taps(None, names)
    taps._recorder.seen.update(names)
    taps.close()
    return taps


def is_plain_training() -> bool:
    """Whether ops record autograd's own graph, on tensors that may outlive the running call."""
    return torch.is_grad_enabled() and not (functorch.transforms_active() or scope.tracing())


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


class _Recorder(Watcher):
    def __init__(self, root: nn.Module | None, names: Names) -> None:
        super().__init__(root, names)
        self._root = None if root is None else weakref.ref(root)
        self._modules = None if root is None else set(map(id, root.modules()))
        self._order = itertools.count()
        self.records: dict[str, list[_Record]] = {}
        self.clear()
        if self.names.marks:
            reference = weakref.ref(self)
            _open.append(reference)
            self.undo.append(functools.partial(_open.remove, reference))

    def clear(self) -> None:
        self.records = {}
        self.pass_ids: set[int] = set()
        self._bytes = 0
        self._warned = False

    def calls(self, name: str) -> list[Call]:
        self.check(name)
        records = sorted(self.records.get(name, ()), key=lambda record: record.place)
        return [record.call for record in records]

    def owns_running_code(self) -> bool:
        """A mark in another module's forward pass is that module's; any other is everyone's."""
        running = set(map(id, internals.running_modules())) if self._modules else None
        return not running or not running.isdisjoint(self._modules or ())

    def is_recording(self) -> bool:
        return is_plain_training()

    def copy_arguments(self, arguments: Arguments) -> Arguments:
        args, kwargs = arguments
        return tuple([copied(arg, self._counted) for arg in args]), kwargs and copied(
            kwargs, self._counted
        )

    def _counted(self, tensor: Tensor) -> Tensor:
        self._bytes += tensor.numel() * tensor.element_size()
        return _copy(tensor)

    def variable(self, tensor: Tensor) -> Tensor:
        if tensor.grad_fn is not None:
            return tensor
        # A leaf can be neither written in place, nor told from itself in another call.
        return (tensor if tensor.requires_grad else tensor.detach().requires_grad_()).clone()

    def begin(self, name: str, arguments: Arguments, value: Any) -> Callable[[], None]:
        self._warn_if_forgotten(name)
        leaves, spec = pytrees.flatten(value)
        # A checkpoint's second forward pass takes the place of the node that runs it.
        node = engine.running_node()
        place = engine.next_node_number() if node is None else engine.node_number(node)
        record = _Record((place, next(self._order)), arguments, copies(leaves, self._counted), spec)
        entry = _Entry(self, name, record, node is not None)
        for index, leaf in enumerate(leaves):
            if is_differentiable(leaf) and leaf.requires_grad:
                Site(leaf).listen(leaf, functools.partial(entry.receive, index))
        root = None if self._root is None else self._root()
        return functools.partial(entry.finish, node is None and (root is None or root.training))

    def _warn_if_forgotten(self, name: str) -> None:
        passes, count = len(self.pass_ids), len(self.records.get(name, ()))
        much = (
            passes >= _MANY_PASSES
            or count > _MANY_CALLS
            or (passes >= 8 and self._bytes > _MANY_BYTES)
        )
        if much and not self._warned:
            self._warned = True
            warnings.warn(
                f"diffparams: Taps holds {count:,} records of {name!r}, from {passes} backward "
                "passes, and they keep growing. Call clear() after each step, or close().",
                stacklevel=1,
            )


class _Entry:
    """A record on its way. The graph holds it; its recorder does once it is listed."""

    def __init__(self, recorder: _Recorder, name: str, record: _Record, replayed: bool) -> None:
        self._recorder = weakref.ref(recorder)
        self._name, self._replayed = name, replayed
        self._record: Callable[[], _Record | None] = lambda: record
        self._finished = self._listed = False

    def finish(self, list_now: bool) -> None:
        self._finished = True
        if list_now:
            self._list()

    def _list(self) -> None:
        recorder, record = self._recorder(), self._record()
        if recorder is not None and record is not None:
            recorder.records.setdefault(self._name, []).append(record)
            # A graph that lives on must not keep what `clear` has dropped.
            self._record, self._listed = weakref.ref(record), True

    def receive(self, index: int, grad: Tensor) -> None:
        record, recorder = self._record(), self._recorder()
        if record is None or not self._finished or functorch.transforms_active():
            return
        if not self._listed:
            self._list()
        if recorder is not None and not self._replayed:
            recorder.pass_ids.add(engine.backward_pass_id())
        record.add(index, grad)


class _Record:
    """A `Call`, and what it takes to fill in its gradient."""

    def __init__(self, place: Any, arguments: Arguments, leaves: list[Any], spec: Any) -> None:
        self.place = place
        self.call = Call(arguments[0], spec.unflatten(leaves), None, arguments[1])
        self._leaves, self._spec = leaves, spec
        self._grads: list[Any] = [None] * len(leaves)

    def add(self, index: int, grad: Tensor) -> None:
        before = self._grads[index]
        self._grads[index] = _copy(grad) if before is None else before + grad.detach()
        object.__setattr__(self.call, "grad", grad_tree(self._spec, self._leaves, self._grads))
