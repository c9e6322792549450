"""Constant folding against compiled C. UOPC_TEST_CASES=1000000 makes it a long sweep."""

import contextlib
import itertools
import math
import os
import random

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from lowering import device, target

from uopc.ir import (
    DTYPES,
    ELEMENTWISE,
    TRANSCENDENTAL,
    Ops,
    UOp,
    UOpError,
    convert,
    dtypes,
    fold,
    run,
    simplify,
    sink,
    to_python,
    to_uir,
)
from uopc.ir.dtype import FLOAT_FORMATS
from uopc.lower import Options, lower

CASES = int(os.environ.get("UOPC_TEST_CASES", "1500"))
TYPES = [dtype for dtype in DTYPES.values() if dtype is not dtypes.void]
FLOATS = [dtype for dtype in TYPES if dtype.is_float]
EXACT = [op for op in Ops if op in ELEMENTWISE - TRANSCENDENTAL - {Ops.CAST, Ops.BITCAST, Ops.DOT}]
# f32 functions promise 3 ULP, and a 16-bit result is one of those, rounded. f64 uses the C library.
ULPS = {dtypes.f16: 1, dtypes.bf16: 1, dtypes.f32: 3, dtypes.f64: 3}


def edges(dtype):
    if dtype.is_float:
        precision, top = FLOAT_FORMATS[dtype.name]
        tiny, huge = 2.0 ** (2 - top - precision), 2.0**top * (2 - 2.0 ** (1 - precision))
        sizes = [0.0, 1.0, 2.5, tiny, huge, 2.0**31, math.inf]
        return [convert(v, dtype) for v in (*sizes, *[-size for size in sizes], math.nan)]
    numbers = [0, 1, 2, 7, -1, -2, -7, 8 * dtype.itemsize, dtype.min, dtype.max, dtype.max // 2 + 1]
    return list(dict.fromkeys(convert(number, dtype) for number in numbers))


def number(rng, dtype):
    if dtype.is_float:
        scale = rng.choice([2, 6, FLOAT_FORMATS[dtype.name][1]])
        return convert(rng.uniform(-1, 1) * 2.0 ** rng.randint(-scale - 9, scale), dtype)
    return convert(rng.choice([1, -1]) * rng.getrandbits(rng.randint(1, 8 * dtype.itemsize)), dtype)


def operands(rng, dtype, count):
    """Triples of values: every pair of edge cases, and then `count` random ones."""
    pairs = itertools.product(edges(dtype), repeat=2)
    rows = [(*pair, rng.choice(edges(dtype))) for pair in pairs]
    rows += [[number(rng, dtype) for _ in range(3)] for _ in range(count)]
    if dtype.is_float:  # Where a fused multiply-add differs most from two operations.
        rows += [(a, b, convert(-a * b, dtype)) for a, b, _ in rows[-20:]]
    return rows


def numpy_type(dtype):
    return np.dtype(bool if dtype is dtypes.bool else f"{dtype.name[0]}{dtype.itemsize}")


def compiled(graphs, dtype, rows, opt):
    """For each scalar graph of up to three PARAMs, its value in compiled code on each row."""
    stored, shape = dtypes.u16 if dtype is dtypes.bf16 else dtype, (len(rows),)
    if stored is not dtype:
        rows = [[fold(Ops.BITCAST, stored, [value], dtype) for value in row] for row in rows]
    arrays = [np.array(column, numpy_type(stored)) for column in zip(*rows)]
    wide = {}
    for node in sink(*graphs).toposort()[:-1]:
        if node.op is Ops.PARAM:
            wide[node] = UOp.buffer(node.arg.slot, dtype, len(rows))
        else:
            wide[node] = node.replace(src=map(wide.get, node.src)).expand(shape)
    program = lower(sink(*map(wide.get, graphs)), target(), Options(opt=opt))
    for graph, output in zip(graphs, device().run(program, *arrays), strict=True):
        values = output.tolist()
        if graph.dtype in (dtypes.f16, dtypes.bf16):
            values = [fold(Ops.BITCAST, graph.dtype, [bits], dtypes.u16) for bits in values]
        yield graph, values


def folded(graph, dtype, row):
    constants = {UOp.param(k, dtype): UOp.const(value, dtype) for k, value in enumerate(row)}
    closed = graph.substitute(constants)
    result = simplify(closed)
    # A NaN that comes from a BITCAST is left for the machine, which keeps its payload.
    return result if result.op is Ops.CONST else run(closed)


def applied(op, x, y, z):
    """The operation on as many operands as it takes, or None if it does not take this dtype."""
    if op is Ops.WHERE:
        return (x < y).where(y, z)
    if op in (Ops.FLOORDIV, Ops.FLOORMOD):
        y = y.ne(0).where(y, 1)
    for sources in ((x,), (x, y), (x, y, z)):
        with contextlib.suppress(UOpError):
            return UOp(op, sources)
    return None


def conversions(x):
    yield from (x.cast(dtype) for dtype in TYPES if dtype is not x.dtype)
    number = x.ne(x).where(1, x) if x.dtype.is_float else x  # The bits of a NaN are not defined.
    for dtype in TYPES:
        with contextlib.suppress(UOpError):
            yield UOp(Ops.BITCAST, (number,), dtype)


def assert_same_bits(graphs, dtype, rows, opt):
    for graph, values in compiled(graphs, dtype, rows, opt):
        for row, value in zip(rows, values, strict=True):
            assert UOp.const(value, graph.dtype) is folded(graph, dtype, row), (to_uir(graph), row)


@pytest.mark.parametrize("opt", [0, 1])
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_each_exact_operation_folds_to_the_compiled_bits(dtype, opt):
    x, y, z = (UOp.param(slot, dtype) for slot in range(3))
    graphs = [graph for op in EXACT if (graph := applied(op, x, y, z)) is not None]
    rows = operands(random.Random(opt), dtype, CASES // 500)
    assert_same_bits([*graphs, *conversions(x)], dtype, rows, opt)


@settings(derandomize=True, deadline=None, max_examples=CASES // 250, phases=[Phase.generate])
@given(st.integers(0, 1 << 64))
def test_random_expressions_fold_to_the_compiled_bits(seed):
    rng = random.Random(seed)
    dtype = rng.choice(TYPES)
    nodes = [UOp.param(slot, dtype) for slot in range(3)]
    while len(nodes) < 16:
        x = rng.choice(nodes[-4:])
        others = [node for node in nodes if node.dtype is x.dtype]
        others += [x.const_like(rng.choice([*edges(x.dtype), number(rng, x.dtype)])) for _ in "ab"]
        if rng.random() < 0.15:
            nodes.append(rng.choice(list(conversions(x))))
        elif (node := applied(rng.choice(EXACT), x, *rng.choices(others, k=2))) is not None:
            nodes.append(node)
    rows = rng.choices(operands(rng, dtype, 100), k=51)
    assert_same_bits(nodes[-5:], dtype, rows, rng.choice([0, 1, 1]))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_transcendentals_fold_to_within_their_stated_error(dtype):
    x, y, z = (UOp.param(slot, dtype) for slot in range(3))
    graphs = [applied(op, x, y, z) for op in Ops if op in TRANSCENDENTAL]
    rows = operands(random.Random(0), dtype, CASES // 20)
    precision, top = FLOAT_FORMATS[dtype.name]
    for graph, values in compiled(graphs, dtype, rows, 1):
        for row, value in zip(rows, values, strict=True):
            expected = folded(graph, dtype, row)
            if UOp.const(value, dtype) is not expected:
                exact = to_python(expected)
                exponent = max(math.frexp(exact)[1], 2 - top) if exact else 2 - top
                limit = ULPS[dtype] * 2.0 ** (exponent - precision)
                assert 0 < abs(value - exact) <= limit, (graph, row)
