"""Hand-written loop programs compile to what they mean, or are refused with a reason."""

import os

import numpy as np
import pytest
from lowering import Inputs, device, target
from random_inputs import data
from random_loops import LoopWriter
from toolchains import HOST

from uopc.ir import AxisType, Ops, UOp, UOpError, dtypes, range_, sink
from uopc.ir.interpreter import interpret
from uopc.lower import Options, lower

f32, i32 = dtypes.f32, dtypes.i32
LOOP, REDUCE, UPCAST = AxisType.LOOP, AxisType.REDUCE, AxisType.UPCAST
VECTOR, THREAD = AxisType.VECTOR, AxisType.THREAD
KINDS = [LOOP, REDUCE, UPCAST, VECTOR, THREAD]
y, x, z = (UOp.buffer(slot, f32, 64) for slot in range(3))


def check(*effects, scalars=(), styles=()):
    """The buffers end as the interpreter leaves them. Returns the tuned kernel."""
    graph = sink(*effects)
    buffers = {node.arg.slot: node.arg for node in graph.toposort() if node.op is Ops.BUFFER}
    arrays = [
        data(0, *buffers.get(slot, (slot, f32, 0)), dict(styles).get(slot, "small"))
        for slot in range(1 + max(buffers))
    ]
    inputs = [array.tobytes() for array in arrays]
    interpret(graph, arrays, scalars)
    for opt in (0, 1):
        program = lower(graph, target(threads=4), Options(opt=opt))
        for raw, wanted in zip(HOST.run(program, inputs, scalars).inputs, arrays, strict=True):
            np.testing.assert_array_equal(np.frombuffer(raw, wanted.dtype), wanted)
    return program.kernels[0]


def at(memory, *indices):
    return memory.index(*indices).load()


def add_to(address, value):
    return address.store(address.load() + value)


def loops_around(source, text):
    """How many loops hold the one line that has the text."""
    (line,) = [line for line in source.splitlines() if text in line]
    return (len(line) - len(line.lstrip())) // 2 - 1


@pytest.mark.parametrize("outer", [LOOP, UPCAST, THREAD])
@pytest.mark.parametrize("inner", KINDS)
def test_every_kind_of_loop_nests(outer, inner):
    i, j = range_(8, 0, outer), range_(8, 1, inner)
    value = at(x.reshape((8, 8)), j, i) * at(z, i) + (i * j).cast(f32)
    kernel = check(y.index(i * 8 + j).store(value).end(i, j))
    assert kernel.chunks == (1 if outer is not THREAD else 64 if inner is THREAD else 8)
    assert ("unroll" in kernel.src) == (UPCAST in (outer, inner))
    assert ("f32x8" in kernel.src) == (inner is VECTOR)


@pytest.mark.parametrize("seed", range(int(os.environ.get("UOPC_TEST_LOOPS", "12"))))
def test_random_programs(seed):
    writer = LoopWriter(seed)
    check(writer.program(), scalars=writer.scalars)


def test_invariant_loads_are_hoisted():
    i, j = range_(8, 0), range_(8, 1)
    w = UOp.buffer(3, f32, 1)
    source = check(y.index(i * 8 + j).store(at(x, j) * at(z, i) + at(w, 0)).end(i, j)).src
    assert [loops_around(source, f"in{slot}[") for slot in (1, 2, 3)] == [2, 1, 0]


@pytest.mark.parametrize("count", [-3, 0, 1, 37, 64])
def test_a_count_can_be_given_at_run_time(count):
    i = range_(UOp.param(0, i32), 0)
    check(y.index(i).store(at(x, i) + 1).end(i), scalars=[count])


@pytest.mark.parametrize("kind", [LOOP, UPCAST, THREAD])
@pytest.mark.parametrize("dtype", [dtypes.u8, i32, dtypes.u32, dtypes.i64])
def test_a_count_can_be_loaded(kind, dtype):
    i = range_(8, 0, THREAD)
    j = range_(at(UOp.buffer(2, dtype, 8), i), 1, kind)
    check(y.index(i * 8 + j.cast(i32)).store(at(x, j)).end(i, j), styles={2: 9})


def test_a_loop_that_makes_no_pass_reads_and_writes_nothing():
    i, far = range_(UOp.param(0, i32), 0), UOp.param(1, i32)
    check(y.index(i).store(at(x, far * 0 + i) + 1).end(i), scalars=[0, 2**30])
    program = lower(sink(y.index(i).store(at(x, far)).end(i)), target())
    arrays = np.zeros((2, 64), "f")
    device().run(program, *arrays, scalars=[0, 2**30])
    assert not arrays.any()
    never = range_(0, 0)
    check(y.after(never).index(0).store(9).end(never))


def test_counts_can_depend_on_outer_counters():
    i = range_(64, 0)
    j = range_(i, 1, REDUCE)
    check(y.index(i).store(UOp(Ops.REDUCE, (at(x, j), j), (Ops.ADD, 0))).end(i))


