"""Take a module apart into its tensors and a `ModuleSpec`."""

from __future__ import annotations

import dataclasses
import operator
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diffparams._model import sharing
from diffparams._model.module_spec import TRAINABLE_NAMES, ModuleSpec, ParameterKind, Part
from diffparams._ops.backward import ParameterHooks
from diffparams._ops.layers import PARAMETER_HOOKS
from diffparams._torch import functorch, graphs, internals
from diffparams._torch import modules as torch_modules
from diffparams._utils import call_context, objects, reachability
from diffparams._utils.cache import Cache

_NO_ATTRIBUTES = {
    *torch_modules.TABLES,
    *torch_modules.HOOKS,
    torch_modules.NON_PERSISTENT,
    torch_modules.COMPILED_CALL,
    TRAINABLE_NAMES,
}
"""The entries of a module's `__dict__` that a copy does not simply inherit."""
_SHARDED_CLASSES = {"DTensor", "FSDPModule", "FullyShardedDataParallel"}
_WRAPPER_CLASSES = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_STACKABLE_LAYOUTS = (torch.strided, torch.sparse_coo)

Modules = dict[str, nn.Module]
"""The modules of a tree, by their paths."""


def take_apart(module: nn.Module) -> tuple[ModuleSpec, list[Tensor]]:
    """Return the spec of `module` as it is at this moment, and its tensors in the spec's order."""
    cached = _cache.get(id(module))
    if cached is not None and cached.is_current(module):
        # A trace must see numbers become tensors, whether or not the module was met before.
        must_trace_numbers = cached.spec.numbers and call_context.is_tracing()
        if not must_trace_numbers:
            return cached.spec, cached.tensors

    spec, tensors = _take_apart(module)
    _cache.discard(id(module))
    # A number that became a tensor inside a transform or a trace must not outlive it.
    if spec.is_plain and not (functorch.transforms_active() or call_context.is_tracing()):
        _cache[id(module)] = _CachedSpec(module, spec, tensors)
    return spec, tensors


class _CachedSpec:
    """A plain module's spec, with a check that it still matches which takes microseconds.

    It holds the root only weakly, and leaves the cache when the root dies.
    """

    def __init__(self, root: nn.Module, spec: ModuleSpec, tensors: list[Tensor]) -> None:
        self.spec = spec
        self.tensors = tensors
        key = id(root)
        self._root = weakref.ref(root, lambda _: _cache.discard(key))

        modules = list(root.modules())
        states = [vars(module) for module in modules]
        table_names = (*torch_modules.TABLES, *torch_modules.HOOKS)
        tables = [state[name] for state in states for name in table_names]
        self._snapshot = objects.Snapshot([*states, *tables, *map(vars, tensors)])
        self._descendants = modules[1:]
        self._classes = [part.cls for part in spec.parts]
        self._flags_and_shapes = list(map(_flag_and_shape, tensors))

    def is_current(self, root: nn.Module) -> bool:
        """Return whether taking `root` apart again would give the same."""
        return (
            self._snapshot.is_current()
            and [type(root), *map(type, self._descendants)] == self._classes
            and list(map(_flag_and_shape, self.tensors)) == self._flags_and_shapes
            and not any(map(internals.has_hooks, self.tensors[self.spec.params]))
        )


_flag_and_shape = operator.attrgetter("requires_grad", "shape")
_cache: Cache[_CachedSpec] = Cache(maxsize=4096)


@dataclasses.dataclass(eq=False)
class _Number:
    """An attribute that is named in its class's `_numbers_as_tensors`, such as a learning rate.

    Copies hold it as a tensor, so that compiled code takes it as an input and not as a constant.
    """

    value: float


class _Named(NamedTuple):
    """A tensor of the module, or a number that will become one, under its first name."""

    name: str
    value: Tensor | _Number

    def tensor(self) -> Tensor:
        if isinstance(self.value, Tensor):
            return self.value
        with torch.inference_mode(mode=False):
            return torch.tensor(self.value.value, dtype=torch.float64, device="cpu")


