"""`Taps` and `tap`: the values and gradients of intermediate tensors, in ordinary training."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from diffparams._model import gradient
from diffparams._model.model import did_you_mean
from diffparams._model.taps import calls
from diffparams._model.taps.names import Names, check_names
from diffparams._model.taps.probe import TapProbe
from diffparams._model.taps.records import Call, copy_leaves, copy_tree, grad_tree
from diffparams._model.taps.sites import Site
from diffparams._model.taps.watcher import CallArguments, Watcher
from diffparams._torch import engine, functorch, internals
from diffparams._utils import call_context, pytrees
from diffparams._utils.fallbacks import warn_at_users_line
from diffparams._utils.numerics import is_differentiable
from diffparams._utils.pytrees import PyTree

T = TypeVar("T")

# Past any of these, the user has probably forgotten to clear the records.
_MANY_PASSES = 256
_MANY_CALLS = 10_000
_MANY_BYTES = 2**30

_open_recorders: list[weakref.ref[_TrainingRecorder]] = []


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
    for watcher in _active_watchers():
        tensor = watcher.mark(name, tensor)
    return tensor


def _active_watchers() -> list[Watcher]:
    """Return the watchers of `taps=` inside a verb's loss, and elsewhere those of each `Taps`."""
    probes = gradient.running_probes()
    if probes is not None:
        return [probe.watcher for probe in probes if isinstance(probe, TapProbe)]
    watchers: list[Watcher] = []
    for reference in tuple(_open_recorders):
        recorder = reference()
        if recorder is not None and recorder.owns_running_code():
            watchers.append(recorder)
    return watchers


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
        self._recorder = _TrainingRecorder(module, kinds)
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

    def __reduce__(self) -> tuple[object, ...]:
        # A module that holds its own Taps must still be copied and saved.
        return _closed, (self._names,)

    # A Mapping would compare its records, and could not be hashed.
    __eq__ = object.__eq__
    __hash__ = object.__hash__


def _closed(names: tuple[str, ...]) -> Taps:
    taps = Taps(None, names)
    taps._recorder.seen.update(names)
    taps.close()
    return taps


def is_plain_training() -> bool:
    """Return whether ops record autograd's own graph, on tensors that outlive the call."""
    return torch.is_grad_enabled() and not (
        functorch.transforms_active() or call_context.is_tracing()
    )


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


