"""Finding the values of lengths from those of sizes, such as the sizes of a run's arrays."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Final

from uopc.ir.errors import UOpError
from uopc.ir.sizes.dims import Dim, Size
from uopc.ir.sizes.relations import capacity, lengths_in, lowest, resized

# A size that grows with its length takes two intervals for each bit of the capacity.
_MAX_INTERVALS: Final = 512


def solve(equations: Mapping[str, tuple[Size, int]], known: Mapping[str, int]) -> dict[str, int]:
    """The `known` lengths, and each one that is the last unknown of an equation with one solution.

    An equation is a size and its value, under a description of it for the `UOpError` that is raised
    if it cannot hold.
    """
    found, count = dict(known), -1
    while count < len(found):
        count = len(found)
        for what, (size, value) in equations.items():
            rest = resized(size, found)
            possible = lowest(rest) <= value <= capacity(rest)
            if possible and isinstance(rest, Dim) and len(rest.lengths) == 1:
                solutions = list(itertools.islice(_solutions(rest, value), 2))
                possible = bool(solutions)
                if len(solutions) == 1:
                    found[repr(rest.lengths[0])] = solutions[0]
            if not possible:
                raise UOpError(f"{what} is {value}, but must be {size}{_where(size, found)}")
    return found


def _solutions(size: Dim, value: int) -> Iterator[int]:
    """The values of its one length that may give `size` this value, found by halving its range."""
    (length,) = size.lengths
    name, intervals = repr(length), [(length.low, length.capacity)]
    for _ in range(_MAX_INTERVALS):
        if not intervals:
            return
        low, high = intervals.pop()
        part = size.at({name: low if low == high else Dim(name, high, low=low)})
        if lowest(part) <= value <= capacity(part):
            middle = (low + high) // 2
            if low == high:
                yield low
            else:
                intervals += [(middle + 1, high), (low, middle)]
    yield from itertools.chain.from_iterable(intervals)  # These have not been ruled out.


def _where(size: Size, found: Mapping[str, int]) -> str:
    parts = [
        f"{x} is {found.get(repr(x), f'from {x.low} to {x.capacity}')}" for x in lengths_in(size)
    ]
    return f", where {' and '.join(parts)}" * bool(parts)
