"""Calls with several results, operations with no body, and custom gradients."""

import math
import pickle

import numpy as np
import pytest

from uopc.ir import (
    Dim,
    Ops,
    PatternMatcher,
    UOp,
    UOpError,
    UPat,
    custom_gradient,
    dtypes,
    gradient,
    graph_rewrite,
    inline_calls,
    parse,
    run,
    simplify,
    sink,
    to_python,
    to_uir,
    verify,
)
from uopc.ir.interpreter import interpret

X, Y = UOp.param(0, dtypes.f32), UOp.param(1, dtypes.f32)


def at(nodes, *numbers):
    """The nodes' values, on which every way to compute them must agree."""
    graph = sink(*nodes).call(*[UOp.const(float(number)) for number in numbers])
    verify(graph, "shaped")
    assert parse(to_uir(graph)) is pickle.loads(pickle.dumps(graph)) is graph
    values = to_python(run(graph))
    for same in (graph, inline_calls(graph), simplify(graph)):
        assert [value.tolist() for value in interpret(same)] == values
    return values


def test_powers_and_absolute_values():
    assert at([X**2, 2**X, abs(X), *gradient(abs(X), [X])], -3) == [9, 0.125, 3, -1]
    size, slope = at([abs(X), *gradient(abs(X), [X])], -0.0)
    assert (math.copysign(1, size), slope) == (1, 0)
    numbers = [UOp.const(-3), UOp.const(200, dtypes.u8), UOp.const(True), UOp.const(-math.inf)]
    assert at(map(abs, numbers)) == [3, 200, True, math.inf]


def test_the_results_of_a_sink_come_from_one_call():
    product, less = sink(X * Y, X < Y).call(Y, X + 1).src
    assert product.src == less.src
    assert inline_calls(sink(product, less)) is sink(Y * (X + 1), Y < X + 1)
    assert at([product, less], 5, 2) == [12, True]


def test_several_results_are_differentiated_together_or_alone():
    a, b, again = sink(X * Y, X * X, X * Y).call(X, Y * 2).src
    assert at(gradient(a * b + again, [X, Y]), 3, 1) == [56, 60]
    (slope,) = gradient(b, [X])
    assert at([slope, *gradient(slope, [X, Y])], 3, 1) == [6, 2, 0]


def test_a_check_of_an_ignored_argument_stays_with_each_result():
    bad = UOp.const(1.0).check(UOp.const(False), "no good")
    for result in sink(X, X * 2).call(UOp.const(1.0), bad).src:
        with pytest.raises(ValueError, match="no good"):
            interpret(inline_calls(result))


def test_a_call_of_several_results_is_not_a_value():
    call = sink(X, X * 2).call(UOp.const(1.0)).src[0].src[0]
    for use in (run, lambda graph: verify(sink(graph), "shaped")):
        with pytest.raises(UOpError, match="several results; pick each with a RESULT"):
            use(call)
    with pytest.raises(UOpError, match="asks for result 2, but the call has 2"):
        UOp(Ops.RESULT, (call,), 2)
    with pytest.raises(UOpError, match="needs a CALL whose body is a SINK"):
        UOp(Ops.RESULT, (X.call(X),), 0)


def test_the_partial_derivatives_of_a_call_have_different_names():
    slopes = gradient((X * Y).call(X, Y, name="f"), [X, Y])
    assert [slope.arg.name for slope in slopes] == ["f_gradient_0", "f_gradient_1"]


def test_an_opaque_operation_stays_until_a_rule_replaces_it():
    graph = (UOp.const(2.0) * 3).opaque("twice") + 1
    assert simplify(graph) is UOp.const(6.0).opaque("twice") + 1
    verify(graph, "shaped")
    for use in (run, interpret, lambda graph: gradient(graph, [UOp.const(2.0)])):
        with pytest.raises(UOpError, match="the operation twice has no body"):
            use(graph)
    rules = PatternMatcher([(UPat(Ops.OPAQUE, src=(UPat.var("x"),), arg="twice"), lambda x: x + x)])
    assert at([graph_rewrite(graph, rules)]) == [13]


