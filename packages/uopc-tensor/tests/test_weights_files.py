"""Safetensors files: what survives one, what is refused, and the memory that they take."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from uopc import nn
from uopc.tensor import Tensor, dtypes, settings
from uopc.tensor.weights import file_format

library = pytest.importorskip("safetensors.numpy")

STORED = Path(__file__).parent


def bits(state):
    return {name: (x.dtype, x.shape, x.numpy().tobytes()) for name, x in state.items()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
def test_every_dtype_and_shape_survives_a_file(path, device):
    kinds = [kind for name, kind in vars(dtypes).items() if name[0] not in "_v"]
    odd = [-0.0, 1.5, np.inf, np.nan]
    with settings(device=device):
        state = {str(x): Tensor(odd if x.is_float else [x.min, x.max], x) for x in kinds}
        state |= {"scalar": Tensor(2.0), "empty": Tensor(np.zeros((0, 3))), "naïve": Tensor([1])}
        nn.save(state, path)
        loaded = nn.load(path)
    assert bits(loaded) == bits(state) and loaded["scalar"].device == device


def test_files_pass_to_and_from_the_library(path):
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    nn.save({"w": Tensor(array).T, "é": Tensor([True])}, path)
    assert library.load_file(path)["w"].tolist() == array.T.tolist()
    library.save_file({"w": array, "n": np.int64([1 << 40])}, path, {"format": "pt"})
    loaded = nn.load(path)
    assert (loaded["w"].tolist(), loaded["n"].tolist()) == (array.tolist(), [1 << 40])


def test_bf16_is_stored_as_two_bytes(path):
    nn.save({"w": Tensor([1.0, -2.5], dtypes.bf16)}, path)
    assert b'"BF16"' in path.read_bytes()
    assert path.read_bytes().endswith(bytes.fromhex("803f20c0"))


def test_every_truncation_and_every_flipped_bit_is_noticed(path):
    nn.save({"w": Tensor([[1.0, 2.0]]), "n": Tensor([3])}, path)
    good = path.read_bytes()
    damaged = [good[:size] for size in range(len(good))] + [good + b"\n"]
    for at in range(len(good)):
        damaged += [good[:at] + bytes([good[at] ^ 1 << k]) + good[at + 1 :] for k in range(8)]
    for data in damaged:
        path.write_bytes(data)
        with pytest.raises(ValueError, match=path.name):
            nn.load(path)


@pytest.mark.parametrize("name", ["weights_v1.safetensors", "export_v1.safetensors"])
def test_files_of_version_1_open_and_are_checked(path, name):
    """`nn.save` and `export` of the first release wrote them. Never redo the files."""
    loaded = {name: x.tolist() for name, x in nn.load(STORED / name).items()}
    assert loaded == {"w": [[1.5, -2.0]], "größe": [7]}
    path.write_bytes((STORED / name).read_bytes()[:-1] + b"\x01")
    with pytest.raises(ValueError, match="does not match its checksum"):
        nn.load(path)


def test_a_later_format_is_refused(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(file_format, "VERSION", 3)
        nn.save({}, path)
    with pytest.raises(ValueError, match="format version 3; upgrade"):
        nn.load(path)


def entry(shape, start, end, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("[" * 100_000, "is damaged"),
        ({"__metadata__": {"uopc": "[" * 100_000}}, "limit of 256 levels"),
        ({"__metadata__": {"uopc": '{"a":' * 300 + "1" + "}" * 300}}, "limit of 256 levels"),
        ({"__metadata__": {"uopc": "[]"}}, "not a JSON object"),
        ({"z": entry([0], 0, 0, "C64")}, "z has dtype C64"),
        ({"z": entry([0, 1 << 62], 0, 0)}, "z has an impossible shape"),
        ({"z": entry([0] * 65, 0, 0)}, "more than 64 axes"),
        ({"z": entry([1 << 50], 0, 1 << 50)}, "is damaged"),
    ],
    ids=range(8),
)
def test_a_bad_header_is_refused_with_its_cause(path, header, message):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    with pytest.raises(ValueError, match=message):
        nn.load(path)


def test_a_header_past_the_limit_is_not_read(path):
    path.write_bytes((100_000_001).to_bytes(8, "little"))
    os.truncate(path, 100_000_009)
    with pytest.raises(ValueError, match="the limit is 100,000,000 bytes"):
        nn.load(path)


def test_what_could_not_be_loaded_is_not_saved(path, monkeypatch):
    nested = []
    for _ in range(2000):
        nested = [nested]
    with pytest.raises(ValueError, match="limit of 256 levels"):
        nn.storage.write(path, {}, {"info": nested})
    with pytest.raises(ValueError, match="reserves the name"):
        nn.save({"__metadata__": Tensor(1.0)}, path)
    monkeypatch.setattr(file_format, "MAX_HEADER_BYTES", 200)
    with pytest.raises(ValueError, match="limit of 200 bytes"):
        nn.save({"w" * 200: Tensor(1.0)}, path)
    assert not path.exists()


def test_any_byte_but_zero_is_true(path):
    text = json.dumps({"flags": entry([3], 0, 3, "BOOL")}).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes([0, 1, 200]))
    assert nn.load(path)["flags"].long().tolist() == [0, 1, 1]


def test_a_file_that_is_replaced_while_it_loads_is_one_or_the_other(path, monkeypatch):
    def replace_and_list(*arguments):
        monkeypatch.undo()
        nn.save({"b": Tensor([2.0])}, path)
        return file_format._listing(*arguments)

    nn.save({"a": Tensor([1.0])}, path)
    monkeypatch.setattr(file_format, "_listing", replace_and_list)
    assert {name: x.item() for name, x in nn.load(path).items()} == {"b": 2}


def test_only_loading_needs_the_library(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    nn.save({}, path)
    with pytest.raises(ImportError, match="pip install"):
        nn.load(path)


def test_a_failed_write_keeps_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    nn.save({"w": Tensor([1.0])}, path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=f"No space left.*{path.name}"):
        nn.save({"w": Tensor([2.0])}, path)
    assert nn.load(path)["w"].item() == 1
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_a_symlink_and_permissions(path):
    path.touch(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    nn.save({"w": Tensor([1.0])}, link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert nn.load(path)["w"].item() == 1


PEAKS = r"""
import re, sys
from pathlib import Path
import numpy as np
from uopc import nn
from uopc.tensor import Tensor

def growth(function, *arguments):
    def resident(field):
        return int(re.search(field + r":\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    Path("/proc/self/clear_refs").write_text("5")
    before, result = resident("VmRSS"), function(*arguments)
    print((resident("VmHWM") - before) / path.stat().st_size)
    return result

path, count = Path(sys.argv[1]), int(sys.argv[2])
model = {str(k): Tensor(np.ones((12 << 20) // count, "f")) for k in range(count)}
growth(nn.save, model, path)
kept = growth(nn.load, path)
growth(nn.save_checkpoint, path, model)
growth(nn.load_checkpoint, path, model)
"""


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux")
@pytest.mark.parametrize("tensors", [1, 48])
def test_saving_makes_no_copy_and_loading_makes_one(path, tensors):
    command = [sys.executable, "-c", PEAKS, path, str(tensors)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    peaks = [float(word) for word in printed.split()]
    assert max(peaks[::2]) < 0.3 and max(peaks[1::2]) < 1.3
