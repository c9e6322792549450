"""Graphs with run-time lengths, against the same graphs with fixed shapes."""

import contextlib
import itertools
import math
import pickle

import numpy as np
import pytest
from programs import bits, outcome, seeded

from uopc.ir import (
    Dim,
    Ops,
    UOp,
    UOpError,
    UPat,
    dtypes,
    gradient,
    inline_calls,
    parse,
    range_,
    run,
    simplify,
    sink,
    to_python,
    to_uir,
    verify,
)
from uopc.ir.analysis import has_effect, lengths_of, lies_within, size_conditions
from uopc.ir.interpreter import interpret
from uopc.ir.sizes import resized

N, M = Dim("n", 6, hint=4), Dim("m", 3, hint=2)
F64 = dtypes.f64
X = UOp.param(0, F64, (M, N))
POINTS = [{"n": n, "m": m} for n, m in itertools.product(range(7), range(4))]


def on_axis(x, axis, pair, others):
    return [pair if k == axis else others(size) for k, size in enumerate(x.shape)]


def positions(rng, size):
    """Indices for an axis of this size, most of which are in range."""
    up = UOp.arange(size)
    choices = [up, (size - 1) - up, up // 2, (up + 1).minimum(size - 1), (up - 1).maximum(0)]
    return rng.choice([*choices, up + 1, UOp.const(0), UOp.const(size - 1), UOp.arange(2)])


def step(rng, x):
    """One more operation of any kind that takes or makes a size."""
    rank = len(x.shape)
    if not rank:
        return x.expand((rng.choice([N, M, N - 1]),))
    axis = rng.randrange(rank)
    size, small = x.shape[axis], rng.choice([0, 1, 2, M, N // 2, N - 1])
    span = rng.choice([(small, size), (0, size - small), (0, small), (size - 1, size)])
    index = positions(rng, x.shape[0])
    return rng.choice(
        [
            lambda: x.reshape((math.prod(x.shape),)),
            lambda: x.reshape(x.shape[::-1]),
            lambda: x.permute(rng.sample(range(rank), rank)),
            lambda: x.expand((small, *x.shape)) * x.flip([axis]).expand((small, *x.shape)),
            lambda: x.shrink(on_axis(x, axis, span, lambda n: (0, n))),
            lambda: x.shrink(on_axis(x, axis, span, lambda n: (0, n))),
            lambda: x.pad(on_axis(x, axis, (small, 1), lambda n: (0, 0))),
            lambda: x.window(axis, rng.choice([1, 2, M]), rng.randint(1, 2), rng.randint(1, 2)),
            lambda: UOp(Ops.CAT, (x, x * x), axis),
            lambda: UOp(Ops.STACK, (x, x.flip([axis]))).index(rng.randrange(2)),
            lambda: x.reduce(rng.choice([Ops.ADD, Ops.MAX, Ops.MUL]), rng.randint(1, rank)),
            lambda: x.reduce(rng.choice([Ops.ADD, Ops.MAX, Ops.MUL]), 1),
            lambda: x.index(index),
            lambda: UOp(Ops.SCATTER, (x, x.index(index) * 2, index), rng.choice([None, Ops.ADD])),
            lambda: x * (size + 1) - small,
            lambda: (UOp.arange(x.shape[-1]) < small).expand(x.shape).where(x, 1),
            lambda: (x.const_like(0) if rng.random() < 0.3 else x) + x.const_like(1),
            lambda: UOp.param(0, F64, x.shape).maximum(1).call(x),
        ]
    )()


def random_graph(rng):
    x = rng.choice([X, X, X, X.const_like(2)])
    for _ in range(rng.randint(1, 4)):
        with contextlib.suppress(UOpError):
            x = x if len(x.shape) > 3 else step(rng, x)
    return x


def allows(graph, lengths):
    return all(condition.at(lengths) >= 0 for condition in size_conditions(graph))


def data(rng, lengths):
    """Small powers of two, so that no order of adding or multiplying them rounds."""
    values = [
        rng.choice([0.0, 1.0, 1.0, -1.0, 2.0, 0.5]) for _ in range(math.prod(lengths.values()))
    ]
    return [np.array(values).reshape(lengths["m"], lengths["n"])]


@seeded(share=0.3)
def test_a_graph_can_run_at_just_the_lengths_that_its_conditions_allow(rng):
    graph = random_graph(rng)
    for lengths in rng.sample(POINTS, 4):
        try:
            fixed = graph.resized(lengths)
        except UOpError:
            assert not allows(graph, lengths), (to_uir(graph), lengths)
            continue
        assert fixed.shape == resized(graph.shape, lengths) and not lengths_of(fixed)
        if not allows(graph, lengths):
            assert outcome(fixed, params=data(rng, lengths)) is IndexError, (to_uir(graph), lengths)


@seeded(share=0.3)
def test_simplifying_keeps_the_result_at_every_length(rng):
    graph = random_graph(rng)
    simple = simplify(inline_calls(graph))
    assert simple.shape == graph.shape
    for lengths in [x for x in rng.sample(POINTS, 3) if allows(graph, x)]:
        assert allows(simple, lengths), (to_uir(graph), lengths)
        params = data(rng, lengths)
        expected = outcome(simplify(graph.resized(lengths)), params=params)
        assert outcome(simple.resized(lengths), params=params) == expected, (to_uir(graph), lengths)
        assert has_effect(graph) or expected is not IndexError, (to_uir(graph), lengths)


@seeded(share=0.15)
def test_the_gradient_is_that_of_the_resized_graph(rng):
    graph = random_graph(rng)
    (general,) = gradient(graph * graph, [X])
    verify(general, "shaped")
    for lengths in [x for x in rng.sample(POINTS, 3) if allows(graph, x)]:
        assert allows(general, lengths), (to_uir(graph), lengths)
        fixed, params = graph.resized(lengths), data(rng, lengths)
        if outcome(fixed, params=params) is not IndexError:
            (expected,) = gradient(fixed * fixed, [X.resized(lengths)])
            found = interpret(general.resized(lengths), params=params)
            np.testing.assert_allclose(found, interpret(expected, params=params), 1e-12, 1e-12)


@seeded(share=0.1)
def test_graphs_with_lengths_are_read_back_from_text_and_from_pickles(rng):
    graph = random_graph(rng)
    graph = sink(graph, *gradient(graph, [X]))
    assert parse(to_uir(graph)) is pickle.loads(pickle.dumps(graph)) is graph


@seeded(share=0.3)
def test_an_index_that_is_proven_in_range_is_in_range_at_every_length(rng):
    size, dtype = rng.choice([N, N, N + M, N // 2]), rng.choice([dtypes.i32, dtypes.i8])
    nodes = [UOp.arange(N, dtype).expand((M, N)), UOp.arange(M, dtype).expand((N, M)).permute(1, 0)]
    for _ in range(rng.randint(0, 3)):
        x = nodes[-1]
        y = rng.choice([rng.choice(nodes), size - 1, size, N, M - 1, 0, 1, -1, 125])
        nodes.append(rng.choice([x + y, x - y, y - x, x.maximum(y), x.minimum(y), ~x]))
    index = rng.choice([nodes[-1], nodes[-1].maximum(0), nodes[-1].minimum(size - 1).maximum(0)])
    if lies_within(index.cast(dtypes.i64), size):
        gather = UOp.buffer(0, F64, size).index(index)
        for lengths in [x for x in rng.sample(POINTS, 6) if allows(gather, x)]:
            values = interpret(index.resized(lengths))
            assert ((values >= 0) & (values < size.at(lengths))).all(), (to_uir(index), lengths)


def test_an_index_needs_a_check_unless_it_is_in_range_at_every_length():
    x, positive = UOp.param(0, F64, (N,)), Dim("p", 6, low=1)
    assert not has_effect(x.index(UOp.arange(N))) and not has_effect(x.index(range_(N, 0)))
    assert not has_effect(UOp.param(0, F64, (positive,)).index(positive - 1))
    assert all(has_effect(x.index(index)) for index in (0, N - 1, UOp.arange(N + 1)))
    assert has_effect(UOp.const(1) // N) and not has_effect(UOp.const(1) // positive)
    assert simplify(x.const_like(1).index(0)).op is Ops.INDEX


def test_a_gather_needs_an_element_but_a_loop_may_be_empty():
    rows, i = UOp.buffer(0, F64, 2 * N).reshape((N, 2)), range_(N, 0)
    assert size_conditions(rows.index(UOp.param(0, dtypes.i32, (3,)))) == [3 * N - 3]
    assert size_conditions(rows.index(i).index(0).store(rows.index(i, 1).load()).end(i)) == []


def test_the_gradient_of_a_contraction_over_lengths_is_a_contraction():
    w = UOp.param(1, F64, (5, N))
    product = X.reshape((M, 1, N)).expand((M, 5, N)) * w.expand((M, 5, N))
    for found in gradient(product.reduce(Ops.ADD, 1).apply(Ops.SIN), [X, w]):
        assert [found.src[0].op, found.src[0].src[0].op] == [Ops.REDUCE, Ops.MUL]


def test_a_pattern_matches_a_size_as_it_does_a_number():
    assert (UPat.var("x") / N).match(X / N) == (UPat.var("x") - N).match(X - N) == [{"x": X}]
    assert not (UPat.var("x") / N).match(X / M)


def test_a_check_ends_its_message_with_the_size_in_that_run():
    checked = UOp.const(1).check(UOp.const(N) < 3, "too many rows:", size=2 * N)
    assert to_python(run(checked, lengths={"n": 2})) == 1
    for evaluate in (run, interpret):
        with pytest.raises(ValueError, match=r"^too many rows: 10$"):
            evaluate(checked, lengths={"n": 5})


def test_the_interpreter_finds_lengths_from_its_arrays():
    ones = np.ones((2, 5))
    flat = UOp.buffer(0, F64, M * N)
    assert bits(interpret(X * N, params=[ones])) == bits(ones * 5)
    assert bits(interpret((flat.reshape((M, N)) * M).call(), [ones])) == bits(ones * 2)
    assert bits(interpret(flat * N, [ones], lengths={"m": 2})) == bits(ones.ravel() * 5)
    assert interpret(X, params=[np.ones((0, 3))]).shape == (0, 3)


def test_a_loop_program_runs_to_a_length():
    memory, i = UOp.buffer(0, dtypes.i64, 2 * N), range_(N, 0)
    program = memory.index(i + N).store(i).end(i)
    verify(program, "loops")
    interpret(program, [written := np.full(6, 9)])
    assert written.tolist() == [9, 9, 9, 0, 1, 2]


@pytest.mark.parametrize(
    ("graph", "shape", "lengths", "cause"),
    [
        (X, (2, 7), {}, "axis 1 of param 0 is 7, but must be n, where n is from 0 to 6"),
        (X, (2, 3), {"n": 4}, "axis 1 of param 0 is 3, but must be n, where n is 4"),
        (X, (6,), {}, "no input tells m or n; pass lengths={'m': ..., 'n': ...}"),
        (X, (2, 3), {"k": 1}, "the graph has no length 'k'; its lengths are m, n"),
        (X, (2, 3), {"n": 3.0}, "the length n must be an integer from 0 to 6, got 3.0"),
        (X.window(1, 4), (2, 3), {}, "the graph does not allow m = 2, n = 3: window: "),
        (X * Dim("n", 7), (2, 3), {}, "the length n is declared twice"),
    ],
)
def test_lengths_that_do_not_suit_are_named(graph, shape, lengths, cause):
    with pytest.raises(UOpError) as caught:
        interpret(graph, params=[np.ones(shape)], lengths=lengths)
    assert cause in str(caught.value)


def test_a_value_cannot_be_read_without_its_lengths():
    with pytest.raises(UOpError, match="run: no input tells n"):
        run(UOp.arange(N))
    with pytest.raises(UOpError, match="has a run-time length"):
        to_python(UOp.const(1).expand((N,)))


def test_the_verifier_refuses_what_is_wrong_at_every_length():
    memory = UOp.buffer(0, F64, N)
    verify(memory.index(5).store(0), "loops")
    verify(UOp.buffer(0, F64, 2).index(N).store(0), "loops")
    with pytest.raises(UOpError, match="reaches index 6, out of range for a size of n"):
        verify(memory.index(6).store(0), "loops")
    with pytest.raises(UOpError, match="fixed number of lanes"):
        verify(memory.store(0), "loops")
    with pytest.raises(UOpError, match="the length n is declared twice"):
        verify(X * Dim("n", 7), "shaped")