class _Inventory:
    """The tensors of a module tree, each once, sorted into the groups of a `ModuleSpec`.

    Attributes:
        containers: By id, the lists, dicts and the like that the attributes hold.
    """

    def __init__(self, modules: Modules, attributes: dict[str, dict[str, Any]]) -> None:
        self.trainable: list[_Named] = []
        self.frozen: list[_Named] = []
        self.buffers: list[_Named] = []
        self.plain: list[_Named] = []
        self.derived: list[_Named] = []
        self.containers: dict[int, Any] = {}
        self._seen = {id(None), *map(id, modules.values())}
        self._add_parameters(modules)
        self._add_buffers(modules)
        self._add_attributes(attributes)

    def everything(self) -> list[_Named]:
        """Return all the groups in one list, in the order in which a spec numbers them."""
        return [*self.trainable, *self.frozen, *self.buffers, *self.plain, *self.derived]

    def _add_parameters(self, modules: Modules) -> None:
        trainable_ids = {
            id(vars(module)[torch_modules.PARAMETERS][name])
            for module in modules.values()
            for name in _trainable_names(module)
        }
        for name, parameter in self._unseen(modules, torch_modules.PARAMETERS):
            if id(parameter) in trainable_ids:
                self.trainable.append(_Named(name, parameter))
            else:
                self.frozen.append(_Named(name, parameter))

    def _add_buffers(self, modules: Modules) -> None:
        for name, buffer in self._unseen(modules, torch_modules.BUFFERS):
            if buffer.layout in _STACKABLE_LAYOUTS:
                self.buffers.append(_Named(name, buffer))
            else:
                # No op stacks the compressed layouts, so they are constants, as attributes are.
                self.plain.append(_Named(name, buffer))

    def _unseen(self, modules: Modules, table: str) -> list[tuple[str, Tensor]]:
        named = []
        for path, module in modules.items():
            for name, tensor in vars(module)[table].items():
                if id(tensor) not in self._seen:
                    self._seen.add(id(tensor))
                    named.append((_joined(path, name), tensor))
        return named

    def _add_attributes(self, attributes: dict[str, dict[str, Any]]) -> None:
        parameter_ids = {id(named.value) for named in (*self.trainable, *self.frozen)}
        for path, values in attributes.items():
            for name, value in values.items():
                for item in objects.nested(value, self._seen):
                    if isinstance(item, objects.CONTAINERS):
                        self.containers[id(item)] = item
                    elif isinstance(item, Tensor) and _is_derived(item, parameter_ids):
                        self.derived.append(_Named(_joined(path, name), item))
                    elif isinstance(item, Tensor | _Number):
                        self.plain.append(_Named(_joined(path, name), item))


def _is_derived(tensor: Tensor, parameter_ids: set[int]) -> bool:
    """Return whether the graph of `tensor` leads to one of the parameters."""
    return not parameter_ids.isdisjoint(map(id, graphs.leaves([tensor])))


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _take_apart(root: nn.Module) -> tuple[ModuleSpec, list[Tensor]]:
    modules = dict(root.named_modules())
    for path, module in modules.items():
        _check_supported(module, path)
    attributes = {path: _attributes(module) for path, module in modules.items()}
    inventory = _Inventory(modules, attributes)
    named = inventory.everything()
    tensors = [entry.tensor() for entry in named]

    values = [entry.value for entry in named]
    indices = _indices_by_id(values) | _indices_by_id([*modules.values()])
    parts = [_part(path, modules[path], attributes[path], indices) for path in modules]
    originals, affected = _objects_to_relink(parts, [*values, *modules.values()], inventory)

    params = slice(0, len(inventory.trainable))
    frozen = slice(params.stop, params.stop + len(inventory.frozen))
    buffers = slice(frozen.stop, frozen.stop + len(inventory.buffers))
    plain = slice(buffers.stop, buffers.stop + len(inventory.plain))
    spec = ModuleSpec(
        parts=parts,
        names=[entry.name for entry in named],
        shapes=[tensor.shape for tensor in tensors],
        originals=originals,
        affected=affected,
        params=params,
        frozen=frozen,
        buffers=buffers,
        attributes=plain,
        kinds=[_kind_of(parameter) for parameter in tensors[: frozen.stop]],
        sources=[weakref.ref(tensor) for tensor in tensors[: buffers.stop]],
        overlaps=sharing.overlapping(tensors[: plain.stop]),
    )
    return spec, tensors


def _indices_by_id(values: list[Any]) -> dict[int, int]:
    return {id(value): index for index, value in enumerate(values)}


def _kind_of(parameter: Tensor) -> ParameterKind:
    return ParameterKind(cls=type(parameter), attributes=internals.users_attributes(parameter))


def _objects_to_relink(
    parts: list[Part], tensors_and_modules: list[object], inventory: _Inventory
) -> tuple[dict[int, tuple[int, object]], dict[int, object]]:
    """Return the `originals` and the `affected` objects of a `ModuleSpec`."""
    roots = [value for part in parts for value in part.others.values()]
    if not roots:
        return {}, {}
    originals = {id(value): (index, value) for index, value in enumerate(tensors_and_modules)}
    containers = inventory.containers
    for container in containers.values():
        roots.extend(objects.items_of(container))
    reaching = reachability.reaching(roots, originals.keys() | containers.keys())
    held = _containers_held_by(reaching.values(), known={*originals, *containers})
    if held:
        containers |= held
        reaching = reachability.reaching(roots, originals.keys() | containers.keys()) | reaching
    return originals, containers | reaching


