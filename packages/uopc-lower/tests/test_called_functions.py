"""Lowering graphs that have calls with several results, custom gradients or opaque operations."""

import pytest
from lowering import Inputs, matmul, target

from uopc.ir import Ops, UOp, UOpError, custom_gradient, dtypes, gradient, range_, sink
from uopc.lower import lower


def test_several_results_of_one_call():
    inputs, x = Inputs(), UOp.param(0, dtypes.f32, (3, 5))
    results = sink(abs(x) ** 1.5, x.reduce(Ops.MAX, 1), x < 0).call(inputs.normal(3, 5)).src
    inputs.check(*results)


def test_a_custom_gradient_and_the_value_that_has_it():
    inputs = Inputs()
    a, b = inputs.normal(4, 5), inputs.normal(5, 3)

    def backward(g):
        return [matmul(g.minimum(0.5), b.permute((1, 0))), None]

    (y,) = custom_gradient([matmul(a, b)], [a, b], backward)
    inputs.check(y, *gradient(y * y, [a, b]))


def test_the_checks_of_a_backward_are_not_those_of_the_value():
    inputs = Inputs()
    x = inputs.normal(4)
    (y,) = custom_gradient([x * 2], [x], lambda g: [g.check(x < x, "no slope")])
    inputs.check(y)
    with pytest.raises(ValueError, match="no slope"):
        inputs.run(*gradient(y, [x]))


def test_what_has_no_value_to_compute_is_refused_by_name():
    x, i = UOp.buffer(0, dtypes.f32, 4), range_(4, 0)
    loop = sink(x.index(i).store(x.index(i).load().opaque("gamma")).end(i))
    for graph in (x.opaque("gamma") + 1, loop):
        with pytest.raises(UOpError, match="lower: the operation gamma has no body"):
            lower(graph, target())
    with pytest.raises(UOpError, match="pair has several results"):
        lower(sink(x, x * 2).call(name="pair").src[0].src[0], target())
