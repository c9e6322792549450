"""Making sure that a function can run a second time, on lengths, without anyone noticing.

The first run has been proven to leave Python's state as it was. The second is stopped at the first
instruction that differs, so it can do nothing that the first did not.
"""

from __future__ import annotations

import dis
import functools
import itertools
import types
from collections.abc import Sequence
from typing import Any, Final

from uopc.tensor.jit import trust
from uopc.tensor.jit.reach import UNKNOWN, Reach
from uopc.tensor.lazy.handle import Handle

_STORING_METHODS: Final = frozenset(
    {"append", "appendleft", "extend", "insert", "update", "setdefault"}
    | {"__setitem__", "__setattr__"}
)


class Diverged(BaseException):
    """Stops a second run. It is no `Exception`, so that the function does not handle it."""


class Course:
    """The instructions that the user's code runs. `obstacle` is why it may not run again, if so."""

    def __init__(self, reach: Reach, first: Course | None = None) -> None:
        self.offsets: list[int] = []
        self.obstacle: str | None = None
        self._guards = reach.guards
        self._expected = None if first is None else first.offsets

    def stop_if_second(self, reason: str) -> None:
        if self._expected is not None:
            raise Diverged(reason)

    def enter(self, code: types.CodeType, module: str) -> None:
        """Note that some code starts to run."""
        if code.co_exceptiontable and not trust.is_own(module) and _handles_everything(code):
            self.obstacle = self.obstacle or f"{code.co_name} handles every exception"

    def note(self, frame: types.FrameType, step: dis.Instruction, stack: Sequence[Any]) -> None:
        """Note an instruction of the user's that is about to run, given the known stack."""
        expected, done = self._expected, len(self.offsets)
        self.offsets.append(step.offset)
        if expected is None:
            self.obstacle = self.obstacle or self._obstacle(frame, step, stack)
        elif expected[done : done + 1] != [step.offset]:
            raise Diverged(f"it takes another way at line {frame.f_lineno}")

    def _obstacle(
        self, frame: types.FrameType, step: dis.Instruction, stack: Sequence[Any]
    ) -> str | None:
        """A store may put back what it found, but would leave a length there or be cut short."""
        op, name = step.opname, step.argval
        third, below, top = [UNKNOWN, UNKNOWN, UNKNOWN, *stack[-3:]][-3:]
        if op == "CALL" and any(each is type for each in stack[-1 - name :]):
            is_harmless = name == 1 and top is not UNKNOWN and not isinstance(top, int | float)
            return None if is_harmless else f"it may ask for a size's type at line {frame.f_lineno}"
        if op == "IS_OP" and {type(x) for x in (below, top) if x is not UNKNOWN} == {int}:
            return f"it compares ints with `is` at line {frame.f_lineno}"
        is_method = op in ("LOAD_ATTR", "LOAD_METHOD") and name in _STORING_METHODS
        stores = (
            op == "STORE_GLOBAL"
            or (op == "STORE_DEREF" and name in frame.f_code.co_freevars)
            or (op == "LOAD_GLOBAL" and name == "setattr")
            or (op == "STORE_SLICE" and self._may_last(third))
            or (op == "STORE_SUBSCR" and self._may_last(below))
            or (op == "STORE_ATTR" and name != "grad" and self._may_last(top))
            or (is_method and self._may_last(top) and not _is_python_method(top, name))
        )
        return f"it stores into Python state at line {frame.f_lineno}" if stores else None

    def _may_last(self, owner: object) -> bool:
        return owner is UNKNOWN or (
            self._guards.knows(owner) and not issubclass(type(owner), Handle)
        )


@functools.lru_cache(maxsize=1024)
def _handles_everything(code: types.CodeType) -> bool:
    """Whether it has a bare `except`, or the like, which would catch `Diverged`."""
    steps = itertools.pairwise([step.opname for step in dis.get_instructions(code)])
    return "BaseException" in code.co_names or ("PUSH_EXC_INFO", "POP_TOP") in steps


def _is_python_method(owner: object, name: str) -> bool:
    return type(getattr(type(owner), name, None)) is types.FunctionType
