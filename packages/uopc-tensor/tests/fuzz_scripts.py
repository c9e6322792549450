"""Seeded random scripts that compute, assign, differentiate, jit, fail, and look at values.

Each line runs on the eager model and then on real tensors, and whatever it shows must agree.

    python fuzz_scripts.py 0 100                 seeds 0 to 99; a failing script is shrunk and shown
    python fuzz_scripts.py 0 5000 --interpreted  the tensor layer alone, some ten times as fast
"""

import argparse
import contextlib
import itertools
import math
import random
import sys
from unittest import mock

import numpy as np
from fuzz_model import Model, ModelSGD

from uopc import nn
from uopc.ir import Ops
from uopc.ir.abi import Layout, Output, Program
from uopc.ir.analysis import lengths_of, size_conditions
from uopc.ir.interpreter import interpret
from uopc.ir.sizes import resized
from uopc.tensor import Tensor, dtypes, jit, settings
from uopc.tensor.lazy.arrays import STORED_AS
from uopc.tensor.plans import builds, cache

PARAMETERS, STATE, RESULTS, LOCALS = ["p", "q"], ["s", "t"], ["a", "b", "c"], ["u", "v"]
SETUP = [
    "p, q = matrix(0, True), matrix(1, True)",
    "s, t, a, b, c = map(matrix, range(2, 7))",
    "opt = SGD([p, q], lr=0.125, momentum=momentum)",
]


class Writer(random.Random):
    """Expressions keep their elements near 1, so that one tolerance suits a whole script."""

    def __init__(self, seed):
        super().__init__(seed)
        self.n = self.choice([1, 2, 3, 3, 5, 8, 17, 33])
        self.functions = []

    def number(self, names):
        return "k" if "u" in names and self.random() < 0.5 else self.choice([0.5, 0.75, -1.0, 1.0])

    def expression(self, names, depth=2):
        if depth == 0 or self.random() < 0.3:
            return self.choice(names)
        x, y = (self.expression(names, depth - 1) for _ in range(2))
        n, axis, leaf = self.n, self.randrange(2), self.choice(PARAMETERS)
        rows = "i" if "u" in names else f"rows({self.randrange(3)})"
        return self.choice(
            [
                *[f"(({x} + {y}) * 0.5)", f"(({x} - {y}) * 0.5)", f"({x} * {y})"] * 2,
                *[f"({x} * {self.number(names)})", f"{x}.tanh()", f"{x}.softmax({axis})"],
                *[f"{x}.T", f"{x}.flip({axis})", f"{x}.roll(1, {axis})", f"{x}[{rows}]"],
                *[f"{x}.detach()", f"{x}.clone()", f"{x}.contiguous()"],
                *[f"({x} @ {y} * {1 / n})", f"({x} * {y}.sum({axis}, keepdim=True) * {1 / n})"],
                f"{x}.reshape({n * n}).reshape({n}, {n})",
                f"{x}.shrink([(0, {n - 1}), (0, {n})]).pad([(1, 0), (0, 0)])",
                f"({x} if {leaf}.grad is None else {leaf}.grad.detach().tanh())",
                f"matrix({self.randrange(9)})",
            ]
        )

    def fresh(self, names, depth=2):
        """An expression that is not simply another name for a tensor."""
        x = self.expression(names, depth)
        return f"{x}.clone()" if x in names or x.endswith("tanh())") else x

    def change(self, names, variables):
        """A line that a jitted function may hold too."""
        x, holder, leaf = self.fresh(names), self.choice(PARAMETERS + STATE), self.choice("pq")
        variable, given = self.choice(variables), self.choice([None, None, "[p]", "[p, q]"])
        other = self.choice(PARAMETERS + STATE)
        swap = f"{holder}.assign({other}); {other}.assign({variable})"
        return self.choice(
            [
                *[f"{variable} = {x}"] * 3,
                *[f"{holder}.assign({x})"] * 3,
                *[f"backward(({x} * {leaf}).sum() * {1 / self.n}, {given})"] * 3,
                *["opt.zero_grad()", f"{leaf}.grad = None"],
                *[f"step(opt, {self.choice(['', variable])})"] * 2,
                f"{variable} = {holder}.detach(); {swap}",
                f"{holder}.assign({holder}.T * {self.number(names)})",
                f"{variable} = {variable}.clone(); {variable}[{self.randrange(self.n)}] = 0.25",
                f"realize({variable}, {holder})",
            ]
        )

    def function(self):
        """It differentiates no argument, since a trace cannot see an argument's history."""
        names, name = PARAMETERS + STATE + LOCALS, f"f{len(self.functions)}"
        body = ["u, v = x.detach(), y.detach()" + self.choice(["", "", "; next(calls)"])]
        body += [self.change(names, LOCALS) for _ in range(self.choice([0, 1, 2, 3, 5]))]
        body += [f"x.assign({self.expression(names)})"] * (self.random() < 0.15)
        body.append(f"return {self.fresh(names)}, {self.fresh(names, 1)}")
        self.functions.append(name)
        return "\n    ".join([f"@jit\ndef {name}(x, y, i, k):", *body])

    def call(self, names, rows):
        x, y = self.choices(names, k=2)
        y = y if self.random() < 0.7 else self.expression(names, 1)
        return (
            f"{self.choice(self.functions)}({x}, {y}, {rows}, {self.choice([0.5] * 4 + [-0.75])})"
        )

    def line(self):
        names, kind = PARAMETERS + STATE + RESULTS, self.random()
        a, b = self.sample(RESULTS, 2)
        holder, leaf = self.choice(PARAMETERS + STATE), self.choice(PARAMETERS)
        if kind < 0.3 and self.functions:
            call = f"{a}, {b} = {self.call(names, f'rows({self.randrange(3)})')}"
            return call if self.random() < 0.6 else f"for _ in range(3): {call}"
        if kind < 0.7:
            return self.change(names, RESULTS)
        return self.choice(
            [
                *[f"look({self.expression(names, 1)})"] * 4,
                *[f"look({leaf}.grad)", f"opt.lr = {self.choice([0.25, 0.0625])}"],
                f"{a} = {a} if {leaf}.grad is None else {leaf}.grad.detach().tanh()",
                f"backward({a}.sum(), None)",
                f"second_order({self.expression(names)} * {leaf}, {leaf})",
                f"fails(lambda: look({self.expression(names, 1)}[bad_rows()]))",
                f"fails(lambda: realize({holder}.assign({holder}[bad_rows()] * 0.5)))",
                f"fails(lambda: step(opt, {a}[bad_rows()]))",
            ]
        )

    def script(self):
        lines = [self.function() for _ in range(self.choice([0, 1, 1, 2]))]
        lines += [self.line() for _ in range(self.choice([4, 8, 16]))]
        ending = [f"look({x})" for x in [*PARAMETERS, *STATE, *RESULTS, "p.grad", "q.grad"]]
        return lines + self.sample(ending, len(ending))


