"""Render an expanded program as one C function, with the declarations that it needs.

A value used once is written where it is used. Small scratch memory is a local array, which gcc
keeps in registers once loops are unrolled; the rest lies in the chunk's scratch space. The leading
THREAD loops are not loops in C: they are decoded from the number of the chunk.
"""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Final, NamedTuple

from uopc.ir import DTYPES, ELEMENTWISE, AxisType, Ops, UOp, dtypes
from uopc.ir.abi import ALIGNMENT, Target
from uopc.ir.analysis import memory_root, uniform_value
from uopc.lower.costs import ceil_div
from uopc.lower.cpu.accesses import Access
from uopc.lower.emit.expressions import SUM, Code, expression, lanes_of, operands
from uopc.lower.emit.intrinsics import Intrinsics
from uopc.lower.emit.linearize import EFFECTS, Order, linearize
from uopc.lower.loops.guards import FLAG_SLOT, is_check
from uopc.lower.loops.indices import extent, is_sum

_MAX_LOCAL_BYTES: Final = 2048  # The widest register file.
_MAX_STACK_BYTES: Final = 64 << 10  # of local arrays in all, since a stack may be small
_MAX_INLINED_TEXT: Final = 64
_MAX_UNROLLED: Final = 256
# Unrolled loops within each other multiply, so the outer ones stay loops beyond this many nodes.
_MAX_UNROLLED_NODES: Final = 1 << 15
# A function is called if its copies in one kernel would have more operations than these. They
# would cost gcc more than the calls cost the CPU. A very short one costs less than its call.
_MAX_COPIED: Final = 600
_ALWAYS_COPIED: Final = 10
_LETTERS: Final = {AxisType.REDUCE: "k", AxisType.UPCAST: "u"}


class Source(NamedTuple):
    """A kernel's C. Its arguments are the BUFFERs with these `slots`."""

    symbol: str
    text: str
    declarations: tuple[str, ...]
    slots: tuple[int, ...]
    chunks: int
    scratch_bytes: int
    block_threads: int = 0
    shared_bytes: int = 0


def render(program: UOp, target: Target, name: str, heading: str) -> Source:
    """The kernel `name`, which must be a C identifier."""
    writer = Writer(program, target)
    order = writer.order
    buffers = writer.buffers()
    for position, declaration in enumerate(buffers.values()):
        writer.line(f"{declaration} = arguments[{position}];")
    scratch_bytes = writer.allocate(node for node in order.top if node.op is Ops.ALLOC)
    writer.threads = _thread_loops(order)
    writer.body(order.top)
    parameters = "void *const *arguments, char *scratch, long long chunk"
    chunks = math.prod(extent(end.src[1]) for end in writer.threads)
    source = writer.source(name, heading, "void ", parameters, buffers)
    return source._replace(chunks=chunks, scratch_bytes=scratch_bytes)


def _thread_loops(order: Order) -> list[UOp]:
    """The ENDs of the loops that become chunks. What lies outside them runs anew in each chunk."""
    found: list[UOp] = []
    body = order.top
    while True:
        effects = [node for node in body if node.op in (Ops.STORE, Ops.END)]
        threaded = [x for x in effects if x.op is Ops.END and x.src[1].arg.kind is AxisType.THREAD]
        if len(threaded) != 1 or threaded[0].src[1].src[0].op is not Ops.CONST:
            return found
        (end,) = threaded
        inside = _stored(end, order)
        outside = {
            memory for other in effects if other is not end for memory in _stored(other, order)
        }
        reads = {memory_root(node) for node in body if node.op is Ops.LOAD}
        if extent(end.src[1]) < 1 or any(memory.op is Ops.BUFFER for memory in outside):
            return found
        if inside & (reads | outside):
            return found
        found.append(end)
        body = order.bodies[end]


def _stored(effect: UOp, order: Order) -> set[UOp]:
    """The memory that a STORE writes, or a loop and the loops within it."""
    found, stack = set(), [effect]
    while stack:
        node = stack.pop()
        if node.op is Ops.STORE:
            found.add(memory_root(node))
        stack += order.bodies.get(node, ())
    return found