def test_an_opaque_operation_has_any_type():
    node = X.opaque("repeat", Y, dtype=dtypes.i8, shape=(Dim("n", 9), 2))
    assert parse(to_uir(node)) is node
    assert (node.dtype, node.resized({"n": 4}).shape) == (dtypes.i8, (4, 2))


def test_only_graphs_that_need_it_are_version_3():
    (custom,) = custom_gradient([X], [X], lambda g: [g])
    graphs = [X.apply(Ops.DETACH).call(X), custom, X.opaque("f"), sink(X, X).call(X)]
    assert [to_uir(graph).splitlines()[0][-1] for graph in graphs] == ["1", "3", "3", "3"]


def clipped(x):
    return custom_gradient([x], [x], lambda g: [g.minimum(1)])[0]


def test_a_custom_gradient_sees_the_sum_of_what_its_result_gets():
    y = clipped(X * 3)
    total = y * 0.75 + y * Y
    assert at([total, *gradient(total, [X, Y])], 2, 0.75) == [9, 3, 6]
    assert at(gradient(total.call(Y, X), [X, Y]), 0.75, 2) == [6, 3]
    assert at(gradient(simplify(inline_calls(total.call(Y, X))), [X, Y]), 0.75, 2) == [6, 3]


def test_backward_gets_all_results_at_once_and_zeros_for_the_unused():
    a, b, whole = custom_gradient(
        [X + 1, X + 2, X.cast(dtypes.i32)], [X], lambda ga, gb, _: [(ga + 1) * (gb + 1)]
    )
    assert whole is X.cast(dtypes.i32)
    assert at([*gradient(a * 2 + b * 4, [X]), *gradient(b * 4, [X])], 0) == [15, 5]


def test_only_the_inputs_get_gradients_but_backward_may_read_anything():
    (y,) = custom_gradient([(X * Y).opaque("product")], [X], lambda g: [g * X * Y * Y])
    dx, dy = gradient(y, [X, Y])
    assert at([dx, dy, *gradient(dx, [X, Y])], 2, 3) == [18, 0, 9, 12]
    (swapped,) = gradient(y.substitute({X: Y, Y: X}), [Y])
    assert at([swapped], 2, 3) == [12]


def test_none_sends_nothing_back_through_an_infinite_slope():
    (y,) = custom_gradient([X], [X, X.apply(Ops.SQRT)], lambda g: [g, None])
    assert at(gradient(y, [X]), 0) == [1]


def test_backward_may_have_a_custom_gradient_of_its_own():
    def backward(outer):
        return custom_gradient([outer * X], [X], lambda inner: [inner * outer * 7])

    (y,) = custom_gradient([X], [X], backward)
    (slope,) = gradient(y * 2, [X])
    assert at([slope, *gradient(slope, [X])], 3) == [6, 14]


def test_backward_is_not_run_with_the_value():
    (y,) = custom_gradient([X], [X], lambda g: [g.check(X < 0, "no slope here")])
    assert at([y], 1) == [1]
    with pytest.raises(ValueError, match="no slope here"):
        at(gradient(y, [X]), 1)


def test_a_custom_gradient_holds_at_every_length():
    n = Dim("n", 9)
    x = UOp.buffer(0, dtypes.f32, n)
    (y,) = custom_gradient([x.reduce(Ops.MAX, 1)], [x], lambda g: [g.expand((n,)) * x / n])
    (slope,) = gradient(y, [x])
    assert interpret(slope, [np.float32([2, 4])]).tolist() == [1, 2]
    assert gradient(y.resized({"n": 4}), [x.resized({"n": 4})]) == [slope.resized({"n": 4})]


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda g: g, "a gradient or None for each of 2 inputs"),
        (lambda g: [g], "a gradient or None for each of 2 inputs"),
        (lambda g: [g, g.expand((2,))], r"f32\[\] for input 1"),
        (lambda g: [1.0, None], r"f32\[\] for input 0"),
    ],
)
def test_a_wrong_backward_is_named(backward, message):
    with pytest.raises(UOpError, match=f"slopes must return {message}"):
        custom_gradient([X], [X, Y], backward, "slopes")
