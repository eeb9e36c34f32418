"""A module taken apart into tensors and the rest: the one place that knows its internals.

Every call runs on a private structural copy that holds the call's tensors for good. Swapping
tensors into the user's module, as `torch.func.functional_call` does, is wrong with threads, with a
loss that also reads the original, and when a checkpointed block is recomputed after the swap back.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from diffparams._model.sharing import overlapping
from diffparams._torch import functorch, graphs, internals
from diffparams._utils import objects, scope

_BASE = vars(nn.Module())
_TABLES = ("_parameters", "_buffers", "_modules")
_HOOKS = tuple(name for name, value in _BASE.items() if isinstance(value, OrderedDict))
_TRANSIENT = "_non_persistent_buffers_set"
_TRAINABLE = "_diffparams_trainable"
"""On a copy, the names of its trainable parameters: their `requires_grad` does not tell."""
_HANDLED = {*_TABLES, *_HOOKS, _TRANSIENT, _TRAINABLE, "_compiled_call_impl"}
_SHARDED = {"DTensor", "FSDPModule", "FullyShardedDataParallel"}
_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


Mark = tuple[type, dict[str, Any]]
_UNMARKED: Mark = nn.Parameter, {}


class Part(NamedTuple):
    """One module of the tree. The tables hold indices: of tensors, or of other parts."""

    path: str
    cls: type[nn.Module]
    atoms: dict[str, Any]
    others: dict[str, Any]
    """The attributes that are mutable or reach something, hooks included."""
    params: dict[str, int | None]
    buffers: dict[str, int | None]
    children: dict[str, int | None]
    numbers: dict[str, int]
    transient: frozenset[str]
    trainable: frozenset[str]


class Derived:
    """Stands in for an attribute that was computed from the user's parameters before the call."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: Any) -> NoReturn:
        raise RuntimeError(
            f"The attribute {self._name!r} was computed from the module's parameters before this "
            "call, so it would ignore the Model's. Compute it in forward(), or store it detached."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __getitem__ = _refuse
    __matmul__ = __rmatmul__ = __truediv__ = __rtruediv__ = __pow__ = __neg__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> NoReturn:
        values = objects.nested([args, kwargs], set())
        next(value for value in values if isinstance(value, cls))._refuse()


@dataclasses.dataclass(eq=False, repr=False)
class ModuleSpec:
    """All of a module tree but its tensors.

    Tensors are numbered: trainable parameters, frozen ones, buffers, plain tensor attributes, and
    last the attributes that were derived from the parameters. Blueprints are equal when their
    classes, names, shapes and immutable attributes are.
    """

    HOOKS: ClassVar = _HOOKS

    parts: list[Part]
    names: list[str]
    shapes: list[torch.Size]
    originals: dict[int, tuple[int, Any]]
    """By id, the user's modules and tensors that `Part.others` may reach, with their indices in
    the list of all tensors followed by all modules."""
    affected: dict[int, Any]
    """By id, the objects that each copy needs its own version of."""
    params: slice
    frozen: slice
    buffers: slice
    attributes: slice
    marks: Sequence[Mark] = ()
    """For each parameter, its class and its attributes."""
    sources: Sequence[weakref.ref[Tensor]] = ()
    """The module's own parameters and buffers, while they live."""
    overlaps: Sequence[tuple[int, int]] = ()
    """The pairs of tensors that share memory, which their copies do not."""

    def __post_init__(self) -> None:
        buffers = (source() for source in self.sources[self.frozen.stop :])
        self.has_history = any(b is not None and b.grad_fn is not None for b in buffers)
        self.has_marks = any(mark != _UNMARKED for mark in self.marks)
        self.is_plain = not any(part.others for part in self.parts)
        self.numbers = [index for part in self.parts for index in part.numbers.values()]
        self.classes = list(dict.fromkeys(part.cls for part in self.parts))
        self.param_names = self.names[self.params]
        layout: list[Any] = [
            (p.path, _typed(p.atoms), *sorted(p.others), *chain(*(t.items() for t in p[4:8])))
            for p in self.parts
        ]
        # A cache may hold this for long, and a parametrized module's class holds that module.
        layout.append(tuple(weakref.ref(part.cls) for part in self.parts))
        self.layout = (self.params.stop, *self.shapes[: self.buffers.stop], *self.names, *layout)
        self._hash = hash(self.layout)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, ModuleSpec) and self.layout == other.layout)

    def __deepcopy__(self, memo: Any) -> ModuleSpec:
        # A deep copy would share its functions, which reach the old tensors, with the original.
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"sources": (), "layout": ()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.originals = {id(entry[1]): entry for entry in self.originals.values()}
        self.affected = {id(value): value for value in self.affected.values()}
        self.__post_init__()

    def __repr__(self) -> str:
        return self.class_name

    @property
    def class_name(self) -> str:
        return self.parts[0].cls.__name__

    @functools.cached_property
    def slots(self) -> dict[str, int]:
        """The index of each parameter and buffer."""
        return {name: index for index, name in enumerate(self.names[: self.buffers.stop])}

    @functools.cached_property
    def aliases(self) -> dict[str, str]:
        """For each further name of a tied tensor, the name that it goes by."""
        net = self.build([torch.empty(0) for _ in self.names])[0]
        first = {id(t): name for name, t in chain(net.named_parameters(), net.named_buffers())}
        every = chain(
            net.named_parameters(remove_duplicate=False), net.named_buffers(remove_duplicate=False)
        )
        return {name: first[id(t)] for name, t in every if name != first[id(t)]}

    def with_training(self, training: bool) -> ModuleSpec:
        parts = [p._replace(atoms=p.atoms | {"training": training}) for p in self.parts]
        return dataclasses.replace(self, parts=parts)

    def build(self, tensors: Sequence[Tensor]) -> list[nn.Module]:
        """A private copy of every module, the root first, holding `tensors`.

        The derived attributes may be left out; the copy then raises if it reads one.
        """
        copies = [object.__new__(part.cls) for part in self.parts]
        for part, module in zip(self.parts, copies, strict=True):
            state = module.__dict__
            state.update(part.atoms)
            for name in _HOOKS:
                state[name] = OrderedDict()
            state[_TRANSIENT] = set(part.transient)
            state[_TRAINABLE] = part.trainable
            state["_parameters"] = _filled(part.params, tensors)
            state["_buffers"] = _filled(part.buffers, tensors)
            state["_modules"] = _filled(part.children, copies)
            if part.numbers:
                state.update(_filled(part.numbers, tensors))
        if not self.is_plain:
            new = [*tensors, *map(Derived, self.names[len(tensors) :]), *copies]
            replaced = {key: new[index] for key, (index, _) in self.originals.items()}
            relink = objects.Relinker(replaced, self.affected)
            for part, module in zip(self.parts, copies, strict=True):
                module.__dict__.update({name: relink(v) for name, v in part.others.items()})
        return copies

    def read_buffers(self, copies: Sequence[nn.Module], before: Sequence[Tensor]) -> list[Tensor]:
        """The buffers that `copies` hold now; a forward pass may have assigned new tensors."""
        after = list(before)
        for part, module in zip(self.parts, copies, strict=True):
            for name, index in part.buffers.items():
                now = module._buffers.get(name)
                if index is not None and now is not None and now is not before[index]:
                    after[index] = now
        return after[self.buffers]


