"""Whose gradient is whose, and how long a history lasts."""

import weakref

import pytest

from uopc.tensor import Tensor, no_grad, settings


def parameter(*elements):
    return Tensor(elements, requires_grad=True)


def test_without_params_every_leaf_gets_its_gradient():
    a, b, unused, constant = parameter(1.0), parameter(2.0), parameter(3.0), Tensor([4.0])
    (a * b * constant).sum().backward()
    assert (a.grad.item(), b.grad.item(), unused.grad, constant.grad) == (8, 4, None, None)


def test_a_listed_parameter_gets_zeros_if_unused_and_nothing_if_frozen():
    a, unused, frozen = parameter(1.0), parameter(2.0), Tensor([3.0])
    (a * frozen).sum().backward([a, unused, frozen, a])
    assert (a.grad.item(), unused.grad.item(), frozen.grad) == (3, 0, None)


def test_detach_and_no_grad_stop_a_gradient():
    x = parameter(3.0)
    with no_grad():
        silent = x * x
    (x * x.detach() + silent + x.clone()).sum().backward()
    assert not silent.requires_grad and x.grad.item() == 4


def test_gradients_of_gradients_of_gradients():
    x = parameter(2.0)
    y, found = x * x * x * x, []
    for _ in range(3):
        x.grad = None
        y.sum().backward([x])
        y = x.grad
        found.append(y.item())
    assert found == [32, 48, 48]


def test_a_penalty_on_the_gradients_of_two_parameters():
    a, b = parameter(2.0), parameter(3.0)
    (a * a * b).sum().backward()
    penalty = a.grad * a.grad + b.grad  # 4a²b² + a²
    a.grad = b.grad = None
    penalty.sum().backward()
    assert (a.grad.item(), b.grad.item()) == (148, 96)


def test_a_gradient_depends_on_the_intermediates_of_its_loss():
    h = parameter(1.0) * 3
    (h * h * h).sum().backward([h])
    slope, h.grad = h.grad, None
    slope.sum().backward([h])
    assert (slope.item(), h.grad.item()) == (27, 18)


def test_create_graph_false_gives_constants():
    x = parameter(3.0)
    (x * x).sum().backward(create_graph=False)
    assert not x.grad.requires_grad and x.grad.item() == 6


def test_a_history_serves_several_times():
    x = parameter(1.0, 2.0)
    y = x * x
    y.backward(gradient=Tensor([1.0, 10.0]))
    assert x.grad.tolist() == [2, 40]
    y.sum().backward()
    assert x.grad.tolist() == [4, 44]


def test_a_lazy_gradient_is_that_of_the_parameter_as_it_was():
    w = parameter(1.0, 2.0)
    h = (w * w).realize()
    (h * w).sum().backward()
    w.assign(w * 10).realize()
    assert (w.grad.tolist(), w.tolist()) == ([3, 12], [10, 20])


def test_assigning_one_parameter_leaves_the_history_of_another():
    a, b = parameter(1.0), parameter(2.0)
    of_a, of_b = (a * a).sum(), (b * b).sum()
    Tensor.realize_all(of_a, of_b)
    a.assign(5.0)
    of_b.backward()
    assert b.grad.item() == 4
    with pytest.raises(RuntimeError, match="before a parameter was assigned"):
        (of_a + of_b).backward()


def test_an_in_place_operation_passes_gradients_but_a_parameter_stays_a_leaf():
    w, total = parameter(2.0), Tensor([1.0])
    total += w * w
    total.sum().backward()
    with no_grad():
        w -= w.grad
    assert (w.item(), w.requires_grad, w.is_leaf, total.is_leaf) == (-2, True, True, False)


@pytest.mark.parametrize("look", ["never", "before backward", "after backward", "at the end"])
def test_a_kept_loss_keeps_no_batch_and_no_old_weights(look):
    w, losses, batches = parameter(1.0, 2.0), [], []
    for _ in range(5):
        batch = Tensor([1.0, 1.0])
        batches.append(weakref.ref(batch._value.data))
        loss = (w * w * batch).sum()
        if look == "before backward":
            loss.item()
        w.grad = None
        loss.backward()
        if look == "after backward":
            loss.item()
        w.assign(w - 0.25 * w.grad)
        if look == "at the end":
            loss.item()
        losses.append(loss)
    assert [batch() for batch in batches[:3]] == [None] * 3
    assert [loss.item() for loss in losses] == [5 / 4**step for step in range(5)]


def test_reading_the_loss_and_each_gradient_runs_one_plan(capsys):
    a, b = parameter(1.0), parameter(2.0)
    loss = (a * b).sum()
    loss.backward()
    with settings(debug=1):
        assert (loss.item(), a.grad.item(), b.grad.item()) == (2, 2, 1)
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: (x * 2).backward(), r"one element, got the shape \(2,\)"),
        (lambda x: x.detach().sum().backward([x]), "no tensor that requires a gradient"),
        (lambda x: x.sum().backward([Tensor([1.0])]), "none of the given tensors"),
        (lambda x: x.sum().backward([1.0]), "expected a Tensor, got a float"),
        (lambda x: x.backward(gradient=Tensor([1.0])), r"must be f32\[2\] on cpu, got f32\[1\]"),
        (lambda x: setattr(x, "grad", Tensor([1, 2])), r"must be f32\[2\] on cpu, got i64\[2\]"),
    ],
)
def test_a_mistake_is_named(misuse, message):
    x = parameter(1.0, 2.0)
    with pytest.raises((TypeError, ValueError), match=message):
        misuse(x)
    assert x.grad is None
