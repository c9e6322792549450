"""What each pass of lowering leaves is valid IR, and can be written as text and read back."""

import copy
import os
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lowering import Inputs, attention, conv2d, layer_norm, matmul, over, softmax, target

from uopc.ir import AxisType, Ops, UOp, dtypes, gradient, parse, range_, sink, to_uir, verify
from uopc.ir.interpreter import interpret
from uopc.lower import Options, lower

STAGES = {
    **dict.fromkeys(("inline", "prepare", "crop", "recompute", "layouts", "spread"), "shaped"),
    "dots": "shaped",
    "kernelize": "kernels",
    **dict.fromkeys(("rangeify", "schedule", "normalize", "accumulate", "partition"), "ranged"),
    **dict.fromkeys(("transpose", "prefetch"), "ranged"),
    **dict.fromkeys(("vectorize", "expand", "render"), "loops"),
}


def with_gradients(result, *parameters):
    return sink(result, *gradient(result * result, parameters))


def network(inputs):
    x, w, v = inputs.normal(13, 20), inputs.normal(20, 37), inputs.normal(37, 5)
    return with_gradients(softmax(matmul(matmul(x, w).maximum(0), v)), w, v)


def convolution(inputs):
    x, w = inputs.normal(2, 3, 7, 9), inputs.normal(5, 3, 3, 3)
    return with_gradients(conv2d(x, w, padding=1, stride=2), x, w)


def lookups(inputs):
    table, rows = inputs.normal(5, 19), inputs.array(np.int32([4, 0, 4]))
    return with_gradients(table.index(rows // inputs.array(np.int32([1, 2, 1]))), table)


def conversions(inputs):
    x, n = inputs.normal(21), inputs.array(np.arange(-10, 11, dtype=np.int8))
    halves = x.cast(dtypes.f16).apply(Ops.SIN).cast(dtypes.bf16) * UOp.param(0, dtypes.bf16).expand(
        (21,)
    )
    return sink(halves, x.cast(dtypes.u8), n % 3 << n, x < 0, x.cast(dtypes.f64).apply(Ops.ERF))


def custom_kernel(inputs):
    x, total = UOp.buffer(0, dtypes.f32, 6), UOp.buffer(1, dtypes.f32, 1)
    k = range_(6, 0, AxisType.REDUCE)
    place = total.after(k).index(0)
    body = sink(place.store(place.load() + x.index(k).load()).end(k))
    return body.call(inputs.normal(2, 3) * 2, inputs.normal(1), name="total", result=1) + 1


GRAPHS = {
    "network": network,
    "convolution": convolution,
    "lookups": lookups,
    "conversions": conversions,
    "custom kernel": custom_kernel,
    "attention": lambda inputs: attention(*[inputs.normal(2, 19, 8) for _ in "qkv"]),
    "layer norm": lambda inputs: layer_norm(inputs.normal(7, 45)),
    "large product": lambda inputs: matmul(inputs.normal(150, 600), inputs.normal(600, 131)),
    "long sum": lambda inputs: over(inputs.normal(70_001, 3), Ops.ADD, 0, 1),
    "joined views": lambda inputs: UOp(
        Ops.CAT, [inputs.normal(3, n).flip([1]) for n in (1, 9, 4)], 1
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
    check_passes(GRAPHS[name](Inputs()), setting)


STEPS = [
    lambda x, n, inputs: matmul(x, inputs.normal(x.shape[1], n)),
    lambda x, n, inputs: softmax(x),
    lambda x, n, inputs: layer_norm(x),
    lambda x, n, inputs: x.permute((1, 0)),
    lambda x, n, inputs: x.reshape(x.shape[::-1]),
    lambda x, n, inputs: x.flip([n % 2]).pad([(n % 3, 0), (0, n % 5)]),
    lambda x, n, inputs: x.window(1, min(3, x.shape[1]), 1 + n % 2).reduce(Ops.MAX, 1),
    lambda x, n, inputs: over(x, Ops.ADD, n % 2, keep=True),
    lambda x, n, inputs: x.index(inputs.array(np.zeros(n, np.int32))),
    lambda x, n, inputs: UOp(Ops.CAT, (x, x.apply(Ops.TANH), x), n % 2),
    lambda x, n, inputs: x.cast(dtypes.f16).cast(dtypes.f32) * inputs.normal(*x.shape),
]
SIZES = st.integers(1, 70)
CASES = int(os.environ.get("UOPC_TEST_CASES", "1500"))


@settings(derandomize=True, deadline=None, max_examples=CASES // 50)
@given(
    st.tuples(SIZES, SIZES),
    st.lists(st.tuples(st.sampled_from(STEPS), SIZES), min_size=1, max_size=4),
    st.sampled_from(list(SETTINGS)),
)
def test_so_does_every_pass_over_a_random_program_and_its_gradient(shape, steps, setting):
    inputs = Inputs()
    x = first = inputs.normal(*shape)
    for step, n in steps:
        x = step(x, n, inputs)
    check_passes(with_gradients(x, first), setting)


def check_passes(graph, setting):
    seen = passes(graph, *SETTINGS[setting])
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
        lambda inputs: matmul(inputs.normal(7, 3), inputs.normal(3, 19)).maximum(0),
        lambda inputs: conv2d(inputs.normal(1, 1, 4, 5), inputs.normal(2, 1, 2, 2), padding=1),
        lambda inputs: layer_norm(inputs.normal(3, 21)),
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
