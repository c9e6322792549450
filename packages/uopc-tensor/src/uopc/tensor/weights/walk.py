"""Finding and naming the tensors of a model, which is any Python object.

The walk goes first through what objects hold, then through what their code refers to, and last
through what has no names, such as sets and iterators. So a tensor gets its most direct name, and is
refused if it has none that would be the same in another run.
"""

from __future__ import annotations

import functools
import gc
import itertools
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, ValuesView
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Final, NamedTuple

import numpy as np

from uopc.tensor.tensor import Tensor
from uopc.tensor.weights.references import (
    Keeper,
    Reference,
    identity,
    is_jitted,
    is_library,
    methods,
    names_in,
    package_of,
    references,
)

_PLAIN: Final = frozenset({type(None), bool, int, float, complex, str, bytes})
_CODE: Final = (type, ModuleType, FunctionType)
# The methods through which a model is used. One such as `fit` names data, and other models.
_ENTRIES: Final = ("__call__", "forward", "__getattr__", "__getitem__", "__matmul__", "__rmatmul__")
# Subclasses of these may hold things in other ways than by name.
_SPECIAL: Final = (*_CODE, Mapping, set, frozenset, functools.partial, np.ndarray, weakref.ref)
# Python's other objects, such as loggers and threads, lead to the whole program.
_MACHINERY: Final = sys.stdlib_module_names - {
    *("builtins", "collections", "types", "argparse", "_thread"),
    *("functools", "itertools", "operator", "weakref", "_weakrefset"),
}


@dataclass
class Former:
    """How a model's parameters differ from those that the first release gave it, and saved.

    That release had the `names`, in this order. The `added` were constants with these elements.
    """

    names: list[str]
    added: dict[str, Tensor]


@dataclass
class Survey:
    """What a model holds, by path.

    The paths that go through code are `indirect`. Some of those begin with one of the `constants`:
    a variable that holds no layer and nothing that is trained, such as a mask or a cache of masks.
    """

    tensors: dict[str, Tensor] = field(default_factory=dict)
    keepers: dict[str, Keeper] = field(default_factory=dict)
    indirect: set[str] = field(default_factory=set)
    constants: set[str] = field(default_factory=set)
    formers: list[Former] = field(default_factory=list)

    def is_constant(self, path: str) -> bool:
        """Whether a path is one that a model or a state may lack."""
        if path in self.tensors and path not in self.indirect:
            return False
        starts = itertools.accumulate(path.split("."), joined)
        return not self.constants.isdisjoint(starts)

    def names(self) -> dict[int, str]:
        return {id(tensor): name for name, tensor in self.tensors.items()}

    def named(self) -> dict[str, Tensor]:
        """The tensors, and then those of the optimizers and schedules."""
        tensors, names = dict(self.tensors), self.names()
        for path, keeper in self.keepers.items():
            for name, tensor in keeper._named_state(names).items():
                _add(tensors, joined(path, name), tensor)
        return tensors


# A route is what a path has gone through, as a sum of these.
_IN_CODE: Final = 1  # A function or a class.
_IN_VARIABLE: Final = 2  # One of their variables: it may hold much that is not the model.
_IN_MACHINERY: Final = 4  # One of Python's objects that lead to the whole program.
_UNORDERED: Final = 8  # A set of several members.
_OPAQUE: Final = 16  # An iterator, say. It is more likely to hold data than a model.
_PRIVATE: Final = 32  # What one of uopc's objects keeps to itself. Its functions hold only caches.
_HELD: Final = 64  # More than lists, tuples and dicts.

_Step = tuple[str, object, int]


class _Traits(NamedTuple):
    """What the walk needs to know of a type. An `ordinary` one holds only by name."""

    package: str
    slots: list[str]
    ordinary: bool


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
    walk.visit([("", obj, 0)])
    while walk.callers or walk.nameless:
        walk.visit((walk.callers or walk.nameless).popleft())
    return walk.found


