"""`custom_vjp`: a function of tensors with a gradient that the user gives.

The backward function runs with the forward one, on *seeds* that stand for the results' gradients.
What it computes from them becomes the body of the IR's `custom_gradient`. Whatever else it uses
stays a lazy value outside, and is an operand.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Final

from uopc.ir import Ops, UOp, custom_gradient, sink
from uopc.tensor.context import hooks
from uopc.tensor.context.config import current
from uopc.tensor.context.modes import GRADIENTS
from uopc.tensor.context.scopes import Scope
from uopc.tensor.jit import trees
from uopc.tensor.lazy.graph import Entries, build
from uopc.tensor.lazy.handle import local
from uopc.tensor.lazy.operations import apply, results
from uopc.tensor.lazy.pending import settle
from uopc.tensor.lazy.recipes import composed
from uopc.tensor.lazy.values import DERIVED, LEAF, LOCK, Kind, Same, Value
from uopc.tensor.ops.alignment import respelled, same_shape
from uopc.tensor.tensor import Tensor

# The functions whose `fwd` or `bwd` is running. Those may call the function itself.
_RUNNING: Final[ContextVar[tuple[object, ...]]] = ContextVar("uopc.custom_vjp", default=())
_Positions = tuple[int, ...]


class custom_vjp:  # noqa: N801 - It is used as a decorator, under JAX's name.
    """`fun`, with the gradient that `defvjp` gives it, as in JAX.

    Arguments and results may be nested in tuples, lists and dicts. The arguments at the positions
    `nondiff_argnums` get no gradient, and are passed to `bwd` before its own.
    """

    def __init__(self, fun: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        if not callable(fun):
            raise TypeError(f"custom_vjp: expected a function, got a {type(fun).__name__}")
        functools.update_wrapper(self, fun, updated=())
        self._name = getattr(fun, "__name__", type(fun).__name__)
        self._signature = inspect.signature(fun)
        # `jit` guards the attributes that have no underscore.
        self.fun, self.nondiff_argnums = fun, tuple(sorted(set(nondiff_argnums)))
        self.defaults = tuple([x.default for x in self._signature.parameters.values()])
        self.fwd: Any = None
        self.bwd: Any = None

    def __reduce__(self) -> str:
        """It is pickled by its name and never copied, as a function is."""
        return str(getattr(self, "__qualname__", self._name))

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """`fwd(*args)` returns the result and the residuals, which are whatever `bwd` needs.

        `bwd(residuals, gradient)` returns a tuple with a gradient, or None, for each argument.
        """
        if not (callable(fwd) and callable(bwd)):
            raise TypeError(f"{self._name}: defvjp takes two functions, fwd and bwd")
        self.fwd, self.bwd = fwd, bwd

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.fwd is None:
            raise RuntimeError(f"{self._name}: call defvjp(fwd, bwd) before the function itself")
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if bound.kwargs:
            raise TypeError(f"{self._name}: a custom_vjp takes no keyword-only argument")
        args, fixed = bound.args, self.nondiff_argnums
        if not set(fixed) <= set(range(len(args))):
            raise ValueError(f"{self._name}: nondiff_argnums is {fixed}, for {len(args)} arguments")
        tracked = [x for x in trees.leaves(args, Tensor) if local(x)._value.role]
        if not (tracked and GRADIENTS.get()) or self in _RUNNING.get():
            return self.fun(*args)
        with Scope(_RUNNING, (*_RUNNING.get(), self)):
            return self._differentiable(args)

    def _differentiable(self, args: tuple[Any, ...]) -> Any:
        name, fixed = self._name, self.nondiff_argnums
        # Each is a value of its own, so that a parameter which is also closed over can be told.
        given = trees.replace(args, Tensor, Tensor.clone)
        arguments = _values(given)
        moving = trees.replace([x for k, x in enumerate(given) if k not in fixed], Tensor, _value)
        returned = self.fwd(*given)
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError(f"{name}: fwd must return a pair, of the result and the residuals")
        result, residuals = returned
        outputs = [value for value in _values(result) if value.kind.dtype.is_float]
        if not outputs:
            return result
        settle(*arguments, *outputs)
        _require_closed(name, outputs, arguments)
        seeds = [apply(_seed, [value], {"name": name}, tracked=False) for value in outputs]
        for seed in seeds:
            seed.role = DERIVED
        known = {*arguments, *outputs, *_values(residuals)}
        seeded = _with_floats(result, seeds, lambda _: None)
        gradients = self.bwd(*[given[k] for k in fixed], residuals, seeded)
        if not isinstance(gradients, tuple | list) or len(gradients) != len(moving):
            raise TypeError(
                f"{name}: bwd must return a tuple with a gradient or None for each argument that "
                f"is not in nondiff_argnums, which is {len(moving)} in all"
            )
        pairs = list(_paired(name, moving, gradients))
        return _with_floats(result, _joined(name, outputs, seeds, pairs, known), lambda x: x)


def _value(tensor: Tensor) -> Value:
    return local(tensor)._value


def _values(tree: Any) -> list[Value]:
    return list(map(_value, trees.leaves(tree, Tensor)))


def _with_floats(tree: Any, values: Sequence[Value], other: Callable[[Tensor], Any]) -> Any:
    """The tree with these values for its tensors of floats, and `other(x)` for the rest."""
    rest = iter(values)
    return trees.replace(
        tree, Tensor, lambda x: x._of(next(rest)) if x.dtype.is_float else other(x)
    )


def _seed(like: UOp, *, name: str) -> UOp:
    message = f"{name}: the gradient that bwd gets has no elements to read; only compute with it"
    return like.check(UOp.const(False), message)


def _require_closed(name: str, outputs: Sequence[Value], arguments: Sequence[Value]) -> None:
    """A parameter that is not reached through an argument would silently go untrained."""
    seen, stack = set(arguments), list(outputs)
    with LOCK:
        while stack:
            if (value := stack.pop()) in seen or not value.role:
                continue
            if value.role == LEAF or value.step is None:
                raise ValueError(
                    f"{name}: its result depends on a tensor of {value.kind} that requires a "
                    "gradient and is not among its arguments; pass it as one, or detach() it"
                )
            seen.add(value)
            stack += value.sources


def _paired(name: str, argument: Any, gradient: Any) -> Iterator[tuple[Value, Value]]:
    """Each value in an argument that requires a gradient and is given one, with that gradient."""
    if gradient is None or not any(value.role for value in trees.leaves(argument, Value)):
        return
    if isinstance(argument, Value):
        if not isinstance(gradient, Tensor):
            raise TypeError(f"{name}: bwd gave a {type(gradient).__name__} for {argument.kind}")
        settle(term := _value(gradient))
        own, got = argument.kind, term.kind
        if own.dtype is not got.dtype or not same_shape(own.shape, got.shape):
            raise ValueError(f"{name}: bwd gave a gradient of {got} for an argument of {own}")
        yield argument, term
        return
    if type(argument) is dict:
        keys, fits = list(argument), type(gradient) is dict and gradient.keys() == argument.keys()
    else:
        keys = list(range(len(argument)))
        fits = trees.is_sequence(gradient) and len(gradient) == len(argument)
    if not fits:
        raise TypeError(f"{name}: bwd must nest each gradient as its argument is nested")
    for key in keys:
        yield from _paired(name, argument[key], gradient[key])


class _Stop(Same):
    """Follows a result that was detached, since a body has no roles to say so."""

    __slots__ = ()

    def apply(self, operands: Sequence[UOp]) -> UOp:
        return operands[0].apply(Ops.DETACH)


_STOP: Final = _Stop("detach")


def _joined(
    name: str,
    outputs: list[Value],
    seeds: list[Value],
    pairs: list[tuple[Value, Value]],
    known: set[Value],
) -> list[Value]:
    """The outputs, from which each pair's second value is the gradient of its first."""
    with LOCK:
        inside = _computed_from(seeds, [term for _, term in pairs], known)
    used = [x for group in (*pairs, *[value.sources for value in inside]) for x in group]
    leaves = list(dict.fromkeys([*seeds, *outputs, *[x for x in used if x not in inside]]))
    positions = {value: at for at, value in enumerate(leaves)}
    entries: list[Any] = [value.kind for value in leaves]
    for value in inside:
        entries.append((value.step, *map(positions.__getitem__, value.sources)))
        if not value.role and value.kind.dtype.is_float:
            entries.append((_STOP, len(entries) - 1))
        positions[value] = len(entries) - 1
    groups = (outputs, [argument for argument, _ in pairs], [term for _, term in pairs])
    places = [tuple(map(positions.__getitem__, group)) for group in groups]
    device = outputs[0].kind.device
    if len(devices := sorted({value.kind.device for value in leaves} - {""})) > 1:
        raise ValueError(f"{name}: tensors are on {' and '.join(devices)}; move one with to()")
    operation, read = composed(name, _body, tuple(entries), *places, device=device)
    whole = Value(operation.kind, DERIVED, None, operation, tuple([leaves[at] for at in read]))
    if current().lines:
        hooks.debugger.note(whole)
    return results(whole)


