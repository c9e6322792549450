"""Each mechanism of the scheduler appears where it should, and changes no result."""

import numpy as np
import pytest
from lowering import Inputs, attention, conv2d, matmul, over, softmax, swapped, target

from uopc.ir import Ops, gradient, sink
from uopc.lower import Options, lower
from uopc.lower.graph import recompute

# Tiny caches make small operands worth blocking, packing and prefetching.
SMALL_CACHES = {"l1_bytes": 4096, "l2_bytes": 16384, "threads": 3}
WIDTHS = pytest.mark.parametrize("bits", [None, 128, 256, 512])


def after(name, graph, on):
    """The nodes that a pass leaves of each kernel."""
    found = []
    lower(graph, on, observe=lambda done, result, _: done == name and found.append(result))
    return [result.toposort() for result in found]


def gathers(graph, on):
    """Whether the first kernel loads or stores any vector one lane at a time."""
    nodes = after("vectorize", graph, on)[0]
    return any(x.op is Ops.INDEX and x.addrspace and x.src[1].shape for x in nodes)


@WIDTHS
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1"])
def test_a_transposition_moves_whole_vectors(bits, dtype):
    inputs = Inputs()
    x = swapped(inputs.array(inputs.random.integers(100, size=(2, 45, 71)).astype(dtype)))
    assert not gathers(x, target(bits)) or (bits, dtype) == (128, "f8")
    inputs.check(x, on=target(bits))


@WIDTHS
@pytest.mark.parametrize("form", ["nn", "nt", "tn", "tt"])
def test_products_of_prime_sizes_in_every_layout(bits, form):
    inputs = Inputs()
    a = inputs.normal(67, 523) if form[0] == "n" else swapped(inputs.normal(523, 67))
    b = inputs.normal(523, 83) if form[1] == "n" else swapped(inputs.normal(83, 523))
    inputs.check(matmul(a, b), on=target(bits, **SMALL_CACHES))


@WIDTHS
def test_a_convolution_with_channels_in_its_lanes_stores_whole_rows(bits):
    inputs = Inputs()
    result = conv2d(inputs.normal(2, 24, 11, 27), inputs.normal(32, 24, 3, 3), 1, stride=2)
    inputs.check(result + inputs.normal(*result.shape), on=target(bits, **SMALL_CACHES))


def test_only_large_buffers_are_prefetched():
    inputs = Inputs()
    graph = softmax(inputs.normal(61, 200))
    for l2_bytes, expected in ((32 << 10, True), (1 << 20, False)):
        machine = target(l1_bytes=4096, l2_bytes=l2_bytes)
        [nodes] = after("prefetch", graph, machine)
        assert any(node.op is Ops.PREFETCH for node in nodes) is expected
        inputs.check(graph, on=machine)


def test_every_product_in_causal_attention_and_its_gradient_stops_early(monkeypatch):
    monkeypatch.setattr(recompute, "_MIN_BYTES", 0)
    inputs = Inputs()
    operands = [inputs.normal(512, 16) for _ in "qkv"]
    result = attention(*operands)
    kernels = after("schedule", sink(*gradient(result * result, operands)), target(256, threads=1))
    sums = [x for nodes in kernels for x in nodes if x.op is Ops.REDUCE and x.src[0].op is Ops.MUL]
    assert len(sums) >= 10
    for total in sums:
        ranges = [x for x in total.toposort() if x.op is Ops.RANGE]
        assert any(x.src[0].op is not Ops.CONST for x in ranges)


LARGE = {
    "product": lambda new: matmul(new(1024, 1024), new(1024, 1024)),
    "deep product": lambda new: matmul(new(64, 65536), new(65536, 64)),
    "convolution": lambda new: conv2d(new(8, 64, 56, 56), new(64, 64, 3, 3), 1),
    "attention": lambda new: attention(*[new(8, 1024, 64) for _ in "qkv"]),
    "softmax": lambda new: softmax(new(4096, 1024)),
    "sum of all": lambda new: over(new(4096, 1024), Ops.ADD, 0, 1),
    "sum down columns": lambda new: over(new(65536, 100), Ops.ADD, 0),
}


@pytest.mark.parametrize("name", LARGE)
def test_large_work_is_shared_among_64_cores(name):
    inputs = Inputs()
    graph = LARGE[name](lambda *shape: inputs.array(np.empty(shape, "f")))
    heaviest = max(lower(graph, target(512, threads=64)).kernels, key=lambda kernel: kernel.flops)
    assert heaviest.chunks >= 56


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("op", [Ops.ADD, Ops.MAX])
def test_a_reduction_down_few_columns_fills_its_vectors(op, threads):
    inputs = Inputs()
    result, machine = over(inputs.normal(100_003, 3), op, 0), target(256, threads=threads)
    assert not gathers(result, machine)
    assert "f32x8" in lower(result, machine).kernels[0].src
    inputs.check(result, on=machine)


def test_unoptimized_code_is_plain_scalar_loops():
    inputs = Inputs()
    graph = matmul(inputs.normal(20, 30), inputs.normal(30, 40))
    [kernel] = lower(graph, target(threads=4), Options(opt=0)).kernels
    assert (kernel.chunks, kernel.src.count("for (")) == (1, 3)
    assert "f32x" not in kernel.src


def test_a_long_sum_is_blocked():
    inputs = Inputs()
    total = inputs.array(np.full(1 << 22, 0.1, "f")).reduce(Ops.ADD, 1)
    for opt in (0, 1):
        [found] = inputs.run(total, options=Options(opt=opt))
        assert found == pytest.approx(np.float64(np.float32(0.1)) * (1 << 22), rel=2e-5)


def test_a_scheduled_program_keeps_its_register_tile_when_it_is_lowered_again():
    inputs, machine = Inputs(), target(256, threads=1)
    graph = matmul(inputs.normal(24, 40), inputs.normal(40, 32))
    [nodes] = after("schedule", graph, machine)

    def stages(nodes):
        return [node.shape for node in nodes if node.op is Ops.STAGE]

    assert stages(after("normalize", sink(nodes[-1]), machine)[0]) == stages(nodes)
