"""Every result that a correct compiler may give for a graph, worked out with the interpreter.

Each element of each node gets an interval. It is one point, bit for bit, until a transcendental
function or a sum that rounds widens it by the promised error. Rounding is monotonic, so the
interpreter's own results at the corners of its operands' intervals bound a node exactly. An element
that cannot be bounded so, such as a comparison of overlapping intervals, is `free`.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from uopc.ir import ELEMENTWISE, TRANSCENDENTAL, Ops, UOp, dtypes, inline_calls
from uopc.ir.interpreter import interpret

# The promised error, and one more for the rounding of the interpreter's own result.
ULPS = {dtypes.f16: 1, dtypes.bf16: 1, dtypes.f32: 4, dtypes.f64: 8}
SUMS = (Ops.REDUCE, Ops.UNWINDOW, Ops.SCATTER)
RUN_ERRORS = (ValueError, IndexError, ZeroDivisionError)


class UndecidedError(Exception):
    """Whether the run fails depends on how a sum or a function rounds."""


class Allowed(NamedTuple):
    """`low` is `high` if every element is exact. -0.0 counts as less than 0.0."""

    low: np.ndarray
    high: np.ndarray
    free: np.ndarray
    fusable: bool = False  # it comes of a rounded product, which a sum may leave unrounded

    def violations(self, got):
        if got.dtype.kind != "f":
            return (got != self.low) & ~self.free
        inside = (rank(self.low) <= rank(got)) & (rank(got) <= rank(self.high)) & ~np.isnan(got)
        return ~np.where(np.isnan(self.low), np.isnan(got), inside) & ~self.free

    @property
    def spread(self):
        if self.low is self.high:
            return np.False_
        return (rank(self.low) != rank(self.high)) & ~np.isnan(self.low)

    @property
    def telling(self):
        """The elements in which a wrong result would show."""
        if self.low.dtype.kind != "f":
            return ~self.free
        with np.errstate(all="ignore"):
            narrow = self.high - self.low <= 0.05 * np.abs(self.high) + 1e-3
        return ~self.free & narrow


class Reference:
    """The `Allowed` values of nodes, given arrays by BUFFER slot and numbers by PARAM slot.

    A node that fails raises what the interpreter raises.
    """

    def __init__(self, arrays, scalars):
        self.arrays, self.scalars, self.known = arrays, scalars, {}

    def __call__(self, root):
        nodes = inline_calls(root).toposort(enter_calls=False)
        with np.errstate(all="ignore"):
            for node in nodes:
                if node not in self.known:
                    operands = node.src[1:] if node.op is Ops.CALL else node.src
                    self.known[node] = self.work_out(node, [self.known[x] for x in operands])
        return self.known[nodes[-1]]

    def work_out(self, node, given):
        op = node.op
        if not given:
            value = interpret(node, self.arrays, self.scalars)
            return Allowed(value, value, np.zeros(node.shape, bool))
        checked = {Ops.INDEX: 1, Ops.SCATTER: 2, Ops.CHECK: 1, Ops.FLOORDIV: 1, Ops.FLOORMOD: 1}
        if any(x.free.any() for x in given[checked.get(op, len(given)) :]):
            raise UndecidedError
        combine = node.arg.op if op is Ops.REDUCE else node.arg if op is Ops.SCATTER else Ops.ADD
        if op is Ops.WMMA:
            result = self(as_product(node))
        elif op is Ops.CALL:
            result = called(node, given)
        elif op in ELEMENTWISE and op is not Ops.WHERE:
            result = elementwise(node, given)
        elif op in SUMS and node.dtype.is_float and combine is not None:
            result = {Ops.ADD: total, Ops.MAX: maximum, Ops.MUL: product}[combine](node, given)
        else:
            result = moved(node, given)
        return result._replace(fusable=result.fusable or any(x.fusable for x in given))


def as_product(node):
    a, b, c = node.src
    shape = (*c.shape, a.shape[1])
    rows = a.cast(c.dtype).reshape((shape[0], 1, shape[2])).expand(shape)
    terms = rows * b.cast(c.dtype).permute((1, 0)).expand(shape)
    return UOp(Ops.CAT, (terms, c.reshape((*c.shape, 1))), 2).reduce(Ops.ADD, 1)


def called(node, given):
    """A loop program's result. Nothing is known of it unless its arguments are exact."""
    params = [UOp.param(at, x.dtype, x.shape) for at, x in enumerate(node.src[1:])]
    value = interpret(node.replace(src=(node.src[0], *params)), params=[x.low for x in given])
    free = any(np.any(x.free | x.spread) for x in given)
    return Allowed(value, value, np.full(node.shape, free))


