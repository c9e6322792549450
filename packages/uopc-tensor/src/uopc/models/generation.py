"""A language model from end to end: its tokenizer, the prompt in chunks, then a token at a time."""

from __future__ import annotations

import math
import operator
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Final

import numpy as np

from uopc.ir import Dim
from uopc.models.cache import Cache
from uopc.models.files import Files
from uopc.models.gpt2 import GPT2
from uopc.models.llama import Llama
from uopc.models.text import pieces
from uopc.tensor import Tensor, jit
from uopc.tensor.jit.decorator import jit_with_lengths

_ARCHITECTURES: Final[dict[str, type[GPT2 | Llama]]] = {"gpt2": GPT2, "llama": Llama}
# With these, transformers takes its settings, its weights or its cache from elsewhere.
_REFUSED: Final = (
    *("configuration_files", "decoder", "generator", "kv_sharing_modes"),
    *("quantization_config", "text_config"),
)
# With these, transformers forgets older tokens as it generates, though not within a prompt.
_WINDOWS: Final = ("sliding_window", "attention_chunk_size")

# The tokens that one call reads of a prompt. It is a run-time length from the first call on, so
# the plan on disk serves the next process too. The capacity bounds the memory of a long prompt.
_CHUNK: Final = Dim("tokens", 512, hint=64, low=1)
# This many are read one by one in about the same time, which spares a short prompt that plan.
_FEW: Final = 8
# A cache has room for a power of two of tokens, and at least these, so that few plans are needed.
_MIN_CAPACITY: Final = 1024
# Dividing f32 logits by less would be dividing by zero.
_MIN_TEMPERATURE: Final = 1e-30


class _Steps:
    """What is jitted."""

    def __init__(self, network: GPT2 | Llama) -> None:
        self._network = network

    def forward(self, tokens: Tensor, start: Tensor, caches: list[Cache]) -> Tensor:
        return self._network(tokens, start + Tensor.arange(tokens.shape[0]), caches)

    def fill(self, tokens: Tensor, start: Tensor, caches: list[Cache]) -> None:
        self.forward(tokens, start, caches)  # Only what reaches the caches is computed.