def _filled(table: dict[str, Any], values: Sequence[Any]) -> dict[str, Any]:
    return {name: None if index is None else values[index] for name, index in table.items()}


def _typed(atoms: dict[str, Any]) -> frozenset[Any]:
    """`1`, `1.0` and `True` are equal, and give different results."""
    return frozenset((name, type(value), value) for name, value in atoms.items())


def _attributes(module: nn.Module) -> dict[str, Any]:
    """A module's own attributes; a wrapper keeps none, and just calls the module inside."""
    state = vars(module)
    if isinstance(module, _WRAPPERS) or internals.is_compiled_wrapper(module):
        own = {name: state[name] for name in _BASE if name in state}
        state = own | {"training": module.training, "forward": next(module.children())}
    hooks = {name: state[name] for name in _HOOKS if state[name]}
    return {name: value for name, value in state.items() if name not in _HANDLED} | hooks


def _check_supported(modules: dict[str, nn.Module]) -> None:
    for path, module in modules.items():
        where = repr(path) if path else type(module).__name__
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(
                f"{where} is a TorchScript module, whose tensors cannot be replaced. "
                "Pass the Python module that it was made from."
            )
        tensors: list[Any] = [*module._parameters.values(), *module._buffers.values()]
        kinds = {cls.__name__ for value in (module, *tensors) for cls in type(value).__mro__}
        for kind in sorted(kinds & _SHARDED):
            raise TypeError(
                f"{where} is sharded ({kind}), but every process needs the whole of each weight. "
                "Pass the unsharded module, and spread the clients with group=."
            )
        if any(map(nn.parameter.is_lazy, tensors)):
            raise ValueError(
                f"{where} is a lazy module that has no shapes yet. Run it on one batch first."
            )