def world(real, n, momentum, shown):
    """The names that a script uses, for real tensors or for the model."""

    def matrix(seed, requires_grad=False):
        array = np.random.default_rng(seed).uniform(-1, 1, (n, n))
        return Tensor(array, dtypes.f64, requires_grad) if real else Model(array, requires_grad)

    def rows(seed, offset=0):
        return (Tensor if real else Model)(
            np.random.default_rng(seed).integers(0, n, n, "i") + offset
        )

    def step(opt, *extra):
        if any(param.grad is not None for param in opt.params):
            opt.step(*extra)
        else:
            realize(*extra)

    def realize(*tensors):
        if real:
            Tensor.realize_all(*tensors)

    def second_order(x, leaf):
        kept, leaf.grad = leaf.grad, None
        backward(x.tanh().sum(), [leaf])
        first, leaf.grad = leaf.grad, None
        if first is not None:
            backward((first * leaf).sum(), [leaf])
        look(leaf.grad)
        leaf.grad = kept

    def backward(loss, params):
        try:
            if loss.requires_grad:
                loss.backward(params)
        except RuntimeError as error:
            if "before a parameter was assigned" not in str(error):
                raise

    def fails(action):
        with contextlib.suppress(IndexError):
            action()
            raise AssertionError("an index out of range was not noticed")

    def look(x):
        shown.append(None if x is None else x.numpy())

    names = {
        f.__name__: f for f in (matrix, rows, step, realize, second_order, backward, fails, look)
    }
    names |= {"SGD": nn.SGD if real else ModelSGD, "jit": jit if real else lambda f: f}
    names["calls"] = itertools.count()  # A function that takes from it is never replayed.
    return names | {"momentum": momentum, "bad_rows": lambda: rows(0, n)}


