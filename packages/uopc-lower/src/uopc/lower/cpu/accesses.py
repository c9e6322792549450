"""The C for a LOAD or a STORE: of a scalar, of adjacent elements, or of one element per lane."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from uopc.ir import Ops, UOp, UOpError
from uopc.ir.analysis import memory_root
from uopc.lower.emit.expressions import SUM, TIGHT, Code, lanes_of
from uopc.lower.emit.intrinsics import Intrinsics
from uopc.lower.emit.vectors import broadcast_scalar, is_suffix, prefix_count
from uopc.lower.loops.gates import TRUE, gate_of


@dataclass(frozen=True)
class Access:
    """A LOAD or a STORE taken apart. It happens where all `conditions` and `masks` hold."""

    memory: UOp
    index: UOp
    value: UOp | None
    conditions: list[UOp]
    masks: list[UOp]
    count: UOp | None  # the leading lanes to keep. Beside masks, only if those keep the first
    lanes: int

    @staticmethod
    def of(node: UOp, c: Intrinsics) -> Access:
        address, value = node.src[0], node.src[1] if node.op is Ops.STORE else None
        if address.op is not Ops.INDEX or len(address.src) != 2:
            raise UOpError(f"lower: a {node.op.name} takes one index into flat memory")
        conditions, masks, pending = [], [], [gate_of(node)]
        while pending:
            gate = pending.pop()
            if (scalar := broadcast_scalar(gate)) is not None:
                conditions += [] if scalar is TRUE else [scalar]
            elif gate.op is Ops.AND:
                pending += gate.src[::-1]
            else:
                masks.append(gate)
        lanes = lanes_of(node if value is None else value)
        # A tile that moved back leaves out its first lanes, but seldom. Then it needs the masks.
        others = [x for x in masks if value is None or not is_suffix(x)]
        count = prefix_count(others[0]) if len(others) == 1 else None
        # AVX2 has a masked store too, but on some CPUs it is far slower than storing in pieces.
        is_quick = value is None or c.target.isa == "avx512"
        if is_quick and c.has_masked_access(address.dtype, lanes):
            count = None
        memory, index = address.src
        if count is not None and index.shape and others != masks:
            count = None
        masks = masks if count is None or others != masks else []
        return Access(memory, index, value, conditions, masks, count, lanes)

    @property
    def in_vectors(self) -> bool:
        """Whether the index counts whole vectors, not elements."""
        return len(self.memory.shape) == 2

    def operands(self) -> list[UOp]:
        """The nodes whose code this is made from. One that it repeats is listed twice."""
        indices = self.index.src if self.index.op is Ops.STACK else (self.index,)
        rest = [x for x in (*self.masks, self.count, self.value) if x is not None]
        repeats = self.index.shape or (self.masks and self.count is not None)
        repeated = [*rest, *indices[: self.index.op is not Ops.STACK]] if repeats else []
        return [self.memory, *indices, *self.conditions, *rest, *repeated]

    def code(self, codes: Mapping[UOp, Code], c: Intrinsics, *, vector_array: bool) -> Code:
        """An expression for a LOAD, and a statement for a STORE."""
        dtype, lanes = self.memory.dtype, self.lanes
        name, kind = codes[memory_root(self.memory)].text, c.type(dtype, lanes)
        value = None if self.value is None else codes[self.value]
        if self.index.shape:
            text = self._by_lane(name, kind, codes)
        elif self.masks or self.count is not None:
            index, stored = codes[self.index], [value.text] if value else []
            calls = []
            if self.count is not None:
                given = [f"{name} + {index.at(SUM)}", *stored, codes[self.count].text]
                calls.append((c.first(dtype, lanes, store=bool(stored)), given))
            if self.masks:
                kept = " & ".join(codes[mask].at(TIGHT) for mask in self.masks)
                given = [name, index.text, *stored, kept]
                calls.append((c.masked(dtype, lanes, store=bool(stored)), given))
            text = " else ".join(f"{f}({', '.join(x)}){';' if value else ''}" for f, x in calls)
            if calls[1:]:
                whole = [f"{codes[x].at(TIGHT)}[0]" for x in self.masks if is_suffix(x)]
                text = f"if ({' && '.join(whole)}) {text}"
        else:
            text = f"{name}[{codes[self.index].text}]"
            if self.in_vectors and not vector_array:
                text = f"(({kind} *){name})[{codes[self.index].text}]"
            elif lanes and not self.in_vectors:
                text = f"*({kind} *)&{text}"
            text += f" = {value.text};" if value else ""
        if not self.conditions:
            return Code(text)
        condition = " && ".join(codes[condition].at(SUM) for condition in self.conditions)
        if value:
            return Code(f"if ({condition}) {{ {text} }}")
        return Code(f"({condition} ? {text} : ({kind}){'{0}' if lanes else 0})")

    def _by_lane(self, name: str, kind: str, codes: Mapping[UOp, Code]) -> str:
        parts = []
        for lane in range(self.lanes):
            if self.index.op is Ops.STACK:
                element = f"{name}[{codes[self.index.src[lane]].text}]"
            else:
                element = f"{name}[{codes[self.index].at(TIGHT)}[{lane}]]"
            kept = [f"({codes[mask].text})[{lane}]" for mask in self.masks]
            if self.count is not None:
                kept = [f"{codes[self.count].at(SUM)} > {lane}"]
            if self.value is None:
                parts.append(f"{' && '.join(kept)} ? {element} : 0" if kept else element)
            else:
                guard = f"if ({' && '.join(kept)}) " if kept else ""
                parts.append(f"{guard}{element} = ({codes[self.value].text})[{lane}];")
        return f"({kind}){{{', '.join(parts)}}}" if self.value is None else " ".join(parts)
