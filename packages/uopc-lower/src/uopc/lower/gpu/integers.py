"""Fit integer arithmetic to a GPU and its compiler.

An i64 takes two registers and several instructions, so it becomes an i32 where its bounds allow.
NVRTC assumes that signed arithmetic never overflows, so whatever may wrap around is unsigned.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Final

from uopc.ir import DType, Ops, UOp, convert, dtypes
from uopc.lower.passes import Sources, rebuild

_NARROW: Final = dtypes.i32
_COMPARISONS: Final = frozenset({Ops.CMPLT, Ops.CMPNE})
_NARROWABLE: Final = _COMPARISONS | {
    *(Ops.ADD, Ops.MUL, Ops.MAX, Ops.FLOORDIV, Ops.FLOORMOD),
    *(Ops.AND, Ops.OR, Ops.XOR, Ops.WHERE, Ops.RANGE),
}


def fit_integers(program: UOp) -> UOp:
    """An expanded program, or the body of a CALL in one, with the same values."""
    return _as(rebuild(program.toposort(enter_calls=False), _fitted)[program], program.dtype)


def _fitted(node: UOp, src: Sources) -> UOp | None:
    op = node.op
    if op is Ops.VAR:
        return node.replace(arg=node.arg._replace(dtype=_NARROW))
    if op is Ops.CONST or (op is Ops.CAST and node.dtype.is_int):
        narrow = node.dtype is dtypes.i64 and _fits(node)
        return _as(src[0] if src else node, _NARROW if narrow else node.dtype)
    if op in (Ops.END, Ops.AFTER, Ops.INDEX, Ops.CAST):
        return None
    wide = _NARROW if _computes_narrow(node) else dtypes.i64
    wanted = [wide if source.dtype is dtypes.i64 else source.dtype for source in node.src]
    operands = list(map(_as, src, wanted))
    if op is Ops.CALL:
        operands[0] = _body(node.src[0])
    return _wrapping(node, operands) if _may_overflow(node) else node.replace(src=operands)


_body = lru_cache(maxsize=256)(fit_integers)


def _fits(node: UOp) -> bool:
    if node.dtype is not dtypes.i64:
        return True
    return bool(not node.shape and _NARROW.min < node.vmin and node.vmax < _NARROW.max)


def _computes_narrow(node: UOp) -> bool:
    if not any(source.dtype is dtypes.i64 for source in node.src):
        return False
    short_shift = node.op is Ops.SHR and node.src[1].vmax < 32
    return (node.op in _NARROWABLE or short_shift) and all(map(_fits, (node, *node.src)))


def _as(node: UOp, dtype: DType) -> UOp:
    if node.op is Ops.CONST:
        return UOp.const(convert(node.arg, dtype), dtype)
    return node.cast(dtype)


def _may_overflow(node: UOp) -> bool:
    if not node.dtype.is_int or node.dtype in (dtypes.u32, dtypes.u64):
        return False
    unbounded = (node.vmin, node.vmax) == (node.dtype.min, node.dtype.max)
    return node.op is Ops.SHL or (node.op in (Ops.ADD, Ops.MUL) and unbounded)


def _wrapping(node: UOp, src: list[UOp]) -> UOp:
    unsigned = dtypes.u64 if node.dtype.itemsize == 8 else dtypes.u32
    return node.replace(src=[_as(source, unsigned) for source in src]).cast(node.dtype)
