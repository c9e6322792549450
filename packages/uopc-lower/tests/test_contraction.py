"""The analysis that every pass asks what a contraction is."""

from uopc.ir import AxisType, Ops, ReduceArg, UOp, dtypes, range_, sink
from uopc.ir.analysis import open_ranges
from uopc.lower.graph.contraction import is_matmul_like, loop_contraction, shaped_contraction
from uopc.lower.graph.prepare import prepare

SHAPE = (2, 3, 4, 5)  # batch, rows, columns, terms


def spread(slot, *shape, dtype=dtypes.f32):
    size = shape[0] * shape[1] * shape[2] * shape[3]
    return UOp.buffer(slot, dtype, size).reshape(shape).expand(SHAPE)


LEFT, RIGHT = spread(0, 2, 3, 1, 5), spread(1, 2, 1, 4, 5)


def axes(found):
    return found.batch, found.free, list(found.summed)


def test_a_batched_matmul_has_batch_free_and_summed_axes():
    total = (LEFT * RIGHT).reduce(Ops.ADD, 1)
    found = shaped_contraction(total)
    assert found.factors == (LEFT, RIGHT) and axes(found) == ([0], ([1], [2]), [3])
    assert is_matmul_like(total)


def test_axes_are_followed_through_views_of_the_multiplication():
    found = shaped_contraction((LEFT * RIGHT).permute((2, 1, 0, 3)).reduce(Ops.ADD, 1))
    assert found.is_viewed and axes(found) == ([2], ([1], [0]), [3])


def test_an_operand_is_found_under_its_cast_and_its_scale():
    stored, scale = spread(1, 2, 1, 4, 5, dtype=dtypes.i8), spread(2, 1, 1, 4, 1)
    found = shaped_contraction((LEFT * (scale * stored.cast(dtypes.f32))).reduce(Ops.ADD, 1))
    assert found.operands == [(LEFT, None), (stored, scale)]


def test_what_varies_from_term_to_term_is_no_scale():
    weighted = RIGHT * spread(2, 1, 1, 1, 5)
    found = shaped_contraction((LEFT * weighted).reduce(Ops.ADD, 1))
    assert found.operands[1] == (weighted, None)


def test_a_sum_whose_results_repeat_is_a_contraction_with_ones():
    (total,) = prepare(sink((LEFT * LEFT.const_like(1)).reduce(Ops.ADD, 1)))[0].src
    assert all(node.op is not Ops.MUL for node in total.toposort())
    found = shaped_contraction(total)
    assert not found.multiplies and is_matmul_like(total)
    assert axes(found) == ([], ([0, 1], []), [3])


def test_plain_sums_row_dots_and_maxima_are_not_like_a_matmul():
    whole = spread(2, *SHAPE)
    assert shaped_contraction(whole.reduce(Ops.ADD, 1)) is None
    assert not is_matmul_like((whole * LEFT).reduce(Ops.ADD, 1))
    assert not is_matmul_like((LEFT * RIGHT).reduce(Ops.MAX, 1))


def test_in_loops_the_axes_are_ranges_and_a_term_may_be_masked():
    i, j, k = range_(3, 0), range_(4, 1), range_(5, 2, AxisType.REDUCE)
    a, b = (
        UOp.buffer(slot, dtypes.f32, 20).index(x * 5 + k).load() for slot, x in enumerate((i, j))
    )
    total = UOp(Ops.REDUCE, ((k < 4).where(a * b, 0), k), ReduceArg(Ops.ADD, 0))
    found = loop_contraction(total, open_ranges(total), (i, j))
    assert found.mask is (k < 4) and axes(found) == ([], ([i], [j]), [k])
