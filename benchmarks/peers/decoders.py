"""The process that holds one contestant of `benchmarks.language`: uopc, or a dtype of PyTorch's."""

from __future__ import annotations

import importlib
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from benchmarks.worker import Worker, others_seconds, serve


def with_transformers(model: Any, prompt: list[int]) -> Iterator[int]:
    """Greedy tokens from a bare loop, which is a little faster than `model.generate`."""
    torch, past, tokens = importlib.import_module("torch"), None, prompt
    while True:
        with torch.inference_mode():
            result = model(torch.tensor([tokens]), cache=past, logits_to_keep=1)
            past, tokens = result.cache, [int(result.logits.argmax())]
        yield tokens[0]


class Decoder:
    """Each public method is a request that the benchmark can make."""

    peak_bytes = staticmethod(Worker.peak_bytes)

    def __init__(self) -> None:
        self._models: dict[str, Callable[[list[int]], Iterator[int]]] = {}

    def start(self) -> None:
        pass

    def load(self, contestant: str, name: str) -> None:
        if contestant == "uopc":
            model = importlib.import_module("uopc.models").LanguageModel(name)
            self._models[contestant] = partial(model.generate, max_tokens=100, temperature=0)
        else:
            transformers = importlib.import_module("transformers")
            transformers.logging.disable_progress_bar()
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=contestant)
            self._models[contestant] = partial(with_transformers, model)

    def run(
        self, contestant: str, prompt: list[int], count: int
    ) -> tuple[list[int], list[float], float]:
        """Greedy tokens, the seconds of each, and how many cores others used meanwhile."""
        tokens, times, others = [], [time.perf_counter()], others_seconds()
        for token in itertools.islice(self._models[contestant](prompt), count):
            tokens.append(token)
            times.append(time.perf_counter())
        seconds = [after - before for before, after in itertools.pairwise(times)]
        return tokens, seconds, (others_seconds() - others) / (times[-1] - times[0])


if __name__ == "__main__":
    serve(Decoder(), is_uopc=sys.argv[1] == "uopc")
