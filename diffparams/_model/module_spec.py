"""All of a module tree but its tensors, from which private copies of the module are built.

The user's code never runs on the user's module with other tensors swapped in. That would be wrong
with threads, with a loss that also reads the original, and with a module that writes to itself.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from diffparams._torch import modules as torch_modules
from diffparams._utils import objects
from diffparams._utils.relinking import Relinker

if TYPE_CHECKING:
    from diffparams._model.module_copy import ReusableCopy

Item = TypeVar("Item")

TRAINABLE_NAMES = "_diffparams_trainable"
"""The attribute of a copy that names its trainable parameters. `requires_grad` does not tell."""


class ParameterKind(NamedTuple):
    """The class of a parameter, and the attributes that the user has given it."""

    cls: type[Tensor]
    attributes: dict[str, object]


_USUAL_KIND = ParameterKind(cls=nn.Parameter, attributes={})


class Pin(NamedTuple):
    """A parameter that a snapshot or a result shares with its module.

    Attributes:
        version: Its count of writes at that time.
        checksum: That of its values, if it is frozen. `load_state_dict` writes the same ones again.
    """

    position: int
    tensor: weakref.ref[Tensor]
    version: int
    checksum: Tensor | None


class Part(NamedTuple):
    """One module of the tree.

    Attributes:
        path: Its name in the root's `named_modules()`.
        cls: Its class.
        atoms: The attributes that are immutable and reach nothing, which all copies share.
        others: The other attributes, hooks included, of which a copy may need a version of its own.
        params: The index of each parameter among the tensors, or None for an empty slot.
        buffers: Likewise for the buffers.
        children: The index of each child among the parts, or None for an empty slot.
        numbers: The index of the tensor that stands for each number, such as a learning rate.
        transient: The buffers that are left out of `state_dict()`.
        trainable: The parameters that require grad.
    """

    path: str
    cls: type[nn.Module]
    atoms: dict[str, Any]
    others: dict[str, Any]
    params: dict[str, int | None]
    buffers: dict[str, int | None]
    children: dict[str, int | None]
    numbers: dict[str, int]
    transient: frozenset[str]
    trainable: frozenset[str]

    def tables(self) -> tuple[Mapping[str, int | None], ...]:
        """Return the tables that map names to indices."""
        return self.params, self.buffers, self.children, self.numbers

    def has_attribute(self, name: str) -> bool:
        """Return whether the module has a plain attribute, a tensor or a child of this name."""
        return any(name in table for table in (self.atoms, self.others, *self.tables()))

    def layout(self) -> tuple[object, ...]:
        """Return what must be equal for two parts of the same class to count as equal."""
        # `1`, `1.0` and `True` are equal, and give different results.
        atoms = frozenset((name, type(value), value) for name, value in self.atoms.items())
        slots = [slot for table in self.tables() for slot in table.items()]
        return self.path, atoms, *sorted(self.others), *slots


class Derived:
    """Stands in for an attribute that was computed from the user's parameters before the call."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: object) -> NoReturn:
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
    def __torch_function__(
        cls, func: object, types: object, args: object, kwargs: object = None
    ) -> NoReturn:
        operands = objects.nested([args, kwargs], set())
        derived = next(operand for operand in operands if isinstance(operand, Derived))
        derived._refuse()


