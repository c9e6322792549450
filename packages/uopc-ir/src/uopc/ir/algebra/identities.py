"""`simplify`: constant folding and the identities that hold for every input.

A simplified graph computes the same bits (the sign and payload of a NaN aside), fails in the same
cases, and accesses memory in the same loops. So x + 0.0, x * 0.0 and the order of float sums stay.
"""

from __future__ import annotations

import math

from uopc.ir.algebra.index_rules import INDEX_RULES
from uopc.ir.algebra.view_rules import VIEW_RULES
from uopc.ir.analysis.effects import fails_itself, has_effect
from uopc.ir.constant import uniform_value
from uopc.ir.dtype import FLOAT_FORMATS, FLOATS, INTEGERS, DType, convert, dtypes
from uopc.ir.folding import fold
from uopc.ir.node import UOp
from uopc.ir.ops import ELEMENTWISE, TRANSCENDENTAL, Ops
from uopc.ir.rewrite.engine import PatternMatcher, Trace, in_context
from uopc.ir.rewrite.loops import rewrite_keeping_loops
from uopc.ir.rewrite.pattern import UPat


def fold_constants(x: UOp) -> UOp | None:
    """An operation on constants is a constant. A division by zero stays, to fail the run."""
    operands = []
    for source in x.src:
        if (value := uniform_value(source)) is None:
            return None
        operands.append(value)
    value = fold(x.op, x.dtype, operands, x.src[0].dtype)
    loses_payload = x.op is Ops.BITCAST and value != value
    return None if loses_payload or fails_itself(x) else x.const_like(value)


def fold_bounds(x: UOp) -> UOp | None:
    """An integer or a bool whose bounds meet is a constant."""
    return x.const_like(x.vmin) if x.vmin == x.vmax and not has_effect(x) else None


def drop_neutral_operand(result: UOp) -> UOp | None:
    """x * 1, x / 1, x + 0, x | 0, max(x, -inf) and their like are x. For floats, zero is -0.0."""
    op, dtype, (a, b) = result.op, result.dtype, result.src
    for x, other in ((a, b), (b, a)) if op in _EITHER_ORDER else ((a, b),):
        if (value := uniform_value(other)) is None:
            continue
        if op in (Ops.MUL, Ops.DIV, Ops.FLOORDIV):
            neutral = value == 1
        elif op is Ops.MAX:
            neutral = value == dtype.min
        elif op is Ops.AND:
            neutral = value == convert(-1, dtype)
        else:
            neutral = value == 0 and (not dtype.is_float or math.copysign(1, value) < 0)
        if neutral:
            return x
    return None


def drop_repeated_operand(x: UOp, result: UOp) -> UOp | None:
    """max(x, x), x & x and x | x are x. x ^ x is 0, x < x is false, and so is x != x but on NaN."""
    if result.op in (Ops.MAX, Ops.AND, Ops.OR):
        return x
    if has_effect(x) or (result.op is Ops.CMPNE and x.dtype.is_float):
        return None
    return result.const_like(0)


def drop_double_negation(x: UOp) -> UOp:
    """-(-x) and ~(~x) are x."""
    return x


def drop_comparison_with_false(x: UOp) -> UOp:
    """A bool differs from false when it is true."""
    return x


def fold_complement(x: UOp, result: UOp) -> UOp | None:
    """b & ~b is false, and b | ~b is true."""
    return None if has_effect(x) else result.const_like(result.op is Ops.OR)


def merge_constants(result: UOp) -> UOp | None:
    """(x + a) + b is x + (a + b), and likewise for products: integers wrap around alike."""
    inner, b = result.src
    if inner.op is not result.op or uniform_value(b) is None or uniform_value(inner.src[1]) is None:
        return None
    return inner.src[0].apply(result.op, inner.src[1].apply(result.op, b))


def multiply_by_reciprocal(x: UOp, divisor: UOp) -> UOp | None:
    """Dividing by a power of two is multiplying by its reciprocal, if the dtype holds that."""
    value = uniform_value(divisor)
    if value is None or abs(math.frexp(value)[0]) != 0.5:
        return None
    return x * (1 / value) if convert(1 / value, x.dtype) * value == 1 else None


def pick_maximum(x: UOp, y: UOp) -> UOp | None:
    """max(x, y) is x when the bounds show that y is never greater."""
    return x if x.vmin >= y.vmax and not has_effect(y) else None


def pick_branch(condition: UOp, yes: UOp, no: UOp) -> UOp | None:
    """A WHERE with a constant condition, or with equal branches, is one of them."""
    if (truth := uniform_value(condition)) is not None:
        return None if has_effect(no if truth else yes) else yes if truth else no
    return yes if yes is no and not has_effect(condition) else None


def keep_condition(x: UOp) -> UOp:
    """where(b, true, false) is b."""
    return x


def swap_branches(condition: UOp, yes: UOp, no: UOp) -> UOp:
    """where(~c, a, b) is where(c, b, a)."""
    return condition.where(no, yes)


