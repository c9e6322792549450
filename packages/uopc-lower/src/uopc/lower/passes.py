"""Timing the passes, and showing what each one made."""

from __future__ import annotations

import time
from collections.abc import Callable

from uopc.ir import UOp

Observer = Callable[[str, UOp, float], object]


class Passes:
    """Tells an observer of each pass: its name, its result, and the seconds since the last."""

    def __init__(self, observe: Observer | None) -> None:
        self.observe = observe
        self._start = time.perf_counter()

    def images(self) -> dict[UOp, UOp] | None:
        """Where the next pass over the whole graph should note what each node became, if at all."""
        return None

    def done(self, name: str, result: UOp) -> UOp:
        if self.observe is not None:
            self.observe(name, result, time.perf_counter() - self._start)
            self._start = time.perf_counter()
        return result
