"""Finding a model's tensors, also where only its code leads to them."""

import dataclasses
import functools
import itertools
import logging
import types

import numpy as np
import pytest

from uopc import nn
from uopc.tensor import Tensor, jit, no_grad

SCALE = Tensor([2.0, 3.0])
SHARED = nn.Linear(2, 2)
DATA = types.SimpleNamespace(rows=Tensor.ones(4, 2), gain=2.0)
LOG = []


def residual(layer, x):
    return x + layer(x)


def shared(x):
    return SHARED(x)


class Block:
    def __init__(self, layer):
        self.layer = layer

    def forward(self, x):
        return self.layer(x)


class Helper:
    def __init__(self, layer):
        self.layer, self.other = layer, nn.Linear(2, 2)

    def apply(self, x):
        return self.layer(x)


class Private:
    __slots__ = ("__layer",)

    def __init__(self, layer):
        self.__layer = layer

    def __call__(self, x):
        return self.__layer(x)


def in_a_class(layer):
    return type("Holder", (), {"layer": layer, "__call__": lambda self, x: self.layer(x)})()


def in_a_method(layer):
    class Local:
        def __call__(self, x):
            return self.inner(x)

        def inner(self, x):
            return layer(x)

    return Local()


def in_another_class(layer):
    class Codec:
        def encode(self, x):
            return layer(x)

        def compare(self, x):
            return SHARED(x)

    class Local:
        def __init__(self):
            self.codec = Codec()

        def __call__(self, x):
            return self.codec.encode(x)

    return Local()


def in_an_operator(layer):
    table = type("Table", (), {"__getitem__": lambda self, x: layer(x)})()
    return lambda x: table[x]


HIDINGS = {
    "operator": (in_an_operator, "table.layer."),
    "another class's method": (in_another_class, "codec.layer."),
    "closure": (lambda layer: lambda x: x + layer(x), "layer."),
    "default": (lambda layer: lambda x, block=layer: block(x), "block."),
    "nested": (lambda layer: lambda x: next(layer(y) for y in [x]), "layer."),
    "partial": (lambda layer: functools.partial(residual, layer), "0."),
    "partial of a layer": (functools.partial, ""),
    "bound call": (lambda layer: layer.__call__, ""),
    "bound forward": (lambda layer: Block(layer).forward, "layer."),
    "bound method": (lambda layer: Helper(layer).apply, "layer."),
    "jit": (jit, ""),
    "jit of a lambda": (lambda layer: jit(lambda x: x + layer(x)), "layer."),
    "class attribute": (in_a_class, "layer."),
    "method's closure": (in_a_method, "layer."),
    "private slot": (Private, "_Private__layer."),
}


@pytest.mark.parametrize(("hide", "path"), HIDINGS.values(), ids=HIDINGS)
def test_a_layer_behind_code_is_trained_and_saved(hide, path):
    def make():
        return {"net": nn.Sequential(hide(nn.Linear(2, 2)), nn.Linear(2, 1))}

    model, other, x = make(), make(), Tensor([[1.0, 2.0]])
    names = list(nn.state_dict(model))
    assert names[2:] == [f"net.layers.0.{path}{name}" for name in ("weight", "bias")]
    model["net"](x).sum().backward()
    assert [param.grad is not None for param in nn.parameters(model)] == [True] * 4
    assert list(nn.state_dict(model)) == names  # A call renames nothing.
    nn.load_state_dict(other, nn.state_dict(model))
    assert other["net"](x).tolist() == model["net"](x).tolist()


@pytest.mark.parametrize("wrap", [jit, no_grad(), lambda model: jit(jit(model))])
def test_a_wrapped_model_has_the_names_of_the_model(wrap):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm(2), shared)
    wrapped = wrap(model)
    wrapped(Tensor.ones(3, 2))
    got, want = nn.named_tensors(wrapped), nn.named_tensors(model)
    assert [(name, id(x)) for name, x in got.items()] == [(name, id(x)) for name, x in want.items()]
    assert "layers.2.SHARED.weight" in got


def test_the_most_direct_path_names_a_tensor():
    layer = nn.Linear(2, 2, bias=False)
    assert list(nn.state_dict([lambda x: x + layer(x), jit(layer), layer])) == ["2.weight"]


