"""Lower one kernel to C or CUDA. Equal kernels are equal nodes, so each is lowered once."""

from __future__ import annotations

import math
import re
from collections.abc import Container
from functools import lru_cache
from typing import NamedTuple

from uopc.ir import ELEMENTWISE, Ops, UOp
from uopc.ir.abi import Target
from uopc.ir.analysis import memory_root, open_ranges
from uopc.ir.sizes import Dim, Size
from uopc.lower.costs import size
from uopc.lower.cpu.blocks import in_step
from uopc.lower.cpu.choose import schedule_for_cpu
from uopc.lower.cpu.partition import partition
from uopc.lower.cpu.prefetch import prefetch
from uopc.lower.cpu.render import render_c
from uopc.lower.cpu.transpose import transpose
from uopc.lower.cpu.vectorize import vectorize
from uopc.lower.emit.accumulate import accumulate
from uopc.lower.emit.expand import expand
from uopc.lower.emit.writer import Lowered
from uopc.lower.fusion.extract import ShapedKernel
from uopc.lower.gpu.integers import fit_integers
from uopc.lower.gpu.launch import Launch, launch
from uopc.lower.gpu.render import render_cuda
from uopc.lower.gpu.rows import schedule_for_gpu
from uopc.lower.gpu.widen import widen
from uopc.lower.graph.shapes import kernel_name, unreshaped
from uopc.lower.loops.handwritten import normalize
from uopc.lower.loops.indices import length_of
from uopc.lower.loops.nests import RowKernel
from uopc.lower.loops.rangeify import rangeify
from uopc.lower.options import Options
from uopc.lower.opts import Opts
from uopc.lower.passes import Passes


class Variant(NamedTuple):
    """Schedule as if for this target, and take the choice of this rank for each nest."""

    target: Target
    rank: int = 0


class Draft(NamedTuple):
    """A kernel's loop program between two stages, with what its graph does not say."""

    graph: UOp
    plain: UOp  # the program before it was scheduled, whose work is counted
    name: str
    heading: str
    is_generated: bool
    nests: RowKernel | None = None  # what is still to be scheduled
    unaligned: Container[int] = ()
    blocks: Size = 1  # of a GPU's grid
    threads: int = 1
    schedule: Opts | str = "as written"


def lower_kernel(
    kernel: ShapedKernel,
    target: Target,
    options: Options,
    passes: Passes,
    variant: Variant | None = None,
) -> Lowered:
    """The four stages that each kernel goes through. `stages.py` offers them one by one."""
    draft = with_loops(kernel, target, passes)
    draft = scheduled(draft, target, options, passes, variant)
    draft = linearized(draft, target, options, passes)
    return rendered(draft, target, passes)


def with_loops(kernel: ShapedKernel, target: Target, passes: Passes) -> Draft:
    """A generated kernel with a loop for each axis, or a hand-written one in the same form."""
    if kernel.name is not None:
        plain = passes.done("normalize", normalize(kernel.graph, on_gpu=target.kind == "gpu"))
        return Draft(plain, plain, c_name(kernel.name), c_name(kernel.name), is_generated=False)
    nests = rangeify(kernel)
    plain = passes.done("rangeify", nests.program())
    return Draft(plain, plain, *_described(kernel, plain), True, nests, _unaligned(kernel))


def scheduled(
    draft: Draft, target: Target, options: Options, passes: Passes, variant: Variant | None = None
) -> Draft:
    """The loops, fitted to the target. Hand-written ones stay as they are."""
    if draft.nests is None:
        return draft
    scheduler = schedule_for_gpu if target.kind == "gpu" else schedule_for_cpu
    program, used = scheduler(draft.nests, options, *(variant or Variant(target)), passes.told)
    return draft._replace(graph=passes.done("schedule", program), nests=None, schedule=used)


def linearized(draft: Draft, target: Target, options: Options, passes: Passes) -> Draft:
    """The program as statements: each node is something that the target's language can say."""
    program, generated, tuned = draft.graph, draft.is_generated, options.opt > 0
    if target.kind == "gpu":
        program, blocks, threads = launch(program, handwritten=not generated)
        passes.done("launch", program)
        program = passes.done("accumulate", accumulate(program, fma=tuned))
        program = passes.done("expand", expand(program, fma=True))
        if generated:
            program = passes.done("widen", widen(program, draft.unaligned))
        program = passes.done("integers", fit_integers(program))
        return draft._replace(graph=program, blocks=blocks, threads=threads)
    program = passes.done("accumulate", accumulate(in_step(program), fma=target.fma and tuned))
    if tuned and generated:
        program = passes.done("transpose", transpose(program))
        program = passes.done("prefetch", prefetch(program, target))
    if tuned:
        program = passes.done("partition", partition(program))
    program = passes.done("vectorize", vectorize(program))
    program = passes.done("expand", expand(program, fma=target.fma))
    return draft._replace(graph=program)