def _unrolled(order: Order) -> set[UOp]:
    """The ENDs of the loops that the C compiler is asked to unroll."""
    found, lengths = set(), dict[UOp, int]()
    for end, body in order.bodies.items():
        loop, lengths[end] = end.src[1], sum([lengths.get(node, 1) for node in body])
        wanted = loop.arg.kind is AxisType.UPCAST and 1 < extent(loop) <= _MAX_UNROLLED
        if wanted and lengths[end] * extent(loop) <= _MAX_UNROLLED_NODES:
            found.add(end)
            lengths[end] *= extent(loop)
    return found


@lru_cache(maxsize=256)
def _function(
    language: Callable[[UOp, Target], Writer], body: UOp, name: str, target: Target, copies: int
) -> tuple[str, tuple[str, ...]]:
    """The name of a CALL's body as a C function, and its definition after all that it needs."""
    writer = language(body, target)
    order = writer.order
    parameters = sorted((x for x in order.top if x.op is Ops.PARAM), key=lambda x: x.arg.slot)
    types = [writer.c.type(parameter.dtype, lanes_of(parameter)) for parameter in parameters]
    writer.codes = {parameter: Code(f"x{parameter.arg.slot}") for parameter in parameters}
    writer.body(order.top)
    size = sum([node.op in ELEMENTWISE and node.op is not Ops.BITCAST for node in order.top])
    is_copied = size <= _ALWAYS_COPIED or size * copies <= _MAX_COPIED
    name = f"{name}_{types[0]}{'' if is_copied else '_shared'}"
    listed = ", ".join(f"{kind} x{slot}" for slot, kind in enumerate(types))
    storage = writer.c.inline if is_copied else writer.c.outline
    head = f"{storage} {writer.c.type(body.dtype, lanes_of(body))} {name}({listed}) {{"
    text = "\n".join([head, *writer.lines, f"  return {writer.codes[body].text};", "}"])
    return name, (*writer.c.declarations, text)


