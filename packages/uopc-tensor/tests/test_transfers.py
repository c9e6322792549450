"""Gradients through `to(device)`, with the simulator as the second device."""

import gc
import weakref

import pytest

from uopc import nn
from uopc.tensor import Tensor, no_grad

FAR = "cuda-sim"


def test_a_gradient_goes_back_along_every_path():
    w, v = Tensor([1.0, 2.0], requires_grad=True), Tensor([3.0, 4.0], None, True, FAR)
    unused, hidden = Tensor([1.0], requires_grad=True), w * w
    loss = ((hidden.to(FAR) * v + w.to(FAR)).to("cpu") + hidden).sum()
    loss.backward([w, v, hidden, unused])
    assert (w.grad.device, w.grad.tolist()) == ("cpu", [9, 21])
    assert (v.grad.device, v.grad.tolist()) == (FAR, [1, 4])
    assert (hidden.grad.tolist(), unused.grad.tolist()) == ([4, 5], [0])
    loss.backward()
    assert (w.grad.tolist(), v.grad.tolist()) == ([18, 42], [2, 8])


def test_such_a_gradient_can_be_differentiated():
    w = Tensor([1.0, 2.0], requires_grad=True)
    far = (w * w).to(FAR)
    (far * far).sum().backward()
    slope, w.grad = w.grad, None
    slope.sum().backward()
    assert (slope.tolist(), w.grad.tolist()) == ([4, 32], [12, 48])


def test_the_copy_of_a_parameter_is_one_too_and_does_not_keep_the_first_alive():
    near = Tensor([1.0, 2.0], requires_grad=True)
    far, storage = near.to(FAR), weakref.ref(near._value.data)
    assert near.to("cpu") is near
    (far * far).sum().backward()
    assert far.is_leaf and far.grad.tolist() == near.grad.tolist() == [2, 4]
    del near
    gc.collect()
    far.grad = None
    (far * far).sum().backward()
    nn.SGD([far], lr=0.25).step()
    assert (far.tolist(), storage()) == ([0.5, 1], None)


def test_a_gradient_goes_back_past_copies_that_are_gone():
    w = Tensor([1.0, 2.0], requires_grad=True)
    far = w.to(FAR)
    near = far.to("cpu")
    last = near.to(FAR).to("cpu")
    (last * last).sum().backward()
    assert w.grad.tolist() == far.grad.tolist() == near.grad.tolist() == [2, 4]
    del far, near
    (last * last).sum().backward()
    assert w.grad.tolist() == [4, 8]


def test_a_copy_keeps_a_history_only_as_other_results_do():
    w = Tensor([1.0, 2.0], requires_grad=True)
    with no_grad():
        assert not (w * w).to(FAR).requires_grad
    loss = (w * w).to(FAR).sum()
    w.assign(0)
    with pytest.raises(RuntimeError, match="before a parameter was assigned"):
        loss.backward()
