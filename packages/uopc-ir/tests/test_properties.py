"""Random programs against the interpreter and NumPy. See `programs` for longer sweeps."""

import contextlib

import numpy as np
from programs import (
    EXACT_OPS,
    TYPES,
    array,
    bits,
    expression,
    grow,
    index_expression,
    inputs,
    literal,
    number,
    outcome,
    seeded,
    view_step,
)

from uopc.ir import Ops, UOp, dtypes, run, simplify, sink, to_python, to_uir
from uopc.ir.interpreter import interpret
from uopc.ir.interpreter.arithmetic import NUMPY_TYPES


def check_simplify(rng, graph, tries):
    simple = simplify(graph)
    assert (simple.dtype, simple.shape) == (graph.dtype, graph.shape)
    assert simplify(simple) is simple
    for _ in range(tries if simple is not graph else 0):
        given = inputs(rng, graph)
        assert outcome(simple, **given) == outcome(graph, **given), (to_uir(graph), given)


@seeded()
def test_simplify_keeps_the_bits_of_any_expression(rng):
    check_simplify(rng, expression(rng), 2)


@seeded()
def test_simplify_keeps_the_value_of_an_index(rng):
    check_simplify(rng, index_expression(rng), 3)


@seeded()
def test_bounds_hold(rng):
    graph = rng.choice([expression, index_expression])(rng)
    nodes, given = graph.toposort(), inputs(rng, graph)
    with contextlib.suppress(ZeroDivisionError):
        for node, value in zip(nodes, interpret(sink(*nodes), **given), strict=True):
            for element in value.ravel().tolist():
                assert not (element < node.vmin or element > node.vmax), (to_uir(node), given)


def evaluated(graph):
    try:
        values = to_python(run(graph))
    except ZeroDivisionError as error:
        return type(error)
    return bits(np.array(values, NUMPY_TYPES[graph.dtype]).reshape(graph.shape))


@seeded()
def test_folding_agrees_with_the_interpreter(rng):
    types = [*rng.sample(TYPES, 2), dtypes.bool]
    nodes = [UOp.const(number(rng, types[0]), types[0])]
    for _ in range(6):
        grow(rng, nodes, EXACT_OPS, types)
    expected, folded = outcome(nodes[-1]), simplify(nodes[-1])
    assert outcome(folded) == evaluated(nodes[-1]) == expected, to_uir(nodes[-1])
    unfoldable = expected is ZeroDivisionError or any(node.op is Ops.BITCAST for node in nodes)
    assert folded.op is Ops.CONST or unfoldable


@seeded()
def test_chains_of_views_match_numpy(rng):
    dtype = rng.choice([dtypes.f32, dtypes.i32, dtypes.bool])
    data = start = array(rng, dtype, [rng.randint(1, 4) for _ in range(rng.randint(1, 2))])
    node = x = UOp.param(0, dtype, data.shape)
    for _ in range(rng.randint(1, 6)):
        node, data = view_step(rng, node, data)
    assert node.shape == data.shape
    assert outcome(node, params=[start]) == bits(data), to_uir(node)
    assert outcome(simplify(node), params=[start]) == bits(data), to_uir(node)
    if rng.random() < 0.25:
        assert evaluated(node.call(literal(start, dtype))) == bits(data), to_uir(node)
    uniform = node.substitute({x: x.const_like(number(rng, dtype))})
    assert outcome(simplify(uniform)) == outcome(uniform), to_uir(uniform)
