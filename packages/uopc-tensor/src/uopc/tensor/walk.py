"""Finding and naming the tensors of a model, which is any Python object.

The walk goes first through what objects hold, then through what their code refers to, and last
through what has no names, such as sets and iterators. So a tensor gets its most direct name, and is
refused if it has none that would be the same in another run.
"""

from __future__ import annotations

import enum
import gc
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, ValuesView
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import Any, Final

import numpy as np

from uopc.tensor.references import Reference, is_jitted, is_library, package_of, references
from uopc.tensor.tensor import Tensor

_PLAIN: Final = frozenset({type(None), bool, int, float, complex, str, bytes})
_CODE: Final = (type, ModuleType, FunctionType)
# Python's other objects, such as loggers and threads, lead to the whole program.
_MACHINERY: Final = sys.stdlib_module_names - {
    *("builtins", "collections", "types", "argparse", "_thread"),
    *("functools", "itertools", "operator", "weakref", "_weakrefset"),
}


class Keeper:
    """An optimizer or a schedule. It names its own tensors, after the parameters they serve."""

    def _named_state(self, names: Mapping[int, str] | None) -> dict[str, Tensor]:
        """Its tensors themselves, given the names of a model's tensors by their ids."""
        raise NotImplementedError


@dataclass
class Survey:
    """What a model holds, by path.

    The paths that go through code are `indirect`. Those of them that are only a variable with a
    tensor that is not trained, such as a global mask, are `constants`.
    """

    tensors: dict[str, Tensor] = field(default_factory=dict)
    keepers: dict[str, Keeper] = field(default_factory=dict)
    indirect: set[str] = field(default_factory=set)
    constants: set[str] = field(default_factory=set)

    def names(self) -> dict[int, str]:
        return {id(tensor): name for name, tensor in self.tensors.items()}

    def named(self) -> dict[str, Tensor]:
        """The tensors, and then those of the optimizers and schedules."""
        tensors, names = dict(self.tensors), self.names()
        for path, keeper in self.keepers.items():
            for name, tensor in keeper._named_state(names).items():
                _add(tensors, joined(path, name), tensor)
        return tensors


class _Route(enum.Flag):
    """What a path has gone through."""

    CODE = enum.auto()  # A function or a class.
    VARIABLE = enum.auto()  # One of their variables: it may hold much that is not the model.
    BARE = enum.auto()  # A variable that is itself the tensor.
    MACHINERY = enum.auto()  # An object whose functions are not the model's.
    UNORDERED = enum.auto()  # A set of several members.
    OPAQUE = enum.auto()  # An iterator, say. It is more likely to hold data than a model.


_Step = tuple[str, object, _Route]


def named_tensors(obj: object) -> dict[str, Tensor]:
    """Every tensor that `obj` holds or uses, under its path, such as `blocks.0.weight`.

    The walk goes through attributes, lists, tuples and dicts, in the order in which each was
    filled, and then through functions and classes. A tensor that has several paths appears once,
    under the first. One that could not have the same name in every run raises `ValueError`.
    """
    return survey(obj).named()


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def survey(obj: object) -> Survey:
    """Walk `obj`. What its optimizers and schedules keep is left for them to name."""
    while is_jitted(obj):
        obj = obj.__wrapped__  # type: ignore[attr-defined]
    walk = _Walk()
    walk.visit([("", obj, _Route(0))])
    while walk.callers or walk.nameless:
        walk.visit((walk.callers or walk.nameless).popleft())
    return walk.found


