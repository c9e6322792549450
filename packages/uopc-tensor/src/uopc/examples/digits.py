"""The MNIST digits: from the sample in this package, from a folder of IDX files, or downloaded."""

from __future__ import annotations

import gzip
import io
import math
import struct
import zlib
from importlib import resources
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from uopc.examples.download import download

CREDIT: Final = "Yann LeCun, Corinna Cortes and Christopher Burges, CC BY-SA 3.0"
MAX_BYTES: Final = 1 << 28  # Unpacked here. MNIST's largest file has 47 MB.
URL: Final = "https://storage.googleapis.com/cvdf-datasets/mnist"
SHA256: Final = {
    "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
}


class Digits(NamedTuple):
    """Images of shape (n, 28, 28) with ink from 0 to 255, and their labels."""

    images: NDArray[np.uint8]
    labels: NDArray[np.uint8]


def read_sample() -> tuple[Digits, Digits]:
    """The training and test digits of the sample."""
    with (resources.files("uopc.examples") / "mnist_sample.npz").open("rb") as file:
        arrays = np.load(file)
        train = Digits(arrays["train_images"], arrays["train_labels"])
        return train, Digits(arrays["test_images"], arrays["test_labels"])


def fetch() -> Path:
    """A folder in the cache that holds the four files."""
    paths = [download(f"{URL}/{name}.gz", f"{name}.gz", SHA256[name]) for name in SHA256]
    return paths[0].parent


def read_folder(folder: Path) -> tuple[Digits, Digits]:
    """The training and test digits in the four IDX files of `folder`."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder; give the one that holds MNIST's four files")
    return _read_pair(folder, "train"), _read_pair(folder, "t10k")


def _read_pair(folder: Path, prefix: str) -> Digits:
    image_file = _find(folder, f"{prefix}-images-idx3-ubyte")
    label_file = _find(folder, f"{prefix}-labels-idx1-ubyte")
    images, labels = _read_idx(image_file, "images", (28, 28)), _read_idx(label_file, "labels", ())
    if len(images) != len(labels):
        counts = f"{len(images):,} images, but {label_file} has {len(labels):,} labels"
        raise ValueError(f"{image_file} has {counts}")
    if labels.max() > 9:
        raise ValueError(f"{label_file} has the label {labels.max()}, which is not a digit")
    return Digits(images, labels)


def _find(folder: Path, name: str) -> Path:
    """Some archivers unpack `x-idx3-ubyte.gz` as `x.idx3-ubyte`, or into a folder of its own."""
    for spelling in (name, name.replace("-idx", ".idx")):
        for path in (folder / spelling, folder / f"{spelling}.gz", folder / name / spelling):
            if path.is_file():
                return path
    raise ValueError(f"{folder} has no {name} or {name}.gz; --download fetches MNIST")


def _read_idx(path: Path, kind: str, item: tuple[int, ...]) -> NDArray[np.uint8]:
    """An IDX file is a type code, a big-endian size for each axis, and then the elements."""
    data = path.read_bytes()
    if data[:2] == b"\x1f\x8b":
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is truncated or damaged ({error})") from None
        if len(data) > MAX_BYTES:
            raise ValueError(f"{path} unpacks past the limit of {MAX_BYTES:,} bytes; gunzip it")
    header = struct.Struct(f">{2 + len(item)}I")
    if len(data) < header.size:
        raise ValueError(f"{path} is truncated: it has only {len(data)} bytes")
    code, count, *shape = header.unpack_from(data)
    if code != 0x801 + len(item):
        raise ValueError(f"{path} is not an IDX file of {kind}")
    if tuple(shape) != item or count == 0:
        raise ValueError(
            f"{path} has the shape {(count, *shape)}, which is not that of MNIST {kind}"
        )
    if len(data) != (size := header.size + count * math.prod(item)):
        fault = "truncated" if len(data) < size else "too long"
        raise ValueError(
            f"{path} is {fault}: {len(data):,} bytes, but {count:,} {kind} take {size:,}"
        )
    return np.frombuffer(data, np.uint8, offset=header.size).reshape(count, *item)
