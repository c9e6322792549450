"""A loop program in outline: its loops and stores as an indented list, which shows the schedule."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Final

from uopc.ir import AxisType, Ops, UOp
from uopc.ir.analysis import closed_ranges, memory_root, open_ranges
from uopc.lower.gpu.launch import BLOCK, THREAD
from uopc.lower.loops.indices import extent

_HOW: Final = {
    AxisType.REDUCE: "reduce",
    AxisType.UPCAST: "unroll",
    AxisType.VECTOR: "lanes",
    AxisType.THREAD: "chunks",
}
_GRID: Final = {BLOCK: "blocks", THREAD: "threads"}


@dataclass
class _Line:
    text: str
    loop: UOp | None = None
    body: list[_Line] = field(default_factory=list)  # last first


def outline(program: UOp) -> str:
    """The loops of a program that has been through `accumulate`, as `linearize` would nest them."""
    scopes, top = open_ranges(program), _Line("")
    # On a GPU, the counters of the grid have become variables.
    counts = {node.arg.name: node.arg.high + 1 for node in scopes if node.op is Ops.VAR}
    grid = [f"{how} {counts[name]}" for name, how in _GRID.items() if name in counts]
    top.text = ", ".join(grid)
    around: dict[UOp, list[_Line]] = {program: [top]}
    for node in reversed(scopes):
        lines = list(around[node])
        while len(lines) > 1 and lines[-1].loop not in scopes[node]:
            lines.pop()
        for loop in closed_ranges(node):
            bound = "" if loop.src[0].op is Ops.CONST else "up to "
            line = _Line(f"{_HOW.get(loop.arg.kind, 'loop')} {bound}{extent(loop)}", loop)
            lines[-1].body.append(line)
            lines.append(line)
        if node.op is Ops.REDUCE and node.src[1:]:
            lines[-1].body.append(_Line(f"combine {_reads(node.src[0])}"))
        elif node.op is Ops.STORE:
            lines[-1].body.append(_Line(f"{_name(memory_root(node))} <- {_reads(node.src[1])}"))
        elif node.op is Ops.BARRIER:
            lines[-1].body.append(_Line("barrier"))
        for source in node.src:
            around.setdefault(source, lines)
    text, stack = [], [(0, line) for line in ([top] if grid else top.body)]
    while stack:
        depth, line = stack.pop()
        # A run of loops with nothing between them reads best on one line.
        run = [line.text]
        while len(line.body) == 1 and line.body[0].loop is not None:
            run.append((line := line.body[0]).text)
        text.append("  " * depth + ", ".join(run) + ":" * bool(line.body))
        stack += [(depth + 1, inner) for inner in line.body]
    return "\n".join(text)


def _reads(value: UOp) -> str:
    reads: dict[str, None] = {}
    seen, stack = set(), [value]
    while stack:
        if (node := stack.pop()).op is Ops.LOAD:
            reads[_name(memory_root(node))] = None
        elif node not in seen and node.op is not Ops.RANGE:
            seen.add(node)
            stack += reversed(node.src)
    return ", ".join(reads) or "constants"


def _name(memory: UOp) -> str:
    if memory.op is Ops.ALLOC:
        return f"{memory.arg.space.name.lower()}{memory.arg.slot}[{memory.arg.size}]"
    return f"buffer{memory.arg.slot}"
