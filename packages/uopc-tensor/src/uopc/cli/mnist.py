"""`uopc mnist`: its flags, and the choice of digits and model."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

from uopc.cli.arguments import add_precision_flag, amount, count, seed, size
from uopc.cli.explaining import add_explain_flag, require_page
from uopc.cli.terminal import escaped
from uopc.examples import digits, mnist
from uopc.tensor import Tensor, explain, settings

SUMMARY = "Train a classifier of handwritten digits, and test it."

# Each model, with its default steps and batch.
_MODELS: dict[str, tuple[Callable[[], mnist.Model], int, int]] = {
    "mlp": (mnist.MLP, 600, 128),
    "cnn": (mnist.CNN, 1500, 64),
}


def add_arguments(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group().add_argument
    source(
        "--data", type=Path, metavar="DIR", help="a folder of the four IDX files, gzipped or not"
    )
    source("--download", action="store_true", help="fetch all of MNIST into the cache, and use it")
    add = parser.add_argument
    add("--model", choices=_MODELS, default="mlp", help="the network (default: mlp)")
    add("--steps", type=count, help="training steps (default: 600, or 1500 for cnn)")
    add("--batch", type=size, help="digits per step (default: 128, or 64 for cnn)")
    add("--lr", type=amount, default=1e-3, help="AdamW's learning rate (default: 0.001)")
    add("--seed", type=seed, default=0, help="for the weights and the batches (default: 0)")
    add_precision_flag(parser)
    add_explain_flag(parser, "a training step")


def run(arguments: Namespace) -> None:
    with settings(precision=arguments.precision):
        _run(arguments)


def _run(arguments: Namespace) -> None:
    require_page(page := arguments.explain)
    folder = digits.fetch() if arguments.download else arguments.data
    train, test = digits.read_sample() if folder is None else digits.read_folder(folder)
    sizes = f"{len(train.labels):,} training and {len(test.labels):,} test digits"
    if folder is None:
        print(f"{sizes}: the built-in sample of MNIST (--download or --data DIR for all of it)")
        print(f"MNIST is by {digits.CREDIT}")
    else:
        print(escaped(f"{sizes} from {folder}"))

    build, steps, batch = _MODELS[arguments.model]
    steps = steps if arguments.steps is None else arguments.steps
    batch = arguments.batch or batch
    Tensor.manual_seed(arguments.seed)
    model = build()
    mnist.train(
        model, train, steps=steps, batch=batch, lr=arguments.lr, seed=arguments.seed, page=page
    )
    if page is not None and not steps:
        explain(mnist.accuracy, model, test, path=page)
    print(f"test accuracy {mnist.accuracy(model, test):.2%}")
