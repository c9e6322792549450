"""Random programs against the interpreter and NumPy. See `programs` for longer sweeps."""

import operator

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

ARITHMETIC = {
    Ops.ADD: operator.add,
    Ops.MUL: operator.mul,
    Ops.MAX: max,
    Ops.XOR: operator.xor,
    Ops.CMPLT: operator.lt,
    Ops.CMPNE: operator.ne,
    Ops.FLOORDIV: operator.floordiv,
    Ops.FLOORMOD: operator.mod,
}


def simplified(graph):
    simple = simplify(graph)
    assert (simple.dtype, simple.shape) == (graph.dtype, graph.shape)
    assert simple is graph or simplify(simple) is simple
    return simple


@seeded()
def test_simplify_keeps_the_bits_of_any_expression_and_bounds_hold(rng):
    graph = expression(rng)
    simple, nodes, given = simplified(graph), graph.toposort(), inputs(rng, graph)
    try:
        values = interpret(sink(*nodes), **given)
    except ZeroDivisionError:
        assert outcome(simple, **given) is ZeroDivisionError, (to_uir(graph), given)
        return
    assert simple is graph or outcome(simple, **given) == bits(values[-1]), (to_uir(graph), given)
    for node, value in zip(nodes, values, strict=True):
        for element in value.ravel().tolist():
            assert not (element < node.vmin or element > node.vmax), (to_uir(node), given)


def index_value(nodes, variables):
    """The value of the last node, from Python's integers. Every node must keep to its bounds."""
    values = {}
    for node in nodes:
        if node.src:
            try:
                value = ARITHMETIC[node.op](values[node.src[0]], values[node.src[1]])
            except ZeroDivisionError:
                return None
            value = (value - node.dtype.min) % (1 << 8 * node.dtype.itemsize) + node.dtype.min
        else:
            value = variables[node.arg.name] if node.op is Ops.VAR else node.arg
        assert node.vmin <= value <= node.vmax, (to_uir(node), variables)
        values[node] = value
    return value


@seeded()
def test_simplify_keeps_the_value_of_an_index_and_bounds_hold(rng):
    graph = index_expression(rng)
    before, after = graph.toposort(), simplified(graph).toposort()
    for _ in range(4):
        given = inputs(rng, graph)["variables"]
        assert index_value(after, given) == index_value(before, given), (to_uir(graph), given)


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
