"""A loaded program: the tables that launch.c walks, and the one call that runs them."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from uopc.ir.abi import CHECK_ERRORS, Argument, Buffer, Number, Program, Region
from uopc.ir.abi.runtime import ScalarPacker, buffer_sizes, checked_buffers
from uopc.runtime.cpu import sanitizer
from uopc.runtime.cpu.loader import Loader
from uopc.runtime.cpu.memory import POOL, CPUBuffer
from uopc.runtime.cpu.native import ffi, find_symbol
from uopc.runtime.cpu.workspace import Workspace

DONE, WRONG_BUFFER, CHECK_FAILED, PAUSED, STOPPED, OUTCOMES = range(6)  # As in launch.c.

NULL = ffi.NULL
EXPECTED, ADDRESSES, LAUNCHES, PLAN, SECONDS, FLAG, STOPPABLE = map(
    ffi.typeof,
    ("Expected[]", "Address[]", "Launch[]", "Plan *", "double[]", "char[1]", "Stoppable *"),
)

# A program with no more ends at once anyway, and is spared the system calls that let it be stopped.
BRIEF_OPERATIONS = 10**8
# A stopped run starts again if Python's handler raises nothing. After so many, it is left to end.
MAX_STOPS = 3
# To stop a run that overwrites its inputs takes a backup of them. One is made if it is small, or if
# the run lasts long enough to be waited for, and a hundred times as long as the copying.
SMALL_BACKUP_BYTES = 16 << 10
LONG_SECONDS = 0.5
BACKUP_BYTES_PER_SECOND = 50 << 20
OPERATIONS_PER_SECOND = 1e11  # What a thread does at best. It stands in until a run has been timed.


class CPUExecutable:
    """A program ready to run. It holds no working memory, so threads may run it at once."""

    def __init__(self, program: Program, loader: Loader, threads: int) -> None:
        self._program = program
        self._scalars = ScalarPacker(program.scalars)
        self._packs = bool(self._scalars.offsets)
        self._input_slots = [slot for slot, layout in enumerate(program.inputs) if layout]
        self._output_slots = range(len(program.outputs))

        # The call's buffers are the inputs in use, the outputs, and last the workspace.
        self._sizes = buffer_sizes(program)
        self._numbers = {place: at for at, place in enumerate([*self._sizes, (Region.ARENA, 0)])}
        same_as = list(range(len(self._numbers)))
        for number, output in enumerate(program.outputs, len(self._input_slots)):
            if output.reuses is not None:
                same_as[number] = self._numbers[Region.INPUT, output.reuses]

        addresses: list[tuple[int, int]] = []
        rows = []
        for kernel in program.kernels:
            own = [self._address(argument) for argument in kernel.arguments]
            rows.append((kernel.chunks, len(addresses), len(own), kernel.check is not None))
            addresses += own

        self._workspace = space = Workspace(program, threads)
        self._call, self._libraries, self.compiled = loader.load(program.kernels)
        launches = [
            (find_symbol(library.handle, kernel.symbol), *row)
            for library, kernel, row in zip(self._libraries, program.kernels, rows)
        ]
        self._tables = (
            ffi.new(EXPECTED, list(zip([*self._sizes.values(), space.nbytes], same_as))),
            ffi.new(ADDRESSES, addresses),
            ffi.new(LAUNCHES, launches),
        )
        counts = (len(self._numbers), len(launches), _first_write(program))
        layout = (space.threads, space.scratch_offset, space.scratch_stride, space.table_offset)
        self._plan = ffi.new(PLAN, (*self._tables, *counts, *layout))

        bounds = [kernel.operations for kernel in program.kernels]
        known = min(sum(filter(None, bounds)), sys.maxsize)
        self._is_brief = None not in bounds and known <= BRIEF_OPERATIONS
        self._seconds = max(known / OPERATIONS_PER_SECOND / space.threads, LONG_SECONDS)
        self._overwritten_bytes = sum(
            output.layout.nbytes for output in program.outputs if output.reuses is not None
        )

    def _address(self, argument: Argument) -> tuple[int, int]:
        region, index = argument.region, argument.index
        if region is Region.SCALAR:
            return -1, self._scalars.offsets[index]
        return self._numbers[region, 0 if region is Region.ARENA else index], argument.offset

    def run(
        self,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        scalars: Sequence[Number] = (),
        finished: bytearray | None = None,
    ) -> None:
        """Run every kernel. Entries in unused slots, and past the last slot, are ignored."""
        self._run(inputs, outputs, scalars, NULL, finished)

    def profile(
        self,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        scalars: Sequence[Number] = (),
        finished: bytearray | None = None,
    ) -> list[float]:
        """Run as `run` does, and return the seconds that each kernel took."""
        seconds = ffi.new(SECONDS, len(self._program.kernels))
        self._run(inputs, outputs, scalars, seconds, finished)
        return list(seconds)

    def _run(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        scalars: Sequence[Number],
        seconds: Any,
        finished: bytearray | None,
    ) -> None:
        try:
            records = [inputs[slot].record for slot in self._input_slots]
            records += [outputs[slot].record for slot in self._output_slots]
        except (AttributeError, IndexError):
            raise self._wrong_buffer(inputs, outputs) from None
        cells = self._scalars.pack(scalars) if self._packs else b""
        flag = NULL if finished is None else ffi.from_buffer(FLAG, finished, True)
        nbytes = self._workspace.nbytes
        block = POOL.take(nbytes)
        try:
            if sanitizer.poison:
                for offset, size in self._workspace.gaps:
                    sanitizer.poison(block[1] + offset, size)
            records.append(block[0])
            buffers = b"".join(records)
            start, stops, stoppable = 0, 0, NULL
            # Python handles signals in its main thread alone.
            if not self._is_brief and threading.get_ident() == threading.main_thread().ident:
                backup, began = self._backup(), time.perf_counter()
                stoppable = ffi.new(STOPPABLE, [backup])
            while status := self._call(self._plan, buffers, cells, start, seconds, flag, stoppable):
                start, outcome = divmod(status, OUTCOMES)
                if outcome == STOPPED and (stops := stops + 1) == MAX_STOPS:
                    stoppable = NULL
                if outcome == WRONG_BUFFER:
                    raise self._wrong_buffer(inputs, outputs)
                if outcome == CHECK_FAILED and (check := self._program.kernels[start].check):
                    raise CHECK_ERRORS[check.kind](check.message)
            if stoppable:
                self._seconds = time.perf_counter() - began
        finally:
            POOL.give(nbytes, block)
            block = backup = None  # type: ignore[assignment]  # Or a traceback would keep them.

    def _backup(self) -> Any:
        """Room for the inputs that a run overwrites, or NULL if it is to go without."""
        is_long = self._seconds >= LONG_SECONDS
        most = self._seconds * BACKUP_BYTES_PER_SECOND if is_long else SMALL_BACKUP_BYTES
        if 0 < self._overwritten_bytes <= most:
            with contextlib.suppress(MemoryError):
                return POOL.lend(self._overwritten_bytes)[1]
        return NULL

    def _wrong_buffer(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Exception:
        try:
            checked_buffers(self._program, self._sizes, inputs, outputs, CPUBuffer)
        except (TypeError, ValueError) as error:
            return error
        return ValueError("run: a buffer was changed while it was in use")


def _first_write(program: Program) -> int:
    """The position of the first kernel that may overwrite an input, or the number of kernels."""
    first: dict[tuple[Region, int], int] = {}
    for position, kernel in enumerate(program.kernels):
        for argument in kernel.arguments:
            first.setdefault((argument.region, argument.index), position)
    never = len(program.kernels)
    positions = [
        first.get((Region.OUTPUT, slot), first.get((Region.INPUT, output.reuses), never))
        for slot, output in enumerate(program.outputs)
        if output.reuses is not None
    ]
    return min(positions, default=never)
