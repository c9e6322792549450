"""What is hoisted into set-up programs, and that products with packed matrices are right."""

import random

import pytest
from differential import Case, check
from lowering import matmul, softmax, swapped, target

from uopc.ir import Dim, Ops, UOp, dtypes, sink
from uopc.lower import lower


def buffer(slot, rows, columns, dtype=dtypes.f32):
    return UOp.buffer(slot, dtype, rows * columns).reshape((rows, columns))


def random_layer(seed):
    """A product with a constant matrix, whose results are then divided into heads of any size."""
    rng = random.Random(seed)
    heads, size = rng.choice([(1, 64), (1, 141), (4, 32), (8, 20), (4, 40), (6, 48), (32, 6)])
    rows, depth = rng.choice([1, 1, 2, 4, 7, 16, Dim("n", 64, hint=16)]), rng.choice([9, 70, 530])
    dtype, columns = rng.choice([dtypes.f32] * 3 + [dtypes.bf16, dtypes.f16]), heads * size
    w = rng.choice([buffer(1, depth, columns, dtype), swapped(buffer(1, columns, depth, dtype))])
    y = matmul(buffer(0, rows, depth), w.cast(dtypes.f32))
    y = (y + buffer(2, 1, columns).maximum(0).expand(y.shape)).reshape((rows, heads, size))
    return Case(
        sink(rng.choice([y, y.permute((1, 0, 2)), y.flip([2]), y.reduce(Ops.MAX, 1)])),
        seed,
        constants=(1, 2),
        target={"threads": rng.choice([1, 3]), "bits": rng.choice([128, 256, 512])},
        low_thresholds=True,
        runs=({"n": 1}, {"n": 13}) if isinstance(rows, Dim) else (),
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_layers_are_packed_and_right(seed):
    case = random_layer(seed)
    assert case.program().inputs[1] is None
    assert check(case) > 0


def test_products_with_any_number_of_rows_have_one_set_up_program():
    w, rows = buffer(1, 256, 330), (1, 4, 100, Dim("n", 512, hint=64))
    programs = [lower(matmul(buffer(0, n, 256), w), target(), constants=[1]) for n in rows]
    assert len({program.setups for program in programs}) == 1
    assert programs[0].setups[0].undo is not None


def test_heads_that_straddle_panels_get_a_kernel_of_their_own():
    def kernels(size):
        y = matmul(buffer(0, 4, 128), buffer(1, 128, 640)).reshape((4, 640 // size, size))
        return len(lower(y.permute((1, 0, 2)), target(), constants=[1]).kernels)

    assert (kernels(64), kernels(40)) == (1, 2)


X, W, ROW = buffer(0, 8, 256), buffer(1, 256, 256), buffer(1, 1, 256)
LEFT_ALONE = {
    "a broadcast": X * ROW.expand(X.shape),
    "a wider copy": matmul(X, buffer(1, 256, 256, dtypes.i8).cast(dtypes.f32) * 0.5),
    "a result": UOp(Ops.STAGE, (W.apply(Ops.EXP),)),
    "a long sum": X * W.reduce(Ops.ADD, 1).reshape((1, 256)).expand(X.shape),
    "attention's values": matmul(softmax(buffer(0, 1024, 1024)), buffer(1, 1024, 32)),
    "attention's scores": softmax(matmul(buffer(0, 1024, 32), swapped(buffer(1, 1001, 32)))),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_would_not_repay_storing_is_not_hoisted(name):
    assert lower(LEFT_ALONE[name], target(), constants=[1]).setups == ()


def test_a_donated_input_is_no_constant():
    assert lower(sink(matmul(X, W), W + 1), target(), constants=[1], donated=[1]).setups == ()


@pytest.mark.parametrize(
    ("rows", "matrix", "words"),
    [
        (1, swapped(buffer(1, 131, 300)), "in 4 parts unrolled"),
        (3, swapped(buffer(1, 131, 300)), "parts unrolled"),
        (7, buffer(1, 37, 1024), "depth=8"),
    ],
)
def test_few_rows_read_a_large_matrix_that_is_no_constant_in_order(rows, matrix, words):
    machine = {"bits": 256, "threads": 2, "l1_bytes": 4096, "l2_bytes": 32 << 10}
    case = Case(sink(matmul(buffer(0, rows, matrix.shape[0]), matrix)), target=machine)
    assert words in str(case.program().kernels[0].schedule)
    assert check(case) > 0


def test_a_set_up_result_is_never_overwritten():
    graph = buffer(0, 256, 256) + UOp(Ops.STAGE, (W.apply(Ops.EXP),))
    program = lower(graph, target(), constants=[1], donated=[2])
    assert len(program.setups) == 1 and program.outputs[0].reuses is None