def rendered(draft: Draft, target: Target, passes: Passes) -> Lowered:
    """The source, with the work that it does."""
    program, plain = draft.graph, draft.plain
    if target.kind == "gpu":
        grid = Launch(program, draft.blocks, draft.threads)
        source = render_cuda(grid, target, draft.name, draft.heading)
    else:
        source = render_c(program, target, draft.name, draft.heading)
    passes.done("render", program)
    flops, operations = _work(plain)
    moved = sum([size(x) * x.dtype.itemsize for x in plain.toposort() if x.op is Ops.BUFFER])
    # A loop's length is a factor of some size, which two negative factors could make as well.
    counts = [length_of(x) for x in plain.toposort() if x.op is Ops.RANGE and draft.is_generated]
    source = source._replace(
        conditions=tuple([x for x in counts if isinstance(x, Dim) and x.low < 0])
    )
    return source.changed(
        flops=flops, operations=operations, bytes_moved=moved, schedule=draft.schedule
    )


def _unaligned(kernel: ShapedKernel) -> set[int]:
    """The slots of the parts of a CAT, each of which starts wherever the one before it ends."""
    stores = [store for nest in kernel.graph.src for store in nest.src]
    return {memory_root(x).arg.slot for x in stores if x.src[0].op is Ops.WINDOW}


def c_name(name: str) -> str:
    """A loop program's name as an identifier, whatever characters it has."""
    return re.sub(r"\W", "_", f"k_{name}", flags=re.ASCII)[:64]


@lru_cache(maxsize=1024)
def lower_kernel_once(
    kernel: ShapedKernel, target: Target, options: Options, variant: Variant | None = None
) -> Lowered:
    """`lower_kernel`, remembered from one program to the next."""
    return lower_kernel(kernel, target, options, Passes(None), variant)


def _work(program: UOp) -> tuple[Size, Size]:
    """The most arithmetic that a program does on floats, and the most operations of any kind."""
    flops: Size = 0
    operations: Size = 0
    scopes = open_ranges(program)
    # A reduction within another is repeated in every loop around that one, used or not.
    repeats: dict[UOp, frozenset[UOp]] = {}
    around: dict[UOp, frozenset[UOp]] = {}
    for node, ranges in reversed(scopes.items()):
        if node.op is Ops.REDUCE:
            outer = ranges.union(*[around.get(loop, ()) for loop in ranges])
            around |= dict.fromkeys(node.src[1:], outer)
            repeats |= dict.fromkeys(node.src[1:], outer - ranges)
            node, ranges = node.src[0], ranges.union(node.src[1:])
            is_arithmetic = True
        elif node.op in ELEMENTWISE or node.op in (Ops.LOAD, Ops.STORE):
            is_arithmetic = node.op not in (Ops.CAST, Ops.BITCAST, Ops.WHERE, Ops.LOAD, Ops.STORE)
        else:
            continue
        passes = math.prod(map(length_of, ranges.union(*[repeats.get(x, ()) for x in ranges])))
        count = passes * math.prod(node.shape) * (1 + (node.op is Ops.FMA))
        operations += count
        flops += count if is_arithmetic and node.dtype.is_float else 0
    return flops, operations


def _described(kernel: ShapedKernel, program: UOp) -> tuple[str, str]:
    """A generated kernel's name, and a line on what it computes."""
    nodes, result = program.toposort(), unreshaped(kernel.graph.src[-1].src[-1].src[1])
    steps = []
    for node in nodes:
        if node.op is Ops.REDUCE:
            steps.append(f"{_REDUCTIONS[node.arg.op]} of {math.prod(map(length_of, node.src[1:]))}")
        elif node.op in ELEMENTWISE and (node.dtype.is_float or node.dtype is result.dtype):
            steps.append(node.op.name.lower())
    results = {memory_root(node): None for node in nodes if node.op is Ops.STORE}
    written = ", ".join(f"{x.dtype}[{x.shape[0]}]" for x in results if x.op is Ops.BUFFER)
    name = kernel_name(result.shape, reduces=any(node.op is Ops.REDUCE for node in nodes))
    return name, f"{name}: {', '.join(dict.fromkeys(steps)) or 'copy'} -> {written}"


_REDUCTIONS = {Ops.ADD: "sum", Ops.MAX: "maximum", Ops.MUL: "product"}
