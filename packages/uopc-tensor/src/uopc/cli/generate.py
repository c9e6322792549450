"""`uopc generate`: text on standard output as it is made, and all else on standard error."""

from __future__ import annotations

import itertools
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

from uopc.cli.arguments import amount, count, seed
from uopc.cli.explaining import add_explain_flag, require_page
from uopc.cli.terminal import escaped
from uopc.models import LanguageModel
from uopc.tensor import Tensor, explain

SUMMARY = "Continue a text with a published GPT-2 or Llama model."


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model", metavar="MODEL", help="a folder, or a Hugging Face name like distilbert/distilgpt2"
    )
    add("--prompt", required=True, metavar="TEXT", help="the text to continue")
    add("--max-tokens", type=count, default=100, metavar="N", help="to add (default: 100)")
    add("--temperature", type=amount, default=0.8, metavar="T", help="0 is greedy (default: 0.8)")
    add("--seed", type=seed, default=0, help="for the sampling (default: 0)")
    add_explain_flag(parser, "the prompt and the first token")


def run(arguments: Namespace) -> None:
    require_page(arguments.explain, Path(arguments.model))
    if arguments.explain is not None and not arguments.max_tokens:
        raise ValueError("--explain describes the first token, but --max-tokens is 0")
    began = time.perf_counter()
    model = LanguageModel(arguments.model)
    prompt = model.encode(arguments.prompt)
    tokens = model.generate(prompt, arguments.max_tokens, arguments.temperature)
    if arguments.explain is not None:
        tokens = _explained(tokens, arguments.explain)
    times = [time.perf_counter()]
    print(f"loaded {escaped(arguments.model)} in {times[0] - began:.1f} s", file=sys.stderr)

    def timed() -> Iterator[int]:
        for token in tokens:
            times.append(time.perf_counter())
            yield token

    Tensor.manual_seed(arguments.seed)
    print(escaped(arguments.prompt, lines=True), end="", flush=True)
    try:
        for piece in model.decode(timed(), after=prompt):
            print(escaped(piece, lines=True), end="", flush=True)
    finally:
        print(flush=True)  # An error then gets a line of its own.

    made = len(times) - 1
    notes = [f"{len(prompt):,} token{'s' * (len(prompt) != 1)} read and {made:,} written"]
    if made:
        notes.append(f"the first after {times[1] - times[0]:.2f} s")
    if made > 1:
        notes.append(f"then {(made - 1) / (times[-1] - times[1]):.1f} tokens/s")
    if made < arguments.max_tokens and len(prompt) + made > model.context:
        notes.append(f"until the context of {model.context:,} was full")
    print(", ".join(notes), file=sys.stderr)


def _explained(tokens: Iterator[int], page: Path) -> Iterator[int]:
    first: list[int] = []

    def first_token() -> None:
        first.extend(itertools.islice(tokens, 1))

    explain(first_token, path=page)
    yield from itertools.chain(first, tokens)
