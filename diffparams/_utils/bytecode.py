"""What a function's code names. This is the only module that reads bytecode."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator
from types import CodeType

_CACHED_CODES = 4096


def with_nested(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and that of every lambda, function and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


@functools.lru_cache(maxsize=_CACHED_CODES)
def strings_in(code: CodeType) -> frozenset[str]:
    """Return the string literals of `code` and of the code inside it."""
    strings = set()
    for part in with_nested(code):
        for constant in part.co_consts:
            if isinstance(constant, str):
                strings.add(constant)
            elif isinstance(constant, tuple | frozenset):
                strings.update(item for item in constant if isinstance(item, str))
    return frozenset(strings)


@functools.lru_cache(maxsize=_CACHED_CODES)
def names_in(code: CodeType) -> frozenset[str]:
    """Return every global and attribute that `code` may name, directly or in a string."""
    return strings_in(code).union(*(part.co_names for part in with_nested(code)))


@functools.lru_cache(maxsize=_CACHED_CODES)
def _operands_of(code: CodeType, opnames: tuple[str, ...]) -> tuple[str, ...]:
    instructions = dis.get_instructions(code)
    names = [instruction.argval for instruction in instructions if instruction.opname in opnames]
    return tuple(dict.fromkeys(names))


def loaded_globals(code: CodeType) -> tuple[str, ...]:
    """Return the globals and built-ins that `code` reads."""
    return _operands_of(code, ("LOAD_GLOBAL", "LOAD_NAME"))


def assigned_attributes(code: CodeType) -> tuple[str, ...]:
    """Return the attributes that `code` assigns, of any object."""
    return _operands_of(code, ("STORE_ATTR",))


def assigned_variables(code: CodeType) -> tuple[str, ...]:
    """Return the globals and the variables of closures that `code` assigns."""
    return _operands_of(code, ("STORE_GLOBAL", "STORE_DEREF"))


@functools.lru_cache(maxsize=_CACHED_CODES)
def assigns_items(code: CodeType) -> bool:
    """Return whether `code` may change a container by an operator, as in `a[i] = b` or `a += b`."""
    ops = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    for before, op, after in zip(ops, ops[1:], ops[2:], strict=False):
        if op.opname in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"):
            return True
        is_in_place = op.opname == "BINARY_OP" and op.argrepr.endswith("=")
        # `total += term` is arithmetic, unless the term is written out as a container.
        is_to_local = after.opname.startswith("STORE_FAST")
        adds_container = before.opname.startswith(("BUILD_", "LIST_", "SET_"))
        if is_in_place and (adds_container or not is_to_local):
            return True
    return False


def matches_classes(code: CodeType) -> bool:
    """Return whether `code` has a `case` with a class pattern."""
    return bool(_operands_of(code, ("MATCH_CLASS",)))


@functools.lru_cache(maxsize=_CACHED_CODES)
def imported_modules(code: CodeType) -> tuple[str, ...]:
    """Return the modules that `code` may import. A relative name keeps its leading dots."""
    instructions = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    modules = []
    for index, instruction in enumerate(instructions):
        if instruction.opname != "IMPORT_NAME":
            continue
        # The two constants before it are the number of dots and the names after `import`.
        dots = "." * instructions[index - 2].argval
        members = instructions[index - 1].argval or ()
        module = instruction.argval
        modules.append(dots + module)
        modules += [dots + f"{module}.{member}".lstrip(".") for member in members]
    return tuple(modules)


@functools.lru_cache(maxsize=_CACHED_CODES)
def is_straight(code: CodeType) -> bool:
    """Return whether `code` has no branch, and no other way to choose what it calls."""
    instructions = list(dis.get_instructions(code))
    for instruction in instructions:
        if instruction.opcode in dis.hasjrel:
            return False
        if instruction.opname in ("MAKE_FUNCTION", "IMPORT_NAME", "PUSH_EXC_INFO"):
            return False

    # `(torch.sin, torch.cos)[t](y)` chooses an op without a jump. The last two instructions may
    # build the result and return it.
    subscripts = any(op.opname == "BINARY_SUBSCR" or op.argrepr == "[]" for op in instructions)
    opnames = {instruction.opname for instruction in instructions[:-2]} - {"BUILD_SLICE"}
    builds_container = any(name.startswith("BUILD_") for name in opnames)
    return not (subscripts and builds_container)