def drop_nested_where(condition: UOp, yes: UOp, no: UOp) -> UOp | None:
    """Inside a branch of a WHERE, its condition is known."""
    if yes.op is Ops.WHERE and yes.src[0] is condition and not has_effect(yes.src[2]):
        return condition.where(yes.src[1], no)
    if no.op is Ops.WHERE and no.src[0] is condition and not has_effect(no.src[1]):
        return condition.where(yes, no.src[2])
    return None


def drop_idle_cast(x: UOp, result: UOp) -> UOp | None:
    """A cast to the same dtype does nothing."""
    return x if x.dtype is result.dtype else None


def merge_casts(x: UOp, middle: UOp, result: UOp) -> UOp | None:
    """A cast that keeps every value need not come before another."""
    return x.cast(result.dtype) if _survives(x, middle.dtype) else None


def _survives(x: UOp, dtype: DType) -> bool:
    if x.dtype.is_float and dtype.is_float:
        (bits, top), (new_bits, new_top) = FLOAT_FORMATS[x.dtype.name], FLOAT_FORMATS[dtype.name]
        return bits <= new_bits and top <= new_top
    return not (x.dtype.is_float or dtype.is_float) and dtype.min <= x.vmin <= x.vmax <= dtype.max


def merge_bitcasts(x: UOp, result: UOp) -> UOp:
    """The bits are the same however often they are reinterpreted."""
    return x.bitcast(result.dtype)


def drop_passed_check(x: UOp, ok: UOp) -> UOp | None:
    """A CHECK whose condition always holds is its value."""
    return x if ok.vmin and not has_effect(ok) else None


_EITHER_ORDER = frozenset({Ops.ADD, Ops.MUL, Ops.MAX, Ops.AND, Ops.OR, Ops.XOR})
_HAVE_NEUTRAL = _EITHER_ORDER | {Ops.DIV, Ops.FLOORDIV, Ops.SHL, Ops.SHR}
_WITH_ITSELF = (Ops.MAX, Ops.AND, Ops.OR, Ops.XOR, Ops.CMPLT, Ops.CMPNE)
_DISCRETE = INTEGERS | {dtypes.bool}
_x, _condition, _yes, _no = map(UPat.var, ("x", "condition", "yes", "no"))
_truth = UPat.var("x", dtypes.bool)
_negated = -UPat.var("x", FLOATS)

_EXACT = (
    PatternMatcher(
        [
            (UPat(ELEMENTWISE - TRANSCENDENTAL - {Ops.DOT}, name="x"), fold_constants),
            (UPat(ELEMENTWISE | {Ops.VAR}, _DISCRETE, name="x"), fold_bounds),
            (UPat(_HAVE_NEUTRAL, name="result"), drop_neutral_operand),
            (UPat(_WITH_ITSELF, src=(_x, _x), name="result"), drop_repeated_operand),
            (-_negated, drop_double_negation),
            (~~_truth, drop_double_negation),
            (_truth.ne(False), drop_comparison_with_false),
            (UPat((Ops.AND, Ops.OR), src=[_x, ~_truth], name="result"), fold_complement),
            (UPat((Ops.ADD, Ops.MUL, Ops.XOR), INTEGERS, name="result"), merge_constants),
            (_x / UPat.var("divisor"), multiply_by_reciprocal),
            (UPat.var("x", _DISCRETE).maximum(UPat.var("y")), pick_maximum),
            (_condition.where(_yes, _no), pick_branch),
            (UPat(Ops.WHERE, dtypes.bool, _x.where(True, False).src), keep_condition),
            ((~_truth.named("condition")).where(_yes, _no), swap_branches),
            (_condition.where(_yes, _no), drop_nested_where),
            (UPat((Ops.CAST, Ops.BITCAST), src=(_x,), name="result"), drop_idle_cast),
            (_x.cast().named("middle").cast().named("result"), merge_casts),
            (_x.apply(Ops.BITCAST).apply(Ops.BITCAST).named("result"), merge_bitcasts),
            (_x.apply(Ops.CHECK, UPat.var("ok")), drop_passed_check),
        ]
    )
    + INDEX_RULES
    + VIEW_RULES
)

_ALL = PatternMatcher([(UPat(TRANSCENDENTAL, name="x"), fold_constants)]) + _EXACT


def simplify(
    root: UOp,
    rules: PatternMatcher | None = None,
    *,
    exact: bool = False,
    ctx: object = None,
    trace: Trace | None = None,
    enter_calls: bool = True,
) -> UOp:
    """`root` with constants folded and identities applied.

    `rules` are the caller's own, tried first at each node. If `exact`, transcendentals are not
    folded, since only compiled code knows how it rounds them. See `graph_rewrite` for the rest.
    """
    builtin = _EXACT if exact else _ALL
    matcher = builtin if rules is None else in_context(rules + builtin, ctx)
    return rewrite_keeping_loops(root, matcher, trace, enter_calls)
