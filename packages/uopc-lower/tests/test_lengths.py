"""One program serves every value of its run-time lengths, and computes what fixed shapes would."""

import math
import re

import numpy as np
import pytest
from lowering import attention, conv2d, device, layer_norm, matmul, over, softmax, swapped, target

from uopc.ir import Dim, Ops, UOp, dtypes, gradient, sink
from uopc.ir.interpreter import interpret
from uopc.lower import Options, lower
from uopc.lower.explain import account

B, T = Dim("b", 512, hint=64), Dim("t", 1024, hint=128)


def floats(*shapes):
    return [
        UOp.buffer(slot, dtypes.f32, math.prod(shape)).reshape(shape)
        for slot, shape in enumerate(shapes)
    ]


def total(x):
    return x.reduce(Ops.ADD, len(x.shape))


def trained(function):
    def both(*inputs):
        result = function(*inputs)
        return sink(result, *gradient(total((result * result + 1) * result), list(inputs)))

    return both


def heads(x):
    b, t, _ = x.shape
    return x.reshape((b, t, 2, 16)).permute((0, 2, 1, 3))


def block(x, w):
    q, k, v = (heads(matmul(layer_norm(x), w.expand((x.shape[0], 32, 32)))) for _ in range(3))
    return attention(q, k * 0.5, v).permute((0, 2, 1, 3)).reshape(x.shape) + x


def two_layers(x, w):
    pooled = conv2d(x, w, padding=1).maximum(0).window(2, 2, 2).window(3, 2, 2).reduce(Ops.MAX, 2)
    return conv2d(pooled, w, padding=1, stride=2)


def last_row(x, w):
    return matmul(x, w).shrink([(x.shape[0] - 1, x.shape[0]), (0, 24)])


CASES = {
    "map": (lambda x, y: x * y.expand(x.shape) + 1, [(B, T), (T,)]),
    "transpose": (lambda x: swapped(x) * 2, [(B, T)]),
    "flip": (lambda x: x.flip([0, 1]).reshape((T, B)) + 1, [(B, T)]),
    "regroup": (lambda x: swapped(swapped(x).reshape((B, T))), [(B, T)]),
    "sum": (total, [(B, T, 40)]),
    "mean of rows": (lambda x: over(x, Ops.ADD, 1) / (T + 1), [(B, T)]),
    "sum of columns": (lambda x: over(x, Ops.ADD, 0, 1), [(B, T, 24)]),
    "softmax": (trained(softmax), [(B, T)]),
    "layer norm": (trained(layer_norm), [(B, T, 40)]),
    "product": (trained(matmul), [(B * T, 48), (48, 40)]),
    "product of lengths": (trained(matmul), [(B, T), (T, B + 1)]),
    "attention": (trained(attention), [(2, T, 16)] * 3),
    "block": (trained(block), [(B, T, 32), (32, 32)]),
    "convolution": (trained(conv2d), [(2, 3, B, T), (8, 3, 3, 3)]),
    "two layers": (trained(two_layers), [(1, 4, B, T), (4, 4, 3, 3)]),
    "two parts": (lambda x, y: UOp(Ops.CAT, (x, y), 1) * 2, [(3, B), (3, T)]),
    "three parts": (lambda x, y: UOp(Ops.CAT, (x, y, x), 1), [(B, 5), (B, T)]),
    "shifted": (lambda x: x.shrink([(0, B), (1, T)]) - x.shrink([(0, B), (0, T - 1)]), [(B, T)]),
    "last row": (last_row, [(T, 48), (48, 24)]),
    "positions": (lambda x: x.index(T - 1 - UOp.arange(T)), [(T, 3)]),
}
SIZES = [(0, 5), (3, 0), (1, 1), (2, 3), (3, 7), (7, 16), (5, 49), (17, 33), (4, 150)]


def built(name):
    function, shapes = CASES[name]
    result = function(*floats(*shapes))
    return result if result.op is Ops.SINK else sink(result)