def run(lines, n, momentum):
    """Raise unless the script shows the same on tensors as on the model."""
    expected, got = [], []
    model, real = world(False, n, momentum, expected), world(True, n, momentum, got)
    for line in [*SETUP, *lines]:
        exec(line, model)
        exec(line, real)
        for value, wanted in zip(got, expected, strict=True):
            assert (value is None) == (wanted is None), line
            if wanted is not None:
                tolerance = 1e-9 * max(np.abs(wanted).max(), 1)
                np.testing.assert_allclose(value, wanted, rtol=0, atol=tolerance, err_msg=line)
        expected.clear()
        got.clear()


def random_script(seed):
    """The arguments of `run`, and the settings to run it under."""
    writer = Writer(seed)
    chosen = writer.choice([{}, {}, {}, {"threads": 3}, {"opt": 0}, {"check_jit": True}])
    return (writer.script(), writer.n, writer.choice([0.0, 0.5])), chosen


class Interpreted:
    """An executable that interprets its graph, and overwrites every input that it may."""

    compiled = 0

    def __init__(self, graph, donated):
        self.graph = graph
        self.buffers = {x.arg.slot: x for x in graph.toposort() if x.op is Ops.BUFFER}
        spare, outputs = {slot: self.buffers[slot].arg[1:] for slot in sorted(donated)}, []
        for result in graph.src:
            layout = result.dtype, math.prod(result.shape)
            slot = next((slot for slot in spare if spare[slot] == layout), None)
            spare.pop(slot, None)
            outputs.append(Output(Layout(*layout), slot))
        self.lengths = tuple(lengths_of(graph))
        slots = [x.arg.slot for x in graph.toposort(enter_calls=False) if x.op is Ops.PARAM]
        scalars = (None,) * (1 + max(slots, default=-1)) + (dtypes.i64,) * len(self.lengths)
        fields = {"kernels": (), "inputs": (), "scalars": scalars, "arena_bytes": 0}
        fields |= {"lengths": self.lengths, "conditions": tuple(size_conditions(graph))}
        self.program = Program(target=self, outputs=tuple(outputs), **fields)

    def run(self, inputs, outputs, scalars, finished=None):
        lengths = dict(zip(map(repr, reversed(self.lengths)), reversed(scalars)))
        graph, arrays = self.graph.resized(lengths) if lengths else self.graph, [None] * len(inputs)
        for slot, node in self.buffers.items():
            arrays[slot] = np.empty(resized(node.shape, lengths), STORED_AS[node.dtype])
            inputs[slot].read(memoryview(arrays[slot]))
        for buffer, result in zip(outputs, interpret(graph, arrays, scalars)):
            buffer.write(memoryview(result.tobytes()))
        if finished is not None:
            finished[0] = 1


@contextlib.contextmanager
def interpreted():
    def program_for(graph, device, options, donated, *_):
        return Interpreted(graph, donated).program, False

    with (
        mock.patch.object(builds, "program_for", program_for),
        mock.patch("uopc.runtime.cpu.CPUDevice.load", lambda self, program: program.target),
    ):
        cache.forget_plans()
        try:
            yield
        finally:
            cache.forget_plans()


def failure_of(lines, *rest):
    try:
        run(lines, *rest)
    except NameError:
        return None
    except Exception as error:
        return error
    return None


def smaller(lines):
    for at, line in reversed(list(enumerate(lines))):
        yield lines[:at] + lines[at + 1 :]
        parts = line.split("\n")
        for cut in range(3, len(parts) - 1):
            yield [*lines[:at], "\n".join(parts[:cut] + parts[cut + 1 :]), *lines[at + 1 :]]


def shrunk(lines, rest, error):
    while True:
        alike = (x for x in smaller(lines) if type(failure_of(x, *rest)) is type(error))
        if (found := next(alike, None)) is None:
            return lines
        lines = found


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--interpreted", action="store_true")
    given, failures = parser.parse_args(), 0
    for seed in range(given.first, given.stop):
        (lines, *rest), chosen = random_script(seed)
        with settings(**chosen), interpreted() if given.interpreted else contextlib.nullcontext():
            if (error := failure_of(lines, *rest)) is not None:
                failures, lines = failures + 1, shrunk(lines, rest, error)
                print(f"seed {seed}, size and momentum {rest}, {chosen}:", *lines, sep="\n")
                print(f"# {failure_of(lines, *rest)!r:.300}\n", flush=True)
    print(f"{failures} of {given.stop - given.first} scripts failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
