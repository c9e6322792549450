"""A model's files, from a folder or the Hugging Face Hub. Each is fetched when it is first read."""

from __future__ import annotations

import importlib
import json
import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Final

import numpy as np

from uopc.models.config import Config
from uopc.models.tokenizer import Tokenizer
from uopc.tensor import Tensor
from uopc.tensor.weights.file_format import is_too_deep

_HUB_NAME: Final = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FLOATS: Final = ("F32", "F16", "BF16", "F64")
_WEIGHTS: Final = "model.safetensors"
_INDEX: Final = "model.safetensors.index.json"
_MAX_DEPTH: Final = 64  # Of lists and objects in a file of settings.


def _library(name: str) -> Any:
    """A module that the `models` extra installs."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ImportError(f"language models need {name}: install uopc's `models` extra") from None


def _read_object(path: Path, source: str) -> dict[str, Any]:
    too_deep = ValueError(f"{source} exceeds the limit of {_MAX_DEPTH} levels of nesting")
    try:
        settings = json.loads(path.read_bytes())
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{source} is not JSON ({error})") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{source} does not hold an object")
    if is_too_deep(settings, _MAX_DEPTH):
        raise too_deep
    return settings


def _file_name(name: object, source: str) -> str:
    if not isinstance(name, str) or Path(name).name != name:
        raise ValueError(f"{source} has {name!r}, which is no file's name")
    return name


class Files:
    """The files of `model`, which is a folder if there is one, and otherwise a name on the Hub."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.name = os.fspath(model)
        self._is_local = os.path.isdir(self.name)
        is_name = isinstance(model, str) and _HUB_NAME.fullmatch(model)
        if not self._is_local and (os.path.exists(self.name) or not is_name):
            raise ValueError(f"{self.name!r} is neither a folder nor a name like owner/model")

    def find(self, file: str, *, optional: bool = True) -> Path | None:
        """The path of a file, or None if the model lacks it.

        Without the network, a model whose weights were downloaded lacks the optional files that
        were not.
        """
        if self._is_local:
            path = Path(self.name, file)
            return path if path.is_file() else None
        hub, errors = _library("huggingface_hub"), _library("huggingface_hub.errors")
        try:
            return Path(hub.hf_hub_download(self.name, file))
        except errors.GatedRepoError:
            problem = "is gated: accept its terms on Hugging Face, and set HF_TOKEN"
        except errors.RepositoryNotFoundError:
            problem = "is no folder, and Hugging Face shows no such model"
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
            if isinstance(error, errors.RemoteEntryNotFoundError):
                return None
            if (known := hub.try_to_load_from_cache(self.name, file)) is not None:
                return Path(known) if isinstance(known, str) else None  # It is known to be absent.
            config = hub.try_to_load_from_cache(self.name, "config.json")
            has_weights = isinstance(config, str) and any(Path(config).parent.glob("*.safetensors"))
            if optional and has_weights:
                return None
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            problem = f"is no folder, and its {file} could not be downloaded ({reason})"
        raise OSError(f"{self.name} {problem}")

    def path(self, file: str) -> Path:
        if (path := self.find(file, optional=False)) is None:
            raise FileNotFoundError(f"{self.name} has no {file}")
        return path

    def config(self, file: str, *, optional: bool = False) -> Config:
        source, path = f"{self.name}: {file}", self.find(file) if optional else self.path(file)
        return Config(source, {} if path is None else _read_object(path, source))

    def tokenizer(self) -> Tokenizer:
        source, path = f"{self.name}: tokenizer.json", self.path("tokenizer.json")
        return Tokenizer(_library("tokenizers"), source, _read_object(path, source))


class Weights:
    """A model's tensors, by their names less a prefix such as "model.", which only some files have.

    They are read one at a time and keep their dtype, so loading needs room for just one more.
    """

    def __init__(self, files: Files, config: Config, prefix: str) -> None:
        self._files, self._config, self._prefix = files, config, prefix

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __call__(self, name: str, *shape: int) -> Tensor:
        """The tensor of this name, which must have this shape."""
        return Tensor(self._array(name, shape))

    def joined(self, shapes: Mapping[str, tuple[int, ...]]) -> Tensor:
        """The tensors of these names and shapes, one after another along their first axis."""
        arrays = [self._array(name, shape) for name, shape in shapes.items()]
        return Tensor(np.concatenate(arrays) if len(arrays) > 1 else arrays[0])

    def _array(self, name: str, shape: tuple[int, ...]) -> Any:
        if name not in self:
            raise ValueError(f"{self._files.name}: the weights lack {name}")
        file, key = self._places[name]
        stored, where = file.get_slice(key), f"{self._files.name}: {key}"
        if stored.get_dtype() not in _FLOATS:
            raise ValueError(f"{where} has dtype {stored.get_dtype()}, which is not supported")
        if (found := tuple(stored.get_shape())) != shape:
            raise ValueError(f"{where} has the shape {found}, but config.json implies {shape}")
        return file.get_tensor(key)

    def embeddings(self, name: str, vocab: int, dim: int, *, tied: bool) -> tuple[Tensor, Tensor]:
        """The tables for the input and the output, which are one if tied and stored only once."""
        head = "lm_head.weight"
        if tied and (name in self) != (head in self):
            table = self(name if name in self else head, vocab, dim)
            return table, table
        return self(name, vocab, dim), self(head, vocab, dim)

    @cached_property
    def _places(self) -> dict[str, tuple[Any, str]]:
        safetensors = _library("safetensors")
        _library("ml_dtypes")  # It teaches NumPy bfloat16.
        places: dict[str, tuple[Any, str]] = {}
        for path in self._paths():
            try:
                # The pages of a mapped file would count as the process's memory a second time.
                file = safetensors.safe_open(path, "numpy", backend="pread")
            except safetensors.SafetensorError as error:
                raise ValueError(f"{self._files.name}: {path.name} is damaged ({error})") from None
            keys = file.keys()
            places |= {key.removeprefix(self._prefix): (file, key) for key in keys}
        return places

    def _paths(self) -> list[Path]:
        files, index = self._files, _INDEX
        if (chosen := self._config.settings.get("transformers_weights")) is not None:
            index = _file_name(chosen, f"{self._config.source}: transformers_weights")
            if not index.endswith(".index.json"):
                return [files.path(index)]
        elif path := files.find(_WEIGHTS):
            return [path]
        listing = files.config(index, optional=chosen is None)
        if not (shards := listing.section("weight_map").settings.values()):
            raise FileNotFoundError(f"{files.name} has no {_WEIGHTS}; uopc reads no other format")
        return list(map(files.path, sorted({_file_name(x, listing.source) for x in shards})))
