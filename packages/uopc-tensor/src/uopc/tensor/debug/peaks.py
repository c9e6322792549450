"""The roof of a roofline plot: what a generated matrix product and a generated stream reach."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from uopc.ir import Ops, UOp, dtypes, sink
from uopc.ir.abi import Device, Kernel, Target
from uopc.lower import Options
from uopc.tensor.plans.programs import program_for

# Each probe has a small size, and a large one that a slow device, such as a simulator, is spared.
_MATRIX_SIDES: Final = (96, 384)
_STREAM_LENGTHS: Final = (1 << 15, 1 << 24)  # The large one moves more than most caches hold.
_SLOW_SECONDS: Final = 1e-3
# The best of many short runs is little affected by other processes.
_MIN_TRIES: Final = 3
_MAX_TRIES: Final = 50
_BUDGET_SECONDS: Final = 0.1

_MEASURED: Final[dict[tuple[type, Target], tuple[float, float]]] = {}


def peaks(device: Device) -> tuple[float, float]:
    """f32 operations per second, and bytes read plus written per second."""
    if (key := (type(device), device.target)) not in _MEASURED:
        kernels, seconds = _probe(device, _product, _MATRIX_SIDES)
        flops = sum(int(kernel.flops) for kernel in kernels) / seconds
        kernels, seconds = _probe(device, _stream, _STREAM_LENGTHS)
        _MEASURED[key] = flops, sum(int(kernel.bytes_moved) for kernel in kernels) / seconds
    return _MEASURED[key]


def _product(side: int) -> UOp:
    a, b = (UOp.buffer(slot, dtypes.f32, side * side) for slot in range(2))
    rows = a.reshape((side, 1, side)).expand((side,) * 3)
    columns = b.reshape((1, side, side)).permute((0, 2, 1)).expand((side,) * 3)
    return (rows * columns).reduce(Ops.ADD, 1)


def _stream(length: int) -> UOp:
    return UOp.buffer(0, dtypes.f32, length) + 1


def _probe(
    device: Device, graph: Callable[[int], UOp], sizes: tuple[int, int]
) -> tuple[tuple[Kernel, ...], float]:
    for size in sizes:
        program, _ = program_for(sink(graph(size)), device, Options(), frozenset())
        inputs = [device.allocate(int(layout.nbytes)) for layout in program.inputs if layout]
        for buffer in inputs:
            buffer.write(memoryview(bytes(buffer.nbytes)))
        outputs = [device.allocate(int(output.layout.nbytes)) for output in program.outputs]
        executable = device.load(program)
        tries = [sum(executable.profile(inputs, outputs)) for _ in range(_MIN_TRIES)]
        while len(tries) < _MAX_TRIES and sum(tries) < _BUDGET_SECONDS:
            tries.append(sum(executable.profile(inputs, outputs)))
        if (seconds := min(tries)) > _SLOW_SECONDS:
            break
    return program.kernels, max(seconds, 1e-9)
