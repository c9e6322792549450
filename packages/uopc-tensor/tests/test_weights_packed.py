"""Weights are packed once, shared between plans, freed with their tensors, and never stale."""

import copy
import gc
import random
import threading
import weakref

import numpy as np
import pytest

from uopc import nn
from uopc.tensor import Tensor, dtypes, explain, jit, no_grad, plan, settings
from uopc.tensor.plans import cache, setups

DEPTH, WIDTH = 256, 320  # Large enough for the original to be given up.


def integers(*shape, seed=0):
    """Sums of their products are exact in any order."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)


X, W = integers(3, DEPTH), integers(DEPTH, WIDTH, seed=1)


@pytest.fixture
def made(monkeypatch):
    """A weak reference to what each set-up program has made, with whether it was an undoing."""
    runs, run = [], setups._Maker.run

    def counted(self, sources, *, backwards=False):
        result = run(self, sources, backwards=backwards)
        runs.append((weakref.ref(result), backwards))
        return result

    monkeypatch.setattr(setups._Maker, "run", counted)
    with settings(device="cpu"):
        yield runs


def test_plans_of_all_sizes_share_one_packed_copy_and_the_original_goes(made):
    w = Tensor(W)
    original, product = weakref.ref(w._value.data), jit(lambda x: x @ w)
    for rows in (3, 3, 20, 50, *[1] * 20):
        x = integers(rows, DEPTH)
        np.testing.assert_array_equal(product(Tensor(x)).numpy(), x @ W)
    assert len(made) == 1
    assert original() is None


def test_a_weight_that_was_given_up_can_still_be_used_in_every_way(made, tmp_path):
    layer = nn.Linear(DEPTH, WIDTH)
    before = {name: x.numpy() for name, x in nn.state_dict(layer).items()}
    with no_grad():
        result = layer(Tensor(X)).numpy()
    assert len(made) == 1
    nn.save(nn.state_dict(layer), tmp_path / "layer.safetensors")
    other = nn.Linear(DEPTH, WIDTH)
    nn.load_state_dict(other, nn.load(tmp_path / "layer.safetensors"))
    for model in (layer, other):
        for name, x in nn.state_dict(model).items():
            np.testing.assert_array_equal(x.numpy(), before[name])
    assert [undone() for undone, _ in made[1:]] == [None] * (len(made) - 1)
    for name, x in nn.state_dict(layer).items():
        np.testing.assert_array_equal((x + 1).numpy(), before[name] + 1)
    with no_grad():
        np.testing.assert_array_equal(copy.deepcopy(layer)(Tensor(X)).numpy(), result)


def test_the_packed_copy_is_freed_with_the_weight(made):
    weights = [Tensor(W)]
    product = jit(lambda x: x @ weights[0])
    product(Tensor(X))
    gc.disable()
    try:
        weights.clear()
        assert [packed() for packed, _ in made] == [None]
    finally:
        gc.enable()


def _assigned(w):
    w.assign(w + 1)


def _assigned_now(w):
    w.assign(w + 1).realize()


def _assigned_data(w):
    w.assign(Tensor(w.numpy() + 1))


def _set_item(w):
    w[5] = w[5] + 1


def _in_a_thread(w):
    thread = threading.Thread(target=_assigned_now, args=(w,))
    thread.start()
    thread.join()


@pytest.mark.parametrize("width", [32, WIDTH])
@pytest.mark.parametrize(
    "change", [_assigned, _assigned_now, _assigned_data, _set_item, jit(_assigned), _in_a_thread]
)
def test_an_assignment_is_seen_and_costs_one_packing(made, change, width):
    expected = W[:, :width].copy()
    w = Tensor(expected)
    product = jit(lambda x: x @ w)
    for step in range(1, 5):
        for _ in range(3):
            np.testing.assert_array_equal(product(Tensor(X)).numpy(), X @ expected)
        assert sum(not backwards for _, backwards in made) == step
        for _ in range(2):
            change(w)
            expected[5 if change is _set_item else ...] += 1
    assert sum(packed() is not None and not backwards for packed, backwards in made) <= 1


def test_training_packs_nothing_and_is_seen_by_inference(made):
    w = Tensor(W, requires_grad=True)
    optimizer, x = nn.SGD([w], 1.0), Tensor(X)

    @jit
    def train():
        optimizer.zero_grad()
        (x @ w).sum().backward()
        optimizer.step()

    infer = jit(no_grad()(lambda x: x @ w))
    train(), train(), (x @ w).numpy()
    assert not made
    for step in range(2, 5):
        np.testing.assert_array_equal(infer(x).numpy(), X @ (W - step * X.sum(0)[:, None]))
        train()


def test_arguments_and_arrays_are_not_weights(made):
    array = W.copy()
    nested, bound = jit(lambda x, p: x @ p["w"]), jit(lambda x: x @ Tensor(array))
    for _ in range(3):
        array += 1
        np.testing.assert_array_equal(nested(Tensor(X), {"w": Tensor(array)}).numpy(), X @ array)
        np.testing.assert_array_equal(bound(Tensor(X)).numpy(), X @ array)
    assert not made


def test_every_call_has_the_same_bits_with_and_without_jit(made):
    layer, x = nn.Linear(DEPTH, WIDTH), Tensor.randn(1, DEPTH).realize()
    jitted = jit(layer)
    with no_grad():
        results = [f(x).numpy().tobytes() for f in (layer, jitted, jitted, layer, jitted)]
        assert len(plan(layer(x)).kernels) == 1
    assert len(set(results)) == 1
    assert len(made) == 1


def test_a_tied_weight_is_not_held_twice(made):
    table = Tensor(W.T.copy())
    logits = jit(lambda tokens: table[tokens] @ table.T)
    for _ in range(2):
        np.testing.assert_array_equal(logits(Tensor([1, 7])).numpy(), W.T[[1, 7]] @ W)
    assert not made


def test_a_16_bit_weight_stays_16_bit(made):
    w = Tensor(W, dtypes.bf16)
    np.testing.assert_array_equal(jit(lambda x: x @ w.float())(Tensor(X)).numpy(), X @ W)
    assert made[0][0]().nbytes == W.nbytes // 2


def test_arithmetic_on_several_weights_follows_each(made):
    scale, variance = Tensor(np.ones(512, "f")), Tensor(np.full(512, 4, "f"))
    normalize, x = jit(lambda x: x * (scale / variance.sqrt())), Tensor.ones(2, 512).realize()
    assert normalize(x).sum().item() == normalize(x).sum().item() == 512
    variance.assign(variance * 4)
    assert normalize(x).sum().item() == 256
    scale.assign(scale * 3)
    assert normalize(x).sum().item() == 768
    assert len(made) == 3


@pytest.mark.parametrize("watching", [{"check_nan": True}, {"opt": 2, "search_seconds": 1}])
def test_checks_and_searches_take_packed_weights(made, watching):
    w = Tensor(W)
    with settings(**watching):
        np.testing.assert_array_equal(jit(lambda x: x @ w)(Tensor(X)).numpy(), X @ W)
    assert len(made) == 1


def test_explain_shows_a_packed_weight_as_an_input(made, tmp_path):
    w = Tensor(W)
    assert explain(jit(lambda x: x @ w), Tensor(X), path=tmp_path / "page.html").stat().st_size


class Script:
    """Two parameters, beside arrays to which the same is done. Each method is a step."""

    def __init__(self, seed):
        self.rng, self.arrays = random.Random(seed), [W.copy(), -W]
        self.tensors = [Tensor(x, requires_grad=True) for x in self.arrays]
        self.products = [jit(lambda x, at=at: x @ self.tensors[at]) for at in range(2)]
        self.negate = jit(lambda w: w.assign(-w))
        self.held = []

    def jitted_product(self, at):
        rows = X[: self.rng.choice([1, 3])]
        self.held.append((self.products[at](Tensor(rows)), rows @ self.arrays[at]))

    def lazy_product(self, at):
        self.held.append((Tensor(X) @ self.tensors[at], X @ self.arrays[at]))

    def alias(self, at):
        self.held.append((self.tensors[at].detach(), self.arrays[at]))

    def look(self, at):
        while self.held and self.rng.random() < 0.9:
            tensor, array = self.held.pop(self.rng.randrange(len(self.held)))
            np.testing.assert_array_equal(tensor.numpy(), array)

    def read(self, at):
        np.testing.assert_array_equal(self.tensors[at].numpy(), self.arrays[at])

    def update(self, at):
        self.tensors[at].assign(self.tensors[at] + 1).realize()
        self.arrays[at] = self.arrays[at] + 1

    def jitted_update(self, at):
        self.negate(self.tensors[at])
        self.arrays[at] = -self.arrays[at]

    def share(self, at):
        self.tensors[at].assign(self.tensors[1 - at])
        self.arrays[at] = self.arrays[1 - at]

    def replace(self, at):
        self.arrays[at] = integers(DEPTH, WIDTH, seed=self.rng.randrange(99))
        self.tensors[at] = Tensor(self.arrays[at], requires_grad=True)

    def forget(self, at):
        if self.rng.random() < 0.1:
            cache.forget_plans()


@pytest.mark.parametrize("seed", range(2))
def test_random_scripts_never_see_a_stale_weight(made, seed):
    script = Script(seed)
    steps = [step for name, step in vars(Script).items() if name[0] != "_"]
    with no_grad():
        for _ in range(400):
            script.rng.choice([*steps, Script.jitted_product])(script, script.rng.randrange(2))
    assert {backwards for _, backwards in made} == {False, True}


def test_threads_see_whole_weights_while_another_assigns(made):
    w, wrong = Tensor(W), []
    product = jit(lambda x: x @ w)

    def infer():
        with settings(device="cpu"):
            for _ in range(100):
                if abs(product(Tensor(X)).numpy()).tolist() != abs(X @ W).tolist():
                    wrong.append(1)

    product(Tensor(X))
    threads = [threading.Thread(target=infer) for _ in range(2)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        w.assign(-w).realize()
    assert not wrong
