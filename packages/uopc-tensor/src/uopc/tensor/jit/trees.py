"""Tensors nested in tuples, lists and dictionaries, as a function takes and returns them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def is_sequence(tree: object) -> bool:
    return type(tree) in (tuple, list) or (isinstance(tree, tuple) and hasattr(tree, "_fields"))


def mapped(tree: Any, function: Callable[[Any], Any]) -> Any:
    """A dictionary or a sequence like `tree`, with `function` applied to each item."""
    if type(tree) is dict:
        return {name: function(item) for name, item in tree.items()}
    items = [function(item) for item in tree]
    return items if type(tree) is list else tuple.__new__(type(tree), items)


def leaves(tree: Any, leaf: type) -> list[Any]:
    """The instances of `leaf` in a tree, in order."""
    found: list[Any] = []
    replace(tree, leaf, found.append)
    return found


def replace(tree: Any, leaf: type | tuple[type, ...], function: Callable[[Any], Any]) -> Any:
    """A copy of `tree` with `function` applied to each instance of `leaf`."""
    if isinstance(tree, leaf):
        return function(tree)
    if type(tree) is dict or is_sequence(tree):
        return mapped(tree, lambda item: replace(item, leaf, function))
    return tree
