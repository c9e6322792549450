"""The passes from a kernel's loops to CUDA."""

from __future__ import annotations

from uopc.ir import Ops, UOp
from uopc.ir.abi import Target
from uopc.ir.analysis import memory_root
from uopc.lower.emit.accumulate import accumulate
from uopc.lower.emit.expand import expand
from uopc.lower.emit.writer import Source
from uopc.lower.fusion.extract import ShapedKernel
from uopc.lower.gpu.integers import fit_integers
from uopc.lower.gpu.launch import launch
from uopc.lower.gpu.render import render
from uopc.lower.gpu.widen import widen
from uopc.lower.options import Options
from uopc.lower.passes import Passes


def to_cuda(
    kernel: ShapedKernel,
    program: UOp,
    names: tuple[str, str],
    target: Target,
    options: Options,
    passes: Passes,
) -> Source:
    """The source for a kernel, given its scheduled `program`, its name and its heading."""
    generated = kernel.name is None
    grid = launch(program, handwritten=not generated)
    program = passes.done("launch", grid.program)
    program = passes.done("accumulate", accumulate(program, fma=options.opt > 0))
    program = passes.done("expand", expand(program, fma=True))
    if generated:
        # A part of a CAT starts wherever the part before it ends.
        stores = [store for nest in kernel.graph.src for store in nest.src]
        parts = {memory_root(x).arg.slot for x in stores if x.src[0].op is Ops.WINDOW}
        program = passes.done("widen", widen(program, parts))
    program = passes.done("integers", fit_integers(program))
    source = render(grid._replace(program=program), target, *names)
    passes.done("render", program)
    return source
