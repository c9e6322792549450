"""A mask against a run-time length gives the right values, and stops the loops that it hides."""

import numpy as np
import pytest
from lowering import Inputs, matmul, softmax, swapped, target

from uopc.ir import UOp, dtypes

CAPACITY = 330
SHIFTED = "j - i < n - 1"
MASKS = {
    "j < n": lambda i, j, n: j < n,
    "j <= n + i": lambda i, j, n: j <= n + i,
    SHIFTED: lambda i, j, n: j - i < n - 1,
    "either": lambda i, j, n: (j < n) | (j < 3),
    "both": lambda i, j, n: (j <= n + i) & (n - 20 < j),
    "falling": lambda i, j, n: 100 - j < n,
    "the end": lambda i, j, n: n < j,
}


def attend(inputs, mask, lengths, rows, values=None):
    """Two heads of keys, each shared by three of queries. `lengths` broadcasts to the scores."""
    q, k = inputs.normal(2, 3, rows, 16), inputs.normal(2, 1, CAPACITY, 16)
    v = inputs.normal(2, 1, CAPACITY, 8) if values is None else inputs.array(values)
    scores = matmul(q, swapped(k))
    shape, n = scores.shape, inputs.array(lengths)
    i = UOp.arange(rows, n.dtype).reshape((rows, 1)).expand(shape)
    visible = mask(i, UOp.arange(CAPACITY, n.dtype).expand(shape), n.expand(shape))
    return matmul(softmax(visible.where(scores, -np.inf)), v)


@pytest.mark.parametrize(
    "name, rows, bits", [*[(name, 1, None) for name in MASKS], ("both", 13, 128), (SHIFTED, 5, 256)]
)
@pytest.mark.parametrize("integer", [np.int32, np.int64])
def test_every_length_gives_what_the_interpreter_does(name, rows, bits, integer):
    inputs = Inputs()
    result = attend(inputs, MASKS[name], integer(0), rows)
    limits = np.iinfo(integer)
    for length in (limits.min, -1, 0, 1, 63, 64, 65, CAPACITY - 1, CAPACITY + 9, limits.max):
        inputs.arrays[-1][0] = length
        inputs.check(result, on=target(bits))


@pytest.mark.parametrize("shape, dtype", [((2, 1, 1, 1), np.uint32), ((2, 3, 5, 1), np.int64)])
def test_each_row_may_have_its_own_length(shape, dtype):
    inputs = Inputs()
    lengths = inputs.random.integers(1, CAPACITY, shape).astype(dtype)
    lengths.flat[-1] = np.iinfo(dtype).max
    inputs.check(attend(inputs, MASKS["j < n"], lengths, 5))


@pytest.mark.parametrize(
    "name, rows, threads", [("j < n", 1, 64), ("either", 1, 1), ("j <= n + i", 13, 2)]
)
@pytest.mark.parametrize("integer", [np.int32, np.int64])
def test_values_far_beyond_the_length_are_never_read(name, rows, threads, integer):
    inputs, values = Inputs(), np.ones((2, 1, CAPACITY, 8), "f")
    values[:, :, 64:] = np.nan
    result = attend(inputs, MASKS[name], integer(30), rows, values)
    np.testing.assert_allclose(inputs.run(result, on=target(threads=threads))[0], 1, rtol=1e-5)


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_step_of_decoding_stops_early_under_a_bias_or_a_stored_mask(is_stored):
    inputs, values = Inputs(), np.ones((2, 1, CAPACITY, 8), "f")
    values[:, :, 64:] = np.nan
    scores = matmul(inputs.normal(2, 3, 1, 16), swapped(inputs.normal(2, 1, CAPACITY, 16)))
    if is_stored:
        scores = inputs.array(np.arange(CAPACITY) < 30).expand(scores.shape).where(scores, -np.inf)
    else:
        visible = UOp.arange(CAPACITY) < inputs.array(np.int32(30)).expand((CAPACITY,))
        scores += visible.where(UOp.const(0.0, dtypes.f32).expand((CAPACITY,)), -np.inf).expand(
            scores.shape
        )
    np.testing.assert_allclose(
        inputs.run(matmul(softmax(scores), inputs.array(values)))[0], 1, 1e-5
    )


@pytest.mark.parametrize("name", ["j < n", "j <= n + i"])
def test_a_narrow_length_that_is_compared_in_64_bits_also_stops_the_loops(name):
    def widened(i, j, n):
        return MASKS[name](*[x.cast(dtypes.i64) for x in (i, j, n)])

    inputs, values = Inputs(), np.ones((2, 1, CAPACITY, 8), "f")
    values[:, :, 64:] = np.nan
    result = attend(inputs, widened, np.int32(30), 5, values)
    np.testing.assert_allclose(inputs.run(result)[0], 1, rtol=1e-5)
    inputs = Inputs()
    result = attend(inputs, widened, np.int32(0), 5)
    for length in (-(2**31), -1, 1, 63, 64, CAPACITY + 9, 2**31 - 1):
        inputs.arrays[-1][0] = length
        inputs.check(result)
