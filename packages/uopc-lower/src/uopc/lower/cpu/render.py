"""Render an expanded program as one C function.

Small scratch memory is a local array, which gcc keeps in registers once loops are unrolled; the
rest lies in the chunk's scratch space. The leading THREAD loops are not loops in C: they are
decoded from the number of the chunk.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Final

from uopc.ir import AxisType, Ops, UOp
from uopc.ir.abi import ALIGNMENT, Target
from uopc.ir.analysis import memory_root
from uopc.ir.sizes import capacity
from uopc.lower.costs import ceil_div
from uopc.lower.cpu.accesses import Access
from uopc.lower.emit.expressions import TIGHT, Code, expression, lanes_of, operands
from uopc.lower.emit.linearize import Order
from uopc.lower.emit.writer import Lowered, Writer
from uopc.lower.loops.indices import INDEX, counters_in, extent, index_const, length_of

_MAX_LOCAL_BYTES: Final = 2048  # The widest register file.
_MAX_STACK_BYTES: Final = 64 << 10  # of local arrays in all, since a stack may be small
# With more loops, each works out its own part of an index. gcc takes a tenth longer to find those.
_FEW_LOOPS: Final = 16


def render_c(program: UOp, target: Target, name: str, heading: str) -> Lowered:
    """The kernel `name`, which must be a C identifier."""
    writer = _CWriter(program, target)
    order = writer.order
    buffers = writer.buffers()
    for position, declaration in enumerate(buffers.values()):
        writer.line(f"{declaration} = arguments[{position}];")
    for position, length in enumerate(writer.lengths, len(buffers)):
        kind = writer.c.type(INDEX)
        writer.line(f"{kind} {length} = *(const {kind} *)arguments[{position}];")
    scratch_bytes = writer.allocate(node for node in order.top if node.op is Ops.ALLOC)
    writer.threads = _thread_loops(order)
    writer.body(order.top)
    parameters = "void *const *arguments, char *scratch, long long chunk"
    chunks = math.prod(length_of(end.src[1]) for end in writer.threads)
    source = writer.source(name, heading, "void ", parameters, buffers)
    return source.changed(chunks=chunks, scratch_bytes=scratch_bytes)


def _thread_loops(order: Order) -> list[UOp]:
    """The ENDs of the loops that become chunks. What lies outside them runs anew in each chunk."""
    found: list[UOp] = []
    body = order.top
    while True:
        effects = [node for node in body if node.op in (Ops.STORE, Ops.END)]
        threaded = [x for x in effects if x.op is Ops.END and x.src[1].arg.kind is AxisType.THREAD]
        if len(threaded) != 1 or threaded[0].src[1].src[0].op not in (Ops.CONST, Ops.DIM):
            return found
        (end,) = threaded
        inside = _stored(end, order)
        outside = {x for other in effects if other is not end for x in _stored(other, order)}
        reads = {memory_root(node) for node in body if node.op is Ops.LOAD}
        if extent(end.src[1]) < 1 or any(memory.op is Ops.BUFFER for memory in outside):
            return found
        if inside & (reads | outside):
            return found
        found.append(end)
        body = order.bodies[end]


def _stored(effect: UOp, order: Order) -> set[UOp]:
    """The memory that a STORE writes, or a loop and the loops within it."""
    if effect.op is Ops.STORE:
        return {memory_root(effect)}
    inner = [node for node in order.bodies[effect] if node.op in (Ops.STORE, Ops.END)]
    return {memory for node in inner for memory in _stored(node, order)}


def _reused_loads(fma: UOp) -> list[UOp]:
    """The vectors from memory that an FMA multiplies into several accumulators of a tile."""
    if fma.src[2].op is not Ops.LOAD:
        return []
    tile = {x for x in counters_in(fma.src[2].src[0]) if x.arg.kind is AxisType.UPCAST}
    loads = [x for x in fma.src[:2] if x.op is Ops.LOAD and lanes_of(x)]
    return [x for x in loads if not tile.issubset(counters_in(x.src[0]))]


class _CWriter(Writer):
    def __init__(self, root: UOp, target: Target) -> None:
        self.accesses: dict[UOp, Access] = {}
        self.vector_arrays: set[UOp] = set()
        super().__init__(root, target)
        self.repeats_indices = len(self.order.bodies) <= _FEW_LOOPS
        self.reused = {x for node in self.nodes if node.op is Ops.FMA for x in _reused_loads(node)}

    def sources(self, node: UOp) -> Sequence[UOp]:
        if node.op not in (Ops.LOAD, Ops.STORE):
            return operands(node)
        if node not in self.accesses:
            self.accesses[node] = Access.of(node, self.c)
        return self.accesses[node].operands()

    def allocate(self, allocations: Iterable[UOp]) -> int:
        """Declare the ALLOCs, and return how much scratch space they take."""
        taken = on_stack = 0
        widths: dict[UOp, set[int]] = {}
        for access in self.accesses.values():
            widths.setdefault(memory_root(access.memory), set()).add(
                access.lanes * access.in_vectors
            )
        for number, memory in enumerate(allocations):
            dtype, size = memory.dtype, max(capacity(memory.shape[0]), 1)
            lanes, *others = widths.get(memory, {0})
            element, name = self.c.type(dtype), f"local{number}"
            on_stack += size * dtype.itemsize * (size * dtype.itemsize <= _MAX_LOCAL_BYTES)
            if size * dtype.itemsize > _MAX_LOCAL_BYTES or on_stack > _MAX_STACK_BYTES:
                name = f"block{number}"
                self.line(f"{element} *{name} = ({element} *)(scratch + {taken});")
                taken += ceil_div(size * dtype.itemsize, ALIGNMENT) * ALIGNMENT
            elif lanes and not others:
                self.vector_arrays.add(memory)
                aligned = self.aligned(lanes * dtype.itemsize, size * dtype.itemsize)
                self.line(f"{self.c.type(dtype, lanes)} {name}[{size // lanes}]{aligned};")
            else:
                self.line(f"{element} {name}[{size}]{self.aligned(0, size * dtype.itemsize)};")
            self.codes[memory] = Code(name)
        return taken

    def aligned(self, vector_bytes: int, nbytes: int) -> str:
        """The attribute that aligns a local array, if it needs one.

        On x86, gcc 12 takes an array of 16 bytes or more to be aligned to 16, and can fail to
        make it so, unless a greater alignment makes it realign the stack.
        """
        is_exposed = nbytes >= 16 and self.c.target.isa != "neon"
        alignment = max(vector_bytes, 32 * is_exposed)
        return f" __attribute__((aligned({alignment})))" if alignment else ""

    def code(self, node: UOp) -> Code:
        if node in self.accesses:
            vector_array = memory_root(node) in self.vector_arrays
            code = self.accesses[node].code(self.codes, self.c, vector_array=vector_array)
            if node in self.reused:
                return Code(self.c.in_register(code.text, node.dtype, lanes_of(node)))
            return code
        return super().code(node)

    def count(self, end: UOp) -> str:
        """gcc spills totals that assembly updates if it knows that their loop runs at all."""
        if end.src[1].arg.kind is not AxisType.REDUCE or not self.has_dot(end):
            return super().count(end)
        name = self.named(end.src[1].src[0], Code(super().count(end))).text
        self.line(f'__asm__("" : "+r"({name}));')
        return name

    def has_dot(self, end: UOp) -> bool:
        """Whether the loop has a DOT, outside any other loop that is not unrolled."""
        body = self.order.bodies[end]
        return any(x.op is Ops.DOT or (x in self.unrolled and self.has_dot(x)) for x in body)

    def loop(self, end: UOp) -> None:
        if end not in self.threads:
            super().loop(end)
            return
        loop, position = end.src[1], self.threads.index(end)
        inner = index_const(math.prod(length_of(x.src[1]) for x in self.threads[position + 1 :]))
        count, step = (expression(x, [], self.c).at(TIGHT) for x in (loop.src[0], inner))
        digit = f"chunk{f' / {step}' * (step != '1')}{f' % {count}' * (position > 0)}"
        self.line(f"{self.c.type(loop.dtype)} t{position} = {digit};")
        self.codes[loop] = Code(f"t{position}")
        self.body(self.order.bodies[end])