@pytest.mark.parametrize("op", [Ops.ADD, Ops.MAX, Ops.MUL])
@pytest.mark.parametrize("kind", KINDS)
def test_reductions_over_ranges(op, kind):
    i, k = range_(8, 0), range_(8, 1, kind)
    check(y.index(i).store(UOp(Ops.REDUCE, (at(x, i * 8 + k), k), (op, 0))).end(i))


def test_a_reduction_over_a_loop_and_lanes():
    k, lane = range_(8, 0, REDUCE), range_(8, 1, VECTOR)
    check(y.index(0).store(UOp(Ops.REDUCE, (at(x, k * 8 + lane), k, lane), (Ops.ADD, 0))))


def test_a_loop_inside_the_lanes_of_a_vector():
    lane, k = range_(8, 0, VECTOR), range_(8, 1, REDUCE)
    check(add_to(y.after(k).index(lane), at(x, k * 8 + lane)).end(lane, k))


def test_a_reduction_for_each_lane():
    lane, k = range_(8, 0, VECTOR), range_(8, 1, REDUCE)
    check(y.index(lane).store(UOp(Ops.REDUCE, (at(x, k * 8 + lane), k), (Ops.ADD, 0))).end(lane))


def test_a_count_that_differs_between_lanes_is_refused():
    lane = range_(8, 0, VECTOR)
    k = range_(lane, 1)
    with pytest.raises(UOpError, match="VECTOR"):
        lower(sink(add_to(y.after(k).index(lane), at(x, k)).end(lane, k)), target())


