"""A family: graphs that differ only in sizes, and the patterns that were found to cover them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable
from typing import Final, Generic, TypeVar

from uopc.tensor.lazy.graph import Entries
from uopc.tensor.lazy.operations import symbolic
from uopc.tensor.lazy.recipes import rebuilt
from uopc.tensor.lazy.values import LOCK
from uopc.tensor.plans.fitting import Fitting, Pattern, Row, pinned

_Member = TypeVar("_Member")

# A guess that so many rows bear out is seldom a coincidence.
_MAX_ROWS: Final = 8
# A family gets this many tries at a pattern. After them, ever fewer of its new sizes get one.
MAX_TRIES: Final = 8
# As many as there can be plans, and as many again for graphs that are seen only once.
_MAX_FAMILIES: Final = 512

_CLOCK: Final = itertools.count()


class UngeneralisedError(Exception):
    """No pattern was found. The message says why."""


class Family(Generic[_Member]):
    """`members` are what was made for each pattern, the latest first.

    `rows` are the sizes of the latest calls that no pattern covered.
    """

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.members: list[tuple[Pattern, _Member]] = []
        self._tries = 0
        self.touch()

    def touch(self) -> None:
        self.used = next(_CLOCK)

    def note(self, row: Row) -> None:
        self.rows = [*[other for other in self.rows if other != row][1 - _MAX_ROWS :], row]

    def add(self, pattern: Pattern, member: _Member) -> None:
        self.members = [(pattern, member), *self.members[: MAX_TRIES - 1]]

    def generalised(self, entries: Entries, row: Row) -> tuple[Entries, Pattern]:
        """The entries, whose sizes are `row`, with formulas that also cover the noted rows."""
        self._tries += 1
        if self._tries > MAX_TRIES and self._tries.bit_count() != 1:
            raise UngeneralisedError(f"{MAX_TRIES} tries did not find how its sizes change")
        rows = [*[other for other in self.rows if other != row], row]
        tries = [(rows, False)]
        if any(math.gcd(*sizes) > 1 and len(set(sizes)) > 1 for sizes in zip(*rows)):
            tries.append((rows, True))
        if len(rows) > 2:  # The earlier ones may be of another use of the same operations.
            tries.append((rows[-2:], False))
        reasons = []
        for chosen, in_multiples in tries:
            try:
                return _unpinned(entries, chosen, in_multiples)
            except Exception as error:  # An operation may refuse a Dim in any way.
                reasons.append(str(error) or repr(error))
        raise UngeneralisedError(reasons[0])


def _unpinned(entries: Entries, rows: list[Row], in_multiples: bool) -> tuple[Entries, Pattern]:
    """A length that an operation holds to one value is fixed, by fitting the rows that share it."""
    while True:
        fitting = Fitting(rows, in_multiples=in_multiples)
        with symbolic(fitting.values) as conditions:
            made = rebuilt(entries, fitting)
        fixed = [fitting.columns[length] for length in pinned(fitting.lengths, conditions)]
        if not fixed:
            pattern = Pattern(fitting, conditions)
            if pattern.lengths and pattern.match(rows[-1]) is not None:
                return made, pattern
            raise UngeneralisedError("its sizes do not follow from any lengths")
        rows = [row for row in rows if all(row[at] == rows[-1][at] for at in fixed)]
        if len(rows) < 2:
            raise UngeneralisedError(f"an operation needs a size to be just {rows[0][fixed[0]]}")


_Family = TypeVar("_Family", bound=Family)  # type: ignore[type-arg]


def family_for(
    families: dict[Hashable, _Family], key: Hashable, make: Callable[[], _Family]
) -> _Family:
    """The family of a key. A new one may take the place of the one that was used longest ago."""
    with LOCK:
        if (family := families.get(key)) is None:
            if len(families) >= _MAX_FAMILIES:
                del families[min(families.items(), key=lambda item: item[1].used)[0]]
            family = families[key] = make()
    family.touch()
    return family
