"""A loaded program: the tables that launch.c walks, and the one call that runs them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from uopc.ir.abi import CHECK_ERRORS, Argument, Buffer, Kernel, Number, Program, Region
from uopc.ir.abi.elements import ScalarPacker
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
        inputs = {slot: layout for slot, layout in enumerate(program.inputs) if layout}
        self._input_slots = list(inputs)
        self._output_slots = range(len(program.outputs))

        # The call's buffers are the inputs in use, the outputs, and last the workspace.
        self._places = [(Region.INPUT, slot) for slot in inputs]
        self._places += [(Region.OUTPUT, slot) for slot in self._output_slots]
        self._places.append((Region.ARENA, 0))
        self._numbers = {place: number for number, place in enumerate(self._places)}
        self._sizes = [layout.nbytes for layout in inputs.values()]
        self._sizes += [output.layout.nbytes for output in program.outputs]
        self._sizes.append(program.arena_bytes)
        same_as = list(range(len(self._places)))
        overwritten = set()
        for number, output in enumerate(program.outputs, len(inputs)):
            if output.reuses is not None:
                if output.reuses not in inputs:
                    raise ValueError(
                        f"load: an output reuses input {output.reuses}, which is unused"
                    )
                same_as[number] = self._numbers[Region.INPUT, output.reuses]
                overwritten |= {number, same_as[number]}

        addresses: list[tuple[int, int]] = []
        rows = []
        last_pause = len(program.kernels)
        for index, kernel in enumerate(program.kernels):
            if kernel.check and not kernel.arguments:
                raise ValueError(f"load: kernel {kernel.name} has a check but no argument")
            own = [self._address(kernel, argument) for argument in kernel.arguments]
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
            ffi.new(EXPECTED, list(zip([*self._sizes[:-1], space.nbytes], same_as))),
            ffi.new(ADDRESSES, addresses),
            ffi.new(LAUNCHES, launches),
        )
        counts = (len(self._places), len(launches), last_pause)
        layout = (space.threads, space.scratch_offset, space.scratch_stride, space.table_offset)
        self._plan = ffi.new(PLAN, (*self._tables, *counts, *layout))

    def _address(self, kernel: Kernel, argument: Argument) -> tuple[int, int]:
        region, index, offset = argument.region, argument.index, argument.offset
        if region is Region.SCALAR and index in self._scalars.offsets and offset == 0:
            return -1, self._scalars.offsets[index]
        number = self._numbers.get((region, 0 if region is Region.ARENA else index))
        if number is None or not 0 <= offset <= self._sizes[number]:
            raise ValueError(
                f"load: kernel {kernel.name} takes byte {offset} of {region.value} {index}, "
                "which the program does not have"
            )
        return number, offset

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
        for (region, slot), nbytes in zip(self._places[:-1], self._sizes):
            given = inputs if region is Region.INPUT else outputs
            name = f"run: {region.value} {slot}"
            if slot >= len(given):
                return ValueError(f"{name} is missing")
            if not isinstance(given[slot], CPUBuffer):
                return TypeError(f"{name} must be a CPU buffer, not {type(given[slot]).__name__}")
            if given[slot].nbytes != nbytes:
                return ValueError(f"{name} must have {nbytes} bytes, not {given[slot].nbytes}")
            reuses = self._program.outputs[slot].reuses if region is Region.OUTPUT else None
            if reuses is not None and given[slot] is not inputs[reuses]:
                return ValueError(f"{name} must be the same buffer as input {reuses}")
        return ValueError("run: a buffer was changed while it was in use")