class LanguageModel:
    """A GPT-2 or a Llama, from a folder or from a name on the Hugging Face Hub.

    Weights keep the dtype of their file, and all else is f32. `context` is the most tokens that the
    model can see.
    """

    def __init__(self, model: str | os.PathLike[str]) -> None:
        files = Files(model)
        config = files.config("config.json")
        architecture = _ARCHITECTURES[config.choice("model_type", _ARCHITECTURES)]
        config.require(is_causal=True, per_layer_config={}, **dict.fromkeys(_REFUSED))
        config.require_each("layer_types", "full_attention")
        self._windows = {name: config.size(name) for name in _WINDOWS if name in config.settings}
        generation = files.config("generation_config.json", optional=True)
        self._ends = generation.tokens("eos_token_id") or config.tokens("eos_token_id")
        self._beginning = config.tokens("bos_token_id")[:1]
        self._tokenizer = files.tokenizer()
        self._network = network = architecture(config, files)
        self.context = network.context
        steps = _Steps(network)
        self._next = jit(steps.forward)
        self._forward = jit_with_lengths(steps.forward, {(0, 0): _CHUNK})
        self._fill = jit_with_lengths(steps.fill, {(0, 0): _CHUNK})

    def encode(self, text: str) -> list[int]:
        """The tokens of a prompt. An empty one is the token with which the model's texts begin."""
        if not isinstance(text, str):
            raise TypeError(f"encode: expected a str, got a {type(text).__name__}")
        if re.search("[\ud800-\udfff]", text):
            raise ValueError("the prompt is not valid Unicode; check the terminal's encoding")
        return self._tokenizer.encode(text) or list(self._beginning)

    def decode(self, tokens: Iterable[int], after: Iterable[int] = ()) -> Iterator[str]:
        """The text of the tokens, in pieces as they arrive, when they follow the tokens `after`."""
        return pieces(self._tokenizer.decode, tokens, after)

    def logits(self, tokens: Sequence[int]) -> Tensor:
        """For each token, the f32 logits of the next one: (len(tokens), vocabulary)."""
        tokens = self._checked(tokens)
        caches = self._caches(len(tokens))
        parts = [self._forward(*chunk, caches) for chunk in _chunks(tokens)]
        return Tensor.cat(parts) if len(parts) > 1 else parts[0]

    def generate(
        self, prompt: Sequence[int], max_tokens: int = 100, temperature: float = 0.8
    ) -> Iterator[int]:
        """Tokens that continue a prompt, each computed when it is asked for.

        A temperature of 0 always takes the likeliest. They stop after `max_tokens`, at the model's
        end token, which is left out, or when the context is full.
        """
        prompt = self._checked(prompt)
        if operator.index(max_tokens) < 0:
            raise ValueError(f"generate: max_tokens must be 0 or more, got {max_tokens}")
        if not 0 <= temperature < math.inf:
            raise ValueError(
                f"generate: temperature must be finite and 0 or more, got {temperature}"
            )
        stop = min(len(prompt) - 1 + max_tokens, self.context)
        for name, window in self._windows.items():
            if stop > window:
                raise ValueError(
                    f"generate: {name} in config.json is not supported, "
                    f"so the prompt and max_tokens must fit its {window:,} tokens"
                )
        return self._continued(prompt, stop, temperature) if max_tokens else iter(())

    def _continued(self, prompt: list[int], stop: int, temperature: float) -> Iterator[int]:
        *known, token = prompt
        caches = self._caches(stop)
        if len(known) > _FEW:
            for chunk in _chunks(known):
                self._fill(*chunk, caches)
        else:
            for position, earlier in enumerate(known):
                self._step(earlier, position, caches)
        heat = Tensor(float(temperature))
        for position in range(len(known), stop):
            logits = self._step(token, position, caches)
            token = int(_drawn(logits, heat) if temperature > _MIN_TEMPERATURE else _best(logits))
            if token < 0:
                raise FloatingPointError(
                    "the model's logits are not finite; UOPC_CHECK_NAN=1 finds a NaN's maker"
                )
            if token in self._ends:
                return
            yield token

    def _step(self, token: int, position: int, caches: list[Cache]) -> Tensor:
        tokens, start = np.array([token], np.int32), np.array(position, np.int32)
        return self._next(Tensor(tokens), Tensor(start), caches)

    def _checked(self, given: Sequence[int]) -> list[int]:
        if isinstance(given, str):
            raise TypeError("expected tokens, got a str; call encode() first")
        tokens, vocab = list(map(operator.index, given)), self._network.vocab
        if not tokens:
            raise ValueError("the prompt is empty, and the model needs a token to go on from")
        if len(tokens) > self.context:
            raise ValueError(
                f"the prompt has {len(tokens):,} tokens, "
                f"but the model's context is {self.context:,}"
            )
        if unknown := [token for token in tokens if not 0 <= token < vocab]:
            raise ValueError(f"the token {unknown[0]} is outside the model's {vocab:,} tokens")
        return tokens

    def _caches(self, length: int) -> list[Cache]:
        network = self._network
        capacity = min(max(1 << (length - 1).bit_length(), _MIN_CAPACITY), self.context)
        shape = (network.key_heads, capacity, network.head_size)
        return [Cache(Tensor.zeros(shape), Tensor.zeros(shape)) for _ in network.blocks]


def _chunks(tokens: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each chunk's tokens, and the position of its first."""
    for start in range(0, len(tokens), _CHUNK.capacity):
        yield Tensor(tokens[start : start + _CHUNK.capacity]), Tensor(start)


def _is_sound(logits: Tensor) -> Tensor:
    return logits.max().abs() < math.inf


@jit
def _best(logits: Tensor) -> Tensor:
    """The likeliest token. Here and in `_drawn`, -1 stands for logits that give no choice."""
    return _is_sound(logits).where(logits.argmax(), -1)


@jit
def _drawn(logits: Tensor, temperature: Tensor) -> Tensor:
    sound, weights = _is_sound(logits), ((logits - logits.max()) / temperature).exp()
    return sound.where(sound.where(weights, 1).multinomial(1), -1)
