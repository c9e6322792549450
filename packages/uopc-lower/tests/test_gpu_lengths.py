"""One GPU program serves every value of its run-time lengths, in the simulator."""

import math

import numpy as np
import pytest
from differential import Case, check
from lowering import attention, matmul, over, softmax, swapped
from test_lengths import CASES, B, T, built, floats
from toolchains import GPU, TOOLCHAINS, gpu

from uopc.ir import AxisType, Dim, Ops, UOp, dtypes, range_, sink
from uopc.ir.abi import Region, Target
from uopc.lower import lower

SIMULATOR = TOOLCHAINS["cuda-sim"]
SIZES = [(0, 5), (3, 0), (1, 1), (5, 19)]
f32, bf16, i32 = dtypes.f32, dtypes.bf16, dtypes.i32


def buffer(slot, *shape, dtype=f32):
    return UOp.buffer(slot, dtype, math.prod(shape)).reshape(shape)


def checked(graph, sizes=SIZES, **target):
    """The kernels, once their results have been found right at each of the sizes that is valid."""
    graph = graph if graph.op is Ops.SINK else sink(graph)
    case = Case(graph, target=GPU | {"threads": 2} | target)
    program = case.program()
    runs = [lengths for b, t in sizes if program.allows(lengths := {"b": b, "t": t})]
    assert check(Case(graph, target=case.target, runs=tuple(runs)), SIMULATOR.run) > 0
    return program.kernels


@pytest.mark.parametrize("name", CASES)
def test_one_program_agrees_with_the_interpreter_at_every_length(name):
    checked(built(name))


@pytest.mark.parametrize("name", ["map", "mean of rows", "softmax", "product of lengths"])
def test_lengths_that_are_0_or_1(name):
    graph = built(name).resized({"b": Dim("b", 1), "t": Dim("t", 1)})
    checked(graph, [(0, 1), (1, 0), (1, 1)])


def test_the_grid_follows_the_lengths_and_their_addresses_come_last():
    (kernel,) = checked(built("map"), [(3, 300)])
    assert [kernel.chunks.at({"b": b, "t": 100}) for b in (0, 1, 3, 512)] == [0, 1, 2, 200]
    assert [x.region is Region.SCALAR for x in kernel.arguments] == [False] * 3 + [True] * 2


def test_the_grid_follows_a_length_that_is_a_quotient():
    (kernel,) = checked(buffer(0, 128, (T + 2) // 3) + 1, [(0, 0), (0, 50)])
    assert kernel.chunks == (T + 23) // 24


def test_a_map_moves_16_bytes_at_a_time_only_if_every_length_allows_it():
    x, y = floats((B, T, 8), (T, 8))
    (even,), (odd,) = checked(x + y.expand(x.shape)), checked(built("map"), [(3, 301)])
    assert even.src.count("load_f32x4(&in") == 2 and "store_f32x4(&out" in even.src
    assert "f32x4" not in odd.src


def test_indices_are_as_wide_as_the_capacity_needs():
    vast = {name: Dim(name, 1 << 24, hint=64) for name in "bt"}
    (narrow,), (wide,) = checked(built("transpose")), checked(built("transpose").resized(vast))
    assert ("i64 v" in narrow.src, "i64 v" in wide.src) == (False, True)
    assert wide.chunks.capacity > 1 << 31


def test_lengths_count_among_the_arguments_that_a_kernel_can_take():
    a, b, c, d, e, f = floats(*[(B, T)] * 6)
    result = softmax(softmax(a + b + c) + d + e + f)
    assert [len(x.arguments) for x in lower(result, Target(**GPU)).kernels] == [9]
    assert max(len(x.arguments) for x in checked(result, max_arguments=8)) <= 8


def test_a_row_must_fit_in_shared_memory_at_its_capacity():
    (kernel,) = checked(softmax(buffer(0, B, T)), [(9, 1024)])
    assert kernel.shared_bytes >= 4 * T.capacity
    assert len(checked(softmax(buffer(0, B, T)), shared_bytes=4 * T.capacity)) > 1


@pytest.mark.parametrize("dtype", [f32, bf16], ids=str)
def test_products_keep_their_tiles_and_tensor_cores(dtype):
    a, b = buffer(0, B, T, dtype=dtype).cast(f32), buffer(1, T, B + 1, dtype=dtype).cast(f32)
    (kernel,) = checked(matmul(a, b), [*SIZES, (70, 37)])
    assert kernel.shared_bytes and ("mma_bf16(" in kernel.src) == (dtype is bf16)


def test_a_product_that_may_be_long_is_summed_in_as_many_parts_as_it_has():
    x, y = floats((B * T, 8), (B * T, 8))
    (kernel,) = checked(matmul(swapped(x), y), [*SIZES, (1, 1024), (5, 205)], threads=1)
    assert kernel.shared_bytes


def test_causal_attention_is_one_kernel():
    assert len(checked(attention(*floats(*[(B, T, 4)] * 3)), [(0, 5), (2, 33), (1, 161)])) == 1


@pytest.mark.parametrize(("dtype", "atomic"), [(f32, True), (dtypes.u8, False)], ids=str)
def test_scatter_add_with_repeated_indices(dtype, atomic):
    base, values = buffer(0, 5, B, dtype=dtype), buffer(1, T, B, dtype=dtype)
    kernels = checked(UOp(Ops.SCATTER, (base, values, buffer(2, T, dtype=i32) % 5), Ops.ADD))
    assert any("atomic_add" in kernel.src for kernel in kernels) == atomic


def test_no_copies_of_an_index_read_nothing_from_an_empty_array():
    rows = buffer(0, T, 8).index(UOp.const(0, i32).expand((B,)))
    checked(over(rows, Ops.ADD, 0), [(0, 0), (3, 2)])


def test_a_global_range_by_hand_may_count_to_a_length():
    block, t = range_(UOp.const(B, i32), 0, AxisType.GLOBAL), range_(4, 1, AxisType.LOCAL)
    graph = sink(buffer(0, B, 4).index(block, t).store((block * 4 + t).cast(f32)).end(block, t))
    program = lower(graph, Target(**GPU))
    assert program.kernels[-1].chunks == B
    for b in (0, 1, 7):
        gpu("cuda-sim").run(program.at({"b": b}), y := np.zeros(4 * b, "f"), scalars=[b])
        assert y.tolist() == list(range(4 * b))


@pytest.mark.skipif(bool(TOOLCHAINS["nvrtc"].missing), reason="needs NVRTC")
def test_nvrtc_builds_kernels_with_lengths():
    a, b = (buffer(slot, B * T, 64, dtype=bf16).cast(f32) for slot in (0, 1))
    graphs = [built("transpose"), attention(*floats(*[(B, T, 64)] * 3)), matmul(swapped(a), b)]
    kernels = [x for graph in graphs for x in lower(graph, Target(**GPU)).kernels]
    results = [gpu("nvrtc").build(kernel) for kernel in kernels]
    assert all("0 bytes stack frame, 0 bytes spill stores" in x.log for x in results)
    assert "mma.sync" in results[-1].ptx
