"""`uopc gpt`: its flags, and a run that can be saved, resumed and sampled from."""

from __future__ import annotations

import contextlib
import io
import math
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any, Final

from uopc import distributed, nn
from uopc.cli.arguments import add_precision_flag, amount, count, depth, seed, size
from uopc.cli.explaining import add_explain_flag, require_page
from uopc.cli.terminal import escaped
from uopc.examples import corpus, gpt
from uopc.examples.progress import run_steps
from uopc.tensor import Tensor, explain, settings

SUMMARY = "Train a character-level GPT on a text, and sample from it."

_VERSION: Final = 1  # Of the record that is a checkpoint's `info`.

# What a checkpoint remembers of the flags: each one's kind, default and meaning.
_SETTINGS: Final[dict[str, tuple[Any, Any, str]]] = {
    "layers": (depth, 2, "transformer blocks"),
    "dim": (size, 64, "the model's width"),
    "heads": (size, 4, "attention heads"),
    "context": (size, 64, "characters that the model sees"),
    "batch": (size, 16, "windows of text per step"),
    "lr": (amount, 3e-3, "AdamW's learning rate"),
    "decay": (amount, 0.01, "AdamW's weight decay"),
    "steps": (count, 600, "training steps in all"),
    "seed": (seed, 0, "for the weights, the batches and the sample"),
    "encoding": (str, "utf-8", "that of the text"),
    "save_every": (size, 100, "steps between saves"),
}
_FREE: Final = ("encoding", "save_every")  # These change nothing that is learned.
_SIZES: Final = ("dim", "heads", "layers", "context")
_BYTES_PER_WEIGHT: Final = 16  # In f32: the weight, its gradient and AdamW's two means.


