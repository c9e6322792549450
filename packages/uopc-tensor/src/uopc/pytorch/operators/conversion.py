"""Converts one node of an fx graph by the table, and checks it against PyTorch's own inference."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, Final

import torch
from torch.fx.node import map_arg

from uopc.ir import UOp, UOpError
from uopc.ir.sizes import Size
from uopc.pytorch.operators.registry import (
    DTYPES,
    OPERATORS,
    Call,
    Entry,
    Result,
    Unsupported,
    wide_dtype,
)
from uopc.tensor.ops.alignment import respelled, same_shape

# The fake result says all that these arguments do.
_OF_THE_RESULT: Final = frozenset(
    {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"}
)


def entry_of(target: Any) -> Entry | None:
    """The table's entry for an operator. One that writes to an argument has none."""
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return None
    name = target.__name__ if target.namespace == "aten" else str(target)
    return OPERATORS.get(name) or OPERATORS.get(name.rpartition(".")[0])


def supports(node: Any) -> bool:
    """Whether the table has the node's operator and dtypes. `convert` may still refuse it."""
    if node.target is not operator.getitem and entry_of(node.target) is None:
        return False
    fakes = [x for each in (node, *node.all_input_nodes) for x in _listed(each.meta.get("val"))]
    has_generator = node.kwargs.get("generator") is not None
    return not has_generator and all(_is_plain(x) for x in fakes if isinstance(x, torch.Tensor))


def convert(
    node: Any, values: Mapping[Any, Any], size: Callable[[Any], Size], seed: Callable[[], UOp]
) -> Any:
    """The node's value, which is a UOp or a tuple of them. It may raise `Unsupported`.

    `values` has those of the earlier nodes. `size` translates one of PyTorch's sizes, and `seed`
    gives a scalar u64 that is new in each run. Only a random operator asks for that.
    """
    if not supports(node):
        raise Unsupported(f"{node.target}")
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    if (entry := entry_of(node.target)) is None:
        return args[0][args[1]]
    arguments = [
        args[at] if at < len(args) else kwargs.get(formal.name, formal.default_value)
        for at, formal in enumerate(node.target._schema.arguments)
        if formal.name not in _OF_THE_RESULT
    ]
    fake = node.meta.get("val")
    results = {
        at: Result(DTYPES[x.dtype], tuple(map(size, x.shape)))
        for at, x in enumerate(_listed(fake))
        if isinstance(x, torch.Tensor)
    }
    try:
        made = entry(Call(node, list(results.values()), values, size, seed), *arguments)
        if isinstance(fake, torch.Tensor):
            return _checked(made, results[0])
        if not isinstance(fake, tuple | list):
            return made
        return tuple(
            [_checked(x, results[at]) if at in results else None for at, x in enumerate(made)]
        )
    except (Unsupported, UOpError, ValueError) as error:
        raise Unsupported(f"{node.target}: {error}") from error


def _listed(fake: Any) -> list[Any]:
    return list(fake) if isinstance(fake, tuple | list) else [fake]


def _is_plain(fake: Any) -> bool:
    is_dense = fake.layout is torch.strided and not fake.is_nested
    return is_dense and fake.device.type == "cpu" and fake.dtype in DTYPES


def _checked(x: UOp, wanted: Result) -> UOp:
    """An entry may leave a 16-bit float in f32, and write a size by another formula."""
    has_dtype = x.dtype in (wanted.dtype, wide_dtype(wanted.dtype))
    if not has_dtype or not same_shape(x.shape, wanted.shape):
        raise Unsupported(f"it gave {x.dtype} {x.shape}, and not {wanted.dtype} {wanted.shape}")
    return respelled(x, wanted.shape).cast(wanted.dtype)