class _TrainingRecorder(Watcher):
    """Keeps the records of a `Taps`, and has hooks fill in their gradients.

    Attributes:
        pass_ids: The backward passes that have reached a record since the last `clear`.
    """

    def __init__(self, root: nn.Module | None, names: Names) -> None:
        super().__init__(root, names)
        self._root: weakref.ref[nn.Module] | None = None
        self._module_ids: set[int] = set()
        if root is not None:
            self._root = weakref.ref(root)
            self._module_ids = set(map(id, root.modules()))
        self._order = itertools.count()
        self.clear()
        if self.names.marks:
            reference = weakref.ref(self)
            _open_recorders.append(reference)
            self.undo.append(functools.partial(_open_recorders.remove, reference))

    def clear(self) -> None:
        self.records: dict[str, list[_Record]] = {}
        self.pass_ids: set[int] = set()
        self._bytes = 0
        self._warned = False

    def calls(self, name: str) -> list[Call]:
        self.check(name)
        records = sorted(self.records.get(name, ()), key=lambda record: record.place)
        return [record.call for record in records]

    def owns_running_code(self) -> bool:
        """Return False inside the forward pass of a module that is not the watched one."""
        if not self._module_ids:
            return True
        running = set(map(id, internals.running_modules()))
        return not running or not running.isdisjoint(self._module_ids)

    def is_recording(self) -> bool:
        return is_plain_training()

    def copy_arguments(self, arguments: CallArguments) -> CallArguments:
        args = tuple(copy_tree(arg, self._copy_and_count) for arg in arguments.args)
        if not arguments.kwargs:
            return CallArguments(args, {})
        return CallArguments(args, copy_tree(arguments.kwargs, self._copy_and_count))

    def _copy_and_count(self, tensor: Tensor) -> Tensor:
        self._bytes += tensor.numel() * tensor.element_size()
        return _copy(tensor)

    def variable(self, tensor: Tensor) -> Tensor:
        if tensor.grad_fn is not None:
            return tensor
        if not tensor.requires_grad:
            tensor = tensor.detach().requires_grad_()
        # A leaf can be neither written in place, nor told from itself in another call.
        return tensor.clone()

    def prepare_record(
        self, name: str, arguments: CallArguments, value: PyTree
    ) -> Callable[[], None]:
        self._warn_if_forgotten(name)
        leaves, spec = pytrees.flatten(value)

        # A checkpoint's second forward pass takes the place of the node that runs it.
        replaying_node = engine.running_node()
        is_replay = replaying_node is not None
        if replaying_node is None:
            node_number = engine.next_node_number()
        else:
            node_number = engine.node_number(replaying_node)

        copies = copy_leaves(leaves, self._copy_and_count)
        record = _Record((node_number, next(self._order)), arguments, copies, spec)
        listener = _Listener(self, name, record, is_replay=is_replay)
        for index, leaf in enumerate(leaves):
            if is_differentiable(leaf) and leaf.requires_grad:
                Site(leaf).listen(leaf, functools.partial(listener.receive, index))
        return functools.partial(listener.activate, list_now=self._is_training() and not is_replay)

    def _is_training(self) -> bool:
        if self._root is None:
            return True
        root = self._root()
        return root is None or root.training

    def _warn_if_forgotten(self, name: str) -> None:
        passes = len(self.pass_ids)
        count = len(self.records.get(name, ()))
        is_large = passes >= 8 and self._bytes > _MANY_BYTES
        if not self._warned and (passes >= _MANY_PASSES or count > _MANY_CALLS or is_large):
            self._warned = True
            warn_at_users_line(
                f"Taps holds {count:,} records of {name!r}, from {passes} backward "
                "passes, and they keep growing. Call clear() after each step, or close()."
            )


class _Listener:
    """Receives a record's gradients. Autograd's graph holds it, through its hooks.

    It holds the record until that is listed in the recorder: at once in training, and otherwise
    when the first gradient arrives.
    """

    def __init__(
        self, recorder: _TrainingRecorder, name: str, record: _Record, *, is_replay: bool
    ) -> None:
        self._recorder = weakref.ref(recorder)
        self._name = name
        self._is_replay = is_replay
        self._is_active = False
        self._record = weakref.ref(record)
        self._unlisted: _Record | None = record

    def activate(self, *, list_now: bool) -> None:
        self._is_active = True
        if list_now:
            self._list()

    def _list(self) -> None:
        recorder = self._recorder()
        if recorder is not None and self._unlisted is not None:
            recorder.records.setdefault(self._name, []).append(self._unlisted)
            # A graph that lives on must not keep what `clear` has dropped.
            self._unlisted = None

    def receive(self, index: int, grad: Tensor) -> None:
        record = self._record()
        if record is None or not self._is_active or functorch.transforms_active():
            return
        self._list()
        recorder = self._recorder()
        if recorder is not None and not self._is_replay:
            recorder.pass_ids.add(engine.backward_pass_id())
        record.add(index, grad)


class _Record:
    """A `Call`, and what it takes to fill in its gradient. Records sort by their `place`."""

    def __init__(
        self,
        place: tuple[int, int],
        arguments: CallArguments,
        leaves: list[object],
        spec: pytrees.PyTreeSpec,
    ) -> None:
        self.place = place
        self.call = Call(
            inputs=arguments.args, value=spec.unflatten(leaves), grad=None, kwargs=arguments.kwargs
        )
        self._leaves = leaves
        self._spec = spec
        self._grads: list[Tensor | None] = [None] * len(leaves)

    def add(self, index: int, grad: Tensor) -> None:
        """Add to the gradient of the value's leaf `index`."""
        total = self._grads[index]
        if total is None:
            self._grads[index] = _copy(grad)
        else:
            self._grads[index] = total + grad.detach()
        # The user may already hold the frozen record.
        object.__setattr__(self.call, "grad", grad_tree(self._spec, self._leaves, self._grads))
