"""Seeded random functions, called at changing sizes, must do what they do with fixed shapes.

Each call's values, gradients, updated state and errors are compared. The fixed shapes are
interpreted. All memory that a call is given holds NaN, so a read beyond a length shows.

    python fuzz_lengths.py 0 100                  seeds 0 to 99; a failure is shrunk and shown
    python fuzz_lengths.py 0 100 --device cuda-sim
    python fuzz_lengths.py 0 1000 --interpreted   the tensor layer alone
"""

import argparse
import contextlib
import random
import sys
from unittest import mock

import numpy as np
from fuzz_scripts import interpreted

from uopc.runtime.cpu import memory
from uopc.runtime.cpu.native import ffi
from uopc.tensor import Tensor, dtypes, jit, settings
from uopc.tensor.autograd import gradients
from uopc.tensor.plans import cache, deferring, families, policy

# `x` and `y` have the shape (a, b, c) at first, `longer` (a, b + 1, c), `flat` (a * b, c), `table`
# (5, c) and `ids` (a, b). These lines need `x` as it was given.
OPENINGS = [
    "x = x * y",
    "x = x + longer[:, 1:] - longer[:, :-1]",
    "x = (x.reshape(x.shape[0] * x.shape[1], x.shape[2]) * flat).reshape(x.shape)",
    "x = x * table[ids]",
    "x = Tensor.cat([x, longer], 1)",
    "x = x.scaled_dot_product_attention(y, y, is_causal=True)",
    "x = x.scaled_dot_product_attention(longer, longer)",
    "x = x @ table.T",
    "x = x * (x @ table.T).reshape(-1, 5).cross_entropy(ids.flatten(), reduction='sum')",
    "x = x * x[ids > 1].sum()",
    "x = (x > y).where(x, y * 0.5)",
]
# These take any tensor of three axes, and give one. `{0}` is an axis, and `{1}` indexes up to it.
STEPS = [
    "x = x.tanh()",
    "x = x.permute(1, 2, 0)",
    "x = x.transpose(1, 2)",
    "x = x.flip({0})",
    "x = x[{1}1:]",
    "x = x[{1}:-1]",
    "x = x[{1}::2]",
    "x = x[{1}-3:]",
    "x = x[{1}-1].unsqueeze({0})",
    "x = x[{1}x.shape[{0}] // 2 :]",
    "x = x[{1}offset : offset + 2]",
    "x = Tensor.cat([x, x[{1}:1] * 0.5], {0})",
    "x = Tensor.cat([x, -x], {0})",
    "x = Tensor.stack([x, x * x], {0}).flatten({0}, {0} + 1)",
    "x = x.pad([(0, 0), (1, 2), (0, 1)])",
    "x = x.reshape(x.shape[0], x.shape[1] * x.shape[2], 1)",
    "x = x.flatten(0, 1)[None]",
    "x = x.squeeze({0}).sum(0)[None].reshape(1, 1, -1)",
    "x = x.roll(1, {0})",
    "x = x.softmax({0})",
    "x = x.layer_norm()",
    "x = x - x.mean({0}, keepdim=True)",
    "x = x * x.sum({0}, keepdim=True).tanh()",
    "x = x - x.max({0}, keepdim=True)",
    "x = x.cumsum({0}).tanh()",
    "x = (x @ x.transpose(1, 2)).tanh()",
    "x = x.tril()",
    "x = x / (x.shape[{0}] + 1)",
    "x = x + Tensor.arange(x.shape[2]).cast(x.dtype) * 0.125",
    "x = x * Tensor.ones(x.shape[1], 1, dtype=x.dtype)",
    "x = x[:, None].conv2d(kernel, padding=1)[:, 0]",
    "x = x[:, None].conv2d(kernel, stride=2)[:, 0]",
    "x = x[:, None].avg_pool2d(2)[:, 0]",
    "x = x[:, None].max_pool2d(2)[:, 0]",
    "x = x.clone(); x[{1}:1] = 0.25",
    "x = x if x.shape[{0}] > 4 else -x",
    "x = x * 0.5 if x.shape[{0}] % 2 else x",
    "x = x.dropout(0.25)",
    "x = x + Tensor.randn(*x.shape, dtype=x.dtype)",
    "x = x.sort({0}).values",
    "x = x * x.argmax({0}, keepdim=True)",
    "x = x.repeat(1, 2, 1)",
    "x = x.chunk(2, {0})[0]",
    "x = x.unflatten({0}, (-1, 2)).sum({0} + 1)",
    "x = x.pad([(0, 0), (1, 1), (0, 0)], mode='reflect')",
    "x = x * x.var({0}, keepdim=True)",
    "x = Tensor.einsum('abc,adc->abd', x, x).tanh()",
    "x = x.contiguous()",
    "x = x.realize()",
    "state.assign(state * 0.5 + x.detach().sum())",
]
FUNCTION = """\
def function(x, y, longer, flat, table, ids, offset):
    leaves = [x, y, longer, flat, table, kernel]
    kernel.grad = None
    {}
    loss = (x * x.sin()).sum()
    loss.backward(leaves)
    return [x, loss, *[leaf.grad for leaf in leaves]]
"""


