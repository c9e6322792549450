"""A loaded program. A run queues its kernels and returns, and waits only to see a check pass."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from uopc.ir.abi import CHECK_ERRORS, Buffer, Number, Program
from uopc.ir.abi.runtime import Tables, checked_buffers, require_lengths
from uopc.runtime.cuda.driver import STREAM
from uopc.runtime.cuda.limits import require_blocks
from uopc.runtime.cuda.memory import CUDABuffer, Pool
from uopc.runtime.cuda.replay import Function, Launch, Replay


class Linked:
    """A program's kernels, their graphs and the cells of its scalars, which serve every length."""

    def __init__(
        self, program: Program, functions: Sequence[Function], pool: Pool, compiled: int
    ) -> None:
        self._driver, self.compiled = pool.driver, compiled
        self.tables = Tables(program)
        self.cells = CUDABuffer(pool, self.tables.scalars.nbytes)
        self._words: dict[int, int] = {}  # What the cells will hold once the queued work is done.
        self.overwrites = any(output.reuses is not None for output in program.outputs)
        self.launches = [
            Launch(kernel, function, row.chunks, row.addresses)
            for kernel, function, row in zip(
                program.kernels, functions, self.tables.rows, strict=True
            )
        ]
        stretches: list[list[Launch]] = [[]]
        for launch in self.launches:
            stretches[-1].append(launch)
            stretches += [[]] if launch.kernel.check else []
        self.replays = [Replay(pool.driver, launches) for launches in stretches if launches]

    def set_cells(self, cells: bytes) -> None:
        """A copy from the host would wait for the GPU, so each changed word is set instead."""
        for at, word in enumerate(memoryview(cells).cast("I")):
            if self._words.pop(at, None) != word:
                self._driver.call("cuMemsetD32Async", self.cells.address + 4 * at, word, 1, STREAM)
            self._words[at] = word


class CUDAExecutable:
    """A program ready to run. Threads that run it at once take turns at queueing it."""

    def __init__(self, program: Program, linked: Linked, pool: Pool, compiled: int) -> None:
        self._program, self._linked, self._pool, self._driver = program, linked, pool, pool.driver
        self.compiled = compiled
        self._sizes = sizes = linked.tables.sizes(program.length_values)
        self._nbytes = {place: sizes[at] for place, at in linked.tables.buffers.items()}
        for launch in linked.launches:
            require_blocks(launch.kernel.name, sizes[launch.chunks])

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

        def timed(replay: Replay, bases: Sequence[int], sizes: Sequence[int]) -> None:
            for launch in replay.launches:
                mark()
                launch.start(driver, bases, sizes)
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
        start: Callable[[Replay, Sequence[int], Sequence[int]], None],
    ) -> None:
        program, linked, sizes = self._program, self._linked, self._sizes
        buffers = checked_buffers(program, self._nbytes, inputs, outputs, CUDABuffer)
        bases = [buffer.address for buffer in buffers]
        cells = linked.tables.scalars.pack(scalars) if linked.tables.scalars.offsets else b""
        arena_bytes = sizes[linked.tables.arena_bytes]
        with self._driver, contextlib.ExitStack() as last:
            if program.length_values:
                require_lengths(program, scalars)
                arena_bytes = self._pool.arena_size(arena_bytes)
            arena = CUDABuffer(self._pool, arena_bytes)
            bases += arena.address, linked.cells.address
            linked.set_cells(cells)
            for replay in linked.replays:
                final = replay.launches[-1]
                if linked.overwrites and not final.kernel.check:
                    last.enter_context(_uninterrupted())
                start(replay, bases, sizes)
                if final.kernel.check:
                    (base, offset), failed = final.places[0], bytearray(1)
                    self._driver.call("cuMemcpyDtoH", failed, bases[base] + sizes[offset], 1)
                    if failed[0] and (check := program.kernels[linked.launches.index(final)].check):
                        raise CHECK_ERRORS[check.kind](check.text)
            if finished is not None:
                finished[0] = 1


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
