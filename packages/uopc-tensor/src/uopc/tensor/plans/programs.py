"""Lowering with a memory: a `Program` is kept in the device's disk cache, for later processes.

Its name there is a hash of all that lowering depends on, including the compiler's own source files.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache

import uopc.ir
import uopc.lower
from uopc.ir import UOp
from uopc.ir.abi import Device, Kernel, Precompiling, Program
from uopc.ir.abi.storage import digest
from uopc.ir.analysis import lengths_of
from uopc.lower import Measure, Options
from uopc.tensor.context.config import current
from uopc.tensor.plans.schedules import Answers


def program_for(
    graph: UOp,
    device: Device,
    options: Options,
    donated: frozenset[int],
    measure: Measure | None = None,
    weights: frozenset[int] = frozenset(),
) -> tuple[Program, bool]:
    """The lowered graph, and whether the disk cache held it.

    With `opt=2` and no `measure` to choose, a new program has the default kernels and is not kept.
    """
    name = _name(graph, f"{context(device, options)} {sorted(donated)} {sorted(weights)}")
    answers = options.schedule if isinstance(options.schedule, Answers) else None
    if answers is not None and (data := device.recall(name)) is not None:
        # Under a schedule function, this name holds the kernels that it was last asked about.
        for kernel in pickle.loads(data):
            answers(kernel)
    if (data := device.recall(_answered(name, answers))) is not None:
        stored: Program = pickle.loads(data)
        return stored, True
    with device.precompiling() if isinstance(device, Precompiling) else nullcontext() as early:
        program = uopc.lower.lower(
            graph,
            device.target,
            options,
            donated=donated,
            constants=weights,
            measure=measure,
            on_kernel=early,
        )
    if options.opt < 2 or measure is not None:
        device.remember(_answered(name, answers), pickle.dumps(program))
        if answers is not None:
            device.remember(name, pickle.dumps(list(answers.given)))
    return program, False


def _answered(name: str, answers: Answers | None) -> str:
    return name if answers is None else digest(f"{name} {answers.given}")


def context(device: Device, options: Options) -> str:
    """All that decides a program besides its graph. A search's outcome depends on more settings."""
    chosen = current()
    compiler = (chosen.cc, chosen.cflags, chosen.inherited_cflags)
    timed = (*compiler, chosen.search_seconds) if options.opt == 2 else ()
    return repr((_compiler_version(), _float_mode(), device.target, options, *timed))


def source_of(kernels: Sequence[Kernel]) -> str:
    """One file that defines each distinct kernel."""
    shared = {part: None for kernel in kernels for part in kernel.declarations}
    sources = {kernel.symbol: kernel.src for kernel in kernels}
    return "\n".join([*shared, *sources.values()])


def _float_mode() -> tuple[bool, ...]:
    """Constants are folded by Python, which another library may have told to round differently."""
    tiny = sys.float_info.min
    return tiny / 2 == 0, 1 + tiny > 1, 1 - tiny < 1


def _name(graph: UOp, heading: str) -> str:
    numbers: dict[UOp, int] = {}
    lines = [heading, *[f"{x} {x.low} {x.capacity} {x.hint}" for x in lengths_of(graph)]]
    for node in graph.toposort():
        numbers[node] = len(numbers)
        sources = list(map(numbers.__getitem__, node.src))
        lines.append(f"{node.op.name} {node.dtype} {node.arg!r} {sources}")
    return digest("\n".join(lines))


@cache
def _compiler_version() -> str:
    """A version number would miss edits to the passes, which users are invited to make."""
    sources = hashlib.sha256(sys.version.encode())
    for root in (*uopc.ir.__path__, *uopc.lower.__path__):
        for folder, subfolders, names in os.walk(root):
            subfolders.sort()
            for name in sorted(names):
                if name.endswith(".py"):
                    with open(os.path.join(folder, name), "rb") as file:
                        sources.update(file.read())
    return sources.hexdigest()
