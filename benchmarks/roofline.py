"""The machine's FMA peak and memory bandwidth, and the time that each of uopc's kernels takes.

The probes are written by hand, since they are the yardstick for the generated kernels.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

from uopc.ir.abi import Argument, DeviceOptions, Kernel, Layout, Output, Program, Region, dtypes
from uopc.runtime.cpu import CPUDevice
from uopc.runtime.cpu.executable import CPUExecutable

CHAINS = 12  # Independent sums: more than the FMA units can have in flight.
ITERATIONS = 200_000
STREAM_BYTES = 256 << 20  # Each way. More than a last-level cache.
CHUNKS_PER_THREAD = 8
PROBE_SECONDS = 2  # A virtual machine's two cores can be one core's threads for a second.

FMA_PROBE = """
typedef float vector __attribute__((vector_size({width})));
#ifndef __clang__
__attribute__((optimize("fp-contract=fast")))
#endif
void probe(void *const *arguments, char *scratch, long long chunk) {{
#pragma clang fp contract(fast)
    vector *data = (vector *)arguments[0] + chunk, half = *data * 0 + 0.5f, sums[{chains}];
    for (int j = 0; j < {chains}; j++) sums[j] = half + (float)j;
    for (int i = 0; i < {iterations}; i++) {{
        _Pragma("GCC unroll {chains}")
        for (int j = 0; j < {chains}; j++) sums[j] = sums[j] * half + half;
    }}
    for (int j = 0; j < {chains}; j++) *data += sums[j];
}}"""
STREAM_PROBE = """
typedef int vector __attribute__((vector_size({width})));
void probe(void *const *arguments, char *scratch, long long chunk) {{
    vector *to = (vector *)arguments[0] + 2 * chunk * {count}, *from = to + {count};
    for (long long i = 0; i < {count}; i++) to[i] = from[i] + 1;
}}"""
READ_PROBE = """
typedef int vector __attribute__((vector_size({width})));
void probe(void *const *arguments, char *scratch, long long chunk) {{
    vector *from = (vector *)arguments[0] + 2 * chunk * {count}, seen = {{0}};
    for (long long i = 0; i < {count}; i++) seen |= from[i] | from[i + {count}];
    *from = seen;
}}"""


def _chunks(device: CPUDevice) -> int:
    return device.target.threads * CHUNKS_PER_THREAD


def _timer(device: CPUDevice, source: str, nbytes: int) -> Callable[[], float]:
    """A function that runs a probe on a buffer of its own, and returns the seconds that it took."""
    arguments = (Argument(Region.OUTPUT),)
    kernel = Kernel(
        name="probe", symbol="probe", src=source, arguments=arguments, chunks=_chunks(device)
    )
    outputs = (Output(Layout(dtypes.u8, nbytes)),)
    program = Program(
        target=device.target,
        kernels=(kernel,),
        inputs=(),
        scalars=(),
        outputs=outputs,
        arena_bytes=0,
    )
    loaded, buffer = device.load(program), device.allocate(nbytes)
    buffer.write(memoryview(bytes(nbytes)))
    return lambda: loaded.profile([], [buffer])[0]


def peaks(threads: int | None) -> tuple[float, float]:
    """The most f32 operations, and the most bytes read plus written, per second."""
    device = CPUDevice(DeviceOptions(threads=threads))
    width, chunks = device.target.vector_bytes, _chunks(device)

    def seconds(source: str, nbytes: int) -> float:
        timer = _timer(device, source, nbytes)
        best, deadline = timer(), time.monotonic() + PROBE_SECONDS
        while time.monotonic() < deadline:
            best = min(best, timer())
        return best

    source = FMA_PROBE.format(width=width, chains=CHAINS, iterations=ITERATIONS)
    flops = 2 * (width // 4) * CHAINS * ITERATIONS * chunks / seconds(source, width * chunks)
    count = STREAM_BYTES // width // chunks
    moved = 2 * count * width * chunks
    return flops, moved / seconds(STREAM_PROBE.format(width=width, count=count), moved)


def reading(nbytes: int, threads: int | None) -> Callable[[], float]:
    """A function that merely reads this much memory, and returns the seconds that it took."""
    device = CPUDevice(DeviceOptions(threads=threads))
    width = device.target.vector_bytes
    count = nbytes // width // (2 * _chunks(device))
    return _timer(device, READ_PROBE.format(width=width, count=count), nbytes)


def profile(run: Callable[[], object], seconds: float) -> list[tuple[Kernel, float]]:
    """Every kernel that a call launches, in order, with its median time over repeated calls."""
    original = CPUExecutable.run
    calls: list[list[tuple[Kernel, float]]] = []

    def profiled(self: CPUExecutable, *arguments: Any) -> None:
        with mock.patch.object(CPUExecutable, "run", original):
            times = self.profile(*arguments)
        calls[-1] += zip(self._program.kernels, times)

    deadline = time.perf_counter() + seconds
    with mock.patch.object(CPUExecutable, "run", profiled):
        while len(calls) < 3 or time.perf_counter() < deadline:
            calls.append([])
            run()
    columns = zip(*(call for call in calls if len(call) == len(calls[-1])))
    return [(column[0][0], statistics.median(took for _, took in column)) for column in columns]