class _Walk:
    def __init__(self) -> None:
        self.found = Survey()
        self.seen: dict[object, object] = {}  # Holding each object keeps its id from being reused.
        self.traits: dict[type, _Traits] = {}
        self.callers: deque[Iterable[_Step]] = deque()
        self.nameless: deque[Iterable[_Step]] = deque()
        self.named = set(_ENTRIES)  # Methods of any class that have these names count.
        self.uncalled: defaultdict[str, list[_Step]] = defaultdict(list)

    def visit(self, steps: Iterable[_Step]) -> None:
        stack, seen = list(steps)[::-1], self.seen
        while stack:
            path, value, route = stack.pop()
            if (key := identity(value)) not in seen:
                seen[key] = value
                if isinstance(value, Tensor):
                    self._take(path, value, route)
                elif type(value) is CodeType:
                    self._call(set() if route & _OPAQUE else names_in(value))
                else:
                    stack += reversed(self._enter(path, value, route))

    def _call(self, names: set[str]) -> None:
        self.named |= names
        self.callers += map(self.uncalled.pop, sorted(names & self.uncalled.keys()))

    def _take(self, path: str, tensor: Tensor, route: int) -> None:
        if not route & _IN_CODE:
            _add(self.found.tensors, path, tensor)
        elif not tensor.is_leaf or (route & _OPAQUE and not tensor.requires_grad):
            return  # An activation that was noted down, or a batch.
        elif route & (_UNORDERED | _OPAQUE):
            raise ValueError(
                f"the tensor at {path} has no name that is surely the model's, and the same in "
                "every run; keep it, or its layer, in an attribute, a list or a dict too"
            )
        else:
            while path in self.found.tensors:  # A global, say, with the name of an attribute.
                path += "'"
            self.found.tensors[path] = tensor
            self.found.indirect.add(path)

    def _enter(self, path: str, value: object, route: int) -> list[_Step]:
        """The steps to what `value` holds by name. The others are put off."""
        is_first = (traits := self.traits.get(type(value))) is None
        if traits is None:
            traits = self.traits[type(value)] = _traits(value)
        if traits.package in _MACHINERY:
            route |= _IN_MACHINERY
        if isinstance(value, Former):
            full = functools.partial(joined, path.rpartition(".")[0])
            added = {full(name): tensor for name, tensor in value.added.items()}
            self.found.formers.append(Former(list(map(full, value.names)), added))
            return []
        if isinstance(value, Keeper):
            if route & (_IN_VARIABLE | _OPAQUE):
                return []
            self.found.keepers[path] = value
            self.seen |= {id(tensor): tensor for tensor in value._named_state(None).values()}
        if route & (_IN_MACHINERY | _PRIVATE):
            if is_first:
                del self.traits[type(value)]  # Its class is still to be followed.
            if route & _IN_MACHINERY and route & _IN_CODE:
                return []
        elif is_first or not traits.ordinary:
            self.callers.append(self._referred(path, value, route))
            self.nameless.append(_nameless(path, value, route))
        if not isinstance(value, list | tuple | dict):
            route |= _HELD
        private = route | _PRIVATE if traits.package == "uopc" else route
        start = f"{path}." if path else ""
        return [
            (start + name, child, private if name[:1] == "_" else route)
            for name, child in _held(value, traits, route)
            if type(child) not in _PLAIN
        ]

    def _referred(self, path: str, value: Any, route: int) -> Iterator[_Step]:
        """The steps through code, and through the rarer holders whose items have stable names."""
        if not (route or callable(value) or hasattr(type(value), "forward")):
            self.nameless.append(_unsure(path, type(value)))
        route |= _IN_CODE
        if isinstance(value, type):
            for name, function in methods(value):
                self.uncalled[name].append((path, function, route))
            self._call(self.named & self.uncalled.keys())
        found = list(references(value))
        is_step = any(isinstance(target, Keeper) for _, target in found)
        for name, target in found:
            if name and _is_constant(target):
                if is_step:  # Code that names an optimizer trains, and this is its data.
                    continue
                self.found.constants.add(joined(path, name))
            yield joined(path, name), target, route | _IN_VARIABLE if name else route
        if isinstance(value, np.ndarray) and value.dtype == object:
            yield path, value.tolist(), route
        elif isinstance(value, weakref.ref) and (callable(value()) or isinstance(value(), Tensor)):
            yield path, value(), route | _IN_VARIABLE
        for name in _mangled_slots(type(value)):
            yield joined(path, name), getattr(value, name, None), route


