"""A loaded program: the tables that launch.c walks, and the one call that runs them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from uopc.ir.abi import CHECK_ERRORS, Argument, Buffer, Number, Program, Region
from uopc.ir.abi.elements import ScalarPacker
from uopc.ir.abi.validation import buffer_sizes, checked_buffers
from uopc.runtime.cpu import sanitizer
from uopc.runtime.cpu.loader import Loader
from uopc.runtime.cpu.memory import POOL, CPUBuffer
from uopc.runtime.cpu.native import ffi, find_symbol
from uopc.runtime.cpu.workspace import Workspace

DONE, WRONG_BUFFER, CHECK_FAILED, PAUSED, OUTCOMES = range(5)  # As in launch.c.

EXPECTED, ADDRESSES, LAUNCHES, PLAN, SECONDS, FLAG = map(
    ffi.typeof, ("Expected[]", "Address[]", "Launch[]", "Plan *", "double[]", "char[1]")
)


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
        overwritten = set()
        for number, output in enumerate(program.outputs, len(self._input_slots)):
            if output.reuses is not None:
                same_as[number] = self._numbers[Region.INPUT, output.reuses]
                overwritten |= {number, same_as[number]}

        addresses: list[tuple[int, int]] = []
        rows = []
        last_pause = len(program.kernels)
        for index, kernel in enumerate(program.kernels):
            own = [self._address(argument) for argument in kernel.arguments]
            if any(base in overwritten for base, _ in own):
                last_pause = min(last_pause, index)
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
        counts = (len(self._numbers), len(launches), last_pause)
        layout = (space.threads, space.scratch_offset, space.scratch_stride, space.table_offset)
        self._plan = ffi.new(PLAN, (*self._tables, *counts, *layout))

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
        self._run(inputs, outputs, scalars, ffi.NULL, finished)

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
        flag = ffi.NULL if finished is None else ffi.from_buffer(FLAG, finished, True)
        nbytes = self._workspace.nbytes
        block = POOL.take(nbytes)
        try:
            if sanitizer.poison:
                for offset, size in self._workspace.gaps:
                    sanitizer.poison(block[1] + offset, size)
            records.append(block[0])
            buffers = b"".join(records)
            start = 0
            while status := self._call(self._plan, buffers, cells, start, seconds, flag):
                start, outcome = divmod(status, OUTCOMES)
                if outcome == WRONG_BUFFER:
                    raise self._wrong_buffer(inputs, outputs)
                if outcome == CHECK_FAILED and (check := self._program.kernels[start].check):
                    raise CHECK_ERRORS[check.kind](check.message)
        finally:
            POOL.give(nbytes, block)
            del block  # Or a traceback would keep it.

    def _wrong_buffer(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Exception:
        try:
            checked_buffers(self._program, self._sizes, inputs, outputs, CPUBuffer)
        except (TypeError, ValueError) as error:
            return error
        return ValueError("run: a buffer was changed while it was in use")
