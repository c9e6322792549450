"""A graph made ready to run on a device: lowered, loaded and, with `opt=2`, searched."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from uopc.ir import UOp
from uopc.ir.abi import Buffer, Device, Executable
from uopc.lower import Options
from uopc.tensor.context import hooks
from uopc.tensor.lazy.values import LOCK
from uopc.tensor.plans.programs import context, program_for
from uopc.tensor.plans.search import choose


class Build:
    """`recalled` tells whether the disk cache held the program, and `compiled` counts new kernels.

    A search needs real inputs, so `program` has the default kernels until the first run.
    """

    def __init__(
        self, graph: UOp, device: Device, options: Options, donated: frozenset[int]
    ) -> None:
        with hooks.ranks.host_turn(alone=False):
            self.program, self.recalled = program_for(graph, device, options, donated)
            self._executable = device.load(self.program)
        self.compiled = self._executable.compiled
        searched = options.opt < 2 or self.recalled
        self._unsearched = None if searched else (graph, device, options, donated)

    def executable(self, inputs: Sequence[Buffer], numbers: Sequence[Any]) -> Executable:
        """What to run on these arguments, which it leaves as they are. A check may fail here."""
        if self._unsearched is not None:
            with LOCK, hooks.ranks.host_turn(alone=True):
                self._search(inputs, numbers)
        return self._executable

    def _search(self, inputs: Sequence[Buffer], numbers: Sequence[Any]) -> None:
        if self._unsearched is None:
            return
        graph, device, options, donated = self._unsearched
        measure = partial(
            choose,
            device=device,
            program=self.program,
            inputs=inputs,
            numbers=numbers,
            context=context(device, options),
        )
        program, _ = program_for(graph, device, options, donated, measure)
        self.program, self._executable, self._unsearched = program, device.load(program), None
