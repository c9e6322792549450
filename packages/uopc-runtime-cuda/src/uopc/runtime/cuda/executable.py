"""A loaded program. A run queues its kernels and returns, and waits only to see a check pass."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from uopc.ir.abi import CHECK_ERRORS, Argument, Buffer, Number, Program, Region
from uopc.ir.abi.runtime import ScalarPacker, buffer_sizes, checked_buffers
from uopc.runtime.cuda.driver import STREAM
from uopc.runtime.cuda.memory import CUDABuffer, Pool
from uopc.runtime.cuda.replay import Function, Launch, Replay


class CUDAExecutable:
    """A program ready to run. Threads that run it at once take turns at queueing it."""

    def __init__(
        self, program: Program, functions: Sequence[Function], pool: Pool, compiled: int
    ) -> None:
        self._program, self._pool, self._driver = program, pool, pool.driver
        self.compiled = compiled
        self._scalars = ScalarPacker(program.scalars)
        self._cells = CUDABuffer(pool, self._scalars.nbytes)
        self._words: dict[int, int] = {}  # What the cells will hold once the queued work is done.
        self._overwrites = any(output.reuses is not None for output in program.outputs)
        # The bases of a run are these buffers, the arena, and the cells.
        self._sizes = buffer_sizes(program)
        numbers = {place: number for number, place in enumerate(self._sizes)}

        def place(argument: Argument) -> tuple[int, int]:
            if argument.region is Region.SCALAR:
                return len(numbers) + 1, self._scalars.offsets[argument.index]
            return numbers.get((argument.region, argument.index), len(numbers)), argument.offset

        stretches: list[list[Launch]] = [[]]
        for kernel, function in zip(program.kernels, functions, strict=True):
            stretches[-1].append(Launch(kernel, function, list(map(place, kernel.arguments))))
            stretches += [[]] if kernel.check else []
        self._replays = [Replay(self._driver, launches) for launches in stretches if launches]

    def run(
        self,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        scalars: Sequence[Number] = (),
        finished: bytearray | None = None,
    ) -> None:
        """Queue every kernel. Entries in unused slots, and past the last slot, are ignored."""
        self._run(inputs, outputs, scalars, finished, Replay.start)

    def profile(
        self,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        scalars: Sequence[Number] = (),
        finished: bytearray | None = None,
    ) -> list[float]:
        """Run as `run` does, and return the seconds that each kernel took on the GPU."""
        driver = self._driver
        events: list[Any] = []

        def mark() -> None:
            events.append(driver.call("cuEventCreate", 0))
            driver.call("cuEventRecord", events[-1], STREAM)

        def timed(replay: Replay, bases: Sequence[int]) -> None:
            for launch in replay.launches:
                mark()
                launch.start(driver, bases)
                mark()

        with driver:
            try:
                self._run(inputs, outputs, scalars, finished, timed)
                driver.wait()
                pairs = zip(events[::2], events[1::2], strict=True)
                return [driver.call("cuEventElapsedTime", *pair) / 1e3 for pair in pairs]
            finally:
                for event in events:
                    driver.api.cuEventDestroy(event)

    def _run(
        self,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        scalars: Sequence[Number],
        finished: bytearray | None,
        start: Callable[[Replay, Sequence[int]], None],
    ) -> None:
        buffers = checked_buffers(self._program, self._sizes, inputs, outputs, CUDABuffer)
        bases = [buffer.address for buffer in buffers]
        cells = self._scalars.pack(scalars) if self._scalars.offsets else b""
        with self._driver, contextlib.ExitStack() as last:
            arena = CUDABuffer(self._pool, self._program.arena_bytes)
            bases += arena.address, self._cells.address
            self._set_cells(cells)
            for replay in self._replays:
                final = replay.launches[-1]
                if self._overwrites and not final.kernel.check:
                    last.enter_context(_uninterrupted())
                start(replay, bases)
                if check := final.kernel.check:
                    (base, offset), failed = final.places[0], bytearray(1)
                    self._driver.call("cuMemcpyDtoH", failed, bases[base] + offset, 1)
                    if failed[0]:
                        raise CHECK_ERRORS[check.kind](check.message)
            if finished is not None:
                finished[0] = 1

    def _set_cells(self, cells: bytes) -> None:
        """A copy from the host would wait for the GPU, so each changed word is set instead."""
        for at, word in enumerate(memoryview(cells).cast("I")):
            if self._words.pop(at, None) != word:
                self._driver.call("cuMemsetD32Async", self._cells.address + 4 * at, word, 1, STREAM)
            self._words[at] = word


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold a Ctrl-C back, so that it cannot come between overwriting inputs and saying so."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
