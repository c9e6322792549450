"""Proving that the user's passes would do the same again, as `proof.py` does for a function."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, Final

from uopc.tensor.context.hooks import Sameness
from uopc.tensor.jit.bytecode import Watch
from uopc.tensor.jit.guards import Guards
from uopc.tensor.jit.reach import Reach
from uopc.tensor.jit.trust import UnprovenError

# The rest of uopc is not watched either, but it reads tensors, modes and the random state.
_STATEFUL: Final = re.compile(
    r"uopc\.(?!(ir|lower|tensor\.(plans\.passes|jit\.(passes|bytecode)))\.)"
)


def watched(passes: tuple[Any, ...], run: Callable[[], Any]) -> tuple[Any, Sameness | None]:
    """What `run` returns, and a test that all that the passes read in it is unchanged."""
    guards = Guards(watched, passes, {})
    reach = Reach(guards, passes)
    reach.settle()
    watch, before = Watch(reach, ()), set(reach.used)
    result = watch.run(lambda *_: run(), passes, {})
    if watch.failure is not None or any(map(_STATEFUL.match, reach.used - before)):
        return result, None
    try:
        check = guards.compiled([], watched, passes, {})
    except UnprovenError:
        return result, None
    return result, lambda now: type(check.run(watched, now, {})) is list
