"""Comparing a jitted function with the plain one, and counting its traces."""

from uopc.tensor import Tensor, jit


def counted(function, check=False):
    """The jitted function, and a list that grows each time its Python code runs."""
    jitted, traces = jit(function, check=check), []
    trace = jitted._trace
    jitted._trace = lambda *call: traces.append(None) or trace(*call)
    return jitted, traces


def same_with_and_without(program):
    Tensor.manual_seed(0)
    plain = program(lambda function: function)
    Tensor.manual_seed(0)
    assert program(jit) == plain
    return plain
