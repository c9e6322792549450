"""The stages of lowering, called one at a time on graphs that are built, edited or read as text."""

import re
from dataclasses import replace

import numpy as np
import pytest
from differential import random_case
from lowering import Inputs, device, matmul, softmax, target
from toolchains import TOOLCHAINS

from uopc.ir import AxisType, Ops, UOp, UOpError, dtypes, parse, range_, sink
from uopc.ir.abi import Argument, Region, Target
from uopc.ir.analysis import lengths_of
from uopc.lower import Options, Opts, kernelize, linearize, lower, rangeify, render, schedule

f32 = dtypes.f32
CPU = Target(isa="avx2", vector_bytes=32, fma=True, threads=4)
GPU = Target(isa="sm_90", fma=True, threads=132, shared_bytes=227 << 10)
STAGES = (rangeify, schedule, linearize, render)


def through(kernel, stages, on=CPU, options=Options()):
    for stage in stages:
        kernel = stage(kernel, on, options)
    return kernel


def body(kernel):
    """A kernel's source without its name."""
    return re.sub(r"\b\w+_[0-9a-f]{12}\b", "", kernel.src.split("\n", 1)[1])


@pytest.mark.parametrize("seed", range(7))
@pytest.mark.parametrize("toolchain", ["host", "cuda-sim"])
def test_the_stages_compose_to_what_lower_gives_also_by_way_of_text(toolchain, seed):
    case = random_case(seed, TOOLCHAINS[toolchain], lengths=seed % 3 == 0)
    on, options = case.machine, Options(**case.options)
    wanted = lower(case.graph, on, options, donated=case.donated).kernels
    kernels = kernelize(case.graph, on, options, donated=case.donated)
    for kernel, expected in zip(kernels, wanted, strict=True):
        steps = [kernel]
        for stage in STAGES:
            steps.append(stage(steps[-1], on, options))
        made = steps[-1]
        assert (made.src, made.declarations) == (expected.src, expected.declarations)
        assert made.block_threads == expected.block_threads
        assert lengths_of(kernel.graph) or made.chunks == expected.chunks
        texts = [parse(str(step)) for step in steps[:-1]]
        if not made.name.startswith("k_"):  # It is not hand-written.
            assert rangeify(texts[0], on, options).graph is steps[1].graph
            assert schedule(texts[1], on, options).graph is steps[2].graph
        if on.kind == "cpu" or not lengths_of(texts[3]):
            assert body(render(texts[3], on, options)) == body(expected)


def test_kernelize_tells_what_each_buffer_is():
    x = UOp.buffer(3, f32, 64 * 64).reshape((64, 64))
    first, second = kernelize(matmul(matmul(x, x), x), CPU)
    assert first.arguments == (Argument(Region.ARENA, 0), Argument(Region.INPUT, 3))
    assert second.arguments[0] == Argument(Region.OUTPUT, 0)
    assert set(second.arguments[1:]) == set(first.arguments)


def run(program, *arrays):
    device().run(lower(program, target()), *arrays)
    return arrays[0]


def test_a_kernel_built_by_hand_gets_loops_that_compute_it():
    x, out = np.arange(12, dtype="f"), UOp.buffer(0, f32, 4)
    sums = UOp.buffer(1, f32, 12).reshape((3, 4)).permute((1, 0)).reduce(Ops.ADD, 1)
    for stages in (STAGES[:1], STAGES[:2]):
        loops = through(out.store(sums), stages, target())
        assert run(loops.graph, np.zeros(4, "f"), x).tolist() == [12, 15, 18, 21]


def product_by_hand(m, n, k):
    c, a, b = (
        UOp.buffer(slot, f32, rows * columns).reshape((rows, columns))
        for slot, (rows, columns) in enumerate([(m, n), (m, k), (k, n)])
    )
    i, j, r = range_(m, 0), range_(n, 1), range_(k, 2, AxisType.REDUCE)
    total = UOp(Ops.REDUCE, (a.index(i, r).load() * b.index(r, j).load(), r), (Ops.ADD, 0))
    return sink(c.index(i, j).store(total).end(j).end(i))


def test_loops_written_by_hand_can_be_scheduled():
    inputs = Inputs()
    inputs.normal(37, 21), inputs.normal(21, 50)
    a, b = inputs.arrays
    tiled = schedule(product_by_hand(37, 50, 21), target())
    assert "kind=vector" in str(tiled)
    found = run(tiled.graph, np.zeros(37 * 50, "f"), a, b).reshape(37, 50)
    np.testing.assert_allclose(found, a.reshape(37, 21) @ b.reshape(21, 50), atol=1e-4)
    assert "blockIdx.x" in through(product_by_hand(256, 256, 32), STAGES[1:], GPU).src


@pytest.mark.parametrize("on", [CPU, GPU], ids=["cpu", "gpu"])
def test_a_bare_loop_program_is_linearized_as_a_hand_written_kernel(on):
    y, i = UOp.buffer(0, f32, 4), range_(4, 0, AxisType.THREAD)
    scaled = sink(y.index(i).store(UOp.param(0, f32) * y.index(i).load()).end(i))
    assert body(through(scaled, STAGES[2:], on)) == body(lower(scaled, on).kernels[0])


