"""What the code of a function or of a class can reach, other than through its arguments.

The code is read, and never run. A variable that is only used for an attribute, as `run` is in
`run.model(x)`, leads to that attribute alone, and not to all that `run` holds.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, Final

from uopc.tensor.tensor import Tensor

# A name and what it holds. A wrapper's target has the name "", so that wrapping renames nothing.
Reference = tuple[str, object]

# A list that code only adds to is a log.
_ADDERS: Final = ("append", "appendleft", "extend", "add", "clear")
_METHODS: Final = (FunctionType, staticmethod, classmethod, property)
_MISSING: Final = object()


class Keeper:
    """An optimizer or a schedule. It names its own tensors, after the parameters they serve."""

    def _named_state(self, names: Mapping[int, str] | None) -> dict[str, Tensor]:
        """Its tensors themselves, given the names of a model's tensors by their ids."""
        raise NotImplementedError


def package_of(thing: object) -> str:
    """The top-level package of a module, or of the module that defines a class or a function."""
    name = getattr(thing, "__name__" if isinstance(thing, ModuleType) else "__module__", "")
    return str(name).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def is_library(module: str) -> bool:
    """Whether a module keeps no model: it is Python's, uopc's, or installed and unaware of uopc."""
    if (package := module.partition(".")[0]) in sys.stdlib_module_names or package == "uopc":
        return True
    scope = getattr(sys.modules.get(module), "__dict__", {})
    kinds = [x if issubclass(type(x), type | ModuleType) else type(x) for x in scope.values()]
    return "-packages" in str(scope.get("__file__")) and "uopc" not in map(package_of, kinds)


def is_jitted(value: object) -> bool:
    """Whether this is what `jit` returned. All that it holds besides its function is a cache."""
    return type(value).__module__.startswith("uopc.tensor.") and hasattr(value, "__wrapped__")


def identity(value: object) -> object:
    """What tells an object from all others. Each look-up of a method makes a new one."""
    return (id(value.__self__), id(value.__func__)) if type(value) is MethodType else id(value)


def references(value: Any) -> Iterator[Reference]:
    """What a function, a method, a partial or a class refers to. Any other object: its class."""
    if is_jitted(value):
        yield "", value.__wrapped__
    elif isinstance(value, FunctionType):
        yield from _of_function(value)
    elif isinstance(value, MethodType):
        yield from _of_method(value)
    elif isinstance(value, functools.partial | functools.partialmethod):
        yield "", value.func
        yield from ((str(position), given) for position, given in enumerate(value.args))
        yield from value.keywords.items()
    elif isinstance(value, type):
        yield from _of_class(value)
    elif not is_library(str(type(value).__module__)):
        yield "", type(value)


def _of_function(function: FunctionType, owner: object = _MISSING) -> Iterator[Reference]:
    code, attributes = function.__code__, dict(vars(function))
    if "__wrapped__" in attributes:
        yield "", attributes.pop("__wrapped__")
        if is_library(str(function.__globals__.get("__name__"))):
            return  # A decorator such as `no_grad()`.
    positional = code.co_varnames[: code.co_argcount]
    variables = dict(zip(reversed(positional), reversed(function.__defaults__ or ())))
    variables |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            variables[name] = cell.cell_contents
    scope = function.__globals__
    scope = {} if is_library(str(scope.get("__name__"))) else scope
    for is_global, name, *chain in _uses(code):
        if is_global and name in ("globals", "eval"):
            yield "globals()", scope.values()
        elif not is_global and owner is not _MISSING and (name,) == positional[:1]:
            path, found = _followed("", owner, chain)
            yield path.lstrip("."), found
        elif (found := (scope if is_global else variables).get(name, _MISSING)) is not _MISSING:
            yield _followed(name, found, chain)
    yield from attributes.items()
    yield "", code


def _of_method(method: MethodType) -> Iterator[Reference]:
    """A model's method leads to all of it. That of a trainer, say, leads only to what it names."""
    owner, functions = method.__self__, _functions(method.__func__)
    is_model = callable(owner) or isinstance(owner, Keeper) or hasattr(type(owner), "forward")
    if is_model or len(functions) != 1 or "super" in functions[0].__code__.co_names:
        yield "", owner
        yield from (("", function) for function in functions)
    else:
        yield from _of_function(functions[0], owner)


def _followed(name: str, value: object, chain: Iterable[str]) -> Reference:
    """`value` and its attributes, one after another, as far as no code must run to read them."""
    for attribute in chain:
        if isinstance(value, Keeper):
            break
        if attribute in _ADDERS and isinstance(value, list | set | deque):
            return name, None
        found = inspect.getattr_static(value, attribute, _MISSING)
        if isinstance(found, property):
            return name, MethodType(found.fget, value) if found.fget else value
        if isinstance(found, MemberDescriptorType) or _functions(found):
            found = getattr(value, attribute, _MISSING)
        elif hasattr(type(found), "__get__"):
            break
        if found is _MISSING:
            break
        if isinstance(found, MethodType) and found.__self__ is value:
            return name, found
        name, value = f"{name}.{attribute}", found
    return name, value


def _of_class(cls: type) -> Iterator[Reference]:
    for base, name, member in _members(cls):
        if name.startswith("__") or _functions(member) or isinstance(member, type):
            continue
        items = member.values() if isinstance(member, dict) else member
        is_container = isinstance(member, list | set | dict)
        # One that lists the class's instances is a registry, and no part of each.
        if not (is_container and any(base in type(item).__mro__ for item in items)):
            yield name, member


def methods(cls: type) -> list[tuple[str, FunctionType]]:
    """The functions of a class by name. They count only once some code names them."""
    return [(name, each) for _, name, member in _members(cls) for each in _functions(member)]


def names_in(code: CodeType) -> set[str]:
    """The attributes and the globals that some code names."""
    return {name for each in _codes(code) for name in each.co_names}


def _members(cls: type) -> list[tuple[type, str, Any]]:
    """Those of a class and of its bases, also the ones that it overrides."""
    bases = [base for base in cls.__mro__ if not is_library(str(base.__module__))]
    return [(base, name, member) for base in bases for name, member in vars(base).items()]


def _functions(member: Any) -> list[FunctionType]:
    """The function of a method or a property, and those beneath its decorators."""
    found: list[FunctionType] = []
    while (isinstance(member, _METHODS) or is_jitted(member)) and member not in found:
        found += [member] if isinstance(member, FunctionType) else []
        member = member.fget if isinstance(member, property) else getattr(member, "__wrapped__", 0)
    return found


def _codes(code: CodeType) -> list[CodeType]:
    codes = [code]
    for each in codes:
        codes += [constant for constant in each.co_consts if isinstance(constant, CodeType)]
    return codes


@functools.lru_cache(maxsize=1024)
def _uses(code: CodeType) -> list[tuple[Any, ...]]:
    """For each read of a variable: whether it is a global, its name, and the attributes taken."""
    uses: list[list[Any]] = []
    for each in _codes(code):
        follows_read = False
        for step in dis.get_instructions(each):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                if follows_read:
                    uses[-1].append(step.argval)
            elif step.opname != "EXTENDED_ARG":
                is_global = step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
                is_local = "LOAD_FAST" in step.opname and each is code
                if follows_read := is_global or is_local or step.opname == "LOAD_DEREF":
                    # Later Pythons read two variables in one instruction.
                    names = step.argval if isinstance(step.argval, tuple) else [step.argval]
                    uses += [[is_global, name] for name in names]
    return list(dict.fromkeys(map(tuple, uses)))