def _owned(modules: dict[str, nn.Module], table: str) -> Iterator[tuple[str, Any]]:
    for path, module in modules.items():
        for name, value in vars(module)[table].items():
            yield f"{path}.{name}".lstrip("."), value


def _take_apart(root: nn.Module) -> tuple[ModuleSpec, list[Tensor]]:
    modules = dict(root.named_modules())
    _check_supported(modules)
    attributes = {path: _attributes(module) for path, module in modules.items()}
    seen = {id(None), *map(id, modules.values())}

    def unseen(named: Iterator[tuple[str, Any]]) -> list[tuple[str, Any]]:
        return [(name, t) for name, t in named if id(t) not in seen and not seen.add(id(t))]  # type: ignore[func-returns-value]

    parameters = unseen(_owned(modules, "_parameters"))
    buffers = unseen(_owned(modules, "_buffers"))
    # No op stacks the compressed layouts, so those are constants, as plain attributes are.
    plain = [(name, b) for name, b in buffers if b.layout not in (torch.strided, torch.sparse_coo)]
    buffers = [(name, b) for name, b in buffers if b.layout in (torch.strided, torch.sparse_coo)]
    own = {id(parameter) for _, parameter in parameters}
    derived: list[tuple[str, Any]] = []
    containers = {}
    for path, module in modules.items():
        for name in getattr(type(module), "_numbers_as_tensors", ()):
            if type(attributes[path].get(name)) in (int, float):
                attributes[path][name] = _Number(attributes[path][name])
        for name, value in attributes[path].items():
            for item in objects.nested(value, seen):
                if isinstance(item, objects.CONTAINERS):
                    containers[id(item)] = item
                elif isinstance(item, Tensor | _Number):
                    stale = isinstance(item, Tensor) and own & set(map(id, graphs.leaves([item])))
                    (derived if stale else plain).append((f"{path}.{name}".lstrip("."), item))

    learning = {id(m._parameters[name]) for m in modules.values() for name in _trainable(m)}
    trainable = [(name, p) for name, p in parameters if id(p) in learning]
    frozen = [(name, p) for name, p in parameters if id(p) not in learning]
    named = [*trainable, *frozen, *buffers, *plain, *derived]
    tensors = [t.tensor() if isinstance(t, _Number) else t for _, t in named]
    slot = {id(t): index for index, (_, t) in enumerate(named)}
    place = {id(module): index for index, module in enumerate(modules.values())}

    parts = [_part(path, modules[path], attributes[path], slot, place) for path in modules]
    roots = [value for part in parts for value in part.others.values()]
    everything = [*(t for _, t in named), *modules.values()] if roots else []
    originals = {id(value): (index, value) for index, value in enumerate(everything)}
    inside = [item for c in containers.values() for item in objects.items_of(c)]
    affected = containers | objects.reaching(roots + inside, originals.keys() | containers.keys())

    edges = [len(trainable), len(parameters), len(parameters) + len(buffers)]
    edges.append(edges[-1] + len(plain))
    groups = [slice(*pair) for pair in pairwise([0, *edges])]
    names, shapes = [name for name, _ in named], [t.shape for t in tensors]
    state = tensors[: edges[2]]
    marks = [(type(p), internals.users_attributes(p)) for p in state[: len(parameters)]]
    rest: Any = *groups, marks, list(map(weakref.ref, state)), overlapping(tensors[: edges[3]])
    return ModuleSpec(parts, names, shapes, originals, affected, *rest), tensors


