"""Compiled graphs give what the interpreter allows. `differential.py` runs more seeds."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from differential import Case, MismatchError, check, failure_of, random_case, shrunk
from lowering import matmul, softmax
from random_graphs import Builder
from reach import reached, wanted
from toolchains import HOST, TOOLCHAINS

from uopc.ir import Dim, Ops, UOp, dtypes, sink
from uopc.ir.interpreter import interpret

REGRESSIONS = sorted(Path(__file__).with_name("regressions").glob("*.uir"))
MOST_SEEDS = 600  # Enough for what one seed in a hundred reaches, whatever the host.


def buffer(slot, *shape, dtype=dtypes.f32):
    return UOp.buffer(slot, dtype, int(np.prod(shape))).reshape(shape)


@pytest.mark.parametrize("first", range(0, 36, 4))
def test_random_graphs_agree_with_the_interpreter(first):
    assert sum(check(random_case(seed)) for seed in range(first, first + 4)) > 0


@pytest.mark.parametrize("name", ["host", "cuda-sim"])
@pytest.mark.parametrize("first", [0, 3])
def test_random_graphs_agree_with_the_interpreter_at_several_lengths(first, name):
    toolchain = TOOLCHAINS[name]
    cases = [random_case(seed, toolchain, lengths=True) for seed in range(first, first + 3)]
    assert sum(check(case, toolchain.run) for case in cases) > 0


@pytest.mark.parametrize(
    ("name", "theme"), [("crop", "corners"), ("spread", "long_sum"), ("trim", "long_attention")]
)
def test_random_graphs_with_lengths_reach_what_cuts_their_sizes_and_are_right_there(name, theme):
    seeds = [seed for seed in range(MOST_SEEDS) if Builder(seed).theme == theme]
    cases = (random_case(seed, lengths=True) for seed in seeds)
    assert any(len(x.runs) > 1 and name in reached(x) and check(x) > len(x.runs) for x in cases)


@pytest.mark.parametrize("name", ["host", "cuda-sim"])
def test_random_graphs_reach_every_pass_and_schedule_and_are_right_there(name):
    """Of many seeds, only those run that reach something new. `reach.py` counts them all."""
    toolchain = TOOLCHAINS[name]
    missing = wanted(toolchain)
    for seed in range(MOST_SEEDS):
        case = random_case(seed, toolchain)
        # A count of 1 is that of a run which ends in an error, and so shows no values.
        if (new := reached(case) & missing) and check(case, toolchain.run) > 1:
            missing -= new
        if not missing:
            break
    assert not missing, "widen random_graphs.py until it reaches these"


@pytest.mark.parametrize("path", REGRESSIONS, ids=lambda path: path.stem)
def test_graphs_that_once_went_wrong(path):
    assert check(Case.parse(path.read_text())) > 0


def every_primitive():
    """Masked tails, shuffles, conversions and every builtin, at each width of element."""
    results, slot = [], 0
    for dtype in (dtypes.f32, dtypes.f64):
        x, y = buffer(slot, 3, 37, dtype=dtype), buffer(slot + 1, 37, 19, dtype=dtype)
        results += [matmul(x, y), softmax(x), x.maximum(x.flip([1])).apply(Ops.SQRT).minimum(1)]
        results += [x.pad([(0, 0), (3, 2)]).apply(Ops.FLOOR), x.window(1, 1, 2).cast(dtypes.i8)]
        slot += 2
    n = buffer(slot, 21, dtype=dtypes.i16)
    results += [(n // (n | 1)).cast(dtypes.f16) * 3, n.cast(dtypes.bf16) < 2]
    return Case(sink(*results), styles={0: "wild", 2: "real", 4: "wild"})


@pytest.mark.parametrize("name", sorted(TOOLCHAINS.keys() - {"host"}))
def test_other_compilers_and_instruction_sets(name):
    toolchain = TOOLCHAINS[name]
    if toolchain.missing:
        pytest.skip(toolchain.missing)
    case = dataclasses.replace(every_primitive(), target=toolchain.target)
    assert bool(check(case, toolchain.run)) is toolchain.runs
    check(random_case(100 + list(TOOLCHAINS).index(name), toolchain), toolchain.run)


def test_the_interpreter_is_among_what_is_allowed():
    for seed in range(200, 220):
        builder = Builder(seed)
        builder.grow()
        result = builder.values[-1]
        got = interpret(result, builder.arrays, builder.scalars)
        assert not builder.reference(result).violations(got).any()


def with_fault(old, new):
    """A way to run programs in which the compiler has made a mistake."""

    def run(program, inputs, scalars):
        kernels = [dataclasses.replace(x, src=x.src.replace(old, new)) for x in program.kernels]
        return HOST.run(dataclasses.replace(program, kernels=tuple(kernels)), inputs, scalars)

    return run


def test_one_missing_term_in_a_long_sum_is_noticed():
    case = Case(sink(buffer(0, 9, 500).reduce(Ops.ADD, 1)), styles={0: "real"}, options={"opt": 0})
    with pytest.raises(MismatchError, match="wrong"):
        check(case, with_fault("< 500", "< 499"))


def test_a_fault_at_one_length_is_noticed_and_shrunk():
    x = UOp.buffer(0, dtypes.f32, Dim("n", 64))
    case = Case(sink(x + 1), options={"opt": 0}, runs=({"n": 3}, {"n": 9}, {"n": 5}))
    run = with_fault("< n0", "< n0 - (n0 == 9)")
    small, failure = shrunk(case, failure_of(case, run), run)
    assert (failure.kind, Case.parse(small.text()).runs) == ("wrong", ({"n": 9},))


def test_an_error_of_one_bit_is_noticed_and_shrunk():
    x = buffer(0, 3, 4)
    graph = sink(x.flip([0]), (x + buffer(1, 3, 4)).flip([1]) * 1.25 + x)
    case, run = Case(graph, options={"opt": 0}), with_fault("1.25f", "1.2500001f")
    small, failure = shrunk(case, failure_of(case, run), run)
    assert failure.kind == "wrong"
    assert len(small.graph.toposort()) <= len(graph.toposort()) // 3
    assert Case.parse(small.text()).graph is small.graph