@pytest.mark.parametrize("edited_after", range(4))
@pytest.mark.parametrize("on", [CPU, GPU], ids=["cpu", "gpu"])
def test_an_edit_after_any_stage_reaches_the_source(on, edited_after):
    x = UOp.buffer(0, f32, 64 * 96).reshape((64, 96))
    (kernel,) = kernelize(softmax(x * 2.5), on)
    kernel = through(kernel, STAGES[:edited_after], on)
    kernel = kernel.with_graph(parse(str(kernel).replace("2.5", "7.5")))
    made = through(kernel, STAGES[edited_after:], on)
    assert made.src == lower(softmax(x * 7.5), on).kernels[0].src


def test_statements_are_in_the_order_in_which_they_run():
    out, x = UOp.buffer(0, f32, 6), UOp.buffer(1, f32, 2).reshape((2, 1))
    kernel = through(out.store(x.expand((2, 3)).reshape((6,))), STAGES[:3], CPU, Options(opt=0))
    shown = {Ops.RANGE, Ops.LOAD, Ops.STORE, Ops.END}
    names = [node.op.name for node in kernel.statements() if node.op in shown]
    assert names == ["RANGE", "LOAD", "RANGE", "STORE", "END", "END"]


X, Y, I, J = UOp.buffer(1, f32, 8), UOp.buffer(0, f32, 8), range_(8, 0), range_(8, 1)  # noqa: E741
KERNEL = kernelize(X + 1, CPU)[0]
LOOPS = Y.index(I).store(X.index(I).load().apply(Ops.EXP)).end(I)
REFUSED = [
    (rangeify, X + 1, "stores none; give it to kernelize"),
    (render, sink(X + 1), "stores none; give it to kernelize"),
    (kernelize, KERNEL, "already a kernel"),
    (kernelize, KERNEL.graph, "already a kernel"),
    (schedule, KERNEL, "comes from kernelize, so its next stage is rangeify"),
    (schedule, KERNEL.graph, "no loops yet; give it to rangeify"),
    (rangeify, LOOPS, "already has loops"),
    (render, LOOPS, "linearize replaces that"),
    (render, through(KERNEL, STAGES[:2]).graph, "linearize replaces that"),
    (schedule, through(KERNEL, STAGES[:2]).graph, "already scheduled go to linearize"),
    (linearize, through(KERNEL, STAGES[:2], GPU), "scheduled for a GPU, but the target is a CPU"),
    (render, through(KERNEL, STAGES[:3], GPU).graph, "needs a GPU"),
    (rangeify, Y.store(UOp(Ops.CAT, (X, X), 0).shrink([(3, 11)])), "cannot hold .*CAT"),
    (rangeify, Y.store(Y.flip([0])), "BUFFER 0 is read where"),
    (rangeify, sink(Y.store(X), Y.store(X + 1)), "written by two STOREs"),
    (rangeify, sink(Y.store(X), UOp.buffer(2, f32, 4).store(1)), "arrays of one size"),
    (schedule, Y.index(I).store(Y.index(7 - I).load()).end(I), "BUFFER 0 is read where"),
    (schedule, Y.index(I).store(X.index(J).load()).end(I, J), "stores to the same element"),
    (schedule, Y.index(I).store(Y.after(I).index(I).load()).end(I), "AFTER puts in order"),
    (linearize, Y.index(I).store(1), "never closed"),
]


@pytest.mark.parametrize(("stage", "given", "message"), REFUSED)
def test_a_graph_that_a_stage_cannot_take_is_refused(stage, given, message):
    with pytest.raises(UOpError, match=f"^{stage.__name__}: .*{message}"):
        stage(given, CPU)


def test_other_arguments_are_refused():
    with pytest.raises(TypeError, match=r"rangeify: .* got list and Target; take one kernel"):
        rangeify([KERNEL], CPU)
    with pytest.raises(TypeError, match="schedule: options must be an Options"):
        schedule(LOOPS, CPU, replace(CPU))
    with pytest.raises(UOpError, match="no order until linearize"):
        KERNEL.statements()


@pytest.mark.parametrize("on", [CPU, GPU], ids=["cpu", "gpu"])
def test_an_opts_is_applied_as_lower_applies_it(on):
    x = UOp.buffer(0, f32, 40 * 40).reshape((40, 40))
    graph, opts = matmul(x, x) + 1, Opts(upcast={0: 2, 1: 8}, local={0: 4})
    options = Options(schedule=opts)
    (expected,), (plain,) = lower(graph, on, options).kernels, kernelize(graph, on)
    assert expected.src != lower(graph, on).kernels[0].src
    assert through(kernelize(graph, on, options)[0], STAGES, on, options).src == expected.src
    loops = rangeify(plain, on)
    made = through(schedule(loops, on, opts), STAGES[2:], on)
    assert (made.src, made.schedule) == (expected.src, opts)
    assert schedule(parse(str(loops)), on, opts).graph is schedule(loops, on, opts).graph
    with pytest.raises(ValueError, match="upcast has axis 2, but the kernel has 2 axes"):
        schedule(loops, on, Opts(upcast={2: 4}))
    with pytest.raises(UOpError, match="starts at kernelize"):
        schedule(loops, on, options)


def test_the_axes_of_an_opts_are_the_tensors_though_rangeify_merged_their_loops():
    graph, opts = UOp.buffer(0, f32, 60).reshape((6, 10)) + 1, Opts(upcast={0: 2, 1: 8})
    loops = rangeify(kernelize(graph, CPU)[0], CPU)
    assert str(loops).count("= range") == 1
    made = through(schedule(loops, CPU, opts), STAGES[2:])
    assert made.src == lower(graph, CPU, Options(schedule=opts)).kernels[0].src
