import pytest

from uopc.ir import AxisType, Ops, UOp, UOpError, dtypes, range_, sink, verify
from uopc.ir.analysis import open_ranges

f32 = dtypes.f32
X, OUT, TOTAL = UOp.buffer(0, f32, 12), UOp.buffer(1, f32, 4), UOp.alloc(0, f32, 1)
ROW, K = range_(4, 0), range_(3, 1)
ELEMENT = X.index(ROW * 3 + K).load()
CLEAR = TOTAL.after(ROW).index(0).store(0)


def row_sums(accumulator, term=ELEMENT):
    update = TOTAL.index(0).store(accumulator.index(0).load() + term)
    return sink(OUT.index(ROW).store(TOTAL.after(update.end(K)).index(0).load()).end(ROW))


def each_row(value):
    return OUT.index(ROW).store(value).end(ROW)


LOOPS = row_sums(TOTAL.after(CLEAR, K))
SUMMED = each_row(UOp(Ops.REDUCE, (ELEMENT, K), (Ops.ADD, 0)))
STAGED = each_row(UOp(Ops.STAGE, (ELEMENT, ROW, K)).index(ROW, 0))
LANE = range_(4, 0, AxisType.VECTOR)
TRIANGLE = range_(ROW, 1)


def test_open_ranges():
    total = UOp(Ops.REDUCE, (TRIANGLE, TRIANGLE), (Ops.ADD, 0))
    call = K.call(total)
    scopes = open_ranges(sink(LOOPS, call))
    assert scopes[X] == scopes[LOOPS] == set()
    assert scopes[ROW] == scopes[CLEAR] == scopes[total] == scopes[call] == {ROW}
    assert scopes[ELEMENT] == {ROW, K}
    assert scopes[TRIANGLE] == {ROW, TRIANGLE}


def test_well_formed_graphs_pass():
    verify(sink(X.reshape((4, 3)).reduce(Ops.ADD, 1), UOp.param(0, f32)), "shaped")
    verify(SUMMED.call(X, OUT + 1, result=1), "shaped")
    for program in (LOOPS, SUMMED, STAGED, OUT.index(LANE).store(0).end(LANE)):
        verify(program, "ranged")
    lanes = UOp(Ops.LOAD, (X.index(ROW * 2),), 4) * UOp.arange(4).cast(f32)
    called = (UOp.param(0, f32, (4,)) + 1).call(lanes)
    for program in (LOOPS, each_row(called.reduce(Ops.ADD, 1)), sink()):
        verify(program, "loops")


def test_each_call_has_its_own_params_and_each_kernel_its_own_buffers():
    verify(UOp.param(0, dtypes.i32).call(UOp.param(0, f32).cast(dtypes.i32)), "shaped")
    verify(LOOPS.call(UOp.buffer(1, f32, 12), UOp.buffer(0, f32, 4), result=1), "shaped")


def test_an_access_that_may_be_in_range_passes():
    verify(each_row(X.index(ROW * 4).load(ROW < 3)), "loops")
    verify(each_row(X.index(UOp.param(0, dtypes.i32)).load()), "loops")
    verify(OUT.index(ROW + TRIANGLE * 0 - 1).store(0).end(ROW, TRIANGLE), "loops")


def test_a_load_in_an_inner_loop_is_renewed_by_the_outer_one_too():
    update = TOTAL.index(0).store(TOTAL.after(K).index(0).load() + ELEMENT)
    verify(update.end(K).end(ROW), "loops")


def test_scaling_by_an_element_read_once_is_no_accumulator():
    verify(each_row(OUT.index(ROW).load() / OUT.index(0).load()), "loops")


