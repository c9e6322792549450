"""Tensors nested in tuples, lists and dictionaries, as a jitted function takes and returns them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container
from typing import Any

import numpy as np

from uopc.tensor.handle import Handle

_FLOATS = (float, np.floating)


def _is_sequence(tree: object) -> bool:
    return type(tree) in (tuple, list) or (isinstance(tree, tuple) and hasattr(tree, "_fields"))


def replace(tree: Any, leaf: type, function: Callable[[Any], Any]) -> Any:
    """A copy of `tree` with `function` applied to each instance of `leaf`."""
    if isinstance(tree, leaf):
        return function(tree)
    if type(tree) is dict:
        return {name: replace(item, leaf, function) for name, item in tree.items()}
    if _is_sequence(tree):
        items = [replace(item, leaf, function) for item in tree]
        return type(tree)(items) if type(tree) in (tuple, list) else type(tree)(*items)
    return tree


def signature(tree: Any, tensors: dict[int, Handle], pinned: Container[int] = ()) -> object:
    """All of `tree` but its tensors' elements. Each distinct tensor goes into `tensors`, by id.

    A tensor whose id is `pinned` counts by its identity instead, as other objects do.
    """
    if isinstance(tree, Handle):
        if id(tree) in pinned:
            return "pinned", id(tree)
        if id(tree) in tensors:
            return "again", list(tensors).index(id(tree))
        tensors[id(tree)] = tree
        return tree._value.kind
    kind: Any = type(tree)
    if kind is tuple or _is_sequence(tree):
        return kind, *[signature(item, tensors, pinned) for item in tree]
    if kind is dict:
        return kind, *[(name, signature(item, tensors, pinned)) for name, item in tree.items()]
    if isinstance(tree, _FLOATS):
        return kind, float(tree).hex()
    if kind is slice:
        return kind, signature((tree.start, tree.stop, tree.step), tensors, pinned)
    if kind.__weakrefoffset__ and kind.__eq__ is object.__eq__:
        return weakref.ref(tree)  # So that a cache does not keep a model alive.
    return kind, tree
