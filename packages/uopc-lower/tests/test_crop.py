"""A part of a value costs what that part needs, and has the elements that the whole would have."""

import random

import numpy as np
import pytest
from lowering import Inputs, conv2d, matmul, softmax, target

from uopc.ir import Ops, UOp, gradient, sink
from uopc.ir.interpreter import interpret
from uopc.lower import lower
from uopc.lower.graph.crop import crop


def corner(x, start=-2):
    *others, height, width = x.shape
    spans = [(start % n, start % n + 2) for n in (height, width)]
    return x.shrink([*[(0, n) for n in others], *spans])


def transposed_convolution(x, w):
    return gradient(conv2d(x, w, padding=1) * x, [x])[0]


PARTS = {
    "corner": lambda x, w: corner(conv2d(x, w, padding=1)),
    "two layers": lambda x, w: corner(conv2d(conv2d(x, w, 1).maximum(0), w, 1, stride=2)),
    "far corners": lambda x, w: corner(conv2d(x, w, 1)) + corner(conv2d(x, w, 1), 0),
    "gradient": lambda x, w: corner(transposed_convolution(x, w)),
    "flattened": lambda x, w: conv2d(x, w, 1).reshape(x.shape[-1] ** 2).shrink([(3, 9)]),
    "joined": lambda x, w: corner(UOp(Ops.CAT, [x * 2, x * 3, conv2d(x, w, 1)], 2)),
    "rows of a softmax": lambda x, w: corner(softmax(matmul(x, x))),
}


def image(inputs, side):
    return inputs.normal(side).expand((1, 1, side, side)), inputs.normal(1, 1, 3, 3)


@pytest.mark.parametrize("name", PARTS)
def test_a_part_needs_neither_the_memory_nor_the_work_of_the_whole(name):
    side = 20_000
    program = lower(PARTS[name](*image(Inputs(), side)), target())
    assert program.arena_bytes < 64 * side
    rows = side if name == "rows of a softmax" else 1
    assert sum(kernel.flops for kernel in program.kernels) < 10 * side * rows


@pytest.mark.parametrize("name", PARTS)
def test_a_part_has_the_elements_of_the_whole(name):
    inputs = Inputs()
    inputs.check(PARTS[name](inputs.normal(1, 1, 23, 23), inputs.normal(1, 1, 3, 3)))


def test_a_few_elements_that_an_index_picks_are_all_that_is_computed():
    inputs = Inputs()
    a, b, at = inputs.normal(200, 30), inputs.normal(30, 200), inputs.array(np.int32([7, 150]))
    picked = matmul(a, b).index(at)
    assert sum(kernel.flops for kernel in lower(picked, target()).kernels) == 2 * 2 * 200 * 30
    inputs.check(picked)


def test_a_check_outside_the_part_still_fails():
    inputs = Inputs()
    rows = inputs.normal(4).index(inputs.array(np.int32([0] * 19 + [4])))
    with pytest.raises(IndexError):
        inputs.run(rows.shrink([(0, 2)]))


def random_view(x, rng):
    axis, rank = rng.randrange(len(x.shape)), len(x.shape)
    size = int(np.prod(x.shape))
    factor = rng.choice([k for k in range(1, size + 1) if size % k == 0][:8])
    taps, dilation = rng.randint(1, 3), rng.randint(1, 2)
    choices = [
        lambda: x.permute(rng.sample(range(rank), rank)),
        lambda: x.flip([axis]) + x,
        lambda: x.reshape(rng.choice([(factor, size // factor), (size // factor, 1, factor)])),
        lambda: x.pad([(rng.randint(0, 2), rng.randint(0, 2)) for _ in x.shape]),
        lambda: UOp(Ops.CAT, [x, x * 2, x], axis),
        lambda: x.reshape((1, *x.shape)).expand((2, *x.shape)),
    ]
    if x.shape[axis] > (taps - 1) * dilation:
        windows = x.window(axis, taps, rng.randint(1, 4), dilation)
        back = windows.arg._replace(size=x.shape[axis])
        choices += [lambda: windows.reduce(Ops.ADD, 1), lambda: UOp(Ops.UNWINDOW, [windows], back)]
    return rng.choice(choices)()


def test_random_parts_of_random_views_keep_their_elements():
    for seed in range(300):
        rng, inputs = random.Random(seed), Inputs()
        x = inputs.array(np.arange(120, dtype=np.int32).reshape(rng.choice([(120,), (4, 5, 6)])))
        for _ in range(4):
            x = random_view(x + 1, rng)
        starts = [[rng.randrange(n) for n in x.shape] for _ in range(rng.randint(1, 6))]
        boxes = [[(a, min(a + rng.randint(1, 3), n)) for a, n in zip(s, x.shape)] for s in starts]
        graph = sink(*map(x.shrink, boxes))
        for got, wanted in zip(*[interpret(g, inputs.arrays) for g in (crop(graph), graph)]):
            np.testing.assert_array_equal(got, wanted, err_msg=f"seed {seed}")
