"""Noticing that a function would not do at its next call what it does at this one.

Exported C repeats one trace for ever. `jit`'s watch shows whether that is proven right. Here it
lets printing pass, and tells what is surely wrong from what it merely cannot follow.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

import numpy as np

from uopc.tensor.jit.bytecode import Watch
from uopc.tensor.jit.guards import Guards
from uopc.tensor.jit.reach import Reach
from uopc.tensor.jit.tracing import Trace
from uopc.tensor.jit.trust import UnprovenError

_SOURCES: Final = (Iterator, random.Random, np.random.Generator, np.random.RandomState)


class Effects(NamedTuple):
    """`change` says what a call changed or drew from, as far as the watch could follow it."""

    change: str | None
    is_proven: bool


def watched(trace: Trace, function: Any, args: tuple[Any, ...]) -> tuple[Any, Effects]:
    """Call a function while `trace` runs. Returns its result too."""
    reach = _Reach(Guards(function, args, {}), [function, *args])
    watch = Watch(reach, trace.uploads)
    returned = watch.run(function, args, {})
    try:
        reach.guards.compiled([], function, args, {})
    except UnprovenError as error:
        change = str(error) if str(error).startswith("it changes") else None
        return returned, Effects(reach.drawn or change, False)
    return returned, Effects(reach.drawn, watch.failure is None)


class _Reach(Reach):
    drawn: str | None = None

    def use(self, name: str) -> None:
        if name != "builtins.print":
            super().use(name)

    def _open(self, value: Any) -> None:
        source = getattr(value, "__self__", value) if callable(value) else value
        if isinstance(source, _SOURCES) and not hasattr(source, "write"):
            self.drawn = f"it draws from {self.guards.path(value)}, a {type(source).__name__}"
        super()._open(value)
