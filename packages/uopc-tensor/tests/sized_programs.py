"""Runs tensor code once on Dims, and compares that with the same code on ints. Nothing compiles."""

import contextlib
import math
import re
from typing import NamedTuple

import numpy as np
import pytest

from uopc import nn
from uopc.ir import Dim, UOp, sink
from uopc.ir.analysis import size_conditions
from uopc.ir.interpreter import interpret
from uopc.ir.sizes import resized
from uopc.tensor import Tensor, dtypes
from uopc.tensor.lazy import arrays
from uopc.tensor.lazy.graph import Graph, buffers, build, number_kinds
from uopc.tensor.lazy.handle import TRACE
from uopc.tensor.lazy.lengths import Formula, wrapped
from uopc.tensor.lazy.operations import symbolic
from uopc.tensor.lazy.values import CONSTANT, KEY, LEAF, Value, kind_of

NAMES = {"Tensor": Tensor, "dtypes": dtypes, "nn": nn, "math": math}
NAMES |= {"inf": math.inf, "nan": math.nan}
REFUSALS = (ValueError, IndexError, ArithmeticError)


class Operand(NamedTuple):
    """Random elements in [low, high). Any of the numbers may be a Dim."""

    shape: tuple
    dtype: object = dtypes.f32
    low: object = -2.0
    high: object = 2.0


class _Trace:
    """The least of a trace: shapes hold Lengths, and every draw has the same key."""

    def __init__(self):
        self.kept = []

    def local(self, handle):
        return handle

    def kind(self, handle):
        return handle._value.kind

    def draw(self):
        return Value(KEY, CONSTANT, 0x0123456789ABCDEF)

    def __getattr__(self, name):
        return lambda *arguments, **options: None


class Program:
    """What `source` computes from `operands`, with gradients. Without `lengths`, on ints.

    `source` is an expression, or statements that end in one. It sees each length by its name.
    """

    def __init__(self, source, operands, sizes, lengths=(), gradients=True):
        self.source, self.operands, self.gradients = source, operands, gradients
        self.lengths, self._drawn = lengths, {}
        formulas = {length.name: length for length in lengths} or sizes
        token = TRACE.set(_Trace())
        try:
            with symbolic(sizes) if lengths else contextlib.nullcontext({}) as conditions:
                results = self._results(formulas)
        finally:
            TRACE.reset(token)
        self._graph = Graph()
        self._graph.add([result._value for result in results])
        entries = tuple(self._graph.entries)
        numbers = [UOp.param(slot, kind.dtype) for slot, kind in enumerate(number_kinds(entries))]
        nodes = build(entries, buffers(entries), numbers)
        self.uop = sink(*[nodes[root] for root in self._graph.roots])
        self.conditions = [*conditions, *size_conditions(self.uop)]

    def _placeholder(self, operand, role=CONSTANT):
        value = Value(kind_of(operand.dtype, operand.shape, "cpu"), role)
        self._drawn[id(value)] = len(self._drawn), operand, value
        return Tensor._of(value)

    def _results(self, formulas):
        names = {name: wrapped(size) for name, size in formulas.items()}
        for name, operand in self.operands.items():
            if isinstance(operand, Operand):
                role = LEAF if operand.dtype.is_float and self.gradients else CONSTANT
                names[name] = self._placeholder(resized(operand, formulas), role)
            else:
                names[name] = Tensor(operand)
        leaves = [names[name] for name in self.operands if names[name].requires_grad]
        *statements, last = self.source.split("; ")
        exec("\n".join(statements), names := NAMES | names)
        results = eval(last, names)
        results = list(results) if isinstance(results, tuple) else [results]
        for result in results:
            if result.requires_grad:
                seed = self._placeholder(Operand(result._sizes, result.dtype))
                result.backward(leaves, gradient=seed)
        return results + [leaf.grad for leaf in leaves if leaf.grad is not None]

    def allows(self, sizes):
        return all(condition.at(sizes) >= 0 for condition in self.conditions)

    def run(self, sizes):
        inputs = [self._array(self._graph.order[at], sizes) for at in self._graph.inputs]
        numbers = [x.at(sizes) if type(x) in (Dim, Formula) else x for x in self._graph.numbers]
        return interpret(self.uop.resized(sizes), inputs, numbers)

    def _array(self, value, sizes):
        if value.data is not None:
            return arrays.download(value).ravel()
        seed, operand, _ = self._drawn[id(value)]
        shape, dtype, low, high = resized(operand, sizes)
        drawn = np.random.default_rng(seed).uniform(low, high, math.prod(shape))
        drawn = drawn if dtype.is_float else np.floor(drawn)
        return arrays.download(arrays.upload(drawn, dtype, "cpu"))

    def assert_agrees_with_ints(self, sizes):
        """At sizes that it allows: the same results, or the same failure of the run."""
        fixed = Program(self.source, self.operands, sizes, gradients=self.gradients)
        kinds = [[(x.dtype, resized(x.shape, sizes)) for x in p.uop.src] for p in (self, fixed)]
        assert kinds[0] == kinds[1], sizes
        try:
            wanted = fixed.run(sizes)
        except REFUSALS as error:
            with pytest.raises(type(error), match=f"^{re.escape(str(error))}$"):
                self.run(sizes)
            return
        for got, want, node in zip(self.run(sizes), wanted, fixed.uop.src, strict=True):
            if not node.dtype.is_float:
                np.testing.assert_array_equal(got, want, err_msg=str(sizes))
                continue
            # Sums may be added in another order, as in a scan.
            tolerance = 8 * 2.0**-node.dtype.precision
            scale = float(np.abs(want[np.isfinite(want)]).max(initial=0))
            np.testing.assert_allclose(got, want, tolerance, tolerance * scale, err_msg=str(sizes))
