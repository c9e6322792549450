"""The operations that passes make, when they come back in a graph that a user gives."""

import numpy as np
import pytest
from lowering import Inputs, device, matmul, target

from uopc.ir import (
    Ops,
    UOp,
    UOpError,
    dtypes,
    parse,
    range_,
    run,
    simplify,
    sink,
    to_python,
    to_uir,
)
from uopc.ir.interpreter import interpret
from uopc.lower import lower


def test_distinct_keeps_equal_work_apart_and_changes_no_value():
    inputs = Inputs()
    a, b = inputs.normal(9, 5), inputs.normal(5, 7)
    copies = [matmul(UOp(Ops.DISTINCT, (a,), number), b) for number in (1, 2)]
    total = copies[0] + copies[1]
    assert sum(node.op is Ops.REDUCE for node in simplify(total).toposort()) == 2
    inputs.check(total)
    inputs.check(UOp(Ops.DISTINCT, (a * 2,), 1).shrink([(0, 1), (1, 2)]))
    assert to_python(run(UOp(Ops.DISTINCT, (UOp.arange(3),), 1))) == [0, 1, 2]


def test_a_guard_that_was_printed_still_fails_the_run():
    out, table, picks = (UOp.buffer(slot, dtypes.i32, 4) for slot in range(3))
    i, stages = range_(4, 0), {}
    program = sink(out.index(i).store(table.index(picks.index(i).load()).load()).end(i))
    lower(program, target(), observe=lambda name, result, _: stages.update({name: result}))
    guarded = parse(to_uir(stages["normalize"]))
    assert any(node.op is Ops.GUARD for node in guarded.toposort())
    arrays = [np.zeros(4, "i"), np.int32([5, 6, 7, 8]), np.int32([3, 0, 1, 1])]
    interpret(guarded, arrays)
    assert arrays[0].tolist() == [8, 5, 6, 6]
    arrays[2][1] = 4
    with pytest.raises(IndexError):
        interpret(guarded, arrays)
    with pytest.raises(IndexError):
        device().run(lower(guarded, target()), *arrays)


def test_an_instruction_of_one_gpu_thread_is_refused():
    value = UOp(Ops.SHUFFLE, (UOp.const(1.0), UOp.const(1)))
    program = sink(UOp.buffer(0, dtypes.f32, 1).index(0).store(value))
    with pytest.raises(UOpError, match="SHUFFLE is made by the pass launch"):
        lower(program, target())
    with pytest.raises(UOpError, match="SHUFFLE belongs to one thread"):
        interpret(program, [np.zeros(1, "f")])
    with pytest.raises(UOpError, match="SHUFFLE belongs in a loop program"):
        lower(value, target())
