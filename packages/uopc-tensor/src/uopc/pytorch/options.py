"""The `options` of `torch.compile`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Final

import torch
from torch.fx import Node

from uopc.tensor.context.config import Settings, current

_PRODUCTS: Final = (
    *("mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "_grouped_mm"),
    *("linalg_solve_triangular", "triangular_solve"),
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
)
_CONVOLUTIONS: Final = ("convolution", "convolution_backward")


@dataclasses.dataclass(frozen=True)
class Options:
    """`strict` leaves no operation to PyTorch. `freeze` promises that no weight will change."""

    strict: bool = False
    freeze: bool = False
    precision: str | None = None  # By default, that of uopc's settings.

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Options:
        names = [field.name for field in dataclasses.fields(cls)]
        for name, value in given.items():
            if name not in names:
                raise ValueError(f"uopc: there is no option {name!r}; use {', '.join(names)}")
            if name == "precision":
                Settings(precision=value)  # It refuses a wrong one.
            elif not isinstance(value, bool):
                raise TypeError(f"uopc: the option {name} must be True or False, got {value!r}")
        return cls(**given)

    def precision_of(self, nodes: Iterable[Node]) -> str | None:
        """Products in bf16 may use the CPU's instructions for that, as PyTorch's own do.

        Products in f32 beside them must keep their bits, which `fast` ensures but for convolutions.
        """
        if self.precision is not None or current().precision != "exact":
            return self.precision
        found: dict[torch.dtype, set[str]] = {}
        for node in nodes:
            name = getattr(node.target, "__name__", "").partition(".")[0]
            if name in (*_PRODUCTS, *_CONVOLUTIONS):
                found.setdefault(node.all_input_nodes[0].meta["val"].dtype, set()).add(name)
            elif name == "mul" and _repeats_operands(node):  # With a sum, it would be a product.
                found.setdefault(node.meta["val"].dtype, set()).add(name)
        if not found.pop(torch.bfloat16, None):
            return None
        others = set[str]().union(*found.values())
        return None if others.intersection(_CONVOLUTIONS) else "fast" if others else "bf16"


def _repeats_operands(node: Node) -> bool:
    """Whether each operand is broadcast."""
    fakes = [x.meta["val"] for x in (node, *node.all_input_nodes)]
    sizes = [str(x.numel()) for x in fakes if isinstance(x, torch.Tensor)]
    return sizes[0] not in sizes[1:]
