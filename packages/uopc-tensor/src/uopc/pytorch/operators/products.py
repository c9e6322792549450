"""Matrix products. 16-bit floats are summed in f32, and integers wrap around in their own width."""

from __future__ import annotations

import math
from typing import Any, Final

from uopc.ir import Ops, UOp, dtypes
from uopc.ir.sizes import Size, hint
from uopc.pytorch.operators.registry import Call, Operand, Unsupported, axes_of, filled, operator
from uopc.tensor.ops.alignment import aligned, rearranged
from uopc.tensor.ops.axes import along, confined, narrowed, reduced
from uopc.tensor.ops.products import matrix_product
from uopc.tensor.ops.scans import scan
from uopc.tensor.ops.sorting import leading_count

# Each unknown of a triangular system takes a few kernels.
_MAX_UNKNOWNS: Final = 64
# Reading a matrix from memory takes about as long as multiplying this many rows by it.
_ROWS_PER_READ: Final = 4
# A high tile is a multiple of this many rows, so that they can be the lanes of vectors.
_ROWS: Final = 16


@operator("mm.default", "bmm.default", "mv", "dot", "vdot", "_int_mm")
def matmul(call: Call, a: UOp, b: UOp) -> UOp:
    return matrix_product("matmul", a, b, call.dtype).cast(call.wide)


def _scaled_sum(call: Call, x: UOp, product: UOp, beta: Operand, alpha: Operand) -> UOp:
    """beta * x + alpha * product. With a beta of 0, not even a NaN of `x` counts."""
    product = filled(product, call.wide, call.shape)
    product = product if alpha == 1 else product * call.operand(alpha)
    if beta == 0:
        return product
    if beta == 1:
        return product + call.operand(x)
    return call.operand(beta).eq(0).where(product, product + call.operand(x) * call.operand(beta))


@operator("addmm.default", "addmv", "baddbmm.default")
def addmm(call: Call, x: UOp, a: UOp, b: UOp, beta: Operand, alpha: Operand) -> UOp:
    return _scaled_sum(call, x, matmul(call, a, b), beta, alpha)


@operator("addbmm")
def addbmm(call: Call, x: UOp, a: UOp, b: UOp, beta: Operand, alpha: Operand) -> UOp:
    product = matmul(call, a, b).permute(1, 2, 0).reduce(Ops.ADD, 1)
    return _scaled_sum(call, x, product, beta, alpha)


@operator("_trilinear")
def trilinear(call: Call, *arguments: Any) -> UOp:
    """The sum of a product of three tensors, each of which first gets new axes."""
    factors = []
    for x, added in zip(arguments[:3], arguments[3:6], strict=True):
        sizes, rank = iter(x.shape), len(x.shape) + len(added)
        shape = [1 if k in added or k - rank in added else next(sizes) for k in range(rank)]
        factors.append(x.cast(call.wide).reshape(shape))
    a, b, c = aligned("trilinear", *factors)
    return rearranged(reduced(a * c * b, Ops.ADD, axes_of(a, arguments[6])), call.shape)