def test_what_a_model_does_not_use_is_left_out():
    class Model:
        def __init__(self):
            self.weight, self.logger = Tensor([1.0], requires_grad=True), logging.getLogger("m")
            self.batches = itertools.cycle([Tensor.ones(2)])

        def __call__(self, x):
            LOG.append(y := (x * self.weight * DATA.gain).detach())
            return np.float32(2) * y

        def fit(self):
            return shared(DATA.rows)

    model = Model()
    model(Tensor([1.0]))
    assert list(nn.state_dict(model)) == ["weight"]


def test_a_constant_that_code_names_is_saved_but_may_be_missing():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), lambda x: x * SCALE)
    state = nn.state_dict(model)
    assert state.pop("layers.1.SCALE").tolist() == [2, 3]
    assert nn.load_state_dict(model, state).missing_keys == ["layers.1.SCALE"]
    with pytest.raises(ValueError, match=r"SHARED\.weight is missing"):
        nn.load_state_dict(nn.Sequential(model.layers[0], shared), state)


def test_a_cache_that_code_fills_may_differ_between_runs():
    def make():
        masks = {}
        return [nn.Linear(1, 1), lambda x: x * masks.setdefault(len(x), x.ones_like())]

    used, fresh = make(), make()
    used[1](Tensor.ones(3))
    assert nn.load_state_dict(fresh, nn.state_dict(used)) == ([], ["1.masks.3"])
    assert nn.load_state_dict(used, nn.state_dict(fresh)) == (["1.masks.3"], [])


def test_a_training_step_adds_neither_its_data_nor_more_names_for_its_optimizer():
    layer, rows = nn.Linear(1, 1, bias=False), Tensor.ones(5, 1)
    optimizer = nn.SGD(nn.parameters(layer))

    def step():
        layer(rows).sum().backward()
        optimizer.step()

    names = list(nn.state_dict({"net": layer, "step": jit(step), "opt": optimizer}))
    assert names == ["net.weight", "opt.sgd.groups.0", "opt.sgd.place.net.weight"]
    assert list(nn.state_dict(step)) == ["layer.weight"]


@pytest.mark.parametrize(
    "hold", [set, dict.fromkeys, iter, itertools.cycle, lambda layers: (each for each in layers)]
)
def test_a_parameter_with_no_stable_name_is_refused(hold):
    layers = [nn.Linear(1, 1), nn.Linear(1, 1)]
    with pytest.raises(ValueError, match=r"the tensor at held\..* has no name"):
        nn.parameters({"held": hold(layers)})
    assert len(nn.parameters({"held": hold(layers), "layers": layers})) == 4


def test_a_parameter_that_may_belong_to_a_model_without_an_entry_is_refused():
    class Codec:
        def __init__(self):
            self.encoder = nn.Linear(2, 2)

        def decode(self, x):
            return SHARED(x * SCALE)

    with pytest.raises(ValueError, match=r"0\.decode\(\)\.SHARED\.weight has no name"):
        nn.parameters([Codec()])
    assert len(nn.state_dict([Codec(), SHARED])) == 4


def test_a_long_chain_of_closures_needs_no_recursion():
    def after(inner):
        return lambda x: inner(x) + 1

    model = nn.Linear(1, 1)
    for _ in range(3000):
        model = after(model)
    assert len(nn.parameters(model)) == 2


def test_the_walk_is_ordered_and_visits_each_tensor_once():
    @dataclasses.dataclass(slots=True)
    class Slotted:
        inner: object

    class Model:
        def __init__(self):
            self.z = nn.Linear(2, 3, bias=False)
            self.parts = [{"norm": nn.BatchNorm(3)}, Slotted((Tensor.ones(1, requires_grad=True),))]
            self.tied, self.itself, self.library = self.z.weight, self, np

    model = Model()
    norm = [f"parts.0.norm.{name}" for name in ("weight", "bias", "running_mean", "running_var")]
    tensors = nn.named_tensors(model)
    assert list(tensors) == ["z.weight", *norm, "parts.1.inner.0"]
    learned = [tensor for name, tensor in tensors.items() if "running" not in name]
    assert list(map(id, nn.parameters(model))) == list(map(id, learned))


def test_two_tensors_with_one_path_are_refused():
    with pytest.raises(ValueError, match=r"two tensors have the path 'a\.b'"):
        nn.named_tensors({"a.b": Tensor(1.0), "a": {"b": Tensor(2.0)}})
