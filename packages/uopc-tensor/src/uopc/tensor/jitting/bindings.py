"""The Python side of a function's state: which tensor or number each name that it can reach holds.

A replay finds its tensors by identity, so alone it would miss `layer.weight = other`, or a new
`model.training`. Before a trace, the function's variables and arguments are walked through their
attributes and items. Each later call reads the same places again, and compares.
"""

from __future__ import annotations

import argparse
import dis
import enum
import functools
import operator
import sys
from collections.abc import Callable, Container, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Final, NamedTuple

import numpy as np

from uopc.ir import DType
from uopc.tensor.handle import Handle

# The walk is breadth first, and ends here. A container that is longer than these holds data.
_MAX_PLACES: Final = 20_000
_MAX_ITEMS: Final = 1024
_MAX_PLAIN_ITEMS: Final = 32
# Each costs every call a tenth of a microsecond.
_MAX_PLAIN_PLACES: Final = 512

_PLAIN: Final = (type(None), int, float, str, np.generic, enum.Enum, DType)
_CONTAINERS: Final = (list, tuple, dict)
_OWN_MODULES: Final = ("uopc.tensor.", "uopc.nn.", "uopc.models.")
_UNBOUND: Final = (LookupError, AttributeError, TypeError, ValueError)
_ROOTS: Final = 3  # The function, its positional arguments and its keyword arguments.

Read = Callable[[Any, Any], Any]
Roots = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class _Place(NamedTuple):
    """Its value is `read(the value of place number parent, key)`, and `mark` sums that up."""

    parent: int
    read: Read
    key: Any
    path: str
    mark: Callable[[Any], Any]

    @property
    def is_variable(self) -> bool:
        """Whether code names this place itself, and so does read it."""
        return self.read in (_cell, _global)


class Bindings:
    """What the places that a function and its arguments lead to hold, as a trace begins.

    Places are numbered after the roots. `settle` leaves out those at the `ignored` paths.
    """

    def __init__(self, roots: Roots, ignored: frozenset[str] = frozenset()) -> None:
        self.ignored = ignored
        self._places: list[_Place] = []
        values: list[Any] = [*roots]
        paths, entered = ["", "args", "kwargs"], set[int]()
        for parent, value in enumerate(values):
            if id(value) in entered or len(values) > _MAX_PLACES:
                continue
            entered.add(id(value))
            for read, key, name in _ways_in(value):
                try:
                    child = read(value, key)
                except _UNBOUND:
                    continue
                path = (paths[parent] + name).lstrip(".")
                # A plain argument selects the plan already.
                idle = read is operator.getitem and (
                    parent < _ROOTS or len(value) > _MAX_PLAIN_ITEMS
                )
                if not (idle and isinstance(child, _PLAIN)):
                    self._places.append(_Place(parent, read, key, path, _mark_for(child)))
                    paths.append(path)
                    values.append(child)
        self._marks = self._read(roots)

    def settle(self, roots: Roots, captured: Container[int]) -> None:
        """After the trace, keep the places that it left alone and may have read.

        Those hold plain values, functions, or one of the tensors whose ids are `captured`.
        """
        places = dict(enumerate(self._places, _ROOTS))
        marks = dict(enumerate(self._marks, _ROOTS))
        steady = set(range(_ROOTS))
        for at, mark in enumerate(self._read(roots), _ROOTS):
            place = places[at]
            if place.parent in steady and mark == marks[at] and place.path not in self.ignored:
                steady.add(at)
        plain = [at for at, place in places.items() if place.mark in (_plain, _code)]
        tensors = [at for at, place in places.items() if place.mark is id and marks[at] in captured]
        kept = set(range(_ROOTS))
        for at in steady.intersection(plain[:_MAX_PLAIN_PLACES] + tensors):
            while at not in kept:
                kept.add(at)
                at = places[at].parent
        numbers = {old: new for new, old in enumerate(sorted(kept))}
        order = sorted(kept)[_ROOTS:]
        self._marks = [marks[at] for at in order]
        self._places = [places[at]._replace(parent=numbers[places[at].parent]) for at in order]

    def _read(self, roots: Roots) -> list[Any]:
        values: list[Any] = [*roots]
        marks = []
        for parent, read, key, _, mark in self._places:
            try:
                marks.append(mark(value := read(values[parent], key)))
            except _UNBOUND:
                marks.append(value := None)
            values.append(value)
        return marks

    def changes(self, roots: Roots) -> list[_Place]:
        """The places that now hold something else."""
        if not self._places or (marks := self._read(roots)) == self._marks:
            return []
        return [place for place, old, new in zip(self._places, self._marks, marks) if old != new]


def _plain(value: object) -> object:
    return repr(value) if isinstance(value, _PLAIN) else type(value)


def _code(function: FunctionType) -> CodeType:
    return function.__code__


def _mark_for(value: object) -> Callable[[Any], Any]:
    if isinstance(value, _PLAIN):
        return _plain
    if isinstance(value, _CONTAINERS):
        return len
    return _code if type(value) is FunctionType else id if isinstance(value, Handle) else type


def _ways_in(value: Any) -> Iterator[tuple[Read, Any, str]]:
    """How to read each part of a value, and the part's name."""
    if isinstance(value, (*_PLAIN, Handle, type, ModuleType)):
        return
    names: list[str] = []
    if type(value) is FunctionType:
        yield from ((_cell, at, f".{name}") for at, name in enumerate(value.__code__.co_freevars))
        if not _is_library(module := value.__globals__.get("__name__", "")):
            named = () if module.startswith(_OWN_MODULES) else _globals_named(value.__code__)
            yield from ((_global, name, f".{name}") for name in named)
        names = ["__wrapped__"]
    elif isinstance(value, MethodType):
        names = ["__self__", "__func__"]
    elif isinstance(value, functools.partial):
        names = ["func", "args", "keywords"]
    elif isinstance(value, _CONTAINERS):
        if len(value) <= _MAX_ITEMS:
            keys = list(value) if isinstance(value, dict) else range(len(value))
            yield from ((operator.getitem, k, f"[{k!r}]") for k in keys if type(k) in (int, str))
    elif isinstance(value, SimpleNamespace | argparse.Namespace):
        names = list(vars(value))
    elif not _is_library(module := type(value).__module__):
        state = object.__getstate__(value)  # The attributes, or a pair of those and the slots.
        parts: Any = state if isinstance(state, tuple) else [state]
        names = [name for part in parts for name in list(part or ())]
        if module.startswith(_OWN_MODULES):
            names = [name for name in names if not name.startswith("_")]
    yield from ((getattr, name, f".{name}") for name in names)


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in sys.stdlib_module_names


@functools.lru_cache(maxsize=256)
def _globals_named(code: CodeType) -> list[str]:
    names, codes = [], [code]
    for each in codes:
        codes += [constant for constant in each.co_consts if isinstance(constant, CodeType)]
        names += [x.argval for x in dis.get_instructions(each) if x.opname == "LOAD_GLOBAL"]
    return list(dict.fromkeys(names))


def _cell(function: Any, position: int) -> Any:
    return function.__closure__[position].cell_contents


def _global(function: FunctionType, name: str) -> Any:
    return function.__globals__[name]
