"""`uopc mnist` and `uopc gpt`, as a user runs them."""

import base64
import gzip
import hashlib
import http.server
import io
import json
import math
import re
import struct
import subprocess
import sys
import threading
import time
import tracemalloc
import unicodedata
from importlib import resources
from pathlib import Path

import numpy as np
import pytest

from uopc import nn
from uopc.cli import main
from uopc.examples import corpus, digits, download, gpt
from uopc.tensor.context.config import current

TEXT = "Zoë’s café opens at nine.\nThe quick brown fox naps.\n" * 20
TINY = ["--layers", 1, "--dim", 16, "--heads", 2, "--context", 8, "--batch", 8]
IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def idx(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def folder(tmp_path):
    arrays = [array[:50] for part in digits.read_sample() for array in part]
    (tmp_path / "digits").mkdir()
    for name, array in zip(digits.SHA256, arrays):
        (tmp_path / "digits" / name).write_bytes(idx(array))
    return tmp_path / "digits"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT.encode())
    return tmp_path / "text.txt"


@pytest.fixture
def saved(tmp_path):
    pytest.importorskip("safetensors")
    return tmp_path / "run.safetensors"


@pytest.fixture
def server(folder, tmp_path, monkeypatch):
    """A loopback server of the files that `--download` wants, and an empty cache for them."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            host.requests += 1
            if (body := host.files.get(self.path[1:])) is None:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(body) + host.withheld))
            self.end_headers()
            return self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    contents = {path.name: path.read_bytes() for path in folder.iterdir()}
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as host:
        host.requests, host.withheld, host.cache = 0, 0, tmp_path / "cache" / "data"
        host.files = {f"{name}.gz": gzip.compress(data) for name, data in contents.items()}
        host.files["text"] = TEXT.encode()
        url = f"http://127.0.0.1:{host.server_port}"
        hashes = {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(download, "cache_folder", lambda: host.cache.parent)
        monkeypatch.setattr(digits, "URL", url)
        monkeypatch.setattr(digits, "SHA256", dict(sorted(hashes.items(), reverse=True)))
        monkeypatch.setattr(corpus, "URL", f"{url}/text")
        monkeypatch.setattr(corpus, "SHA256", hashlib.sha256(TEXT.encode()).hexdigest())
        threading.Thread(target=host.serve_forever, args=(0.01,)).start()
        yield host
        host.shutdown()


@pytest.mark.parametrize("command", ["mnist", "gpt"])
def test_the_flag_for_precision_holds_while_a_command_trains(uopc, monkeypatch, tmp_path, command):
    (text := tmp_path / "text").write_text(TEXT, "utf-8")
    seen, adamw = [], nn.AdamW.__init__

    def noting(*arguments, **options):
        seen.append(current().precision)
        adamw(*arguments, **options)

    monkeypatch.setattr(nn.AdamW, "__init__", noting)
    flags = ["--data", text, *TINY, "--sample", 0] if command == "gpt" else []
    uopc(command, *flags, "--steps", 0, "--precision", "bf16")
    assert seen == ["bf16"]


def test_mnist_learns_from_the_sample_and_says_so(uopc):
    output = uopc("mnist")
    assert "sample of MNIST" in output and "LeCun" in output and " ms per step" in output
    assert float(re.search(r"loss (\S+)", output)[1]) == pytest.approx(math.log(10), abs=0.05)
    assert float(re.fullmatch(r"test accuracy (\d\d\.\d\d)%", output.splitlines()[-1])[1]) > 90


def test_the_sample_is_small_and_credited():
    package = resources.files("uopc.examples")
    assert len((package / "mnist_sample.npz").read_bytes()) < 1_000_000
    assert "creativecommons.org/licenses/by-sa/3.0" in (package / "mnist_sample.txt").read_text()


@pytest.mark.parametrize("terminal", [True, False])
def test_only_a_terminal_gets_a_progress_bar(uopc, monkeypatch, terminal):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda self: terminal})()
    monkeypatch.setattr(sys, "stderr", screen)
    uopc("mnist", "--steps", 3)
    assert ("0/3" in screen.getvalue()) == terminal


def test_idx_files_are_found_however_they_were_unpacked(folder):
    paths = [folder / name for name in digits.SHA256]
    contents = [path.read_bytes() for path in paths]
    for path in paths:
        path.unlink()
    paths[0].with_suffix(".gz").write_bytes(gzip.compress(contents[0]))
    paths[1].with_suffix(".gz").write_bytes(contents[1])
    (folder / "t10k-images.idx3-ubyte").write_bytes(contents[2])
    paths[3].mkdir()
    (paths[3] / paths[3].name).write_bytes(contents[3])
    assert [idx(array) for part in digits.read_folder(folder) for array in part] == contents


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (IMAGES, lambda data: data[:-1], "is truncated"),
        (IMAGES, lambda data: b"", "is truncated"),
        (IMAGES, lambda data: gzip.compress(data)[:-20], "is truncated or damaged"),
        (IMAGES, lambda data: data + b"\0", "is too long"),
        (IMAGES, lambda data: b"<html>Page not found</html>", "is not an IDX file of images"),
        (IMAGES, lambda data: idx(np.zeros((50, 32, 32), "u1")), "has the shape (50, 32, 32)"),
        (IMAGES, lambda data: idx(np.zeros((0, 28, 28), "u1")), "has the shape (0, 28, 28)"),
        (LABELS, lambda data: idx(np.zeros((50, 28, 28), "u1")), "is not an IDX file of labels"),
        (LABELS, lambda data: idx(np.zeros(49, "u1")), "has 49 labels"),
        (LABELS, lambda data: data[:-1] + b"\x0a", "has the label 10"),
    ],
)
def test_a_bad_idx_file_is_named(refusal, folder, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    assert f"{folder / name} {message}" in refusal("mnist", "--data", folder)


def test_a_file_that_unpacks_past_the_limit_is_refused(refusal, folder, monkeypatch):
    monkeypatch.setattr(digits, "MAX_BYTES", 1000)
    (folder / IMAGES).write_bytes(gzip.compress((folder / IMAGES).read_bytes()))
    assert "past the limit of 1,000 bytes" in refusal("mnist", "--data", folder)


def test_a_download_is_kept_and_mended(uopc, server):
    assert "50 training and 50 test digits" in uopc("mnist", "--download", "--steps", 1)
    assert (digits.fetch(), server.requests) == (server.cache, 4)
    (server.cache / f"{LABELS}.gz").write_bytes(server.files[f"{LABELS}.gz"][:-9])
    assert (digits.fetch(), server.requests) == (server.cache, 5)
    assert {path.name for path in server.cache.iterdir()} == set(server.files) - {"text"}
    assert "tinyshakespeare.txt" in uopc("gpt", "--download", *TINY, "--steps", 1, "--sample", 0)


@pytest.mark.parametrize("fault", ["missing", "cut short", "wrong"])
def test_a_failed_download_leaves_no_file(refusal, server, fault):
    server.withheld = 100 * (fault == "cut short")
    server.files |= {"missing": {"text": None}, "wrong": {"text": b"Sign in"}}.get(fault, {})
    assert corpus.URL in refusal("gpt", "--download")
    assert not list(server.cache.iterdir())


def read(path, encoding="utf-8"):
    text = corpus.Text(path, encoding)
    result = "".join(text.alphabet[token] for token in text.tokens().tolist())
    assert text.sha256 == hashlib.sha256(result.encode()).hexdigest()
    return result


@pytest.mark.parametrize("piece", [3, 7, 1 << 16])
@pytest.mark.parametrize(
    ("written", "encoding"),
    [
        (f"\ufeff{TEXT}", "utf-8"),
        *((TEXT, name) for name in ("utf-16", "utf-16-be", "utf-32", "cp1252")),
        *((TEXT.replace("\n", ending), "utf-8") for ending in ("\r\n", "\r", "\r\r\n")),
        (unicodedata.normalize("NFD", TEXT), "utf-8"),
    ],
    ids=range(9),
)
def test_text_reads_the_same_however_it_was_saved(text, monkeypatch, written, encoding, piece):
    monkeypatch.setattr(corpus, "_PIECE_BYTES", piece)
    text.write_bytes(written.encode(encoding))
    assert read(text, encoding) == TEXT


def test_a_large_alphabet_is_kept(text, monkeypatch):
    monkeypatch.setattr(corpus, "_PIECE_BYTES", 5)
    written = "".join(map(chr, range(0xAC00, 0xAD80))) + " 🙂"
    text.write_bytes(unicodedata.normalize("NFD", written).encode())
    assert read(text) == written


@pytest.mark.parametrize("encoding", ["cp1250", "iso8859-2", "utf-16", "utf-16-le", "utf-32"])
def test_any_encoding_but_utf_8_is_asked_for(refusal, text, encoding):
    text.write_bytes((polish := "Rybak\nposzedł nad rzekę.\n").encode(encoding))
    assert "name its --encoding" in refusal("gpt", "--data", text)
    assert read(text, encoding) == polish


def test_a_bad_byte_is_named_with_its_line(refusal, text):
    text.write_bytes(TEXT.encode() * 100 + b"\xff")
    assert "byte 0xff on line 4001 is not utf-8" in refusal("gpt", "--data", text)


@pytest.mark.parametrize("extra", ["", "".join(map(chr, range(0x4E00, 0x5000))) + "🙂"], ids=len)
def test_a_text_is_read_in_pieces(text, extra):
    size = text.write_bytes((TEXT + extra + "To be, or not to be.\n" * 400_000).encode())
    tracemalloc.start()
    tokens = corpus.Text(text, "utf-8").tokens()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak + tokens.numel() * tokens.dtype.itemsize < 4 * size


def test_the_weights_of_a_gpt_are_counted_without_making_them():
    sizes = (5, 8, 2, 3, 7)
    assert gpt.weight_count(*sizes) == sum(x.numel() for x in nn.parameters(gpt.GPT(*sizes)))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "{mnist,gpt,"),
        ("mnsit", "invalid choice: 'mnsit'"),
        ("mnist --model rnn", "invalid choice: 'rnn'"),
        ("mnist --batch 0", "--batch: expected a whole number from 1"),
        ("mnist --steps 1.5", "--steps: expected a whole number"),
        ("mnist --lr nan", "--lr: expected a number"),
        ("mnist --data .", f". has no {IMAGES}"),
        ("mnist --data text.txt", "text.txt is not a folder"),
        ("mnist --epochs 3", "unrecognized arguments: --epochs 3; see uopc mnist --help"),
        ("gpt", "give --data FILE"),
        ("gpt --data absent.txt", "absent.txt: No such file"),
        ("gpt --data .", ".: Is a directory"),
        ("gpt --data text.txt --encoding klingon", "unknown encoding 'klingon'"),
        ("gpt --data text.txt --encoding hex", "unknown encoding 'hex'"),
        (
            "gpt --data text.txt --layers 1000000",
            "--layers: expected a whole number from 1 to 1024",
        ),
        ("gpt --data text.txt --layers 1000 --dim 8192", "needs 12,886.6 GB, past the limit"),
        ("gpt --data text.txt --context 200", "--context 200 needs 2,010"),
        ("gpt --data text.txt --heads 5", "dim 64 is not a multiple of heads 5"),
        ("gpt --data text.txt --prompt Zoë?", "--prompt has '?'"),
        ("gpt --data text.txt --resume", "--resume needs --checkpoint"),
        ("gpt --data text.txt --checkpoint text.txt", "text.txt exists; add --resume"),
    ],
)
def test_a_mistake_gets_one_line(refusal, text, monkeypatch, command, message):
    monkeypatch.chdir(text.parent)
    assert message in refusal(*command.split())


def test_gpt_learns_a_text_and_samples_from_its_checkpoint(uopc, text, saved):
    output = uopc("gpt", "--data", text, *TINY, "--checkpoint", saved, "--sample", 40)
    loss, sample = re.search(
        r"^val loss (\d\.\d{3})\n(.*)", output, re.MULTILINE | re.DOTALL
    ).groups()
    assert float(loss) < 0.5 and len(sample) == 41
    resume = ["gpt", "--checkpoint", saved, "--resume"]
    assert uopc(*resume, "--sample", 40) == sample
    greedy = uopc(*resume, "--prompt", "The q", "--sample", 19, "--temperature", 0)
    assert greedy == "The quick brown fox naps\n"


def test_a_prompt_is_read_as_the_text_is_and_shown_as_text(uopc, refusal, text):
    text.write_bytes(TEXT.replace("q", "\x1b").encode())
    start = ["gpt", "--data", text, *TINY, "--steps", 0, "--sample", 1, "--prompt"]
    in_c_locale = "Zoe\u0308\r\n\x1b".encode().decode("ascii", "surrogateescape")
    assert "\nZoë\n\\x1b" in uopc(*start, in_c_locale)
    assert "--prompt is not UTF-8" in refusal(*start, "Zo\udceb")


def test_a_checkpoint_that_does_not_suit_the_run_is_left_alone(uopc, refusal, text, saved):
    start = ["gpt", "--data", text, *TINY, "--steps", 2, "--sample", 0, "--checkpoint"]
    assert "absent/run: No such file" in refusal(*start, saved.parent / "absent" / "run")
    uopc(*start, saved)
    before, resume = saved.read_bytes(), ["gpt", "--data", text, "--checkpoint", saved, "--resume"]
    assert "was trained with --dim 16, not 32" in refusal(*resume, "--dim", 32)
    assert "has done 2 steps" in refusal(*resume, "--steps", 1)
    text.write_bytes(TEXT.upper().encode())
    assert "another text" in refusal(*resume)
    assert saved.read_bytes() == before
    saved.write_bytes(before[:-1])
    assert f"{saved} is damaged" in refusal(*resume)
    nn.save_checkpoint(saved, [])
    assert "not a checkpoint of uopc gpt" in refusal(*resume)


def test_a_run_resumes_with_the_flags_that_it_began_with(uopc, text, saved):
    text.write_bytes(TEXT.encode("cp1250"))
    common = ["gpt", "--data", text, "--sample", 0, "--checkpoint"]
    flags, unbroken = (
        [*TINY, "--encoding", "cp1250", "--save-every", 3],
        saved.with_name("unbroken"),
    )
    uopc(*common, saved, *flags, "--steps", 2)
    uopc(*common, saved, "--resume", "--steps", 5)
    uopc(*common, unbroken, *flags, "--steps", 5)
    assert saved.read_bytes() == unbroken.read_bytes()
    text.write_bytes(TEXT.encode())
    assert "after step 5" in uopc(*common, saved, "--resume", "--encoding", "utf-8")


def test_a_run_that_diverges_keeps_its_last_good_checkpoint(uopc, text, saved, capsys):
    flags = ["gpt", "--data", text, *TINY, "--checkpoint", saved, "--save-every", 1, "--lr", 1000]
    assert main(list(map(str, flags))) == 1
    assert "training diverged" in capsys.readouterr().err
    assert nn.checkpoint_info(saved)["done"] > 0
    weights = [x.numpy() for name, x in nn.load(saved).items() if name.startswith("model.")]
    assert all(np.isfinite(x).all() for x in weights)
    assert len(uopc("gpt", "--checkpoint", saved, "--resume", "--sample", 5)) == 6


def test_a_run_of_the_first_release_resumes(uopc, text, saved):
    """The file has 20 steps with `TINY`, and that release went on to the loss below."""
    saved.write_bytes(Path(__file__).with_name("checkpoint_v1_gpt.safetensors").read_bytes())
    output = uopc("gpt", "--data", text, "--checkpoint", saved, "--resume", "--steps", 40)
    assert float(re.search(r"val loss (\S+)", output)[1]) == pytest.approx(2.541, abs=0.002)


def test_a_killed_run_resumes_to_the_same_bits(uopc, text, saved):
    common = ["gpt", "--data", text, *TINY, "--save-every", 7, "--sample", 40, "--checkpoint"]
    command = [sys.executable, "-m", "uopc.cli", *map(str, common), saved, "--steps", "1000000"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            while not saved.exists() or nn.checkpoint_info(saved)["done"] < 20:
                assert process.poll() is None
                time.sleep(0.02)
        finally:
            process.kill()
    steps, unbroken = nn.checkpoint_info(saved)["done"] + 30, saved.with_name("unbroken")
    resumed = uopc(*common, saved, "--steps", steps, "--resume")
    assert uopc(*common, unbroken, "--steps", steps).endswith(resumed[resumed.index("val loss") :])
    assert saved.read_bytes() == unbroken.read_bytes()


def explained(page):
    """The operations on a page, and how often each of its plans ran."""
    packed = re.search(r'type="text/plain">([\w+/=]+)</script>', page.read_text("utf-8"))[1]
    plans = json.loads(gzip.decompress(base64.b64decode(packed)))
    return {site["what"] for plan in plans for site in plan["sites"]}, [x["runs"] for x in plans]


def untimed(output):
    return re.sub(r".* ms per step .*\n", "", output)


@pytest.mark.parametrize("command", ["mnist", "gpt"])
def test_explaining_a_step_changes_no_result(uopc, command, folder, text, tmp_path, monkeypatch):
    monkeypatch.setattr("uopc.tensor.debug.page._code", lambda *_: {})  # These take long to make.
    monkeypatch.setattr("uopc.tensor.debug.page._assembly", lambda *_: {})
    flags = ["--data", folder, "--batch", 8] if command == "mnist" else ["--data", text, *TINY]
    flags += ["--steps", 3] + ["--sample", 5] * (command == "gpt")
    page = tmp_path / "page.html"
    assert untimed(uopc(command, *flags, "--explain", page)) == untimed(uopc(command, *flags))
    operations, runs = explained(page)
    assert "Optimizer.step" in operations and runs == [1]


def test_with_no_step_to_take_the_models_use_is_explained(uopc, folder, tmp_path):
    uopc("mnist", "--data", folder, "--steps", 0, "--explain", page := tmp_path / "page.html")
    assert "argmax" in explained(page)[0]


@pytest.mark.parametrize("command", [["mnist"], ["gpt"], ["generate", "none", "--prompt", "Hi"]])
def test_a_page_that_cannot_be_written_is_refused_before_any_work(refusal, command, tmp_path):
    missing = tmp_path / "missing" / "page.html"
    assert f"{missing}: No such file" in refusal(*command, "--explain", missing)
    assert "Is a directory" in refusal(*command, "--explain", tmp_path)


def test_a_page_replaces_neither_the_text_nor_the_checkpoint(refusal, text, tmp_path):
    run = tmp_path / "run.safetensors"
    for page in (text, run):
        flags = ["--data", text, "--checkpoint", run, "--explain", page]
        assert "which the run needs" in refusal("gpt", *flags)
    assert text.read_bytes() == TEXT.encode() and not run.exists()
