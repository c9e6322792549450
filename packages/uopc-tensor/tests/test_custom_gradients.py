"""`custom_vjp`: a gradient of the user's own."""

import pickle

import numpy as np
import pytest
from jit_checks import counted

from uopc.tensor import Tensor, custom_vjp, jit, no_grad

each_way = pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["plain", "jit"])


def defined(fun, fwd, bwd, **options):
    made = custom_vjp(fun, **options)
    made.defvjp(fwd, bwd)
    return made


clipped = defined(
    lambda x, limit=1.0: x,
    lambda x, limit: (x, None),
    lambda limit, _, g: (g.clamp(-limit, limit),),
    nondiff_argnums=(1,),
)


def gradient(loss, x):
    x.grad = None
    loss.backward()
    return x.grad


@each_way
def test_bwd_gets_the_whole_gradient_of_the_result(wrap):
    x = Tensor([0.25, 3.0], requires_grad=True)

    @wrap
    def run(limit):
        y = clipped(x, limit=limit)
        return y.detach(), gradient((y * y).sum() + x.sum(), x)

    for limit in (1.0, 2.0, 3.0):
        assert [each.tolist() for each in run(limit)] == [[0.25, 3], [1.5, limit + 1]]


@each_way
def test_arguments_and_results_may_be_nested(wrap):
    def fun(pair, table, scale):
        return {"product": pair[0] * pair[1], "at": pair[0].argmax(), "unused": table["w"] * scale}

    def bwd(pair, g):
        assert g["at"] is None
        return (g["product"] * pair[1] * 10, None), {"w": g["unused"] + 7}, None

    product = defined(fun, lambda *args: (fun(*args), args[0]), bwd)
    a, b, w = (Tensor([x], requires_grad=True) for x in (2.0, 3.0, 4.0))
    wrap(lambda: product((a, b), {"w": w}, 2.0)["product"].sum().backward())()
    assert [x.grad.item() for x in (a, b, w)] == [30, 0, 7]


def test_fwd_may_call_the_function_and_bwd_is_differentiated_in_turn():
    cube = defined(lambda x: x * x * x, lambda x: (cube(x), x), lambda x, g: (g * x * x * 5,))
    x = Tensor(2.0, requires_grad=True)
    cube(x).backward()
    first = x.grad
    assert (first.item(), gradient(first, x).item()) == (20, 20)


def test_what_bwd_detaches_has_no_second_derivative():
    same = defined(lambda x: x, lambda x: (x, x), lambda x, g: ((g * x).detach() + g * x,))
    x = Tensor(2.0, requires_grad=True)
    same(x).backward()
    assert gradient(x.grad, x).item() == 1


def test_without_a_gradient_only_the_function_runs():
    plain = defined(lambda x: x + 1, pytest.fail, pytest.fail)
    with no_grad():
        assert plain(Tensor(1.0, requires_grad=True)).item() == 2
    assert plain(Tensor(1.0)).item() == 2


def test_jit_replays_it_until_what_bwd_reads_changes():
    state, weight = {"scale": 2.0}, Tensor(1.0)
    scaled = defined(lambda x: x, lambda x: (x, ()), lambda _, g: (g * state["scale"] * weight,))
    x = Tensor(1.0, requires_grad=True)
    run, traces = counted(lambda: gradient(scaled(x), x))
    assert [run().item(), weight.assign(Tensor(5.0)).item(), run().item()] == [2, 5, 10]
    assert len(traces) == 1
    state["scale"] = 3.0
    assert run().item() == 15
    scaled.defvjp(scaled.fwd, lambda _, g: (-g,))
    assert run().item() == -1


@each_way
def test_changing_sizes_share_a_plan(wrap, compiles):
    w = Tensor(1.0, requires_grad=True)
    run = wrap(lambda x: gradient((clipped(x * w) * x).sum(), w))
    for size in range(10, 16):
        assert run(Tensor(np.full(size, 3, "f"))).item() == 3 * size
    assert len(compiles) == 2


@each_way
def test_it_takes_what_a_mask_selects(wrap):
    x = Tensor([1.0, 2.0, 3.0], requires_grad=True)
    run = wrap(lambda least: gradient((clipped(x[x > least]) * 5).sum(), x))
    found = [run(Tensor(least)).tolist() for least in (0.0, 1.0, 2.0)]
    assert found == [[1, 1, 1], [0, 1, 1], [0, 0, 1]]


WEIGHT = Tensor([1.0, 2.0], requires_grad=True)


@pytest.mark.parametrize(
    ("fwd", "bwd", "error", "cause"),
    [
        (lambda x: x, None, TypeError, "fwd must return a pair"),
        (lambda x: (x * WEIGHT, ()), None, ValueError, "is not among its arguments"),
        (None, lambda _, g: g, TypeError, "bwd must return a tuple"),
        (None, lambda _, g: (1.0,), TypeError, r"bwd gave a float for f32\[2\]"),
        (None, lambda _, g: (g.sum(),), ValueError, r"of f32\[\] for an argument of f32\[2\]"),
        (None, lambda _, g: (g / g.max().item(),), ValueError, "no elements to read"),
    ],
)
def test_a_mistake_is_named(fwd, bwd, error, cause):
    wrong = defined(lambda x: x, fwd or (lambda x: (x, ())), bwd or pytest.fail)
    with pytest.raises(error, match=f"<lambda>: .*{cause}"):
        wrong(WEIGHT)


@custom_vjp
def named(x):
    return x


def test_it_is_pickled_by_its_name():
    assert pickle.loads(pickle.dumps(named)) is named


def test_it_needs_its_rules():
    with pytest.raises(RuntimeError, match="call defvjp"):
        named(WEIGHT)
    with pytest.raises(TypeError, match="defvjp takes two functions"):
        named.defvjp(named, None)
