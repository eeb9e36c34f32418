"""What a name given to `Taps` or `taps=` stands for."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from diffparams._utils import bytecode, objects


def check_names(names: Any, what: str) -> tuple[str, ...]:
    """`names` without repeats."""
    if isinstance(names, str):
        raise TypeError(f"{what} must be a list of names, not one. Write [{names!r}].")
    listed = list(names) if isinstance(names, Iterable) else [names]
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
        self.modules = {name: self._modules[name] for name in names if name in self._modules}
        self.parameters = {n: self._parameters[n] for n in names if n in self._parameters}
        self.marks = [n for n in names if n not in self.modules and n not in self.parameters]
        splits = {name: name.rpartition(".") for name in self.marks}
        self.attributes = {
            name: (self._modules[path], own)
            for name, (path, _, own) in splits.items()
            if path in self._modules
        }
        for name, module in self.modules.items():
            if type(module).forward is nn.Module.forward and "forward" not in vars(module):
                raise ValueError(
                    f"{name!r} is a {type(module).__name__}, which is never called. "
                    "Watch the modules or parameters inside it."
                )

    def _sources(self) -> Iterator[_Source]:
        return map(_source, set(map(type, self._modules.values())))

    def is_expected(self, name: str) -> bool:
        """Whether the module or its code shows that `name` is right, before anything has run."""
        if name not in self.marks or any(name in source.marks for source in self._sources()):
            return True
        owner: Any
        owner, own = self.attributes.get(name, (None, None))
        return owner is not None and own in _source(owner.__class__).assigned

    def refuse_misspelt(self) -> None:
        """Raise for a name that is nearly one of the module's, if its code cannot make that up."""
        if self.marks and not any(source.makes_up_names for source in self._sources()):
            known = set(self._known())
            for name in self.marks:
                if name not in known and self._matches(name, cutoff=0.75):
                    raise self.unknown(name)

    def _known(self) -> Iterator[str]:
        yield from filter(None, self._modules)
        yield from self._parameters
        module: Any
        for path, module in self._modules.items():
            source = _source(module.__class__)
            held = (name for name, value in vars(module).items() if isinstance(value, Tensor))
            yield from (f"{path}.{name}".lstrip(".") for name in (*held, *source.assigned))

    def _matches(self, name: str, cutoff: float, more: Iterable[str] = ()) -> list[str]:
        known = sorted({*self._known(), *more} - {name})
        nested = [other for other in known if other.endswith(f".{name}")]
        return difflib.get_close_matches(name, known, n=3, cutoff=cutoff) or nested[:3]

    def unknown(self, name: str, marks: Iterable[str] = ()) -> ValueError:
        """The error for a name that stands for nothing; `marks` are those that `tap` was given."""
        if close := self._matches(name, 0.6, marks):
            hint = f"Did you mean {' or '.join(map(repr, close))}?"
        else:
            known = list(dict.fromkeys((*marks, *self._known())))
            listed = ", ".join(map(repr, known[:8])) + ", ..." * (len(known) > 8)
            hint = f"There are {listed or 'none'}."
        kinds = "a name that tap() was given in uncompiled code"
        if self._modules:
            root = type(self._modules[""]).__name__
            kinds = f"a submodule, a parameter or an assigned attribute of {root}, nor {kinds}"
        return ValueError(f"{name!r} is not {kinds}. {hint}")


class _Source(NamedTuple):
    """What the methods of a class say, apart from those that come with torch."""

    assigned: tuple[str, ...]
    marks: frozenset[str]
    """The strings in the methods that call `tap`."""
    makes_up_names: bool


@functools.lru_cache(maxsize=1024)
def _source(cls: type) -> _Source:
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
    return _Source(assigned=tuple(assigned), marks=frozenset(marks), makes_up_names=makes_up_names)