def rank(x):
    """Integers in the order of the floats."""
    bits = np.asarray(x, np.float64).view(np.int64)
    return bits ^ ((bits >> 63) & np.iinfo(np.int64).max)


def carriers(node):
    """The positions of the sources whose elements reach a node, as indices and flags do not."""
    fixed = {Ops.INDEX: [0], Ops.CHECK: [0], Ops.SCATTER: [0, 1], Ops.WHERE: [1, 2]}
    return fixed.get(node.op, range(len(node.src)))


def evaluate(node, operands, dtype=None):
    """The interpreter's result for one node, with the carriers taken to be of `dtype`."""
    kinds = [dtype if dtype and at in carriers(node) else x.dtype for at, x in enumerate(node.src)]
    params = [UOp.param(at, kinds[at], x.shape) for at, x in enumerate(node.src)]
    return interpret(node.replace(src=params), params=[np.asarray(x) for x in operands])


def through(node, given, part, dtype=None):
    """The node applied to `part` of each carrier."""
    operands = [part(x) if at in carriers(node) else x.low for at, x in enumerate(given)]
    return evaluate(node, operands, dtype)


def anywhere(node, given, flag):
    """Whether any element that goes into each result has the flag."""
    if not any(np.any(flag(given[at])) for at in carriers(node)):
        return np.zeros(node.shape, bool)
    if node.op is Ops.REDUCE:
        node = node.src[0].reduce(Ops.ADD, node.arg.pop)
    return through(node, given, lambda x: np.broadcast_to(flag(x), x.low.shape), dtypes.bool)


def moved(node, given):
    low = through(node, given, lambda x: x.low)
    exact = all(x.low is x.high for x in given)
    free = anywhere(node, given, lambda x: x.free) | (node.op is Ops.WHERE and given[0].free)
    return Allowed(low, low if exact else through(node, given, lambda x: x.high), free)


def elementwise(node, given):
    op, ends = node.op, [(x.low,) if x.low is x.high else (x.low, x.high) for x in given]
    corners = [evaluate(node, corner) for corner in itertools.product(*ends)]
    free = np.logical_or.reduce([x.free for x in given])
    low = high = corners[0]
    for corner in corners[1:]:
        if node.dtype.is_float:
            free = free | (np.isnan(corner) != np.isnan(corners[0]))
            low = np.where(rank(corner) < rank(low), corner, low)
            high = np.where(rank(corner) > rank(high), corner, high)
        else:
            free = free | (corner != low)
    if len(corners) > 1:
        free = free | turns_inside(node, given)
    if op is Ops.BITCAST and node.src[0].dtype.is_float:
        free = free | np.isnan(given[0].low)
    if op is Ops.MAX and len(corners) > 1:
        low, high, _, _ = zero_of_either_sign(low, high, free)
    if op in TRANSCENDENTAL:
        low, high = widened(low, -1, node.dtype), widened(high, 1, node.dtype)
    rounds = op is Ops.MUL and node.dtype.is_float and not is_exact_product(*given, low)
    return Allowed(low, high, np.asarray(free), rounds)


def is_exact_product(a, b, result):
    if result.dtype == np.float64 and any(
        np.any(np.abs(x.low.astype("f") - x.low) > 0) for x in (a, b)
    ):
        return False
    wide = np.multiply(a.low, b.low, dtype=np.float64)
    return bool(np.all((wide == result) | np.isnan(wide)))


def turns_inside(node, given):
    """Where the function may not be monotonic between the corners."""
    op, first, last = node.op, given[0], given[-1]
    spread = np.logical_or.reduce(np.broadcast_arrays(*[x.spread for x in given]))

    def holds_zero(x):
        return (x.low <= 0) & (x.high >= 0)

    if op in (Ops.FMOD, Ops.BITCAST):
        return spread
    if op in (Ops.SIN, Ops.COS):
        quarters = [np.floor(np.float64(x) / (math.pi / 2)) for x in (first.low, first.high)]
        return spread & ((quarters[0] != quarters[1]) | (np.abs(first.low) > 1e3))
    if op is Ops.POW:
        return spread & ~(first.low > 0) & (last.spread | holds_zero(first))
    if op in (Ops.DIV, Ops.RECIP):
        return spread & holds_zero(last)
    if op in (Ops.MUL, Ops.FMA):
        return spread & np.logical_or.reduce([np.isinf(x.low) | np.isinf(x.high) for x in given])
    if op is Ops.CMPNE:
        return spread & (first.low <= last.high) & (last.low <= first.high)
    return spread & holds_zero(first) & (node.dtype is dtypes.bool and op is Ops.CAST)