@pytest.mark.parametrize(
    ("graph", "stage", "message"),
    [
        (X, "tensor", "one of shaped, kernels, ranged, loops"),
        (LOOPS, "shaped", "belongs in a loop program"),
        (sink(sink(X)), "shaped", "only the root may be a SINK"),
        (X, "loops", "a loop program is an effect"),
        (SUMMED, "loops", "REDUCE must have become"),
        (STAGED, "loops", "STAGE must have become"),
        (OUT.index(LANE).store(0).end(LANE), "loops", "must have become lanes"),
        (OUT.store(UOp.param(0, f32, (3,)).pad([(0, 1)])), "ranged", "PAD belongs in a shaped"),
        (sink(X.reshape((3, 4)).load()), "ranged", "only scalars and vectors"),
        (each_row(X.index(ROW) + 1), "ranged", r"uses memory as a value; add \.load\(\)"),
        (each_row(X.index(0).load().call()), "loops", "must be pure"),
        (OUT.index(ROW).store(ELEMENT).end(ROW), "ranged", "idx=1 is never closed"),
        (CLEAR.call(X, result=0), "shaped", "idx=0 is never closed"),
        (CLEAR.end(ROW, range_(2, 0)), "loops", "two RANGEs with idx=0"),
        (OUT.index(TRIANGLE).store(0).end(ROW).end(TRIANGLE).end(ROW), "loops", "must lie inside"),
        (OUT.index(4).store(0), "loops", "STORE of BUFFER 1 reaches index 4"),
        (each_row(X.index(ROW - 1).load()), "loops", "LOAD of BUFFER 0 reaches index -1"),
        (each_row(X.index(ROW * 4).load()), "loops", "reaches index 12"),
        (each_row(X.reshape((4, 3)).index(0, ROW).load()), "loops", "for a size of 3"),
        (OUT.index(1).store(UOp.arange(4).cast(f32)), "loops", "reaches index 4"),
        (sink(X, UOp.buffer(0, f32, 3)), "shaped", "BUFFER 0 is declared as both"),
        (sink(X, UOp.buffer(0, f32, 3).call()), "shaped", "BUFFER 0 is declared as both"),
        (sink(UOp.param(0, f32), UOp.param(0, f32, (1,))), "shaped", "PARAM 0 is declared"),
        (UOp.variable("n", 0, 1) + UOp.variable("n", 0, 2), "shaped", "VAR n is declared"),
        (sink(CLEAR.end(ROW), UOp.alloc(0, f32, 2).store(0)), "loops", "ALLOC 0 is declared"),
        (row_sums(TOTAL.after(CLEAR)), "loops", r"idx=1.*\.after\(k\)"),
        (row_sums(TOTAL.after(CLEAR), term=1), "ranged", r"idx=1.*\.after\(k\)"),
        (OUT.index(ROW).store(OUT.index(ROW).load() + ELEMENT).end(ROW, K), "loops", "only once"),
    ],
)
def test_each_broken_rule_is_named(graph, stage, message):
    with pytest.raises(UOpError, match=message):
        verify(graph, stage)


def test_nothing_recurses_on_depth():
    value = nested = UOp.param(0, f32)
    for _ in range(3000):
        value, nested = value + 1, nested.call(UOp.param(0, f32))
    verify(sink(value, nested), "shaped")
    verify(each_row(value + nested), "loops")


SCRATCH = UOp.alloc(0, f32, 4)
FILL = sink(SCRATCH.store(X.reshape((4, 3)).reduce(Ops.ADD, 1)))
USE = sink(OUT.store(SCRATCH * 2))


def test_each_kernel_numbers_its_own_buffers():
    verify(sink(sink(FILL, USE), LOOPS, sink(sink(UOp.buffer(0, f32, 2).store(1)))), "kernels")


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        (X, "expected a SINK of kernels"),
        (sink(USE, FILL), "ALLOC 0 is read before any step has stored to it"),
        (sink(sink(X)), "must be a SINK of STOREs"),
        (sink(FILL, sink(UOp.buffer(0, f32, 4).store(SCRATCH))), "BUFFER 0 is declared as both"),
        (sink(sink(X.store(X.check(X < 1, "large")))), "a CHECK must have become"),
        (OUT.index(ROW).store(0), "never closed"),
    ],
    ids=lambda value: "",
)
def test_faulty_kernels(kernel, problem):
    with pytest.raises(UOpError, match=problem):
        verify(sink(kernel), "kernels")
