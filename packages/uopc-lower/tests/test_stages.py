"""What each pass of lowering leaves is valid IR, and can be written as text and read back."""

import copy
import pickle

import numpy as np
import pytest
from lowering import Inputs, attention, conv2d, layer_norm, matmul, over, softmax, target

from uopc.ir import AxisType, Ops, UOp, dtypes, gradient, parse, range_, sink, to_uir, verify
from uopc.ir.interpreter import interpret
from uopc.lower import Options, lower

STAGES = {
    **dict.fromkeys(("inline", "prepare", "spread"), "shaped"),
    "kernelize": "kernels",
    **dict.fromkeys(("rangeify", "schedule", "normalize", "accumulate", "partition"), "ranged"),
    **dict.fromkeys(("vectorize", "expand", "render"), "loops"),
}


def with_gradients(result, *parameters):
    return sink(result, *gradient(result * result, parameters))


def network(given):
    x, w, v = given.normal(13, 20), given.normal(20, 37), given.normal(37, 5)
    return with_gradients(softmax(matmul(matmul(x, w).maximum(0), v)), w, v)


def convolution(given):
    x, w = given.normal(2, 3, 7, 9), given.normal(5, 3, 3, 3)
    return with_gradients(conv2d(x, w, padding=1, stride=2), x, w)


def lookups(given):
    table, rows = given.normal(5, 19), given.array(np.int32([4, 0, 4]))
    return with_gradients(table.index(rows // given.array(np.int32([1, 2, 1]))), table)


def conversions(given):
    x, n = given.normal(21), given.array(np.arange(-10, 11, dtype=np.int8))
    halves = x.cast(dtypes.f16).apply(Ops.SIN).cast(dtypes.bf16) * UOp.param(0, dtypes.bf16).expand(
        (21,)
    )
    return sink(halves, x.cast(dtypes.u8), n % 3 << n, x < 0, x.cast(dtypes.f64).apply(Ops.ERF))


def custom_kernel(given):
    x, total = UOp.buffer(0, dtypes.f32, 6), UOp.buffer(1, dtypes.f32, 1)
    k = range_(6, 0, AxisType.REDUCE)
    place = total.after(k).index(0)
    body = sink(place.store(place.load() + x.index(k).load()).end(k))
    return body.call(given.normal(2, 3) * 2, given.normal(1), name="total", result=1) + 1


GRAPHS = {
    "network": network,
    "convolution": convolution,
    "lookups": lookups,
    "conversions": conversions,
    "custom kernel": custom_kernel,
    "attention": lambda given: attention(*[given.normal(2, 19, 8) for _ in "qkv"]),
    "layer norm": lambda given: layer_norm(given.normal(7, 45)),
    "large product": lambda given: matmul(given.normal(150, 600), given.normal(600, 131)),
    "long sum": lambda given: over(given.normal(70_001, 3), Ops.ADD, 0, 1),
    "joined views": lambda given: UOp(
        Ops.CAT, [given.normal(3, n).flip([1]) for n in (1, 9, 4)], 1
    ),
}
SETTINGS = {"plain": (None, 0), "host": (None, 1), "128 bits": (128, 1), "512 bits": (512, 1)}


def passes(graph, bits, opt):
    seen = []
    on = target(bits, threads=4)
    lower(graph, on, Options(opt=opt), observe=lambda name, result, _: seen.append((name, result)))
    return seen


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", GRAPHS)
def test_every_pass_leaves_a_valid_graph_that_round_trips(name, setting):
    seen = passes(GRAPHS[name](Inputs()), *SETTINGS[setting])
    assert seen[-1][0] == "render"
    for step, result in seen:
        assert parse(to_uir(result)) is result, step
        assert pickle.loads(pickle.dumps(result)) is result, step
        verify(result, STAGES[step])


def filled(buffer):
    dtype = buffer.dtype
    kind = bool if dtype is dtypes.bool else f"{dtype.name[0]}{dtype.itemsize}"
    return np.random.default_rng(buffer.arg.slot).uniform(1, 3, buffer.shape).astype(kind)


@pytest.mark.parametrize(
    "build",
    [
        lambda given: matmul(given.normal(7, 3), given.normal(3, 19)).maximum(0),
        lambda given: conv2d(given.normal(1, 1, 4, 5), given.normal(2, 1, 2, 2), padding=1),
        lambda given: layer_norm(given.normal(3, 21)),
        lookups,
    ],
)
def test_every_pass_over_a_kernel_keeps_its_meaning(build):
    """The passes before `expand`, which changes the types of buffers, against `rangeify`."""
    compared = 0
    for step, result in passes(build(Inputs()), 256, 1):
        if step == "rangeify":
            buffers = {x.arg.slot: x for x in result.toposort() if x.op is Ops.BUFFER}
            expected = [
                filled(buffers[k]) if k in buffers else None for k in range(max(buffers) + 1)
            ]
            start = copy.deepcopy(expected)
            interpret(result, expected)
        elif STAGES[step] == "ranged" or step == "vectorize":
            interpret(result, found := copy.deepcopy(start))
            compared += 1
            for slot in buffers:
                np.testing.assert_allclose(found[slot], expected[slot], 1e-4, 1e-4, err_msg=step)
    assert compared