def _traits(value: object) -> _Traits:
    kind, slots = type(value), []
    for cls in reversed(kind.__mro__):
        own = vars(cls).get("__slots__", ())
        slots += [name for name in ([own] if isinstance(own, str) else own) if name[:2] != "__"]
    package = package_of(kind)
    is_own = package == "uopc" or not is_library(str(kind.__module__))
    is_special = isinstance(value, _SPECIAL) or is_jitted(value) or _mangled_slots(kind)
    return _Traits(package, slots, kind in (list, tuple) or (is_own and not is_special))


def _mangled_slots(kind: type) -> list[str]:
    slotted = [cls for cls in kind.__mro__ if "__slots__" in vars(cls)]
    starts = [(cls, f"_{cls.__name__.lstrip('_')}__") for cls in slotted]
    return [name for cls, start in starts for name in vars(cls) if name.startswith(start)]


def _is_constant(value: object) -> bool:
    """Whether this is a tensor that is not trained, or a dict or a list of such, or of pairs."""
    if isinstance(value, Tensor):
        return not (value.is_leaf and value.requires_grad)
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    leaves = (leaf for item in items for leaf in (item if type(item) is tuple else [item]))
    return all(isinstance(leaf, Tensor) and _is_constant(leaf) for leaf in leaves)


def _add(tensors: dict[str, Tensor], path: str, tensor: Tensor) -> None:
    if tensors.setdefault(path, tensor) is not tensor:
        raise ValueError(f"two tensors have the path {path!r}; rename one")


def _held(value: object, traits: _Traits, route: int) -> list[Reference]:
    if not traits.ordinary and (isinstance(value, _CODE) or is_jitted(value)):
        return []
    held: list[Reference] = []
    if isinstance(value, (list, tuple, deque)):
        held += ((str(at), child) for at, child in enumerate(value) if type(child) not in _PLAIN)
    elif not traits.ordinary and isinstance(value, Mapping):
        # Another library's mapping, such as an archive, may do work for each item.
        is_foreign = traits.package not in sys.stdlib_module_names
        is_lazy = is_foreign and is_library(type(value).__module__) and not isinstance(value, dict)
        if not (is_lazy and route & _IN_VARIABLE):
            held += ((str(key), child) for key, child in value.items())
    held += getattr(value, "__dict__", {}).items()
    if traits.slots:
        held += [(name, getattr(value, name)) for name in traits.slots if hasattr(value, name)]
    return held


def _unsure(path: str, cls: type) -> Iterator[_Step]:
    """A model with no entry may be used through any method, but for those that train it."""
    for name, function in methods(cls):
        if not name.startswith("__") and "backward" not in names_in(function.__code__):
            yield joined(path, f"{name}()"), function, _IN_CODE | _OPAQUE


def _nameless(path: str, value: Any, route: int) -> Iterator[_Step]:
    route |= _IN_CODE
    members: Iterable[object] = ()
    if isinstance(value, set | frozenset | dict):  # Of a dict, the keys.
        members = [member for member in value if type(member) not in _PLAIN]
        route |= _UNORDERED if len(value) > 1 or isinstance(value, dict) else route
    elif isinstance(value, ModuleType):
        route |= _OPAQUE
        if not is_library(value.__name__):
            members = [member for member in vars(value).values() if not isinstance(member, _CODE)]
    elif is_library(type(value).__module__) and package_of(type(value)) != "uopc":
        route |= _OPAQUE
        is_opaque = isinstance(value, Iterator | ValuesView) or callable(value)
        if is_opaque and not isinstance(value, (*_CODE, MethodType)):
            members = [each for each in gc.get_referents(value) if not isinstance(each, _CODE)]
    for member in members:
        yield joined(path, f"<{type(value).__name__}>"), member, route
