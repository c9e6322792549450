"""A model's tokenizer.json, run by the tokenizers library. Whatever fails in it names the file."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, Final, TypeVar

_Result = TypeVar("_Result")

_STEPS: Final = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_MAX_GROWTH: Final = 100_000
_GROWTHS: Final = {"ByteLevel": 2, "Precompiled": 18}  # NFKC makes 18 characters of one at most.


class Tokenizer:
    """`library` is the tokenizers module, and `source` says where the `settings` are from."""

    def __init__(self, library: Any, source: str, settings: dict[str, Any]) -> None:
        self._source = source
        if _growth([settings.get(name) for name in _STEPS]) > _MAX_GROWTH:
            raise ValueError(
                f"{source} exceeds the limit of {_MAX_GROWTH:,} times that it may lengthen a text"
            )
        # A file's own truncation would cut a long prompt short, and say nothing.
        text = json.dumps(settings | {"truncation": None, "padding": None})
        self._loaded = self._call(library.Tokenizer.from_str, text)

    def encode(self, text: str) -> list[int]:
        return list(self._call(self._loaded.encode, text).ids)

    def decode(self, tokens: list[int]) -> str:
        return str(self._call(self._loaded.decode, tokens))

    def _call(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        try:
            return function(*arguments)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A panic of the library is no Exception.
            raise ValueError(f"{self._source} is damaged ({error})") from None


def _growth(steps: list[Any]) -> int:
    """How many times as long the steps can make a text. Their factors multiply."""
    growth = 1
    for step in steps:
        if isinstance(step, list):
            steps += step
        elif isinstance(step, dict):
            steps += step.values()
            growth *= _GROWTHS.get(str(step.get("type")), 1)
            if isinstance(template := step.get("single"), list):
                growth *= max(len(template), 1)
            if isinstance(content := step.get("content"), str):  # It may replace an empty match.
                growth *= len(content) + 1
            growth = min(growth, _MAX_GROWTH + 1)
    return growth
