"""However a mask is spelled, attention skips what it hides, and gives the results it would have."""

import numpy as np
import pytest
from lowering import Inputs, matmul, over, softmax, swapped, target

from uopc.ir import Ops, UOp, dtypes, gradient, sink
from uopc.lower import lower
from uopc.lower.graph import recompute

ROWS, COLUMNS, INF = 70, 330, np.inf
LOWEST = float(np.finfo("f").min)
# Every mask hides the columns from 128 on, and those that start with "window" also the first 32.
SHOWN = np.tril(np.ones((ROWS, COLUMNS), bool), 50)


def spread(x, like):
    return x.expand(like.shape)


MASKS = {
    "scaled afterwards": lambda s, i, j, new: (j <= i + 50).where(s, -INF) / 3,
    "tril of ones": lambda s, i, j, new: (
        (i + 50 < j).where(s.const_like(0), 1).eq(0).where(-INF, s)
    ),
    "log of ones": lambda s, i, j, new: s + (j <= i + 50).cast(dtypes.f32).apply(Ops.LOG),
    "filled with -1e9": lambda s, i, j, new: (j <= i + 50).where(s, -1e9),
    "stored bools": lambda s, i, j, new: new(SHOWN).where(s, -INF),
    "stored floats": lambda s, i, j, new: s + new(np.where(SHOWN, 0, LOWEST).astype("f")),
    "padding": lambda s, i, j, new: s + (1 - new(SHOWN[-1].astype("f"))) * -1e4,
    "window with a bias": lambda s, i, j, new: (
        s + ((j <= i + 50) & (i + 40 < j)).where((j - i).cast(dtypes.f32) / 8, -INF)
    ),
    "window of blocks": lambda s, i, j, new: (j // 32).eq(i // 32 + 1).where(s, -INF),
}


def attend(inputs, mask, q, k, v):
    scores = matmul(q, swapped(k)) * 0.25
    i = UOp.arange(ROWS).reshape((ROWS, 1)).expand(scores.shape)
    j = UOp.arange(COLUMNS).expand(scores.shape)
    return matmul(softmax(mask(scores, i, j, lambda x: spread(inputs.array(x), scores))), v)


def operands(inputs):
    return [inputs.normal(2, length, 8) for length in (ROWS, COLUMNS, COLUMNS)]


@pytest.mark.parametrize("name", MASKS)
def test_hidden_values_are_never_read(name):
    inputs = Inputs()
    result = attend(inputs, MASKS[name], *operands(inputs))
    inputs.check(result, on=target(256))
    (expected,), values = inputs.run(result, on=target(256)), inputs.arrays[2].reshape(2, -1, 8)
    values[:, 128:] = values[:, : 32 * name.startswith("window")] = np.nan
    np.testing.assert_array_equal(inputs.run(result, on=target(256))[0], expected)


@pytest.mark.parametrize("name", ["stored floats", "window with a bias"])
@pytest.mark.parametrize("threads", [1, 16])
def test_the_gradients_are_the_interpreters(monkeypatch, name, threads):
    monkeypatch.setattr(recompute, "_MIN_BYTES", 0)
    inputs = Inputs()
    q, k, v = operands(inputs)
    result = attend(inputs, MASKS[name], q, k, v)
    inputs.check(*gradient(result * result, [q, k, v]), on=target(threads=threads))


def test_a_copy_of_the_scores_finds_the_winners_of_their_maximum(monkeypatch):
    monkeypatch.setattr(recompute, "_MIN_BYTES", 0)
    inputs = Inputs()
    q, k, v = operands(inputs)
    scores = matmul(q, swapped(k))
    scores = (UOp.arange(COLUMNS).expand(scores.shape) < 100).where(scores, -INF)
    powers = (scores - over(scores, Ops.MAX, -1, keep=True).expand(scores.shape)).apply(Ops.EXP)
    result = UOp(Ops.STAGE, (matmul(powers, v),))  # With no total to divide by, the maximum counts.
    gradients = gradient(result * result, [q, k, v])
    assert lower(sink(*gradients), target(threads=2)).arena_bytes < ROWS * COLUMNS * 4
    inputs.check(*gradients, on=target(threads=2))


def test_a_finite_mask_hides_only_what_it_does_lower_enough():
    inputs = Inputs()
    result = attend(inputs, MASKS["stored floats"], *operands(inputs))
    _, keys, _, mask = inputs.arrays
    mask.reshape(SHOWN.shape)[3] = LOWEST  # This row attends to all columns alike.
    inputs.check(result)
    mask.reshape(SHOWN.shape)[:] = np.where(SHOWN, 0, -1e9)
    keys.reshape(2, -1, 8)[:, 200] = 1e12  # This key wins wherever its score is positive.
    inputs.check(result)
    mask.reshape(SHOWN.shape)[5] = -INF
    inputs.check(result)


def test_weights_that_are_results_are_zero_on_both_sides_of_a_window():
    inputs = Inputs()
    q, k, _ = operands(inputs)
    scores = matmul(q, swapped(k))
    j = UOp.arange(COLUMNS).expand(scores.shape)
    inputs.check(softmax(((j > 70) & (j < 150)).where(scores, -INF)))
