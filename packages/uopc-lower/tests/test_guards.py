"""A loop program stays inside its memory: an index that is not proven in range is checked."""

import os

import numpy as np
import pytest
from lowering import Inputs, device, target
from random_inputs import data
from random_loops import SIZE, LoopWriter
from toolchains import TOOLCHAINS

from uopc.ir import AxisType, Ops, UOp, UOpError, dtypes, range_, sink
from uopc.ir.abi import Target
from uopc.ir.interpreter import interpret
from uopc.lower import lower

f32, i64 = dtypes.f32, dtypes.i64
y, x = UOp.buffer(0, f32, 16), UOp.buffer(1, f32, 16)
n = UOp.param(0, i64)
MACHINES = ["host", "cuda-sim"]


def lowered(graph, machine):
    return lower(graph, Target(**TOOLCHAINS[machine].target) if machine != "host" else target())


def agrees(graph, machine, scalars, arrays=None):
    """Whether it fails. It does exactly if the interpreter does, and otherwise gives the same."""
    arrays = arrays or [np.zeros(16, "f"), np.arange(16, dtype="f")]
    outcome = TOOLCHAINS[machine].run(
        lowered(graph, machine), [array.tobytes() for array in arrays], scalars
    )
    try:
        interpret(graph, arrays, scalars)
    except IndexError:
        assert isinstance(outcome.error, IndexError)
        return True
    assert outcome.error is None
    for raw, wanted in zip(outcome.inputs, arrays):
        np.testing.assert_array_equal(np.frombuffer(raw, wanted.dtype), wanted)
    return False


def programs():
    """Each with the highest n that keeps it in range."""
    i, lane = range_(UOp.const(4, i64), 0), range_(UOp.const(4, i64), 1, AxisType.VECTOR)
    thread, until = range_(UOp.const(4, i64), 0, AxisType.THREAD), range_(n, 0)
    scratch = UOp.alloc(0, f32, 4)
    filled = scratch.after(scratch.index(i).store(x.index(i).load()).end(i))
    return {
        "load": (y.index(0).store(x.index(n).load()), 15),
        "store": (y.index(n).store(1), 15),
        "count": (y.index(until).store(1).end(until), 16),
        "lanes": (y.index(lane).store(x.index(lane + n).load()).end(lane), 12),
        "strided lanes": (y.index(lane * 2 + n).store(1).end(lane), 9),
        "threads": (y.index(thread + n).store(1).end(thread), 12),
        "axis": (y.reshape((4, 4)).index(0, n).store(1), 3),
        "scratch": (y.index(0).store(filled.index(n).load()), 3),
        "stage": (y.index(0).store(UOp(Ops.STAGE, (x.index(i).load(), i)).index(n)), 3),
        "half a gate": (y.index(n).store(1, n > -1), 15),
        "gate of another size": (y.index(n).store(1, (n > -1) & (n < 17)), 15),
        "gate that wraps around": (y.index(n).store(1, (n > -1) & (n.cast(dtypes.u8) < 17)), 15),
    }


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("name", programs())
def test_the_first_index_beyond_the_end_fails(name, machine):
    program, last = programs()[name]
    assert not agrees(sink(program), machine, [last])
    assert agrees(sink(program), machine, [last + 1])
    for far in (-1, -(2**63), *([] if name == "count" else [2**32, 2**62, 2**63 - 1])):
        agrees(sink(program), machine, [far])


@pytest.mark.parametrize("machine", MACHINES)
def test_an_index_in_a_loop_that_makes_no_pass_does_not_fail(machine):
    outer, inner = range_(UOp.param(1, i64), 0), range_(4, 1)
    store = y.index(n).store(x.index(inner).load() + x.index(n).load())
    beside = UOp.alloc(0, f32, 1).after(outer, inner).index(0).store(0)
    for body in (y.after(outer).index(n).store(1), sink(store, beside).end(inner)):
        program = lowered(sink(body.end(outer)), machine)
        raw = [bytes(64)] * len(program.inputs)
        errors = [TOOLCHAINS[machine].run(program, raw, [16, count]).error for count in (0, 1)]
        assert list(map(type, errors)) == [type(None), IndexError]


def test_adjacent_elements_must_all_be_in_range():
    graph = sink(y.index(0).store(UOp(Ops.LOAD, (x.index(n),), 8)))
    assert [agrees(graph, "host", [at]) for at in (-1, 0, 8, 9)] == [True, False, False, True]


def test_what_bounds_gates_and_counts_prove_is_not_checked():
    i, lane = range_(3, 0), range_(8, 1, AxisType.VECTOR)
    at, below = i * 8 + lane - 2, range_(n.minimum(16), 0)
    for program in (
        y.index(n % 16).store(1),
        y.index(n).store(1, (n >= 0) & (n < 16)),
        y.index(at).store(1, (at >= 0) & (at < 16)).end(i, lane),
        y.index(below).store(1).end(below),
    ):
        (kernel,) = lower(sink(program), target()).kernels
        assert kernel.check is None


def test_a_failed_run_changes_no_array_and_the_next_run_works():
    program = lower(sink(y.index(0).store(1), y.index(n).store(2)), target())
    array = np.zeros(16, "f")
    with pytest.raises(IndexError, match="out of range in k_program"):
        device().run(program, array, scalars=[16])
    assert not array.any()
    device().run(program, array, scalars=[15])
    assert array.sum() == 3


def test_an_update_in_place_waits_for_the_check_of_a_kernel():
    inputs = Inputs()
    weight, at = inputs.normal(16), inputs.array(np.int64([16]))
    body = sink(y.index(UOp.buffer(1, i64, 1).index(0).load()).store(1))
    graph = sink(weight + 1, body.call(weight.const_like(0), at, result=0))
    raw = [array.tobytes() for array in inputs.arrays]
    outcome = TOOLCHAINS["host"].run(lower(graph, target(), donated=[0]), raw, [])
    assert isinstance(outcome.error, IndexError) and outcome.inputs == raw


class CarelessWriter(LoopWriter):
    """Leaves out some gates, or half of them."""

    def place(self, memory, index):
        address, gate = super().place(memory, index)
        careless = [index >= 0, index < SIZE, index <= SIZE, UOp.const(True)]
        return address, self.choice(careless) if self.random() < 0.2 else gate


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("seed", range(int(os.environ.get("UOPC_TEST_LOOPS", "8"))))
def test_random_programs_fail_only_where_the_interpreter_does(seed, machine):
    writer = CarelessWriter(seed)
    graph = sink(writer.program())
    buffers = [*writer.memories[:2], writer.table]
    arrays = [data(0, *buffer.arg, "small") for buffer in buffers]
    try:
        program = lowered(graph, machine)
    except UOpError as error:
        assert "out of range" in str(error)
        return
    raw = [array.tobytes() for array in arrays[: len(program.inputs)]]
    outcome = TOOLCHAINS[machine].run(program, raw, writer.scalars)
    try:
        interpret(graph, arrays, writer.scalars)
    except IndexError:
        assert isinstance(outcome.error, IndexError)
    else:
        assert outcome.error is None
        for after, wanted, layout in zip(outcome.inputs, arrays, program.inputs):
            if layout:
                np.testing.assert_array_equal(np.frombuffer(after, wanted.dtype), wanted)