def _containers_held_by(helpers: Iterable[object], known: set[int]) -> dict[int, object]:
    """Return, by id, the lists, dicts and the like in the attributes of objects that get copied.

    A copy that shared them would leave its own methods and tensors in the user's object.
    """
    containers: dict[int, object] = {}
    for helper in helpers:
        if not objects.is_plain_instance(helper):
            continue
        for value in objects.attributes_of(helper).values():
            for item in objects.nested(value, known):
                if isinstance(item, objects.CONTAINERS):
                    containers[id(item)] = item
    return containers


def _attributes(module: nn.Module) -> dict[str, Any]:
    """Return a module's attributes and its tables of hooks, if those are not empty."""
    state = vars(module)
    if isinstance(module, _WRAPPER_CLASSES) or internals.is_compiled_wrapper(module):
        # The copy of a wrapper keeps none of its machinery, and just calls the module inside.
        state = {name: state[name] for name in torch_modules.BASE_STATE if name in state}
        state["training"] = module.training
        state["forward"] = next(module.children())

    attributes = {name: value for name, value in state.items() if name not in _NO_ATTRIBUTES}
    for name in torch_modules.HOOKS:
        if state[name]:
            attributes[name] = state[name]
    parameter_hooks = _parameter_hooks(module)
    if parameter_hooks:
        attributes[PARAMETER_HOOKS] = parameter_hooks
    for name in getattr(type(module), "_numbers_as_tensors", ()):
        if type(attributes.get(name)) in (int, float):
            attributes[name] = _Number(attributes[name])
    return attributes


def _parameter_hooks(module: nn.Module) -> dict[str, ParameterHooks]:
    """Return the hooks on the module's own trainable parameters. A copy has them noted already."""
    if TRAINABLE_NAMES in vars(module):
        return {}
    hooks = {}
    for name, parameter in vars(module)[torch_modules.PARAMETERS].items():
        if parameter is not None and parameter.requires_grad and internals.has_hooks(parameter):
            hooks[name] = ParameterHooks(
                on_gradient=internals.gradient_hooks(parameter),
                after_accumulation=internals.post_accumulate_hooks(parameter),
            )
    return hooks


def _trainable_names(module: nn.Module) -> frozenset[str]:
    state = vars(module)
    if TRAINABLE_NAMES in state:
        return state[TRAINABLE_NAMES]
    return frozenset(
        name
        for name, parameter in state[torch_modules.PARAMETERS].items()
        if parameter is not None and parameter.requires_grad
    )


def _part(
    path: str, module: nn.Module, attributes: dict[str, Any], indices: dict[int, int]
) -> Part:
    """Describe one module. `indices` has the index of each tensor and of each module, by id."""
    atoms = {}
    others = {}
    numbers = {}
    for name, value in attributes.items():
        if isinstance(value, _Number):
            numbers[name] = indices[id(value)]
        elif objects.is_atom(value):
            atoms[name] = value
        else:
            others[name] = value

    def indexed(table: str) -> dict[str, int | None]:
        return {name: indices.get(id(value)) for name, value in vars(module)[table].items()}

    return Part(
        path=path,
        cls=type(module),
        atoms=atoms,
        others=others,
        params=indexed(torch_modules.PARAMETERS),
        buffers=indexed(torch_modules.BUFFERS),
        children=indexed(torch_modules.CHILDREN),
        numbers=numbers,
        transient=frozenset(vars(module)[torch_modules.NON_PERSISTENT]),
        trainable=_trainable_names(module),
    )


def _check_supported(module: nn.Module, path: str) -> None:
    where = repr(path) if path else type(module).__name__
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            f"{where} is a TorchScript module, whose tensors cannot be replaced. "
            "Pass the Python module that it was made from."
        )

    state = vars(module)
    tensors = [*state[torch_modules.PARAMETERS].values(), *state[torch_modules.BUFFERS].values()]
    class_names = {cls.__name__ for value in (module, *tensors) for cls in type(value).__mro__}
    sharded = class_names & _SHARDED_CLASSES
    if sharded:
        raise TypeError(
            f"{where} is sharded ({min(sharded)}), but every process needs the whole of each "
            "weight. Pass the unsharded module, and spread the clients with group=."
        )
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ValueError(
            f"{where} is a lazy module that has no shapes yet. Run it on one batch first."
        )
