"""The dtype and shape that a literal operand takes, and how a constant is spelled.

The printer writes a constant in place only where `sources` gives it back, so the two agree.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Final

from uopc.ir.dtype import DType, Number, convert, dtypes
from uopc.ir.errors import UOpError
from uopc.ir.node import UOp
from uopc.ir.ops import ELEMENTWISE, TRANSCENDENTAL, Ops, Shape
from uopc.ir.sizes import Dim, capacity

Operand = UOp | Number | Dim

_FLOAT_ONLY: Final = TRANSCENDENTAL | {Ops.DIV, Ops.FMOD, Ops.FMA, Ops.RECIP, Ops.SQRT, Ops.FLOOR}
_ALIKE: Final = ELEMENTWISE | {Ops.STACK, Ops.CAT, Ops.DETACH}


def sources(
    op: Ops,
    operands: Sequence[Operand],
    dtype: DType | None = None,
    params: Mapping[int, DType] | None = None,
) -> list[UOp]:
    """The operands of `op` as nodes, broadcast against each other if it is elementwise.

    `dtype` is for literals with no neighbour, and `params` are the dtypes that a CALL's body takes.
    """
    if op is Ops.CALL:
        return [_node(x, (params or {}).get(slot)) for slot, x in enumerate(operands, -1)]
    if dtype is None and op in _FLOAT_ONLY:
        dtype = dtypes.f32
    # The operands fall into runs that share a dtype, and the last run takes the rest.
    if op is Ops.DOT:
        nodes = _alike(operands[:2], dtypes.u32) + _alike(operands[2:], dtype)
    elif op in (Ops.STORE, Ops.SCATTER):
        nodes = _alike(operands[:2], dtype) + _alike(operands[2:], None)
    elif op is Ops.WHERE:
        nodes = _alike(operands[:1], None) + _alike(operands[1:], dtype)
    elif op in _ALIKE:
        nodes = _alike(operands, dtype)
    elif op is Ops.INDEX:
        nodes = _alike(operands[:1], dtype) + _alike(operands[1:], None)
    else:
        nodes = _alike(operands[:1], dtype) + [_node(x, None) for x in operands[1:]]
    if op is Ops.STORE and len(nodes) > 1 and not isinstance(operands[1], UOp):
        nodes[1] = nodes[1].expand(nodes[0].shape)
    if op in ELEMENTWISE and len(shapes := {node.shape for node in nodes}) > 1:
        shape = _broadcast(op, sorted(shapes, key=_order))
        return [node.expand(shape) for node in nodes]
    return nodes


def _alike(operands: Sequence[Operand], dtype: DType | None) -> list[UOp]:
    dtype = next((x.dtype for x in operands if isinstance(x, UOp)), dtype)
    if dtype is None:
        found = {_node(x, None).dtype for x in operands}
        dtype = next((d for d in (dtypes.f32, dtypes.i64, dtypes.i32) if d in found), None)
    return [_node(x, dtype) for x in operands]


def _node(operand: Operand, dtype: DType | None) -> UOp:
    if isinstance(operand, UOp):
        return operand
    node = UOp.const(operand, dtype)
    if not isinstance(operand, Dim) and abs(node.arg) == math.inf != abs(operand):
        raise UOpError(f"const: {operand!r} does not fit {node.dtype}")
    return node


def _order(shape: Shape) -> list[tuple[int, str]]:
    return [(capacity(size), str(size)) for size in shape]


def _broadcast(op: Ops, shapes: list[Shape]) -> Shape:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    axes = [set(sizes) - {1} or {1} for sizes in zip(*padded, strict=True)]
    if any(len(sizes) > 1 for sizes in axes):
        listed = " and ".join(map(str, shapes[:3]))
        raise UOpError(f"{op.name.lower()}: the shapes {listed} do not broadcast")
    return tuple(sizes.pop() for sizes in axes)


def literal(const: UOp) -> Number:
    """The plain number with the fewest digits that gives a CONST's value in its dtype."""
    if not const.dtype.is_float:
        return const.arg if const.dtype is dtypes.bool else int(const.arg)
    value = float(const.arg)
    if const.dtype is not dtypes.f64 and not (value.is_integer() and abs(value) < 1e7):
        for digits in range(1, 10):
            if convert(short := float(f"{value:.{digits}g}"), const.dtype) == value:
                return short
    return value
