"""What a name given to `Taps` or `taps=` stands for."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor, nn

from diffparams._utils import bytecode, objects


def check_names(names: object, what: str) -> tuple[str, ...]:
    """Check that the argument `what` is a list of names, and return them without repeats."""
    if isinstance(names, str):
        raise TypeError(f"{what} must be a list of names, not one. Write [{names!r}].")
    if not isinstance(names, Iterable):
        raise TypeError(f"{what} must be a list of names, not a {type(names).__name__}.")
    listed = list(names)
    for name in listed:
        if not isinstance(name, str):
            raise TypeError(f"{what} must be a list of names, not hold a {type(name).__name__}.")
    return tuple(dict.fromkeys(listed))


class Names:
    """Sorts names by kind. Attributes and marks come to exist only when the code runs.

    Attributes:
        modules, parameters: By name.
        marks: The other names, any of which `tap` may be given.
        attributes: For those of them that a module may be assigned, the module and the attribute.
    """

    def __init__(self, root: nn.Module | None, names: tuple[str, ...]) -> None:
        self._modules: dict[str, nn.Module] = {}
        self._parameters: dict[str, Tensor] = {}
        if root is not None:
            self._modules.update(root.named_modules(remove_duplicate=False))
            self._parameters.update(root.named_parameters(remove_duplicate=False))

        self.modules: dict[str, nn.Module] = {}
        self.parameters: dict[str, Tensor] = {}
        self.marks: list[str] = []
        self.attributes: dict[str, tuple[nn.Module, str]] = {}
        for name in names:
            if name in self._modules:
                _check_is_called(name, self._modules[name])
                self.modules[name] = self._modules[name]
            elif name in self._parameters:
                self.parameters[name] = self._parameters[name]
            else:
                self.marks.append(name)
                path, _, attribute = name.rpartition(".")
                if path in self._modules:
                    self.attributes[name] = (self._modules[path], attribute)

    def _class_codes(self) -> Iterator[_ClassCode]:
        return map(_class_code_of, self._modules.values())

    def is_expected(self, name: str) -> bool:
        """Return whether the module or its code shows that `name` is right, before it has run."""
        if name not in self.marks or any(name in code.marks for code in self._class_codes()):
            return True
        if name not in self.attributes:
            return False
        module, attribute = self.attributes[name]
        return attribute in _class_code_of(module).assigned

    def refuse_misspelt(self) -> None:
        """Raise for a name that is nearly one of the module's, if its code cannot make that up."""
        if self.marks and not any(source.makes_up_names for source in self._class_codes()):
            known = set(self._known())
            for name in self.marks:
                if name not in known and self._matches(name, cutoff=0.75):
                    raise self.unknown(name)

    def _known(self) -> Iterator[str]:
        """Yield the names of the submodules, the parameters and the attributes for tensors."""
        yield from filter(None, self._modules)
        yield from self._parameters
        for path, module in self._modules.items():
            tensors = [name for name, value in vars(module).items() if isinstance(value, Tensor)]
            for name in (*tensors, *_class_code_of(module).assigned):
                yield f"{path}.{name}".lstrip(".")

    def _matches(self, name: str, cutoff: float, more: Iterable[str] = ()) -> list[str]:
        known = sorted({*self._known(), *more} - {name})
        nested = [other for other in known if other.endswith(f".{name}")]
        return difflib.get_close_matches(name, known, n=3, cutoff=cutoff) or nested[:3]

    def unknown(self, name: str, marks: Iterable[str] = ()) -> ValueError:
        """Return the error for a name that stands for nothing. `tap` was given the `marks`."""
        close = self._matches(name, 0.6, marks)
        if close:
            hint = f"Did you mean {' or '.join(map(repr, close))}?"
        else:
            known = list(dict.fromkeys((*marks, *self._known())))
            listed = ", ".join(map(repr, known[:8]))
            if len(known) > 8:
                listed += ", ..."
            hint = f"There are {listed or 'none'}."
        kinds = "a name that tap() was given in uncompiled code"
        if self._modules:
            root = type(self._modules[""]).__name__
            kinds = f"a submodule, a parameter or an assigned attribute of {root}, nor {kinds}"
        return ValueError(f"{name!r} is not {kinds}. {hint}")


def _check_is_called(name: str, module: nn.Module) -> None:
    if type(module).forward is nn.Module.forward and "forward" not in vars(module):
        raise ValueError(
            f"{name!r} is a {type(module).__name__}, which is never called. "
            "Watch the modules or parameters inside it."
        )


class _ClassCode(NamedTuple):
    """What the methods of a class say, apart from those that come with torch."""

    assigned: tuple[str, ...]
    marks: frozenset[str]
    """The strings in the methods that call `tap`."""
    makes_up_names: bool


def _class_code_of(module: nn.Module) -> _ClassCode:
    cls: type = type(module)
    return _class_code(cls)


@functools.lru_cache(maxsize=1024)
def _class_code(cls: type) -> _ClassCode:
    bases = (base for base in cls.__mro__ if not objects.is_library(base.__module__))
    functions = (f for base in bases for f in vars(base).values() if inspect.isfunction(f))
    codes = [getattr(inspect.unwrap(f), "__code__", f.__code__) for f in functions]
    codes = [code for code in codes if code.co_name != "__init__"]
    assigned: list[str] = []
    marks: set[str] = set()
    makes_up_names = False
    for code in codes:
        assigned += bytecode.assigned_attributes(code)
        names = bytecode.names_in(code)
        if "tap" in names:
            marks |= bytecode.strings_in(code)
        if "tap" in names or "setattr" in names:
            makes_up_names = True
    return _ClassCode(
        assigned=tuple(assigned), marks=frozenset(marks), makes_up_names=makes_up_names
    )
