"""Where the layers above the core take part in its work, so that it need not import them.

`uopc.tensor.debug` sets `debugger`, which is called only under a setting that asks for it.
`uopc.distributed` replaces `ranks`, which is asked when a plan is compiled or a checkpoint is used.
`uopc.tensor.jit` sets `watched`, which tells when the user's passes need not run again.
A plain run calls none of them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from uopc.ir import UOp


class Debugger(NamedTuple):
    """What the settings `check_nan`, `profile` and `debug` do."""

    note: Callable[..., None]  # Remember the Python line that is making a value.
    why_new: Callable[..., str]  # Say how the key of a plan differs from those in the cache.
    run: Callable[..., None]  # Run a plan, and watch it.


class Ranks:
    """The processes of a job. These are the answers of one that is alone."""

    def are_summed(self, nodes: Iterable[UOp]) -> bool:
        """Whether any of the nodes is a sum over the ranks."""
        return False

    def staged(self, *arguments: Any) -> Any:
        """What stands in for `Build(*arguments)`, for a graph with such sums."""
        raise NotImplementedError

    def host_turn(self, *, alone: bool) -> contextlib.AbstractContextManager[None]:
        """A block for work whose result goes into the disk cache, so one rank of a host does it.

        The others wait for that rank, and then go together, unless each must be `alone`.
        """
        return contextlib.nullcontext()

    def random_record(self) -> dict[str, Any] | None:
        """What a checkpoint keeps of the other ranks' random states."""
        return None

    def restore_random(self, restore: Callable[[], None], record: Mapping[str, Any] | None) -> None:
        """Go on from such a record. `restore` sets the random state of the rank that wrote it."""
        restore()


# From some objects and a function that runs them: its result, and a test that they would do the
# same again, if there is one.
Sameness = Callable[[tuple[Any, ...]], bool]
watched: Callable[[tuple[Any, ...], Callable[[], Any]], tuple[Any, Sameness | None]]
debugger: Debugger
ranks = Ranks()
