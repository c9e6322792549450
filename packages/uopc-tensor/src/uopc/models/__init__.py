"""Published language models, run from their safetensors files. This needs the `models` extra."""

from uopc.models.generation import LanguageModel

__all__ = ["LanguageModel"]
