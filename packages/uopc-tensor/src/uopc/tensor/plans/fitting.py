"""Guessing, from the sizes of some calls, which are lengths and how the others follow from them.

Each call gives a row of sizes, and a column's history is what it held in each row. Columns with
the same history get the same formula. A guess is never trusted: a `Pattern` checks every size of a
later call against its formula, so a wrong one only costs another plan.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Final

from uopc.ir.sizes import Dim, Size, unmet
from uopc.tensor.lazy.values import Kind
from uopc.tensor.plans.policy import length_for

Row = tuple[int, ...]
_History = tuple[int, ...]

# Strides and pools divide a size by one of these.
_DIVISORS: Final = (2, 3, 4, 8, 16, 32)
# A size that is made of two others is looked for among so many, those nearest to it first.
_MAX_PAIRED: Final = 8


class Fitting:
    """Formulas for the columns of some rows, of which the last is the present call's.

    `lengths` are the Dims that it has made, with their present values. With `in_multiples`, sizes
    that were all multiples of a number are taken to stay so, as a reshape may need.
    """

    def __init__(self, rows: Sequence[Row], *, in_multiples: bool = False) -> None:
        self.lengths: dict[Dim, int] = {}
        self.values: dict[str, int] = {}
        self.columns: dict[Dim, int] = {}  # The column that each length was made for.
        self.formulas: list[Size] = list(rows[-1])
        self._rows, self._in_multiples = rows, in_multiples
        self._histories: list[_History] = list(zip(*rows, strict=True))
        self._known: dict[_History, Size] = {}
        self._seen: dict[Size, _History] = {}

    def sizes(self, start: int, count: int, beside: Sequence[Kind] = ()) -> list[Size]:
        """The formulas of `count` columns. They try first the sizes of the kinds `beside` them."""
        columns = range(start, start + count)
        if changing := [at for at in columns if len(set(self._histories[at])) > 1]:
            near = self._near(beside)
            # A size is more often made from smaller ones than from larger.
            for at in sorted(changing, key=lambda at: sum(self._histories[at])):
                history = self._histories[at]
                size = near.get(history, self._known.get(history))
                if size is None:
                    size = next(self._guesses(history, near), None)
                self._set(at, self._fresh(at) if size is None else size)
        return self.formulas[start : start + count]

    def declare(self, at: int, length: Dim) -> None:
        """Make a column this length, before any is guessed."""
        if not length.low <= (size := self._rows[-1][at]) <= length.capacity:
            raise ValueError(f"a size of {size} is beyond the bounds of {length}")
        self.lengths[length] = self.values[repr(length)] = size
        self.columns[length] = at
        self._set(at, length)

    def found(self, start: int, shape: Sequence[Size]) -> None:
        """Take the formulas of some columns as given. They must be right for the present call."""
        for at, size in enumerate(shape, start):
            value = size.at(self.values) if isinstance(size, Dim) else size
            if value != self._rows[-1][at]:
                raise ValueError(f"a size of {self._rows[-1][at]} would be {size}, or {value}")
            self._set(at, size)

    def _set(self, at: int, size: Size) -> None:
        self.formulas[at] = size
        if isinstance(size, Dim) and len(set(history := self._histories[at])) > 1:
            self._known.setdefault(history, size)
            self._seen.setdefault(size, history)

    def _fresh(self, at: int) -> Size:
        history, name = self._histories[at], f"n{len(self.lengths)}"
        factor = math.gcd(*history) if self._in_multiples else 1
        length = length_for(name, max(history) // factor)
        self.lengths[length] = self.values[name] = history[-1] // factor
        self.columns[length] = at
        return length * factor

    def _near(self, beside: Sequence[Kind]) -> dict[_History, Size]:
        """The sizes of these kinds, and then the products of their neighbouring axes."""
        near: dict[_History, Size] = {}
        shapes = [kind.shape for kind in dict.fromkeys(beside) if Dim in map(type, kind.shape)]
        for width in range(1, 1 + max(map(len, shapes), default=0)):
            for shape in shapes:
                for first in range(len(shape) - width + 1):
                    run = shape[first : first + width]
                    parts = [self._seen.get(x) for x in run if isinstance(x, Dim)]
                    if parts and None not in parts:
                        factor = math.prod([x for x in run if isinstance(x, int)])
                        history = tuple([factor * math.prod(sizes) for sizes in zip(*parts)])
                        near.setdefault(history, math.prod(run))
        return near

    def _guesses(self, history: _History, near: dict[_History, Size]) -> Iterator[Size]:
        """Formulas that would have given this history, the likeliest first."""
        others = list((near | {k: x for k, x in self._known.items() if k not in near}).items())
        for theirs, size in others:
            if len(gaps := set(map(operator.sub, history, theirs))) == 1:
                yield size + gaps.pop()
        for theirs, size in others:
            factor = max(history) // max(*theirs, 1)
            if history == tuple([factor * x for x in theirs]):
                yield size * factor
        for (first, a), (second, b) in itertools.product(others[:_MAX_PAIRED], repeat=2):
            for combine in (operator.mul, operator.add, operator.sub):
                if history == tuple(map(combine, first, second)):
                    yield combine(a, b)
        for theirs, size in others:
            if len(totals := set(map(operator.add, history, theirs))) == 1:
                yield totals.pop() - size
        for (theirs, size), divisor in itertools.product(others, _DIVISORS):
            for extra in (0, divisor - 1):
                if history == tuple([(x + extra) // divisor for x in theirs]):
                    yield (size + extra) // divisor


class Pattern:
    """The rows that a fitting describes, and for which its conditions hold."""

    def __init__(self, fitting: Fitting, conditions: Collection[Dim]) -> None:
        self.conditions = tuple(conditions)
        # For each length: its column, and how many times the length that holds.
        self.lengths = {
            length: (at, operator.index(fitting.formulas[at] // length))
            for length, at in fitting.columns.items()
        }
        self._names = list(map(repr, self.lengths))
        self._distinct = list(dict.fromkeys(fitting.formulas))
        places = {size: place for place, size in enumerate(self._distinct)}
        self._places = [places[size] for size in fitting.formulas]

    def match(self, row: Row) -> dict[str, int] | None:
        """The lengths that give this row, if any do."""
        values = self.values(row)
        if self.outgrown(row) or not self.describes(row, values):
            return None
        return values if unmet(self.conditions, values) is None else None

    def values(self, row: Row) -> dict[str, int]:
        return dict(zip(self._names, [row[at] // times for at, times in self.lengths.values()]))

    def describes(self, row: Row, values: Mapping[str, int]) -> bool:
        sizes = [x.at(values) if type(x) is Dim else x for x in self._distinct]
        return tuple(map(sizes.__getitem__, self._places)) == row

    def outgrown(self, row: Row) -> list[Dim]:
        """The lengths that are beyond their capacity in this row."""
        return [x for x, (at, times) in self.lengths.items() if row[at] // times > x.capacity]


def pinned(lengths: Mapping[Dim, int], conditions: Collection[Dim]) -> list[Dim]:
    """The lengths that the conditions seem to hold to their present values."""
    found = []
    for length, value in lengths.items():
        own = [condition for condition in conditions if condition.lengths == (length,)]
        others = {*range(value - 2, value + 3), *[value + x for x in _DIVISORS], 2 * value}
        tried = [x for x in others - {value} if length.low <= x <= length.capacity]
        if all(unmet(own, {repr(length): x}) is not None for x in tried):
            found.append(length)
    return found