def _computed_from(seeds: list[Value], roots: list[Value], known: set[Value]) -> dict[Value, None]:
    """The values between the seeds and the roots, each after its sources. No `known` one is."""
    inside: dict[Value, None] = {}
    seen = {*known, *seeds}
    stack: list[tuple[Value | None, Iterator[Value]]] = [(None, iter(roots))]
    while stack:
        value, pending = stack[-1]
        for source in pending:
            if source not in seen and source.data is None:
                seen.add(source)
                stack.append((source, iter(source.sources)))
                break
        else:
            stack.pop()
            if value is not None and any(x in inside or x in seeds for x in value.sources):
                inside[value] = None
    return inside


def _body(entries: Entries, outputs: _Positions, inputs: _Positions, terms: _Positions) -> UOp:
    """The entries begin with a seed for each output, and go on with the operands."""
    kinds = [entry for entry in entries if type(entry) is Kind]
    params = [UOp.param(slot, kind.dtype, kind.shape) for slot, kind in enumerate(kinds)]

    def backward(*seeds: UOp) -> list[UOp]:
        leaves = [*seeds, *params[len(seeds) :]]
        tensors = [node for node, kind in zip(leaves, kinds) if kind.device]
        numbers = [node for node, kind in zip(leaves, kinds) if not kind.device]
        nodes = build(entries, tensors, numbers)
        return [respelled(nodes[term], nodes[at].shape) for at, term in zip(inputs, terms)]

    values, arguments = ([params[at] for at in group] for group in (outputs, inputs))
    return sink(*custom_gradient(values, arguments, backward))