def random_case(seed):
    """The lines of a function, and the sizes a, b and c and the offset of each call."""
    chance = random.Random(seed)
    lines = [chance.choice(OPENINGS)] * (chance.random() < 0.7)
    for _ in range(chance.choice([1, 2, 3, 5])):
        axis = chance.randrange(3)
        lines.append(chance.choice(STEPS).format(axis, ":, " * axis))
    fixed = [chance.choice([1, 3, 4, 8]) if chance.random() < 0.4 else None for _ in range(3)]
    fixed[chance.randrange(3)] = None
    calls = []
    for number in range(8):
        sizes = [*range(2, 10), 17] + [0, 0, 1, 1] * (number > 1 or chance.random() < 0.2)
        calls.append((*[size or chance.choice(sizes) for size in fixed], chance.randrange(4)))
    return lines, calls + [calls[chance.randrange(8)]] * 3


def outcomes(lines, calls, wrap):
    """For each call, the arrays that it gave, or its error."""

    def tensor(*shape):
        return Tensor(numbers.uniform(-1, 1, shape), dtypes.f64, requires_grad=True)

    Tensor.manual_seed(0)
    numbers, found = np.random.default_rng(0), []
    names = {"Tensor": Tensor, "kernel": tensor(1, 1, 3, 3), "state": tensor(2).detach().clone()}
    exec(FUNCTION.format("\n    ".join(lines)), names)
    function = wrap(names["function"])
    for a, b, c, offset in calls:
        shapes = [(a, b, c), (a, b, c), (a, b + 1, c), (a * b, c), (5, c)]
        given = [*[tensor(*shape) for shape in shapes], Tensor(numbers.integers(0, 5, (a, b)))]
        try:
            results = [*function(*given, offset * ("offset" in "".join(lines))), names["state"]]
            Tensor.realize_all(*results)
            found.append([result.numpy() for result in results])
        except (ValueError, IndexError) as error:
            found.append(repr(error))
            # Under jit, a call that raises has no effects.
            names["state"].assign(0).realize()
            Tensor.manual_seed(len(found))
    return found


@contextlib.contextmanager
def spoiled_memory():
    take = memory.Pool.take

    def spoiled(pool, nbytes):
        block = take(pool, nbytes)
        ffi.memmove(block[1], b"\xff" * nbytes, nbytes)
        return block

    with mock.patch.object(memory.Pool, "take", spoiled):
        yield


def new_gradients():
    """Or `backward` would reuse the operations that the other run made."""
    gradients._differentiate.cache_clear()
    return mock.patch.dict(deferring._FAMILIES, clear=True)


def run(lines, calls, *, jitted=False, device="cpu", compiled=True):
    """Raise unless plans with lengths agree with fixed shapes."""
    refusal = mock.patch.object(families.Family, "generalised", side_effect=ValueError("fixed"))
    with interpreted(), refusal, new_gradients():
        expected = outcomes(lines, calls, lambda function: function)
    with (
        contextlib.nullcontext() if compiled else interpreted(),
        spoiled_memory(),
        new_gradients(),
        settings(device=device),
        mock.patch.object(policy, "STREAK", 3),
    ):
        got = outcomes(lines, calls, jit if jitted else lambda function: function)
    cache.forget_plans()
    for call, ours, theirs in zip(calls, got, expected, strict=True):
        if isinstance(ours, str) or isinstance(theirs, str):
            assert ours == theirs, call
            continue
        for value, wanted in zip(ours, theirs, strict=True):
            tolerance = 1e-9 * np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            np.testing.assert_allclose(value, wanted, 0, tolerance, err_msg=str(call), strict=True)


def failure_of(lines, calls, **options):
    try:
        run(lines, calls, **options)
    except Exception as error:
        return error
    return None


def shrunk(lines, calls, **options):
    for at in reversed(range(len(lines))):
        if len(lines) > 1 and failure_of(fewer := lines[:at] + lines[at + 1 :], calls, **options):
            lines = fewer
    for at in reversed(range(len(calls))):
        if failure_of(lines, fewer := calls[:at] + calls[at + 1 :], **options):
            calls = fewer
    return lines, calls


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--interpreted", action="store_true")
    given, failures = parser.parse_args(), 0
    for seed in range(given.first, given.stop):
        options = {"jitted": seed % 2, "device": given.device, "compiled": not given.interpreted}
        if failure_of(*random_case(seed), **options) is not None:
            failures, (lines, calls) = failures + 1, shrunk(*random_case(seed), **options)
            print(f"seed {seed}, {options}, calls {calls}:", *lines, sep="\n")
            print(f"# {failure_of(lines, calls, **options)!r:.400}\n", flush=True)
    print(f"{failures} of {given.stop - given.first} functions failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