def add_arguments(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group().add_argument
    source("--data", type=Path, metavar="FILE", help="the text; its last tenth is held out")
    source(
        "--download", action="store_true", help="fetch Tiny Shakespeare into the cache, and use it"
    )
    add = parser.add_argument
    for name, (kind, default, meaning) in _SETTINGS.items():
        add(f"--{name}".replace("_", "-"), type=kind, help=f"{meaning} (default: {default})")
    add("--checkpoint", type=Path, metavar="FILE", help="save the run here as it goes")
    add(
        "--resume", action="store_true", help="go on from the checkpoint; with no text, only sample"
    )
    add("--prompt", help="how the sample begins (default: a new line)")
    add(
        "--sample", type=count, default=300, metavar="N", help="characters to sample (default: 300)"
    )
    add("--temperature", type=amount, default=0.8, help="0 takes the likeliest (default: 0.8)")
    add_precision_flag(parser)
    add_explain_flag(parser, "a training step")


def run(arguments: Namespace) -> None:
    """In an MPI job all ranks train, but only the first prints, saves, validates and samples."""
    with settings(precision=arguments.precision):
        if distributed.rank() == 0:
            _run(arguments, leads=True)
        else:
            with contextlib.redirect_stdout(io.StringIO()):
                _run(arguments, leads=False)


def _run(arguments: Namespace, *, leads: bool) -> None:
    require_page(arguments.explain, arguments.data, arguments.checkpoint)
    saved = _saved_record(arguments)
    given = {name: value for name in _SETTINGS if (value := getattr(arguments, name)) is not None}
    record = {name: default for name, (_, default, _) in _SETTINGS.items()} | (saved or {}) | given
    text = _read_text(arguments, record["encoding"])
    if saved is None:
        record |= _started(text, record["context"])
    else:
        _require_same_run(arguments.checkpoint, saved, given, text)
    alphabet = record["alphabet"]
    shown = corpus.normalize(_typed(arguments.prompt or ""))
    prompt = _encode(shown or ("\n" if "\n" in alphabet else alphabet[0]), alphabet)

    _require_memory(record, is_trained=text is not None)
    Tensor.manual_seed(record["seed"])
    model = gpt.GPT(len(alphabet), *(record[key] for key in _SIZES))
    takes_a_step = text is not None and record["done"] < record["steps"]
    if text is None:
        nn.load_checkpoint(arguments.checkpoint, model)
    else:
        tokens, text = text.tokens(), None  # The file's bytes are needed no longer.
        _train(model, tokens, record, arguments, leads)
    if arguments.explain is not None and not takes_a_step:
        explain(gpt.sample, model, prompt, 1, arguments.temperature, path=arguments.explain)
    if arguments.sample and leads:
        Tensor.manual_seed(record["seed"])
        sampled = gpt.sample(model, prompt, arguments.sample, arguments.temperature)
        print(escaped(shown + "".join(alphabet[token] for token in sampled), lines=True))


def _train(
    model: gpt.GPT, tokens: Tensor, record: dict[str, Any], arguments: Namespace, leads: bool
) -> None:
    path, steps, held_out = arguments.checkpoint, record["steps"], len(tokens) // 10
    if record["batch"] % (ranks := distributed.world_size()):
        raise ValueError(f"--batch {record['batch']} cannot be shared by {ranks} ranks")
    optimizer = nn.AdamW(nn.parameters(model), lr=record["lr"], wd=record["decay"])
    if arguments.resume:
        nn.load_checkpoint(path, model, optimizer=optimizer)
        print(escaped(f"resuming {path} after step {record['done']}"))
    distributed.broadcast(model)  # Every rank has now looked at the path, so it may be written.
    if path and leads and not arguments.resume:  # A bad path is found before work is at stake.
        nn.save_checkpoint(path, model, optimizer=optimizer, info=record)
    step = gpt.training_step(model, optimizer, tokens, record["batch"], held_out)
    validate = gpt.validator(model, tokens, record["batch"], held_out)
    for done in run_steps(step, steps, record["done"], arguments.explain):
        if path and leads and (done % record["save_every"] == 0 or done == steps):
            _finite(validate(1), done)  # A step's own loss is that of the weights before it.
            nn.save_checkpoint(path, model, optimizer=optimizer, info=record | {"done": done})
    if leads:
        print(f"val loss {_finite(validate(gpt.VALIDATION_BATCHES), steps):.3f}")


def _finite(loss: float, done: int) -> float:
    if not math.isfinite(loss):
        raise ValueError(f"training diverged: the loss after step {done} is {loss}; lower --lr")
    return loss


def _require_memory(record: dict[str, Any], *, is_trained: bool) -> None:
    """Many small tensors would each be granted, until the system ended the process."""
    weights = gpt.weight_count(len(record["alphabet"]), *(record[key] for key in _SIZES))
    needed = weights * (_BYTES_PER_WEIGHT if is_trained else 4)
    if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise MemoryError(
            f"a model of {weights:,} weights needs {needed / 1e9:,.1f} GB, past the limit of this "
            f"machine's {memory / 1e9:,.1f} GB; lower --layers or --dim"
        )


def _saved_record(arguments: Namespace) -> dict[str, Any] | None:
    path = arguments.checkpoint
    if not arguments.resume:
        if path and path.is_file():
            raise ValueError(f"{path} exists; add --resume to go on from it, or name another file")
        return None
    if path is None:
        raise ValueError("--resume needs --checkpoint FILE")
    info = nn.checkpoint_info(path)
    if not isinstance(info, dict) or "uopc gpt" not in info:
        raise ValueError(f"{path} is not a checkpoint of uopc gpt")
    if info["uopc gpt"] != _VERSION:
        raise ValueError(f"{path} is from a later uopc gpt; upgrade uopc to read it")
    return info


def _read_text(arguments: Namespace, encoding: str) -> corpus.Text | None:
    path = corpus.fetch() if arguments.download else arguments.data
    if path is None:
        return None
    text = corpus.Text(path, encoding)
    sizes = f"{text.length:,} characters, {len(text.alphabet)} distinct"
    print(escaped(f"{sizes}, from {path} ({encoding})"))
    return text


def _started(text: corpus.Text | None, context: int) -> dict[str, Any]:
    """What describes a new run, besides its flags."""
    if text is None:
        raise ValueError("no text to train on; give --data FILE, or --download")
    if text.length < (least := 10 * (context + 1)):
        raise ValueError(
            f"the text has {text.length:,} characters, but --context {context} "
            f"needs {least:,}, so that a window fits in the held-out tenth"
        )
    return {"uopc gpt": _VERSION, "text": text.sha256, "alphabet": text.alphabet, "done": 0}


def _require_same_run(
    path: Path, saved: dict[str, Any], given: dict[str, Any], text: corpus.Text | None
) -> None:
    if text is not None and text.sha256 != saved["text"]:
        raise ValueError(
            f"{path} was trained on another text, or its --encoding is not {text.encoding}"
        )
    if text is None and "steps" in given:
        raise ValueError("--steps needs the text to train on; give --data FILE, or --download")
    for name, value in given.items():
        if name not in (*_FREE, "seed" if text is None else "steps") and value != saved[name]:
            raise ValueError(f"{path} was trained with --{name} {saved[name]}, not {value}")
    if given.get("steps", saved["done"]) < saved["done"]:
        raise ValueError(
            f"{path} has done {saved['done']} steps, more than --steps {given['steps']}"
        )


def _typed(prompt: str) -> str:
    """Bytes that the locale could not read are UTF-8, as the text is by default."""
    try:
        return prompt.encode("utf-8", "surrogateescape").decode()
    except UnicodeError:
        raise ValueError("--prompt is not UTF-8; set the terminal's locale, in LANG") from None


def _encode(prompt: str, alphabet: str) -> list[int]:
    if unknown := sorted(set(prompt) - set(alphabet)):
        raise ValueError(f"--prompt has {unknown[0]!r}, which is not in the training text")
    return list(map(alphabet.index, prompt))
