"""Conversions of 16-bit floats, run by the reference interpreter."""

import numpy as np
import pytest

from uopc.ir import UOp, convert, dtypes
from uopc.ir.interpreter import interpret
from uopc.lower.emit.halves import narrow, round_to_odd, widen

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
both_halves = pytest.mark.parametrize("half", [dtypes.f16, dtypes.bf16], ids=str)

ALL_BITS = np.arange(1 << 16, dtype=np.uint16)


def evaluate(function, array):
    dtype = getattr(dtypes, f"{array.dtype.kind}{8 * array.itemsize}")
    return interpret(function(UOp.param(0, dtype, array.shape)), params=[array])


def values(half):
    if half is dtypes.f16:
        return ALL_BITS.view(np.float16).astype(np.float32)
    return (ALL_BITS.astype(np.uint32) << 16).view(np.float32)


def ties(half):
    """The midpoints of all neighbours from 0 up, and last the point of overflow."""
    finite = values(half)[: np.argmax(values(half) == np.inf)].astype(float)
    return np.append((finite[:-1] + finite[1:]) / 2, finite[-1] + (finite[-1] - finite[-2]) / 2)


@both_halves
def test_every_value_widens_exactly_and_narrows_back(half):
    wide, numbers = evaluate(lambda bits: widen(bits, half), ALL_BITS), ~np.isnan(values(half))
    np.testing.assert_array_equal(wide, values(half))
    assert (evaluate(lambda x: narrow(x, half), wide) == ALL_BITS)[numbers].all()


@both_halves
@pytest.mark.parametrize("source", [np.float32, np.float64])
@pytest.mark.parametrize("sign", [1, -1])
def test_narrowing_rounds_once_to_nearest_even(half, source, sign):
    def bits(x):
        return narrow(round_to_odd(x) if source is np.float64 else x, half)

    tie = ties(half).astype(source)
    below = np.arange(len(tie)) + (0x8000 if sign < 0 else 0)
    np.testing.assert_array_equal(evaluate(bits, sign * np.nextafter(tie, 0)), below)
    np.testing.assert_array_equal(evaluate(bits, sign * tie), below + below % 2)
    np.testing.assert_array_equal(evaluate(bits, sign * np.nextafter(tie, np.inf)), below + 1)
    limits = np.finfo(source)
    extremes = sign * source([0, limits.smallest_subnormal, limits.max, np.inf])
    assert evaluate(bits, extremes).tolist() == [below[0]] * 2 + [below[-1] + 1] * 2


@both_halves
def test_nan_stays_nan_whatever_its_payload(half):
    nans = np.uint32([0x7F800001, 0x7FC00000, 0x7FFFFFFF, 0xFF800001, 0xFFFFFFFF]).view(np.float32)
    assert np.isnan(evaluate(lambda x: widen(narrow(x, half), half), nans)).all()
    wide = np.float64([np.nan])
    assert np.isnan(evaluate(lambda x: widen(narrow(round_to_odd(x), half), half), wide)).all()


@both_halves
@pytest.mark.parametrize("source", [np.int32, np.uint32, np.int64, np.uint64])
def test_integers_round_once(half, source):
    limits = np.iinfo(source)
    middles = [int(tie) for tie in ties(half)[::7] if 1 <= tie < 2.0**64]
    near = [sign * tie + step for tie in middles for sign in (1, -1) for step in (-1, 0, 1)]
    x = [0, limits.min, limits.max, *(n for n in near if limits.min <= n <= limits.max)]
    got = evaluate(lambda n: widen(narrow(round_to_odd(n), half), half), np.array(x, source))
    assert got.tolist() == [convert(n, half) for n in x]
