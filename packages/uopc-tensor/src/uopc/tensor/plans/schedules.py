"""The user's function in `settings(schedule=...)`, and how caches stay true to it.

A function may read any Python state, so no cache is keyed on the function. The disk cache is keyed
on its answers, and a plan in memory is used only while the function would still give them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from uopc.ir.sizes import hint, resized
from uopc.lower import KernelInfo, Options, Opts
from uopc.tensor.context.config import Changes, Settings, current

Question = tuple[KernelInfo, Opts | None]


class Answers:
    """Stands in for the function during lowering, and asks it once about each kernel.

    The function sees ints: a run-time length is shown as its hint.
    """

    def __init__(self, function: Callable[[KernelInfo], Opts | None]) -> None:
        self._function = function
        self.given: dict[KernelInfo, Opts | None] = {}

    def __call__(self, kernel: KernelInfo) -> Opts | None:
        if kernel not in self.given:
            self.given[kernel] = self._function(_with_ints(kernel, {}))
        return self.given[kernel]

    def __repr__(self) -> str:
        return "a function"

    def at(self, lengths: Mapping[str, int]) -> list[Question]:
        """Each kernel as it is at these lengths, with the schedule that it was given."""
        return [(_with_ints(kernel, lengths), opts) for kernel, opts in self.given.items()]


def options_for(chosen: Settings) -> Options:
    """How to lower one plan under these settings."""
    schedule = Answers(chosen.schedule) if callable(chosen.schedule) else chosen.schedule
    return Options(
        opt=chosen.opt,
        fuse_reduce=chosen.fuse_reduce,
        precision=chosen.precision,
        schedule=schedule,
    )


def for_counting() -> Changes:
    """The settings for a plan that counts a mask, whose axes are not those that an `Opts` means."""
    return Changes(schedule=None) if isinstance(current().schedule, Opts) else Changes()


def have_changed(questions: list[Question]) -> bool:
    """Whether the function that is now in force gives any other answer."""
    function = current().schedule
    return callable(function) and any(function(kernel) != opts for kernel, opts in questions)


def _with_ints(kernel: KernelInfo, lengths: Mapping[str, int]) -> KernelInfo:
    shape, summed = (tuple(map(hint, resized(x, lengths))) for x in (kernel.shape, kernel.summed))
    return replace(kernel, shape=shape, summed=summed)
