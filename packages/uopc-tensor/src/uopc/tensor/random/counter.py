"""The random state: a 64-bit counter. Each draw takes its next value as the key of a kernel."""

from __future__ import annotations

import operator
from typing import Final

from uopc.tensor.lazy.handle import TRACE
from uopc.tensor.lazy.values import CONSTANT, KEY, LOCK, Value

STATES: Final = 1 << 64


def _scrambled(seed: int) -> int:
    """SplitMix64's output function, so that nearby seeds start their counters far apart."""
    word = (seed + 0x9E3779B97F4A7C15) % STATES
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % STATES
    word = (word ^ word >> 27) * 0x94D049BB133111EB % STATES
    return word ^ word >> 31


class Counter:
    """The process's one source of keys.

    In an MPI job, `ahead` is how far each rank's counter was ahead of this one when they last met.
    """

    def __init__(self) -> None:
        self.state = _scrambled(0)
        self.ahead: list[int] | None = None

    def take(self, count: int) -> int:
        """The first of `count` consecutive keys."""
        with LOCK:
            first, self.state = self.state, (self.state + count) % STATES
        return first


COUNTER: Final = Counter()


def draw() -> Value:
    """A key that no other draw since the last seed has had."""
    trace = TRACE.get()
    return Value(KEY, CONSTANT, COUNTER.take(1)) if trace is None else trace.draw()


def set_state(state: int) -> None:
    if (trace := TRACE.get()) is None:
        COUNTER.state = state
    else:
        trace.seed(state)


def seed(number: int) -> None:
    try:
        set_state(_scrambled(operator.index(number)))
    except TypeError:
        raise TypeError(f"manual_seed: expected an integer, got {number!r}") from None
    if TRACE.get() is None:
        COUNTER.ahead = None
