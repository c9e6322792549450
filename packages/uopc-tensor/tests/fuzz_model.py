"""What a script of tensor operations means: an eager model of `Tensor`, run by the interpreter.

It has no plans, caches or traces, and never overwrites memory. Every value is a square f64 matrix.
"""

import itertools

import numpy as np

from uopc.ir import Ops, UOp, dtypes, gradient
from uopc.ir.interpreter import interpret

_slots = itertools.count()


class Leaf:
    """An array in the history of a result. A parameter's expires when it is assigned."""

    def __init__(self, array, owner=None):
        self.array, self.owner, self.expired = array, owner, False
        dtype = dtypes.f64 if array.dtype.kind == "f" else dtypes.i32
        self.slot = next(_slots)
        self.node = UOp.buffer(self.slot, dtype, array.size).reshape(array.shape)


def evaluate(node, leaves):
    buffers = [x for x in node.toposort() if x.op is Ops.BUFFER]
    arrays = {leaf.slot: leaf.array for leaf in leaves}
    dense = {x: x.replace(arg=x.arg._replace(slot=slot)) for slot, x in enumerate(buffers)}
    return interpret(node.substitute(dense), [arrays[x.arg.slot] for x in buffers])


class Model:
    """A result that no gradient passes through is a leaf, so only histories are graphs."""

    def __init__(self, array, requires_grad=False):
        self.is_parameter, self.grad = requires_grad, None
        self.hold(np.array(array))

    def hold(self, array):
        leaf = Leaf(array, self if self.is_parameter else None)
        self.array, self.node, self.leaves = array, leaf.node, {leaf}
        self.requires_grad = self.is_parameter

    def derive(self, node, *others):
        leaves = self.leaves.union(*[other.leaves for other in others])
        result = Model(evaluate(node, leaves))
        if any(x.requires_grad for x in (self, *others)):
            result.node, result.leaves, result.requires_grad = node, leaves, True
        return result

    def binary(self, op, other):
        if isinstance(other, Model):
            shape = np.broadcast_shapes(self.array.shape, other.array.shape)
            return self.derive(self.node.expand(shape).apply(op, other.node.expand(shape)), other)
        return self.derive(self.node.apply(op, other))

    def __add__(self, other):
        return self.binary(Ops.ADD, other)

    def __mul__(self, other):
        return self.binary(Ops.MUL, other)

    def __sub__(self, other):
        return self + other * -1

    def __matmul__(self, other):
        n = len(self.array)
        rows = self.node.reshape((n, 1, n)).expand((n, n, n))
        columns = other.node.permute((1, 0)).expand((n, n, n))
        return self.derive((rows * columns).reduce(Ops.ADD, 1), other)

    @property
    def T(self):  # noqa: N802
        return self.derive(self.node.permute((1, 0)))

    def tanh(self):
        return self.derive(self.node.apply(Ops.TANH))

    def flip(self, axis):
        return self.derive(self.node.flip([axis]))

    def reshape(self, *shape):
        return self.derive(self.node.reshape(shape))

    def shrink(self, spans):
        return self.derive(self.node.shrink(spans))

    def pad(self, margins):
        return self.derive(self.node.pad(margins))

    def roll(self, shift, axis):
        rows = Model(np.roll(np.arange(len(self.array), dtype="i"), shift))
        return self.T[rows].T if axis else self[rows]

    def sum(self, axis=None, keepdim=False):
        if axis is None:
            return self.derive(self.node.reduce(Ops.ADD, 2))
        total = self.node.permute((1 - axis, axis)).reduce(Ops.ADD, 1)
        return self.derive(total.reshape((1, *total.shape)).permute((axis, 1 - axis)))

    def softmax(self, axis):
        weights = self.derive(self.node.apply(Ops.EXP))
        return weights.binary(Ops.DIV, weights.sum(axis, keepdim=True))

    def __getitem__(self, rows):
        return self.derive(self.node.index(rows.node), rows)

    def __setitem__(self, row, value):
        place = UOp.const(row)
        node = UOp(Ops.SCATTER, (self.node, self.node.index(place).const_like(value), place))
        if self.is_parameter:
            self.assign(self.derive(node))
        else:
            new = self.derive(node)
            self.array, self.node, self.leaves = new.array, new.node, new.leaves

    def clone(self):
        return self.derive(self.node)

    contiguous = clone

    def detach(self):
        return Model(self.array)

    def numpy(self):
        return self.array

    def assign(self, value):
        if self.is_parameter:
            (leaf,) = self.leaves
            leaf.expired = True
        self.hold(value.array)
        return self

    def backward(self, params=None):
        if any(leaf.expired for leaf in self.leaves):
            raise RuntimeError("the loss is from before a parameter was assigned")
        if params is None:
            params = [leaf.owner for leaf in self.leaves if leaf.owner]
        for param, node in zip(params, gradient(self.node, [param.node for param in params])):
            share = self.derive(node)
            param.grad = share if param.grad is None else param.grad + share


class ModelSGD:
    def __init__(self, params, lr, momentum):
        self.params, self.lr, self.momentum = params, lr, momentum
        self.velocities = [0] * len(params)

    def zero_grad(self):
        for param in self.params:
            param.grad = None

    def step(self, *extra):
        for at, param in enumerate(self.params):
            if param.grad is not None:
                self.velocities[at] = self.momentum * self.velocities[at] + param.grad.array
                param.assign(Model(param.array - self.lr * self.velocities[at]))
