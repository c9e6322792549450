"""Any legal schedule gives what the interpreter allows. `UOPC_EXAMPLES=500` tries more of them."""

import dataclasses
import math
import os

import pytest
from differential import Case, check, random_case
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from lowering import conv2d, matmul, over, softmax, swapped
from toolchains import GPU, TOOLCHAINS

from uopc.ir import Dim, Ops, UOp, dtypes, sink
from uopc.lower import Opts

EXAMPLES = int(os.environ.get("UOPC_EXAMPLES", "0"))
DEVICES = pytest.mark.parametrize("device", ["host", "cuda-sim"])


def tried(by_default):
    return settings(
        max_examples=EXAMPLES or by_default,
        derandomize=not EXAMPLES,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink] if EXAMPLES else [Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def schedules(draw, rank):
    def named(axis):
        return draw(st.sampled_from([axis, axis - rank]))

    def sizes(choices, most):
        found = {}
        for axis in draw(st.permutations(range(rank))):
            found[named(axis)] = draw(st.sampled_from([n for n in (*choices, 1) if n <= most]))
            most //= list(found.values())[-1]
        return {axis: n for axis, n in found.items() if n > 1}

    threaded = draw(st.permutations(range(rank)))[: draw(st.sampled_from([1, 0, 2]))]
    return Opts(
        upcast=sizes((4, 1, 2, 3, 6, 8, 12, 16, 32), 192),
        thread=tuple(map(named, threaded)),
        unroll=draw(st.sampled_from([2, 1, 1, 3, 4])),
        tile=sizes((10, 1, 1, 2, 16, 33, 10**12), 10**100),
        local=sizes((2, 1, 1, 3, 8), 48),
        pack=draw(st.sampled_from([(0, 1), (), (0,), (1,)])),
        depth=draw(st.sampled_from([5, None, None, 1, 16, 512])),
        vector=draw(st.sampled_from([-1, -1, None, *range(rank)])),
    )


def drawing(data):
    """A schedule function that draws an answer for each kernel, and then keeps to it."""
    answers = {}

    def schedule(kernel):
        if kernel not in answers:
            is_default = data.draw(st.integers(0, 7)) == 7
            answers[kernel] = None if is_default else data.draw(schedules(len(kernel.shape)))
        return answers[kernel]

    return schedule


def two_results(new, m, n, k):
    product = matmul(new(m, k), new(k, n))
    return product, product.maximum(0) + new(m, n)


def of_halves(new, m, n, k):
    a, b = new(m, k, dtype=dtypes.f16), new(k, n, dtype=dtypes.i8)
    return [matmul(a.cast(dtypes.f32), b.cast(dtypes.f32))]


GRAPHS = {
    "product": lambda new, m, n, k: [matmul(new(m, k), new(k, n))],
    "transposes": lambda new, m, n, k: [swapped(matmul(swapped(new(k, m)), swapped(new(n, k))))],
    "batch": lambda new, m, n, k: [matmul(new(3, m, k), new(3, k, n))],
    "regrouped": lambda new, m, n, k: [matmul(new(m, k), new(k, n)).reshape((n, 1, m))],
    "two results": two_results,
    "halves": of_halves,
    "deep": lambda new, m, n, k: [matmul(new(3, 31 * k + 600), new(31 * k + 600, n))],
    "convolution": lambda new, m, n, k: [conv2d(new(2, 3, m + 1, n + 1), new(5, 3, 3, 3), 1)],
    "softmax": lambda new, m, n, k: [softmax(new(m, n))],
    "columns": lambda new, m, n, k: [over(new(k, m, n, dtype=dtypes.i32), Ops.ADD, 0, keep=True)],
    "map": lambda new, m, n, k: [(swapped(new(n, m)) * new(n).expand((m, n))).cast(dtypes.f64)],
}
SIZES = st.sampled_from([19, 1, 2, 3, 7, 8, 16, 24, 37])


@DEVICES
@tried(by_default=14)
@given(data=st.data())
def test_products_and_their_relatives_at_any_size(device, data):
    inputs = []

    def new(*shape, dtype=dtypes.f32):
        inputs.append(UOp.buffer(len(inputs), dtype, math.prod(shape)).reshape(shape))
        return inputs[-1]

    name, sizes = data.draw(st.sampled_from(list(GRAPHS))), [data.draw(SIZES) for _ in "mnk"]
    free = data.draw(st.sampled_from(["", "", "m", "n", "k", "mnk"]))
    runs = tuple({x: data.draw(SIZES) for x in free} for _ in range(2 * bool(free)))
    sizes = [Dim(x, 64, hint=n, low=1) if x in free else n for x, n in zip("mnk", sizes)]
    graph = sink(*GRAPHS[name](new, *sizes))
    target = {"threads": data.draw(st.sampled_from([3, 1]))}
    target |= GPU if device == "cuda-sim" else {"bits": data.draw(st.sampled_from([256, 128, 512]))}
    case = Case(graph, target=target, options={"schedule": drawing(data)}, runs=runs)
    case = dataclasses.replace(case, low_thresholds=data.draw(st.booleans()))
    assert check(case, TOOLCHAINS[device].run) > 0


@DEVICES
@tried(by_default=3)
@given(seed=st.integers(0, 1 << 30), lengths=st.booleans(), data=st.data())
def test_random_graphs(device, seed, lengths, data):
    case = random_case(seed, TOOLCHAINS[device], lengths=lengths)
    options = case.options | {"schedule": drawing(data)}
    check(dataclasses.replace(case, options=options), TOOLCHAINS[device].run)