def _trainable(module: nn.Module) -> frozenset[str]:
    own = frozenset(n for n, p in module._parameters.items() if p is not None and p.requires_grad)
    return vars(module).get(_TRAINABLE, own)


@dataclasses.dataclass(eq=False)
class _Number:
    """An attribute named in its class's `_numbers_as_tensors`, such as a learning rate.

    Copies hold it as a tensor, so that compiled code takes it as an input, not a constant.
    """

    value: float

    def tensor(self) -> Tensor:
        with torch.inference_mode(False):
            return torch.tensor(self.value, dtype=torch.float64, device="cpu")


def _part(path: str, module: nn.Module, attributes: dict[str, Any], slot: Any, place: Any) -> Part:
    numbers = {name: slot[id(v)] for name, v in attributes.items() if isinstance(v, _Number)}
    rest = {name: value for name, value in attributes.items() if name not in numbers}
    return Part(
        path,
        type(module),
        atoms={name: value for name, value in rest.items() if objects.is_atom(value)},
        others={name: value for name, value in rest.items() if not objects.is_atom(value)},
        params={name: slot.get(id(p)) for name, p in module._parameters.items()},
        buffers={name: slot.get(id(b)) for name, b in module._buffers.items()},
        children={name: place.get(id(child)) for name, child in module._modules.items()},
        numbers=numbers,
        transient=frozenset(module._non_persistent_buffers_set),
        trainable=_trainable(module),
    )


class _Remembered:
    """A plain blueprint, with a check that the module still matches it which takes microseconds."""

    def __init__(self, root: nn.Module, module_spec: ModuleSpec, tensors: list[Tensor]) -> None:
        self.module_spec, self.tensors = module_spec, tensors
        key = id(root)
        self._forget = weakref.ref(root, lambda _: _remembered.pop(key, None))
        states = [vars(module) for module in root.modules()]
        tables = [state[name] for state in states for name in (*_TABLES, *_HOOKS)]
        self._snapshot = objects.Snapshot([*states, *tables, *map(vars, tensors)])
        self._facts = list(map(_FACTS, tensors))
        self._children = list(root.modules())[1:]
        self._classes = [part.cls for part in module_spec.parts]

    def is_current(self, root: nn.Module) -> bool:
        return (
            self._snapshot.is_current()
            and [type(root), *map(type, self._children)] == self._classes
            and list(map(_FACTS, self.tensors)) == self._facts
        )


_FACTS = operator.attrgetter("requires_grad", "shape")
_remembered: dict[int, _Remembered] = {}


def take_apart(module: nn.Module) -> tuple[ModuleSpec, list[Tensor]]:
    """The blueprint of `module` as it is now, and its tensors in the blueprint's order."""
    known = _remembered.get(id(module))
    if known is not None and known.module_spec.numbers and scope.tracing():
        known = None  # A trace must see the same, whether or not the module was met before.
    if known is not None and known.is_current(module):
        return known.module_spec, known.tensors
    module_spec, tensors = _take_apart(module)
    _remembered.pop(id(module), None)
    # A number that became a tensor inside a transform or a trace must not outlive it.
    if module_spec.is_plain and not (functorch.transforms_active() or scope.tracing()):
        _remembered[id(module)] = _Remembered(module, module_spec, tensors)
    return module_spec, tensors
