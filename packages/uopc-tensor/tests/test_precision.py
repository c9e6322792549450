"""`settings(precision=...)`: what `fast` rewrites, and that the default leaves it alone."""

import numpy as np
import pytest

from uopc.tensor import Tensor, jit, plan, settings
from uopc.tensor.context.config import from_environment


def normal(*shape):
    return Tensor(np.random.default_rng(0).standard_normal(shape, "f"), requires_grad=True)


def flops(*tensors):
    return sum(kernel.flops for kernel in plan(*tensors).kernels)


def test_fast_does_less_work_in_a_convolution_and_both_its_gradients():
    x, w = normal(2, 96, 15, 16), normal(96, 96, 3, 3)

    def results():
        x.grad = w.grad = None
        y = x.conv2d(w, padding=1)
        (y * normal(*y.shape).detach()).sum().backward([x, w])
        tensors = y, x.grad, w.grad
        return list(zip([*map(flops, tensors)], [each.numpy() for each in tensors]))

    exact = results()
    with settings(precision="fast"):
        for (less, got), (work, wanted) in zip(results(), exact, strict=True):
            assert less < 0.6 * work
            assert np.abs(got - wanted).max() < 1e-4 * np.abs(wanted).max()


def test_a_replay_keeps_to_the_precision_in_force():
    x, w = normal(2, 96, 15, 16).detach(), normal(96, 96, 3, 3).detach()
    convolve = jit(lambda x, w: x.conv2d(w, padding=1))
    exact = x.conv2d(w, padding=1).numpy()
    for _ in range(2):
        with settings(precision="fast"):
            assert not np.array_equal(convolve(x, w).numpy(), exact)
        assert np.array_equal(convolve(x, w).numpy(), exact)


def test_an_unknown_precision_is_refused():
    assert from_environment({"UOPC_PRECISION": "Fast"}).precision == "fast"
    with pytest.raises(ValueError, match=r"UOPC_PRECISION must be one of .* bf16, got 'high'"):
        from_environment({"UOPC_PRECISION": "high"})
    with pytest.raises(ValueError, match="precision must be one"), settings(precision="high"):
        pass
