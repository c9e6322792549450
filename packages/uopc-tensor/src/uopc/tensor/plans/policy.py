"""Which plans a size earns. Calls are counted and never timed, so every run gets the same plans."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from typing import Final

from uopc.ir.sizes import Dim, Size, unmet

# Only scratch memory and the width of indices depend on a capacity, so it is generous.
_MIN_CAPACITY: Final = 512
_HEADROOM: Final = 8
# Kernels that are tuned for this many rows, or more, are near their best from 16 rows up.
_MIN_HINT: Final = 64
# Up to here they are several times slower than kernels that are tuned for so few.
SHORT: Final = 8
# So many calls in a row make it likely that enough will follow to repay a compile.
STREAK: Final = 16


def length_for(name: str, size: int) -> Dim:
    """The length to put in place of a size that was seen to change.

    Its hint and its capacity are powers of two, so that other runs find its plan on disk.
    """
    rounded = 1 << max(size - 1, 0).bit_length()
    return Dim(name, max(_HEADROOM * rounded, _MIN_CAPACITY), hint=max(rounded, _MIN_HINT))


def with_possible_hints(
    sizes: Mapping[str, Size], conditions: Collection[Dim], values: Mapping[str, int]
) -> dict[str, Size]:
    """A length whose hint would break the conditions is tuned for its present value instead."""
    found, hints = dict(sizes), dict(values)
    for name, size in sizes.items():
        if not isinstance(size, Dim):
            continue
        if unmet(conditions, {**hints, name: size.hint}) is None:
            hints[name] = size.hint
        else:
            found[name] = Dim(name, size.capacity, hint=values[name], low=size.low)
    return found


class Streak:
    """Counts the calls in a row that are alike. Each streak must be twice as long as the last."""

    def __init__(self) -> None:
        self.count, self._needed = 0, STREAK
        self._latest: Hashable = None

    def is_earned(self, call: Hashable) -> bool:
        """Count a call, and say whether it completes a streak."""
        self.count = self.count + 1 if call == self._latest else 1
        self._latest = call
        if self.count < self._needed:
            return False
        self.count, self._needed = 0, 2 * self._needed
        return True
