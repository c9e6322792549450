"""Compares expressions with PyTorch: shape, dtype, value, gradient, and gradient of the gradient.

A case is an expression and its inputs. Many cases share one plan, since each plan starts gcc.
"""

import functools
import math
import zlib
from typing import NamedTuple

import numpy as np
import pytest

from uopc.tensor import Tensor, dtypes

torch = pytest.importorskip("torch")

CASES_PER_PLAN = 24
TYPES = {
    torch.bool: dtypes.bool,
    torch.int8: dtypes.i8,
    torch.uint8: dtypes.u8,
    torch.int16: dtypes.i16,
    torch.int32: dtypes.i32,
    torch.int64: dtypes.i64,
    torch.float16: dtypes.f16,
    torch.bfloat16: dtypes.bf16,
    torch.float32: dtypes.f32,
    torch.float64: dtypes.f64,
}
TOLERANCES = {dtypes.f16: 2e-3, dtypes.bf16: 1.6e-2, dtypes.f32: 2e-5, dtypes.f64: 1e-11}
SHARED = {"inf": math.inf, "nan": math.nan}


class Input(NamedTuple):
    """Random elements in [low, high). If `strided`, uopc reads them through views."""

    shape: tuple
    low: float = -2.0
    high: float = 2.0
    dtype: object = torch.float32
    strided: bool = False


def floats(*shape, **options):
    return Input(shape, **options)


def ints(*shape, low=-9, high=9, dtype=torch.int32, strided=False):
    return Input(shape, low, high, dtype, strided)


def indices(*shape, high, low=0):
    return Input(shape, low, high, torch.int64)


def bools(*shape):
    return Input(shape, 0, 2, torch.bool)


def layouts(**options):
    """An empty, a scalar, a prime-sized and a non-contiguous input."""
    shapes = [(0, 3), (), (3, 37)]
    return [*[Input(shape, **options) for shape in shapes], Input((5, 7), strided=True, **options)]


class Case:
    """`ours`, and `theirs` unless it reads the same, with gradients up to `order`."""

    def __init__(self, ours, theirs=None, order=2, **inputs):
        self.ours, self.theirs, self.order, self.inputs = ours, theirs or ours, order, inputs
        kinds = [_label(spec) for spec in inputs.values()]
        self.name = f"{ours} on {' '.join(kinds)}"

    @functools.cached_property
    def pairs(self):
        """What to compare: (description, our lazy tensor, their tensor)."""
        random = np.random.default_rng(zlib.crc32(self.name.encode()))
        theirs = {name: _draw(spec, random) for name, spec in self.inputs.items()}
        wanted = [name for name in theirs if theirs[name].is_floating_point() and self.order]
        ours = {name: _ours(theirs[name], self.inputs[name], name in wanted) for name in theirs}
        for name in wanted:
            theirs[name].requires_grad_()
        got = eval(self.ours, {"Tensor": Tensor, "dtypes": dtypes, **SHARED, **ours})
        names = {"torch": torch, "Tensor": torch, "F": torch.nn.functional}
        want = eval(self.theirs, {**names, **SHARED, **theirs})
        results = zip(*[x if isinstance(x, tuple) else (x,) for x in (got, want)], strict=True)
        pairs = level = [("value", a, b) for a, b in results]
        for order in range(1, self.order + 1):
            leaves = {name: (ours[name], theirs[name]) for name in wanted}
            level = _gradients(level, leaves, random, order)
            pairs = pairs + level
        return pairs


def _label(spec):
    if not isinstance(spec, Input):
        return "given"
    return f"{TYPES[spec.dtype]}{list(spec.shape)}{'s' * spec.strided}"


def _draw(spec, random):
    if not isinstance(spec, Input):
        return torch.tensor(spec)
    sample = random.uniform if spec.dtype.is_floating_point else random.integers
    return torch.tensor(np.asarray(sample(spec.low, spec.high, spec.shape))).to(spec.dtype)


def _array(tensor):
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def _ours(tensor, spec=None, requires_grad=False):
    if not getattr(spec, "strided", False):
        return Tensor(_array(tensor), TYPES[tensor.dtype], requires_grad)
    stored = Tensor(np.flip(_array(tensor), 0).T, TYPES[tensor.dtype], requires_grad)
    return stored.permute(*reversed(range(tensor.ndim))).flip(0)


def _gradients(results, leaves, random, order):
    """The gradients of a random weighted sum of `results`."""
    ours, theirs = [], []
    for _, a, b in results:
        if b.requires_grad and a.shape == b.shape:
            weights = _draw(Input(a.shape, dtype=b.dtype), random)
            ours.append((a * _ours(weights)).sum().double())
            theirs.append((b * weights).sum().double())
    if not ours:
        return []
    for a, _ in leaves.values():
        a.grad = None
    sum(ours).backward([a for a, _ in leaves.values()])
    wanted = [b for _, b in leaves.values()]
    found = torch.autograd.grad(sum(theirs), wanted, create_graph=True, allow_unused=True)
    return [
        (f"gradient {order} of {name}", a.grad, gradient)
        for (name, (a, _)), gradient in zip(leaves.items(), found)
        if gradient is not None
    ]


@functools.cache
def _realize_together(batch):
    try:
        Tensor.realize_all(*[ours for case in batch for _, ours, _ in case.pairs])
    except Exception:  # Each case then runs alone, and only the one at fault fails.
        return


def compare(cases):
    """A test function for these cases."""

    @pytest.mark.parametrize("number", range(len(cases)), ids=[case.name for case in cases])
    def test(number):
        first = number - number % CASES_PER_PLAN
        _realize_together(tuple(cases[first : first + CASES_PER_PLAN]))
        for what, ours, theirs in cases[number].pairs:
            assert (ours.shape, ours.dtype) == (tuple(theirs.shape), TYPES[theirs.dtype]), what
            got, want = ours.numpy(), _array(theirs)
            if not ours.dtype.is_float:
                np.testing.assert_array_equal(got, want, err_msg=what)
                continue
            # The error of a sum follows its terms, so the absolute part scales with the data.
            tolerance = TOLERANCES[ours.dtype]
            scale = float(np.abs(want[np.isfinite(want)]).max(initial=0.1))
            np.testing.assert_allclose(got, want, tolerance, tolerance * scale, err_msg=what)

    test.cases = cases
    return test
