"""A model's config.json. Each setting is checked as it is read, and an error names it."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, Final

from uopc.tensor import Tensor

Layer = Callable[[Tensor], Tensor]

_MAX_SIZE: Final = 2**31 - 1  # Positions are i32.
_MAX_NUMBER: Final = 1e38  # Arithmetic is in f32.
_MAX_SHOWN: Final = 80  # Characters of a value in a message.

_ACTIVATIONS: Final[dict[str, Layer]] = {
    "gelu": lambda x: x.gelu("none"),
    "gelu_new": Tensor.gelu,
    "gelu_pytorch_tanh": Tensor.gelu,
    "relu": Tensor.relu,
    "silu": Tensor.silu,
    "swish": Tensor.silu,
}


class Config:
    """Settings by name. One that is null counts as left out. `source` says where they are from."""

    def __init__(self, source: str, settings: Mapping[str, Any]) -> None:
        self.source = source
        self.settings = {name: value for name, value in settings.items() if value is not None}

    def size(self, name: str, default: int | None = None) -> int:
        value = self.settings.get(name, default)
        if type(value) is not int or value < 1:
            raise self._invalid(name, "a positive whole number")
        if value > _MAX_SIZE:
            raise self._invalid(name, f"within the limit of {_MAX_SIZE:,}")
        return value

    def divisor(self, name: str, whole: int, default: int | None = None) -> int:
        if whole % (value := self.size(name, default)):
            raise self._invalid(name, f"a divisor of {whole}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value: Any = self.settings.get(name, default)
        if type(value) not in (int, float) or not value > 0:
            raise self._invalid(name, "a positive number")
        if value > _MAX_NUMBER:
            raise self._invalid(name, f"within the limit of {_MAX_NUMBER}")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        value = self.settings.get(name, default)
        if not isinstance(value, bool):
            raise self._invalid(name, "true or false")
        return value

    def tokens(self, name: str) -> list[int]:
        value = self.settings.get(name, [])
        listed = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in listed):
            raise self._invalid(name, "a token's number, or a list of them")
        return listed

    def section(self, name: str) -> Config:
        value = self.settings.get(name, {})
        if not isinstance(value, dict):
            raise self._invalid(name, "an object")
        return Config(f"{self.source}: {name}", value)

    def choice(self, name: str, supported: Collection[str], default: str | None = None) -> str:
        value = self.settings.get(name, default)
        if value is None:
            raise self._invalid(name, f"one of {', '.join(supported)}")
        if not isinstance(value, str) or value not in supported:
            raise ValueError(f"{self._unsupported(name, value)}; uopc has {', '.join(supported)}")
        return value

    def activation(self, name: str, default: str) -> Layer:
        return _ACTIVATIONS[self.choice(name, _ACTIVATIONS, default)]

    def require(self, **supported: object) -> None:
        """Refuse these settings, unless they are left out or have these values."""
        for name, value in supported.items():
            if self.settings.get(name, value) != value:
                raise ValueError(self._unsupported(name, self.settings[name]))

    def require_each(self, name: str, supported: object) -> None:
        """Refuse a list that has anything else in it."""
        value = self.settings.get(name, [])
        if not isinstance(value, list) or any(each != supported for each in value):
            raise ValueError(self._unsupported(name, value))

    def first(self, *names: str) -> str:
        """Of a setting's names, the first that is given, or else the last."""
        return next((name for name in names if name in self.settings), names[-1])

    def _unsupported(self, name: str, value: object) -> str:
        shown = "" if isinstance(value, dict) else f" {_shown(value)}"
        return f"{self.source}: {name}{shown} is not supported"

    def _invalid(self, name: str, wanted: str) -> ValueError:
        given = _shown(self.settings[name]) if name in self.settings else "missing"
        return ValueError(f"{self.source}: {name} must be {wanted}, but is {given}")


def _shown(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}..."