@dataclasses.dataclass(eq=False, repr=False)
class ModuleSpec:
    """All of a module tree but its tensors.

    The tensors are numbered: first the trainable parameters, then the frozen ones, the buffers, the
    plain tensor attributes, and last the attributes that were derived from the parameters. Two
    specs are equal when their classes, names, shapes and immutable attributes are.

    Attributes:
        parts: The modules, the root first.
        names: The name of each tensor.
        shapes: The shape of each tensor in one model. In a stack, any may have a further axis.
        originals: By id, the user's tensors and modules that `Part.others` may reach. Each comes
            with its index in the list of all tensors followed by all modules.
        affected: By id, the objects of which each copy needs a version of its own.
        params: Where the trainable parameters are among the tensors. So too `frozen`, `buffers`
            and `attributes`.
        left_out: How many of the frozen parameters, from the first, are trainable in the module,
            and have only been left out by a verb's `only`.
        kinds: The class and the attributes of each parameter.
        sources: The module's parameters and buffers, while they live.
        overlaps: The pairs of tensors that share memory, which their copies do not.
        pins: In a snapshot, the frozen parameters that must not change.
        is_plain: Whether no module has any of `Part.others`.
        has_history: Whether a buffer is part of a graph.
        idle_copies: The cached copy of the module, while no call is using it. It lives as long as
            this spec, so that it keeps nothing of the user's alive for longer than a Model does.
        narrowings: The spec for each `only` that a verb was given with this one.
    """

    HOOKS: ClassVar = torch_modules.HOOKS

    parts: list[Part]
    names: list[str]
    shapes: list[torch.Size]
    originals: dict[int, tuple[int, object]]
    affected: dict[int, object]
    params: slice
    frozen: slice
    buffers: slice
    attributes: slice
    left_out: int = 0
    kinds: Sequence[ParameterKind] = ()
    sources: Sequence[weakref.ref[Tensor]] = ()
    overlaps: Sequence[tuple[int, int]] = ()
    pins: Sequence[Pin] = ()

    def __post_init__(self) -> None:
        buffers = [source() for source in self.sources[self.frozen.stop :]]
        self.has_history = any(
            buffer is not None and buffer.grad_fn is not None for buffer in buffers
        )
        self.has_special_kinds = any(kind != _USUAL_KIND for kind in self.kinds)
        self.is_plain = not any(part.others for part in self.parts)
        self.numbers = [index for part in self.parts for index in part.numbers.values()]
        self.classes = list(dict.fromkeys(part.cls for part in self.parts))
        self.param_names = self.names[self.params]
        self.idle_copies: list[ReusableCopy] = []
        self.narrowings: dict[tuple[str, ...], ModuleSpec] = {}
        self.trainable_count = self.params.stop + self.left_out
        self.layout = (
            self.params.stop,
            self.left_out,
            *self.shapes[: self.buffers.stop],
            *self.names,
            *(part.layout() for part in self.parts),
            # A cache may hold this for long, and a parametrized module's class holds that module.
            tuple(weakref.ref(part.cls) for part in self.parts),
        )
        self._hash = hash(self.layout)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, ModuleSpec) and self.layout == other.layout)

    def __deepcopy__(self, memo: object) -> ModuleSpec:
        # A deep copy would share its functions, which reach the old tensors, with the original.
        return self

    def __getstate__(self) -> dict[str, object]:
        transient = ("sources", "pins", "layout", "idle_copies", "narrowings")
        return vars(self) | dict.fromkeys(transient, ())

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.originals = {id(value): (index, value) for index, value in self.originals.values()}
        self.affected = {id(value): value for value in self.affected.values()}
        self.__post_init__()

    def __repr__(self) -> str:
        return self.class_name

    @property
    def class_name(self) -> str:
        """The name of the root module's class."""
        return self.parts[0].cls.__name__

    @functools.cached_property
    def slots(self) -> dict[str, int]:
        """The index of each parameter and buffer, by name."""
        return {name: index for index, name in enumerate(self.names[: self.buffers.stop])}

    @functools.cached_property
    def aliases(self) -> dict[str, str]:
        """For each further name of a tied tensor, the name that it goes by."""
        stand_ins = [torch.empty(0) for _ in self.names]
        main_names = dict(zip(map(id, stand_ins), self.names, strict=True))
        net = self.build(stand_ins)[0]
        every_name = [
            *net.named_parameters(remove_duplicate=False),
            *net.named_buffers(remove_duplicate=False),
        ]
        return {
            name: main_names[id(tensor)]
            for name, tensor in every_name
            if name != main_names[id(tensor)]
        }

    def with_training(self, training: bool) -> ModuleSpec:
        """Return the spec of the module after `train(training)`."""
        parts = [part._replace(atoms=part.atoms | {"training": training}) for part in self.parts]
        return dataclasses.replace(self, parts=parts)

    def with_pins(self, pins: Sequence[Pin]) -> ModuleSpec:
        """Return an equal spec with other `pins`, which shares this one's cached copy."""
        pinned = object.__new__(ModuleSpec)
        vars(pinned).update(vars(self), pins=pins)
        return pinned

    def build(self, tensors: Sequence[Tensor]) -> list[nn.Module]:
        """Return a private copy of every module, the root first, that holds `tensors` for good."""
        copies = self.build_structure()
        for part, module in zip(self.parts, copies, strict=True):
            vars(module)[torch_modules.PARAMETERS] = _looked_up(part.params, tensors)
            vars(module)[torch_modules.BUFFERS] = _looked_up(part.buffers, tensors)
        self.link_attributes(copies, tensors)
        return copies

    def build_structure(self) -> list[nn.Module]:
        """Return a copy of every module, with None for each tensor, and without `Part.others`."""
        copies = [object.__new__(part.cls) for part in self.parts]
        for part, module in zip(self.parts, copies, strict=True):
            state = vars(module)
            state.update(part.atoms)
            for name in torch_modules.HOOKS:
                state[name] = OrderedDict()
            state[torch_modules.NON_PERSISTENT] = set(part.transient)
            state[torch_modules.PARAMETERS] = dict.fromkeys(part.params)
            state[torch_modules.BUFFERS] = dict.fromkeys(part.buffers)
            state[torch_modules.CHILDREN] = _looked_up(part.children, copies)
            state[TRAINABLE_NAMES] = part.trainable
        return copies

    def link_attributes(self, copies: Sequence[nn.Module], tensors: Sequence[Tensor]) -> None:
        """Give `copies` the attributes that `functional_call` cannot reach.

        These are lists of parameters, lambdas over `self`, hooks and the like, each in a version
        that points to `copies` and `tensors`. The derived attributes may be left out of `tensors`.
        A copy then raises if it reads one.
        """
        if self.numbers:
            for part, module in zip(self.parts, copies, strict=True):
                vars(module).update(_looked_up(part.numbers, tensors))
        if self.is_plain:
            return
        missing = [Derived(name) for name in self.names[len(tensors) :]]
        everything = [*tensors, *missing, *copies]
        replacements = {key: everything[index] for key, (index, _) in self.originals.items()}
        relink = Relinker(replacements, self.affected)
        for part, module in zip(self.parts, copies, strict=True):
            for name, value in part.others.items():
                vars(module)[name] = relink(value)


def _looked_up(table: Mapping[str, int | None], items: Sequence[Item]) -> dict[str, Item | None]:
    return {name: None if index is None else items[index] for name, index in table.items()}
