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
from uopc.tensor.jit.guards import Guards, StateChangedError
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
    reach = Reach(Guards(function, args, {}), [function, *args], harmless=["builtins.print"])
    watch = Watch(reach, trace.uploads)
    returned, change = watch.run(function, args, {}), None
    is_proven = watch.failure is None
    try:
        reach.guards.compiled([], function, args, {})
    except UnprovenError as error:
        change, is_proven = str(error) if isinstance(error, StateChangedError) else None, False
    for value in reach.escaped_states():
        source = getattr(value, "__self__", value) if callable(value) else value
        if isinstance(source, _SOURCES) and not hasattr(source, "write"):
            change = f"it draws from {reach.guards.path(value)}, a {type(source).__name__}"
    return returned, Effects(change, is_proven)
