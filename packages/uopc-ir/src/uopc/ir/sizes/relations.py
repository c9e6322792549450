"""What holds of sizes for all values of their lengths, and what they are at given values."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from uopc.ir.sizes import polynomials
from uopc.ir.sizes.dims import Dim, Size, polynomial, size_of

_Tree = TypeVar("_Tree")


def hint(size: Size) -> int:
    """The size to tune for. It is at least 1 unless the size is fixed."""
    return max(size.hint, 1) if isinstance(size, Dim) else size


def capacity(size: Size) -> int:
    """A value that the size is never above."""
    return size.capacity if isinstance(size, Dim) else size


def lowest(size: Size) -> int:
    """A value that the size is never below."""
    return size.low if isinstance(size, Dim) else size


def at_most(a: Size, b: Size) -> bool:
    """Whether the bounds prove that a <= b."""
    return lowest(b - a) >= 0


def exact_quotient(a: Size, b: Size) -> Size | None:
    """The size that b times is a, if there is one and b is not 0."""
    if isinstance(a, Dim) or isinstance(b, Dim):
        return _quotient(a, b) if b != 0 else None
    return a // b if b and not a % b else None


@functools.lru_cache(maxsize=4096)
def _quotient(a: Size, b: Size) -> Size | None:
    found = polynomials.quotient(polynomial(a), polynomial(b))
    return None if found is None else size_of(found)


def gcd(*sizes: Size) -> Size:
    """The greatest size of which each of these is a multiple, whatever the lengths."""
    if Dim in map(type, sizes):
        zero: Size = 0
        return functools.reduce(_common_divisor, sizes, zero)
    return math.gcd(*sizes)


@functools.lru_cache(maxsize=4096)
def _common_divisor(a: Size, b: Size) -> Size:
    found = size_of(polynomials.common_divisor(polynomial(a), polynomial(b)))
    if not isinstance(found, Dim):
        return abs(found)
    # Where the bounds leave its sign open, as for n - m, its cofactors must not be negative.
    for part in (found, _quotient(a, found), _quotient(b, found)):
        if part is not None and (lowest(part) >= 0) != (capacity(part) <= 0):
            return found if lowest(part) >= 0 else -found
    return -found if (found.hint or found.low + found.capacity) < 0 else found


def fixed_factor(size: Size) -> int:
    """The greatest int of which the size is a multiple."""
    return math.gcd(*polynomial(size).values())


def lengths_in(tree: object) -> list[Dim]:
    """The lengths that a size depends on, or the sizes within some nested tuples."""
    if isinstance(tree, tuple):
        parts = [x for part in tree if type(part) is not int for x in lengths_in(part)]
        return list(dict.fromkeys(parts))
    return list(tree.lengths) if isinstance(tree, Dim) else []


def unmet(conditions: Iterable[Dim], lengths: Mapping[str, Size]) -> Dim | None:
    """The first condition that is negative at these lengths, if one is."""
    for condition in conditions:
        if condition.at(lengths) < 0:
            return condition
    return None


def resized(tree: _Tree, lengths: Mapping[str, Size]) -> _Tree:
    """A size, or nested tuples that hold some, with these sizes in place of the named lengths."""
    made: Any = tree
    if isinstance(tree, Dim):
        made = tree.at(lengths)
    elif isinstance(tree, tuple):
        made = tuple.__new__(type(tree), [resized(part, lengths) for part in tree])
    return made  # type: ignore[no-any-return]
