"""A schedule as users write it, in the axes of a tensor, and what they are told of a kernel.

Whether one is legal depends on the number of axes, and never on their sizes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Final, NoReturn, TypeAlias

from uopc.ir import DType, Shape
from uopc.ir.abi import Target

# For each field that sizes axes: the most that its sizes may multiply to, and why.
_LIMITS: Final = {
    "upcast": (4096, "a register tile holds at most 4,096 elements"),
    "local": (1024, "a block has at most 1,024 threads"),
    "tile": (math.inf, ""),
}
_MAX_UNROLL: Final = 256
_MAX_DEPTH: Final = 512  # No accumulator takes more terms, which bounds the rounding error.


class _Sizes(dict[int, int]):
    """A size for some axes. It cannot change, since caches are keyed on it."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("an Opts cannot be changed; make another with dataclasses.replace")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Sizes, (dict(self),)


@dataclass(frozen=True, repr=False)
class Opts:
    """A schedule for a kernel. Its axes are those of the tensor that the kernel computes.

    upcast: for each axis, the size of the tile that is computed at once, in registers.
    thread: the axis that threads share, or a tuple of them, outermost first.
    unroll: how many terms of the innermost summed axis one pass of its loop adds.
    tile: for each axis, the size of a cache block. It is rounded up to whole register tiles.
    local: for each axis, the threads of a GPU's block. A CPU runs them as a loop.
    pack: the operands of a product, 0 or 1, to copy in the order in which a block reads them.
    depth: how many terms a whole cache block adds before it goes on to the next ones.
    vector: the axis along which a CPU holds the register tile in vectors, or None for scalars.
    """

    upcast: Mapping[int, int] = field(default_factory=_Sizes)
    thread: int | tuple[int, ...] | None = None
    unroll: int = 1
    tile: Mapping[int, int] = field(default_factory=_Sizes)
    local: Mapping[int, int] = field(default_factory=_Sizes)
    pack: Sequence[int] = ()
    depth: int | None = None
    vector: int | None = -1

    def __post_init__(self) -> None:
        made: dict[str, object] = {name: _sizes(name, getattr(self, name)) for name in _LIMITS}
        if isinstance(self.thread, tuple | list):
            made["thread"] = _distinct("thread", [_axis("thread", x) for x in self.thread])
        elif self.thread is not None:
            made["thread"] = _axis("thread", self.thread)
        if self.vector is not None:
            made["vector"] = _axis("vector", self.vector)
        made["unroll"] = _count("unroll of the summed axis", self.unroll, _MAX_UNROLL)
        if self.depth is not None:
            made["depth"] = _count("depth along the summed axis", self.depth, _MAX_DEPTH)
        if not isinstance(self.pack, tuple | list | set):
            raise TypeError(f"Opts: pack lists operands, as in pack=(1,), got {self.pack!r}")
        for operand in self.pack:
            if _whole(operand) not in (0, 1):
                raise ValueError(f"Opts: pack has operand {operand!r}, but a product has 0 and 1")
        made["pack"] = tuple(sorted(set(map(operator.index, self.pack))))
        for name, value in made.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        given = [x.name for x in fields(self) if getattr(self, x.name) != getattr(_PLAIN, x.name)]
        return f"Opts({', '.join(f'{name}={getattr(self, name)!r}' for name in given)})"


@dataclass(frozen=True, kw_only=True)
class KernelInfo:
    """What a schedule function is told of a kernel.

    name: as in the plan, such as `r_512_64`.
    shape, dtype: those of the tensor that it computes.
    summed: the sizes of the axes that it reduces, outermost first.
    is_product: whether it sums a product of two operands, as matmul and convolution do.
    target: the machine.
    """

    name: str
    shape: Shape
    dtype: DType
    summed: Shape
    is_product: bool
    target: Target = field(repr=False)


Scheduler: TypeAlias = Opts | Callable[[KernelInfo], Opts | None]


def threaded_axes(opts: Opts) -> tuple[int, ...]:
    return (opts.thread,) if isinstance(opts.thread, int) else opts.thread or ()


def in_rank(opts: Opts, rank: int, kernel: str) -> Opts:
    """The schedule for a tensor of `rank` axes, with none negative. `kernel` is named in errors."""

    def placed(name: str, axes: Iterable[int]) -> tuple[int, ...]:
        for axis in axes:
            if not -rank <= axis < rank:
                has = "1 axis" if rank == 1 else f"{rank} axes"
                raise ValueError(f"Opts: {name} has axis {axis}, but {kernel} has {has}")
        return _distinct(name, [axis % rank for axis in axes])

    sizes = {name: getattr(opts, name) for name in _LIMITS}
    made: dict[str, Any] = {x: dict(zip(placed(x, by), by.values())) for x, by in sizes.items()}
    is_scalar = opts.vector is None or (opts.vector == -1 and rank == 0)
    vector = None if is_scalar else placed("vector", [opts.vector or 0])[0]
    return replace(opts, thread=placed("thread", threaded_axes(opts)), vector=vector, **made)


def _whole(value: Any) -> int | None:
    is_whole = hasattr(value, "__index__") and not isinstance(value, bool)
    return operator.index(value) if is_whole else None


def _axis(name: str, value: object) -> int:
    if (axis := _whole(value)) is None:
        raise ValueError(f"Opts: {name} has axis {value!r}, which is not a whole number")
    return axis


def _count(what: str, value: object, most: float = math.inf) -> int:
    if (count := _whole(value)) is None or not 1 <= count <= most:
        allowed = "of at least 1" if most == math.inf else f"from 1 to {most}"
        raise ValueError(f"Opts: {what} must be a whole number {allowed}, got {value!r}")
    return count


def _distinct(name: str, axes: list[int]) -> tuple[int, ...]:
    for position, axis in enumerate(axes):
        if axis in axes[:position]:
            raise ValueError(f"Opts: {name} has axis {axis} twice")
    return tuple(axes)


def _sizes(name: str, given: object) -> _Sizes:
    if not isinstance(given, Mapping):
        raise TypeError(f"Opts: {name} maps axes to sizes, as in {name}={{0: 4}}, got {given!r}")
    sizes = {_axis(name, axis): _count(f"{name} of axis {axis}", n) for axis, n in given.items()}
    most, reason = _LIMITS[name]
    if math.prod(sizes.values()) > most:
        listed = " times ".join(f"{n} along axis {axis}" for axis, n in sizes.items())
        raise ValueError(f"Opts: {name} is {listed}, but {reason}")
    return _Sizes(sorted(sizes.items()))


_PLAIN: Final = Opts()