class _Walk:
    def __init__(self) -> None:
        self.found = Survey()
        self.seen: dict[object, object] = {}  # Holding each object keeps its id from being reused.
        self.callers: deque[Iterable[_Step]] = deque()
        self.nameless: deque[Iterable[_Step]] = deque()

    def visit(self, steps: Iterable[_Step]) -> None:
        stack = list(steps)[::-1]
        while stack:
            path, value, route = stack.pop()
            is_method = isinstance(value, MethodType)  # Each look-up makes a new one.
            key = (id(value.__self__), id(value.__func__)) if is_method else id(value)  # type: ignore[attr-defined]
            if key not in self.seen:
                self.seen[key] = value
                if isinstance(value, Tensor):
                    self._take(path, value, route)
                else:
                    stack += reversed(self._enter(path, value, route))

    def _take(self, path: str, tensor: Tensor, route: _Route) -> None:
        if not route & (_Route.CODE | _Route.UNORDERED | _Route.OPAQUE):
            _add(self.found.tensors, path, tensor)
        elif not tensor.is_leaf or (_Route.OPAQUE in route and not tensor.requires_grad):
            return  # An activation that was noted down, or a batch.
        elif route & (_Route.UNORDERED | _Route.OPAQUE):
            raise ValueError(
                f"the tensor at {path} has no name that would be the same in every run; "
                "keep it, or its layer, in an attribute, a list or a dict too"
            )
        else:
            while path in self.found.tensors:  # A global, say, with the name of an attribute.
                path += "'"
            self.found.tensors[path] = tensor
            self.found.indirect.add(path)
            if _Route.BARE in route and not tensor.requires_grad:
                self.found.constants.add(path)

    def _enter(self, path: str, value: object, route: _Route) -> list[_Step]:
        """The steps to what `value` holds by name. The others are put off."""
        if package_of(type(value)) in _MACHINERY:
            route |= _Route.MACHINERY
        if isinstance(value, Keeper):
            if route & (_Route.VARIABLE | _Route.OPAQUE):
                return []
            self.found.keepers[path] = value
            self.seen |= {id(tensor): tensor for tensor in value._named_state(None).values()}
        if _Route.MACHINERY not in route:
            self.callers.append(_referred(path, value, route))
            self.nameless.append(_nameless(path, value, route))
        elif _Route.CODE in route:
            return []
        steps = []
        for name, child in _held(value, route):
            if type(child) not in _PLAIN:
                # The functions that uopc's own objects keep to themselves hold only caches.
                is_cache = name[:1] == "_" and package_of(type(value)) == "uopc"
                child_path = f"{path}.{name}" if path else name
                steps.append((child_path, child, route | _Route.MACHINERY if is_cache else route))
        return steps


def _add(tensors: dict[str, Tensor], path: str, tensor: Tensor) -> None:
    if tensors.setdefault(path, tensor) is not tensor:
        raise ValueError(f"two tensors have the path {path!r}; rename one")


def _held(value: object, route: _Route) -> Iterator[Reference]:
    if isinstance(value, _CODE) or is_jitted(value):
        return
    if isinstance(value, Mapping):
        # Another library's mapping, such as an archive, may do work for each item.
        is_foreign = package_of(type(value)) not in sys.stdlib_module_names
        is_lazy = is_foreign and is_library(type(value).__module__) and not isinstance(value, dict)
        if not (is_lazy and _Route.VARIABLE in route):
            yield from ((str(key), child) for key, child in value.items())
    elif isinstance(value, list | tuple | deque):
        yield from ((str(position), child) for position, child in enumerate(value))
    yield from getattr(value, "__dict__", {}).items()
    for cls in reversed(type(value).__mro__):
        slots = vars(cls).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            if not name.startswith("__") and hasattr(value, name):
                yield name, getattr(value, name)


def _referred(path: str, value: Any, route: _Route) -> Iterator[_Step]:
    """The steps through code, and through the rarer holders whose items have stable names."""
    route |= _Route.CODE
    for name, target in references(value):
        onward = route | _Route.BARE if isinstance(target, Tensor) else route
        yield joined(path, name), target, onward | _Route.VARIABLE if name else onward
    if isinstance(value, np.ndarray) and value.dtype == object:
        yield path, value.tolist(), route
    elif isinstance(value, weakref.ref) and (callable(value()) or isinstance(value(), Tensor)):
        yield path, value(), route | _Route.VARIABLE
    for cls in type(value).__mro__:
        for name in vars(cls) if "__slots__" in vars(cls) else ():
            if name.startswith(f"_{cls.__name__.lstrip('_')}__"):
                yield joined(path, name), getattr(value, name, None), route


def _nameless(path: str, value: Any, route: _Route) -> Iterator[_Step]:
    route |= _Route.CODE
    members: Iterable[object] = ()
    if isinstance(value, set | frozenset | dict):  # Of a dict, the keys.
        members = [member for member in value if type(member) not in _PLAIN]
        route |= _Route.UNORDERED if len(value) > 1 or isinstance(value, dict) else route
    elif isinstance(value, ModuleType):
        route |= _Route.OPAQUE
        if not is_library(value.__name__):
            members = [member for member in vars(value).values() if not isinstance(member, _CODE)]
    elif is_library(type(value).__module__) and package_of(type(value)) != "uopc":
        route |= _Route.OPAQUE
        is_opaque = isinstance(value, Iterator | ValuesView) or callable(value)
        if is_opaque and not isinstance(value, (*_CODE, MethodType)):
            members = [each for each in gc.get_referents(value) if not isinstance(each, _CODE)]
    for member in members:
        yield joined(path, f"<{type(value).__name__}>"), member, route
