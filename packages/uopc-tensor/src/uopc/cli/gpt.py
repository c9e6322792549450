"""`uopc gpt`: its flags, and a run that can be saved, resumed and sampled from."""

from __future__ import annotations

import contextlib
import hashlib
import io
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any, Final

import numpy as np

from uopc import distributed, nn
from uopc.cli.arguments import amount, count, seed, size
from uopc.examples import corpus, gpt
from uopc.examples.progress import run_steps
from uopc.tensor import Tensor

SUMMARY = "Train a character-level GPT on a text, and sample from it."

_VERSION: Final = 1  # Of the record that is a checkpoint's `info`.

# What a checkpoint remembers of the flags: each one's kind, default and meaning.
_SETTINGS: Final[dict[str, tuple[Any, float, str]]] = {
    "layers": (size, 2, "transformer blocks"),
    "dim": (size, 64, "the model's width"),
    "heads": (size, 4, "attention heads"),
    "context": (size, 64, "characters that the model sees"),
    "batch": (size, 16, "windows of text per step"),
    "lr": (amount, 3e-3, "AdamW's learning rate"),
    "decay": (amount, 0.01, "AdamW's weight decay"),
    "steps": (count, 600, "training steps in all"),
    "seed": (seed, 0, "for the weights, the batches and the sample"),
}


def add_arguments(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group().add_argument
    source("--data", type=Path, metavar="FILE", help="the text; its last tenth is held out")
    source(
        "--download", action="store_true", help="fetch Tiny Shakespeare into the cache, and use it"
    )
    add = parser.add_argument
    add("--encoding", help="that of the text (default: detected)")
    for name, (kind, default, meaning) in _SETTINGS.items():
        add(f"--{name}", type=kind, help=f"{meaning} (default: {default})")
    add("--checkpoint", type=Path, metavar="FILE", help="save the run here as it goes")
    add("--save-every", type=size, default=100, metavar="STEPS", help="how often (default: 100)")
    add(
        "--resume", action="store_true", help="go on from the checkpoint; with no text, only sample"
    )
    add("--prompt", help="how the sample begins (default: a new line)")
    add(
        "--sample", type=count, default=300, metavar="N", help="characters to sample (default: 300)"
    )
    add("--temperature", type=amount, default=0.8, help="0 takes the likeliest (default: 0.8)")


def run(arguments: Namespace) -> None:
    """In an MPI job all ranks train, but only the first prints, saves, validates and samples."""
    if distributed.rank() == 0:
        _run(arguments, leads=True)
    else:
        with contextlib.redirect_stdout(io.StringIO()):
            _run(arguments, leads=False)


def _run(arguments: Namespace, *, leads: bool) -> None:
    saved = _saved_record(arguments)
    text = _read_text(arguments)
    record = _record(arguments, text, saved)
    alphabet = record["alphabet"]
    shown = corpus.normalize(arguments.prompt or "")
    prompt = _encode(shown or ("\n" if "\n" in alphabet else alphabet[0]), alphabet).tolist()

    Tensor.manual_seed(record["seed"])
    model = gpt.GPT(len(alphabet), *(record[key] for key in ("dim", "heads", "layers", "context")))
    if text is None:
        nn.load_checkpoint(arguments.checkpoint, model)
    else:
        _train(model, _encode(text, alphabet), record, arguments, leads)
    if arguments.sample and leads:
        Tensor.manual_seed(record["seed"])
        tokens = gpt.sample(model, prompt, arguments.sample, arguments.temperature)
        print(shown + "".join(alphabet[token] for token in tokens))


def _train(
    model: gpt.GPT, tokens: np.ndarray, record: dict[str, Any], arguments: Namespace, leads: bool
) -> None:
    path, steps, held_out = arguments.checkpoint, record["steps"], len(tokens) // 10
    if record["batch"] % (ranks := distributed.world_size()):
        raise ValueError(f"--batch {record['batch']} cannot be shared by {ranks} ranks")
    optimizer = nn.AdamW(nn.parameters(model), lr=record["lr"], wd=record["decay"])
    if arguments.resume:
        nn.load_checkpoint(path, model, optimizer=optimizer)
        print(f"resuming {path} after step {record['done']}")
    distributed.broadcast(model)  # Every rank has now looked at the path, so it may be written.
    if path and leads and not arguments.resume:  # A bad path is found before work is at stake.
        nn.save_checkpoint(path, model, optimizer=optimizer, info=record)
    step = gpt.training_step(model, optimizer, Tensor(tokens[:-held_out]), record["batch"])
    for done in run_steps(step, steps, record["done"]):
        if path and leads and (done % arguments.save_every == 0 or done == steps):
            nn.save_checkpoint(path, model, optimizer=optimizer, info=record | {"done": done})
    if leads:
        loss = gpt.validation_loss(model, Tensor(tokens[-held_out:]), record["batch"])
        print(f"val loss {loss:.3f}")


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


def _read_text(arguments: Namespace) -> str | None:
    path = corpus.fetch() if arguments.download else arguments.data
    if path is None:
        return None
    text, encoding = corpus.read_text(path, arguments.encoding)
    print(f"{len(text):,} characters, {len(set(text))} distinct, from {path} ({encoding})")
    return text


def _record(arguments: Namespace, text: str | None, saved: dict[str, Any] | None) -> dict[str, Any]:
    """All that describes this run: the flags over the defaults, or over what was saved."""
    given = {name: value for name in _SETTINGS if (value := getattr(arguments, name)) is not None}
    digest = None if text is None else hashlib.sha256(text.encode()).hexdigest()
    if saved is None:
        if text is None:
            raise ValueError("no text to train on; give --data FILE, or --download")
        record = {name: default for name, (_, default, _) in _SETTINGS.items()} | given
        if len(text) < (least := 10 * (record["context"] + 1)):
            raise ValueError(
                f"the text has {len(text):,} characters, but --context {record['context']} "
                f"needs {least:,}, so that a window fits in the held-out tenth"
            )
        alphabet = "".join(sorted(set(text)))
        return record | {"uopc gpt": _VERSION, "text": digest, "alphabet": alphabet, "done": 0}

    path, free = arguments.checkpoint, "seed" if text is None else "steps"
    if digest not in (None, saved["text"]):
        raise ValueError(f"{path} was trained on another text")
    if text is None and "steps" in given:
        raise ValueError("--steps needs the text to train on; give --data FILE, or --download")
    for name, value in given.items():
        if name != free and value != saved[name]:
            raise ValueError(f"{path} was trained with --{name} {saved[name]}, not {value}")
    if given.get("steps", saved["done"]) < saved["done"]:
        raise ValueError(
            f"{path} has done {saved['done']} steps, more than --steps {given['steps']}"
        )
    return saved | given


def _encode(text: str, alphabet: str) -> np.ndarray:
    if unknown := sorted(set(text) - set(alphabet)):
        raise ValueError(f"--prompt has {unknown[0]!r}, which is not in the training text")
    numbers = {character: number for number, character in enumerate(alphabet)}
    return np.fromiter(map(numbers.__getitem__, text), np.int32, len(text))