def _substituted(a: UOp, b: UOp, has_ones: bool) -> list[UOp]:
    """The rows of x for which a @ x is b, for a lower triangle `a`, a half at a time."""
    count, axis = a.shape[-1], len(a.shape) - 2
    if count == 1:
        return [b if has_ones else b / a.expand(b.shape)]
    (top, low), (first, rest) = (
        (narrowed(x, axis, 0, count // 2), narrowed(x, axis, count // 2, count)) for x in (a, b)
    )
    rows = _substituted(narrowed(top, axis + 1, 0, count // 2), first, has_ones)
    known = UOp(Ops.CAT, rows, axis)
    rest -= matrix_product("solve", narrowed(low, axis + 1, 0, count // 2), known, a.dtype)
    return rows + _substituted(narrowed(low, axis + 1, count // 2, count), rest, has_ones)


@operator("linalg_solve_triangular")
def solve_triangular(call: Call, a: UOp, b: UOp, is_upper: bool, left: bool, has_ones: bool) -> UOp:
    """The small systems of linear attention. Every other form is a lower triangle, turned."""
    count, rank = int(a.shape[-1]), len(call.shape)
    if count > _MAX_UNKNOWNS:
        raise Unsupported(f"it takes at most {_MAX_UNKNOWNS} unknowns")
    if count == 0:
        return call.operand(b)
    order = range(rank) if left else (*range(rank - 2), rank - 1, rank - 2)
    flipped = [rank - 2, rank - 1] if is_upper == left else []
    a = filled(a, call.dtype, (*call.shape[:-2], count, count)).permute(order).flip(flipped)
    rows = _substituted(a, call.operand(b).permute(order).flip(flipped[:1]), has_ones)
    return UOp(Ops.CAT, rows, rank - 2).flip(flipped[:1]).permute(order)


class _Tiles:
    """Rows in consecutive groups, such as the tokens of each expert, cut into tiles of one height.

    A tile lies within one group, so a product for each group is a batch of products of one shape.
    """

    def __init__(self, ends: UOp, count: Size) -> None:
        (groups,), ends = ends.shape, ends.cast(dtypes.i64)
        # Low tiles read their group's matrix often, and high ones are mostly padding.
        mean = hint(count) / hint(groups)
        best = round(math.sqrt(_ROWS_PER_READ * mean)) if mean > 1 else 1
        height = round(best / _ROWS) * _ROWS if best > _ROWS else best
        starts = ends.pad([(1, 0)]).shrink([(0, groups)])
        is_ordered = (starts <= ends) & (ends <= count)
        ends = ends.check(
            is_ordered, "grouped_mm: the offsets must ascend, and lie within the rows"
        )
        needed = (ends - starts + (height - 1)) // height
        tile_ends = scan(needed, Ops.ADD)
        # What takes a row to its place among those of all tiles.
        shifts = (tile_ends - needed) * height - starts
        grid = ((count + groups * (height - 1)) // height, height)
        tiles, rows = UOp.arange(grid[0], dtypes.i64), UOp.arange(count, dtypes.i64)
        self.groups = confined(leading_count(tile_ends, lambda x: x <= tiles, tiles.shape), groups)
        shift, end = (along(x.index(self.groups), 0, grid) for x in (shifts, ends))
        held = UOp.arange(math.prod(grid), dtypes.i64).reshape(grid) - shift
        self._rows, self._is_held = confined(held, count), held < end
        own = leading_count(ends, lambda x: x <= rows, rows.shape)
        self._places = confined(rows + shifts.index(confined(own, groups)), math.prod(grid))
        self._is_grouped = own < groups

    def of(self, x: UOp) -> UOp:
        """A matrix as (tiles, height, columns), padded with zeros."""
        return _rows_where(self._is_held, x.index(self._rows.apply(Ops.STAGE)))

    def times(self, x: UOp, matrices: UOp) -> UOp:
        """Each row of `x` times its group's matrix. A row after the last group gives zeros."""
        tiled = matrix_product("grouped_mm", self.of(x), matrices.index(self.groups), x.dtype)
        rows = tiled.reshape((math.prod(tiled.shape[:2]), tiled.shape[2]))
        return _rows_where(self._is_grouped, rows.index(self._places))

    def outer(self, a: UOp, b: UOp, groups: Size) -> UOp:
        """`a.T @ b` over the rows of each group."""
        tiled = matrix_product("grouped_mm", self.of(a).permute(0, 2, 1), self.of(b), a.dtype)
        zeros = filled(0, tiled.dtype, (groups, *tiled.shape[1:]))
        return UOp(Ops.SCATTER, (zeros, tiled, self.groups), Ops.ADD)


def _rows_where(kept: UOp, x: UOp) -> UOp:
    return kept.reshape((*kept.shape, 1)).expand(x.shape).where(x, 0)


# transformers has an operator of its own for the dtypes that PyTorch's does not take.
@operator("_grouped_mm", "transformers.grouped_mm_fallback")
def grouped_mm(
    call: Call, a: UOp, b: UOp, ends: UOp | None, bias: Any = None, _: Any = None
) -> UOp:
    if bias is not None or (ends is not None and len(a.shape) > 2):
        raise Unsupported("it takes no bias, and no groups of columns")
    if ends is None:
        return matmul(call, a, b)
    if len(b.shape) > 2:
        return _Tiles(ends, a.shape[0]).times(a, b)
    return _Tiles(ends, b.shape[0]).outer(a.permute(1, 0), b, ends.shape[0])


@operator("transformers.grouped_mm_fallback_backward")
def grouped_mm_backward(call: Call, x: UOp, matrices: UOp, ends: UOp, grad: UOp) -> list[UOp]:
    tiles = _Tiles(ends, x.shape[0])
    return [tiles.times(grad, matrices.permute(0, 2, 1)), tiles.outer(x, grad, ends.shape[0])]
