"""Integers of 64 bits cost no more than those of 32, wherever their bounds allow."""

import operator

import numpy as np
import pytest
from lowering import Inputs, target

from uopc.ir import Ops, UOp, dtypes
from uopc.lower import lower

EDGES = [-(2**63), -(2**32), -(2**31) - 1, -4, -1, 0, 5, 39, 40, 2**31, 2**32 + 5, 2**63 - 1]
POSITIONS = UOp.arange(40, dtypes.i64)


def source(*results):
    return lower(UOp(Ops.SINK, results), target(256)).kernels[-1].src


@pytest.mark.parametrize("compare", [operator.lt, operator.gt, UOp.ne])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_positions_are_compared_with_any_length_in_32_bits(compare, dtype):
    inputs = Inputs()
    lengths = inputs.array(np.int64(EDGES).astype(dtype)).cast(dtypes.i64)
    x, shape = inputs.normal(len(EDGES), 40), (len(EDGES), 40)
    limit = lengths.reshape((len(EDGES), 1)).expand(shape)
    masked = [compare(at.expand(shape), limit).where(x, 0) for at in (POSITIONS, 7 - POSITIONS * 3)]
    inputs.check(*masked, on=target(256))
    assert not any("i64x" in source(each) for each in masked)


def test_small_integers_are_shifted_masked_and_converted_in_32_bits():
    inputs = Inputs()
    result = ((((POSITIONS - 20) >> 33) + (POSITIONS << 3)) * ((POSITIONS >> 1) & 5)).cast(
        dtypes.f32
    )
    inputs.check(result, on=target(256))
    assert "i64x" not in source(result)


def test_rows_that_i64_indices_pick_are_read_as_whole_vectors():
    inputs = Inputs()
    rows = inputs.normal(100, 64).index(inputs.array(np.arange(-50, 50).reshape(2, 50) % 100))
    inputs.check(rows, on=target(256))
    assert "*(f32x8 *)&in" in source(rows) and "i64 local" not in source(rows)
