"""The `options` of `torch.compile`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from uopc.tensor.context.config import Settings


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