def test_a_staged_value_is_read_back_in_any_order():
    i, j = range_(64, 0), range_(64, 1)
    table = UOp(Ops.STAGE, (at(x, i) * 2, i))
    check(y.index(j).store(table.index(63 - j) + table.index(j // 2)).end(j))


@pytest.mark.parametrize("dtype", [f32, dtypes.i64])
def test_loads_come_before_the_stores_of_their_pass(dtype):
    a, b, i = UOp.buffer(0, dtype, 64), UOp.buffer(1, dtype, 64), range_(64, 0)
    check(sink(a.index(i).store(at(b, i) + 1), b.index(i).store(at(a, i) + 2)).end(i))


def test_a_pass_sees_what_earlier_passes_stored():
    i = range_(63, 0)
    check(y.index(i + 1).store(at(y, i) + at(x, i)).end(i))


def test_a_store_can_wait_for_another():
    i = range_(64, 0)
    first = y.index(i).store(at(x, i))
    check(add_to(y.after(first).index(i), 1).end(i))


@pytest.mark.parametrize("kinds", [(LOOP, LOOP), (THREAD, THREAD), (THREAD, LOOP), (LOOP, THREAD)])
def test_a_loop_can_wait_for_another(kinds):
    i, j = range_(64, 0, kinds[0]), range_(64, 1, kinds[1])
    first = y.index(i).store(at(x, i) + 1).end(i)
    check(z.index(j).store(at(y.after(first), 63 - j)).end(j))


def test_a_store_beside_a_threaded_loop_happens_once():
    i = range_(64, 0, THREAD)
    check(y.index(i).store(at(x, i)).end(i), add_to(z.index(0), 1))


def test_threads_may_read_a_table_made_before_them():
    i, j, table = range_(1024, 0), range_(64, 1, THREAD), UOp.alloc(0, f32, 1024)
    filled = table.index(i).store(at(x, i % 64) + i.cast(f32)).end(i)
    assert check(y.index(j).store(at(table.after(filled), j * 16)).end(j)).chunks == 64


def test_an_invariant_store_is_repeated_only_after_its_range():
    i = range_(5, 0)
    check(add_to(y.after(i).index(0), 1).end(i))


def test_one_pass_still_comes_after_what_it_waits_for():
    i, once = range_(64, 0), range_(1, 1)
    first = y.index(i).store(at(x, i)).end(i)
    check(add_to(y.after(first, once).index(once + 3), 1).end(once))


@pytest.mark.parametrize("kind", [LOOP, VECTOR])
@pytest.mark.parametrize("step", [-2, -1, 0, 1, 2, 3, 5])
def test_gates_keep_accesses_in_range(kind, step):
    i, lane = range_(8, 0), range_(8, 1, kind)
    position = i * 8 + lane
    source = position * step + 7
    value = x.index(source).load((source >= 0) & (source < 64))
    check(y.index(position + 5).store(value, position < 59).end(i, lane))


@pytest.mark.parametrize("kind", [LOOP, VECTOR])
def test_gathers_scatters_and_gates_from_data(kind):
    i, where = range_(16, 0, kind), UOp.buffer(2, i32, 16)
    gate = at(where, i) < 40
    check(
        y.index(i * 4 + at(where, i) % 4)
        .store(x.index(at(where, i)).load(gate), ~gate | (i < 9))
        .end(i),
        styles={2: 64},
    )


@pytest.mark.parametrize(
    "dtype", [dtypes.bool, dtypes.i8, dtypes.u16, dtypes.i64, dtypes.f16, dtypes.f64]
)
def test_vectors_of_any_dtype(dtype):
    out, given = UOp.buffer(0, dtype, 30), UOp.buffer(1, dtype, 30)
    i, lane = range_(2, 0), range_(16, 1, VECTOR)
    position = i * 16 + lane
    value = given.index(position).load(position < 30)
    check(out.index(position).store(value * value + value, position < 30).end(i, lane))


def test_adjacent_elements_can_be_loaded_as_a_vector():
    i = range_(8, 0)
    vector = UOp(Ops.LOAD, (x.index(i * 8),), 8)
    stored = UOp(Ops.STORE, (y.index(i * 8), vector * vector + 1))
    check(stored.end(i), z.index(i).store(vector.reduce(Ops.MAX, 1) + vector.index(3)).end(i))


def test_a_counter_wraps_around_in_its_own_dtype():
    i = range_(UOp.const(64, dtypes.u8), 0)
    check(y.index(i).store((i * 9).cast(f32) + at(x, i * 13 % 64) + (i * 5 < 70).cast(f32)).end(i))


def test_a_zero_divisor_gives_zero():
    out, given, i = UOp.buffer(0, i32, 64), UOp.buffer(1, i32, 64), range_(64, 0)
    check(out.index(i).store(100 // at(given, i) + i % at(given, i) + 9 // (i - 3)).end(i))


def test_a_pure_function_can_be_called():
    i, square = range_(64, 0), UOp.param(0, f32) * UOp.param(0, f32)
    check(y.index(i).store(square.call(at(x, i) + UOp.param(0, f32))).end(i), scalars=[2])


def test_a_program_among_values_works_on_copies():
    inputs, i = Inputs(), range_(64, 0)
    a, b = inputs.normal(8, 8), inputs.normal(64)
    swap = sink(
        sink(y.index(i).store(at(x, i) * UOp.param(2, f32)), x.index(i).store(at(y, i))).end(i)
    )
    first, second = (swap.call(a, b + 1, UOp.const(3.0), result=n) for n in (0, 1))
    inputs.check(first + a, second, a, swap.call(b, b, b.index(0), result=0), donated={0, 1})


def test_any_name_gives_valid_c():
    inputs, i = Inputs(), range_(64, 0)
    body = sink(y.index(i).store(at(y, i) + 1).end(i))
    inputs.check(body.call(inputs.normal(64), name="naïve kernel #2\n", result=0))


def refusals():
    i, lane = range_(64, 3), range_(8, 4, VECTOR)
    odd, inner, local = range_(6, 0, VECTOR), range_(4, 5, VECTOR), range_(8, 0, AxisType.LOCAL)
    return {
        "idx=3 is never closed": y.index(i).store(1),
        r"load from memory\.after": add_to(y.index(0), at(x, i)).end(i),
        "reaches index 64, out of range": y.index(i + 1).store(1).end(i),
        r"add \.load\(\)": y.index(i).store(x.index(i) + 1).end(i),
        "declared as both": y.index(0).store(at(UOp.buffer(0, f32, 3), 0)),
        "power of two": y.index(odd).store(1).end(odd),
        "inside another": y.index(lane * 4 + inner).store(1).end(lane, inner),
        "different elements": y.index(lane // 2).store(at(x, lane)).end(lane),
        "need a GPU": y.index(local).store(1).end(local),
        "not a PERMUTE": y.reshape((8, 8)).permute((1, 0)).index(i // 8, i % 8).store(1).end(i),
        "scalar PARAMs": y.index(UOp.variable("n", 0, 9)).store(1),
    }


@pytest.mark.parametrize("message", refusals())
def test_mistakes_are_named(message):
    with pytest.raises(UOpError, match=message):
        lower(sink(refusals()[message]), target())


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ([np.ones(64, "d")], TypeError, "input 1 must be f32, not f64"),
        ([np.ones(63, "f")], ValueError, "input 1 must have 64 elements, not 63"),
        ([np.ones(128, "f")[::2]], ValueError, "input 1 is not contiguous"),
        ([[1.0] * 64], TypeError, "input 1 must be an array"),
        ([], TypeError, "needs 2 arrays, got 1"),
    ],
)
def test_a_wrong_array_is_named_and_nothing_changes(given, error, message):
    i, result = range_(64, 0), np.zeros(64, "f")
    program = lower(sink(y.index(i).store(at(x, i)).end(i)), target())
    with pytest.raises(error, match=message):
        device().run(program, result, *given)
    assert not result.any()