def widened(x, direction, dtype):
    """Some units in the last place further up or down, without a change of sign."""
    integer = np.dtype(f"i{x.itemsize}")
    step = ULPS[dtype] << (16 if dtype is dtypes.bf16 else 0)
    size = (
        np.abs(x).view(integer).astype(np.int64) + np.where(np.signbit(x), -step, step) * direction
    )
    size = np.clip(size, 0, np.array(np.inf, x.dtype).view(integer))
    return np.where(np.isnan(x), x, np.copysign(size.astype(integer).view(x.dtype), x))


def narrowed(x, dtype):
    return interpret(UOp.param(0, dtypes.f64, np.shape(x)).cast(dtype), params=[np.asarray(x)])


def accumulator(node):
    return np.finfo(np.float64 if node.dtype is dtypes.f64 else np.float32)


def zero_of_either_sign(low, high, free):
    if np.any(low == 0) or np.any(high == 0):
        low, high = np.where(low == 0, -np.abs(low), low), np.where(high == 0, np.abs(high), high)
    return Allowed(low, high, np.asarray(free))


def total(node, given):
    """A sum in any order. It is exact if its terms are multiples of a large enough unit."""

    def summed(part):
        return through(node, given, lambda x: np.asarray(part(x), np.float64), dtypes.f64)

    def size(x):
        larger = np.maximum(np.abs(x.low), np.abs(x.high))
        return np.where(np.isfinite(larger), larger, 0)

    terms, kind = [given[at] for at in carriers(node)], accumulator(node)
    low, weight, fusable = summed(lambda x: x.low), summed(size), any(x.fusable for x in terms)
    high = low if all(x.low is x.high for x in terms) else summed(lambda x: x.high)
    free = anywhere(node, given, lambda x: x.free) | (weight > kind.max / 2)
    free = free | anywhere(node, given, lambda x: x.spread & np.isinf(x.high - x.low))
    free = free | (fusable & ~np.isfinite(low))
    unit = max(2.0 ** (math.frexp(weight.max(initial=0))[1] - kind.nmant), float(kind.tiny))
    points = not fusable and all(np.array_equal(x.low, x.high, True) for x in terms)
    if points and all(np.all(np.float64(size(x)) / unit % 1 == 0) for x in terms):
        low = narrowed(low, node.dtype)
        return zero_of_either_sign(low, low, free)
    count = math.prod(node.src[node.op is Ops.SCATTER].shape) // max(low.size, 1)
    count = count if node.op is Ops.REDUCE else summed(lambda x: np.ones(x.low.shape))
    error = (count + 2) * (float(kind.eps) * weight + float(kind.smallest_subnormal))
    return zero_of_either_sign(
        *[narrowed(x, node.dtype) for x in (low - error, high + error)], free
    )


def maximum(node, given):
    return zero_of_either_sign(*moved(node, given)[:3])


def product(node, given):
    """A product in any order, provided that no order can overflow or underflow."""
    (x,), kind = given, accumulator(node)
    axes = tuple(range(len(node.shape), x.low.ndim))
    ends = np.abs(np.float64([x.low, x.high]))
    least, most = ends.min(0), ends.max(0)
    free = (x.free | (np.signbit(x.low) != np.signbit(x.high))).any(axes)
    free = free | ~(np.maximum(most, 1).prod(axes) < kind.max / 2)
    free = free | (np.minimum(np.where(most == 0, 1, least), 1).prod(axes) < 2 * kind.tiny)
    error = math.prod(x.low.shape[len(node.shape) :]) * float(kind.eps)
    sign = np.copysign(1.0, np.float64(x.low)).prod(axes)
    a, b = sign * least.prod(axes) * (1 - error), sign * most.prod(axes) * (1 + error)
    low, high = (narrowed(pick(a, b), node.dtype) for pick in (np.minimum, np.maximum))
    return zero_of_either_sign(low, high, free)