@pytest.mark.parametrize("name", CASES)
def test_one_program_agrees_with_the_interpreter_at_every_length(name):
    graph, random = built(name), np.random.default_rng(0)
    program = lower(graph, target(threads=2))
    every = [{"b": b, "t": t} for b, t in SIZES]
    allowed = [lengths for lengths in every if program.allows(lengths)]
    assert len(allowed) >= len(SIZES) - 4
    for lengths in allowed:
        fixed = graph.resized(lengths)
        shapes = [[n if type(n) is int else n.at(lengths) for n in x] for x in CASES[name][1]]
        arrays = [random.standard_normal(math.prod(shape)).astype("f") for shape in shapes]
        values = [lengths[str(length)] for length in program.lengths]
        outputs = device().run(program.at(lengths), *arrays, scalars=values)
        for got, wanted in zip(outputs, interpret(fixed, arrays), strict=True):
            scale = np.abs(wanted).max(initial=0)
            got = np.frombuffer(got, "f").reshape(wanted.shape)
            np.testing.assert_allclose(got, wanted, 1e-4, 1e-4 * scale + 1e-6, err_msg=str(lengths))


def test_positions_along_a_length_need_no_check():
    (x,), positions = floats((T, 3)), UOp.arange(T)
    checked = positions.check(positions < T, "out of range")
    assert [kernel.check for kernel in lower(x.index(checked), target()).kernels] == [None]


def test_windows_of_one_length_along_another_lower_whatever_their_names():
    (x,) = floats((T,))
    windows = x.window(0, B, 2)
    program = lower(sink(*gradient(total(windows * windows), [x])), target())
    assert program.allows({"b": 3, "t": 8})
    assert not program.allows({"b": 9, "t": 8})


def test_an_account_follows_nodes_through_a_length_that_is_narrowed():
    graph = built("last row")
    program = lower(graph, target())
    assert [length.low for length in program.lengths] == [1]
    (origins,) = account(graph, Options(), (), program).origins
    assert any(node.op is Ops.REDUCE for node in origins)
    assert set(origins) <= set(graph.toposort())


def test_a_scatter_stays_accurate_far_beyond_its_hint():
    n, count = Dim("n", 1 << 20, hint=4), 1 << 19
    bins, at = UOp.const(0.0).expand((100,)), UOp.buffer(0, dtypes.u8, n) & 63
    program = lower(UOp(Ops.SCATTER, (bins, UOp.const(0.1).expand((n,)), at), Ops.ADD), target())
    (got,) = device().run(program.at({"n": count}), np.zeros(count, "u1"), scalars=[count])
    assert np.frombuffer(got, "f")[0] == pytest.approx(0.1 * count, rel=1e-6)


@pytest.mark.parametrize("t", [1, 47, 131])
def test_the_gradient_of_long_attention_stores_no_scores_and_is_right_when_short(t):
    long = Dim("t", 16384, hint=2048)
    graph = trained(attention)(*floats(*[(2, long, 16)] * 3))
    program = lower(graph, target(threads=2))
    assert program.at({"t": 4096}).arena_bytes < 4096 * 4096
    arrays = np.random.default_rng(0).standard_normal((3, 2 * t * 16)).astype("f")
    outputs = device().run(program.at({"t": t}), *arrays, scalars=[t])
    for got, wanted in zip(outputs, interpret(graph.resized({"t": t}), list(arrays)), strict=True):
        np.testing.assert_allclose(np.frombuffer(got, "f"), wanted.ravel(), 1e-4, 1e-4)


def test_a_sum_down_long_columns_stops_at_the_last_row_of_a_block():
    rows, side = Dim("b", 512, hint=64), Dim("t", 512, hint=128)
    (x,) = floats((rows, side, side))
    shifted = x - over(x, Ops.MAX, 2, keep=True).expand(x.shape)
    graph = sink(over(shifted, Ops.ADD, 1))
    program = lower(graph, target(threads=1))
    assert len(program.kernels) == 1
    assert not re.search(r"i\d < \d+; ", program.kernels[0].src)


def test_threads_share_the_columns_where_a_length_is_not_divided():
    rows = Dim("t", 512, hint=64, low=2) * Dim("b", 8, hint=8, low=2)
    x, w = floats((rows, 384), (1536, 384))
    y = matmul(x, swapped(w))
    (kernel,) = lower(y * y.apply(Ops.ERF), target(256, threads=2, l2_bytes=512 << 10)).kernels
    assert kernel.chunks > 1