class Writer:
    """Writes statements, and keeps the code that stands for each value in scope."""

    intrinsics = Intrinsics
    unroll = "#pragma GCC unroll"

    def __init__(self, root: UOp, target: Target) -> None:
        self.c = self.intrinsics(target)
        self.accesses: dict[UOp, Access] = {}
        self.order = linearize(root, self.sources)
        self.nodes = [x for body in (self.order.top, *self.order.bodies.values()) for x in body]
        self.calls = Counter(node.src[0] for node in self.nodes if node.op is Ops.CALL)
        self.unrolled = _unrolled(self.order)
        self.codes: dict[UOp, Code] = {}
        self.lines: list[str] = []
        self.depth = 1
        self.variables = 0
        self.threads: list[UOp] = []
        self.vector_arrays: set[UOp] = set()

    def sources(self, node: UOp) -> Sequence[UOp]:
        if node.op not in (Ops.LOAD, Ops.STORE):
            return operands(node)
        if node not in self.accesses:
            self.accesses[node] = Access.of(node, self.c)
        return self.accesses[node].operands()

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def buffers(self) -> dict[int, str]:
        """Name the BUFFERs in use, and return the declaration for each slot, in their order."""
        written = {memory_root(node) for node in self.nodes if node.op is Ops.STORE}
        used = [node for node in self.order.top if node.op is Ops.BUFFER]
        checks = any(map(is_check, self.nodes))
        declared = {FLAG_SLOT: f"{self.c.type(dtypes.u32)} *failed"} if checks else {}
        for position, buffer in enumerate(sorted(used, key=lambda x: x.arg.slot)):
            const, stem = ("", "out") if buffer in written else ("const ", "in")
            self.codes[buffer] = Code(f"{stem}{position}")
            declared[buffer.arg.slot] = f"{const}{self.c.type(buffer.dtype)} *{stem}{position}"
        return declared

    def source(
        self, name: str, heading: str, start: str, parameters: str, slots: Iterable[int]
    ) -> Source:
        """The lines as a function, whose symbol is `name` and a hash of all its text."""
        text = "\n".join([f"({parameters}) {{", *self.lines, "}\n"])
        declarations = tuple(self.c.declarations)
        whole = "\n".join([*declarations, heading, start, text])
        symbol = f"{name}_{hashlib.blake2b(whole.encode(), digest_size=6).hexdigest()}"
        text = f"// {heading}\n{start}{symbol}{text}"
        return Source(symbol, text, declarations, tuple(slots), 1, 0)

    def allocate(self, allocations: Iterable[UOp]) -> int:
        """Declare the ALLOCs, and return how much scratch space they take."""
        taken = on_stack = 0
        for number, memory in enumerate(allocations):
            dtype, size = memory.dtype, max(memory.shape[0], 1)
            mine = [x for x in self.accesses.values() if memory_root(x.memory) is memory]
            lanes, *others = {access.lanes * access.in_vectors for access in mine} or {0}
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
        is_exposed = nbytes >= 16 and self.c.target.isa != "neon" and not self.c.target.shared_bytes
        alignment = max(vector_bytes, 32 * is_exposed)
        return f" __attribute__((aligned({alignment})))" if alignment else ""

    def body(self, nodes: list[UOp]) -> None:
        # For each value, how many effects come before each of its uses.
        uses: dict[UOp, list[int]] = {}
        effects = 0
        for node in nodes:
            sources = self.order.hoisted[node] * 2 if node.op is Ops.END else self.sources(node)
            for source in sources:
                uses.setdefault(source, []).append(effects)
            effects += node.op in EFFECTS
        effects = 0
        reading: set[UOp] = set()  # Their code reads memory, which an effect may change.
        for node in nodes:
            if node.op is Ops.END:
                self.loop(node)
            elif node.op in EFFECTS:
                self.line(self.code(node).text)
            elif node.dtype is not dtypes.void and not node.addrspace and node.op is not Ops.PARAM:
                code = self.code(node)
                # An index reads best in full where it is used, and gcc hoists its parts anyway.
                reads = node.op is Ops.LOAD or not reading.isdisjoint(self.sources(node))
                once = uses.get(node, [effects]) == [effects] or (is_sum(node) and not reads)
                short = once and len(code.text) <= _MAX_INLINED_TEXT
                if short and reads:
                    reading.add(node)
                is_constant = uniform_value(node) is not None
                self.codes[node] = code if short or is_constant else self.named(node, code)
            effects += node.op in EFFECTS

    def named(self, node: UOp, code: Code) -> Code:
        name, self.variables = f"v{self.variables}", self.variables + 1
        self.line(f"{self.c.type(node.dtype, lanes_of(node))} {name} = {code.text};")
        return Code(name)

    def code(self, node: UOp) -> Code:
        if node in self.accesses:
            vector_array = memory_root(node) in self.vector_arrays
            return self.accesses[node].code(self.codes, self.c, vector_array=vector_array)
        if node.op is Ops.PREFETCH:
            memory, index = self.codes[memory_root(node)], self.codes[node.src[1]]
            return Code(self.c.prefetch(memory.text, index.text))
        given = [self.codes[source] for source in operands(node)]
        if node.op is not Ops.CALL:
            return expression(node, given, self.c)
        texts = ", ".join(code.text for code in given)
        if is_check(node):  # A statement of its own, which no condition around its use can skip.
            return self.named(node, Code(f"{self.c.checked()}({texts}, failed)"))
        language: Callable[[UOp, Target], Writer] = type(self)
        body = node.src[0]
        name, declarations = _function(
            language, body, node.arg.name, self.c.target, self.calls[body]
        )
        self.c.declarations.update(dict.fromkeys(declarations))
        return Code(f"{name}({texts})")

    def loop(self, end: UOp) -> None:
        loop, outer = end.src[1], dict(self.codes)
        count, kind = self.codes[loop.src[0]].at(SUM), self.c.type(loop.dtype)
        name = f"{_LETTERS.get(loop.arg.kind, 'i')}{self.depth + len(self.threads) - 1}"
        name += "_" * (name in DTYPES)  # The ninth loop must not hide the type i8.
        if end in self.threads:
            position = self.threads.index(end)
            name, inner = (
                f"t{position}",
                math.prod(extent(x.src[1]) for x in self.threads[position + 1 :]),
            )
            share = f"chunk{f' / {inner}' * (inner > 1)}{f' % {count}' * (position > 0)}"
            self.line(f"{kind} {name} = {share};")
            self.codes[loop] = Code(name)
            self.body(self.order.bodies[end])
            return
        if end in self.unrolled:
            self.line(f"{self.unroll} {extent(loop)}")
        self.line(f"for ({kind} {name} = 0; {name} < {count}; {name}++) {{")
        self.codes[loop] = Code(name)
        self.depth += 1
        self.body(self.order.bodies[end])
        self.depth -= 1
        self.line("}")
        self.codes = outer
