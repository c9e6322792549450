"""`uopc compile`, `uopc run`, `uopc info` and `uopc cache`, as a user runs them."""

import io
import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from uopc.cli import main
from uopc.ir import parse
from uopc.tensor import settings

PRODUCT = """
%a = buffer 32 : dtype=f32 slot=0
%b = buffer 24 : dtype=f32 slot=1
%rows = reshape %a, (4, 1, 8)
%m = reshape %b, (1, 8, 3)
%cols = permute %m, (0, 2, 1)
%p = mul %rows, %cols
%c = reduce %p : op=add pop=1
"""
LOOKUP = """
%table = buffer 3 : dtype=i64 slot=1
%at = buffer 2 : dtype=i8 slot=4
%scale = param : dtype=i64 slot=2
%found = index %table, %at
%scaled = mul %found, %scale
%both = sink %scaled, %at
"""
SQUARES = """
%y = buffer 4 : dtype=f32
%x = buffer 4 : dtype=f32
%i = range 4
%from = index %x, %i
%value = load %from
%square = mul %value, %value
%to = index %y, %i
%put = store %to, %square
%loop = end %put, %i
"""
MEANS = """
rows = length : capacity=64 hint=8
n = length : capacity=512 hint=64
%x = buffer rows * n
%matrix = reshape %x, (rows, n)
%sums = reduce %matrix
%scale = param
%scaled = mul %sums, %scale
%means = div %scaled, n
"""
A, B = np.arange(32.0).reshape(4, 8), np.asfortranarray(np.arange(24).reshape(8, 3))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    programs = {"product": PRODUCT, "lookup": LOOKUP, "squares": SQUARES, "means": MEANS}
    for name, text in programs.items():
        Path(f"{name}.uir").write_text(text)
    arrays = {"a": A, "b": B.astype(">i2"), "table": [2**40, 5, 6], "at": [0, 2], "far": [0, 3]}
    for name, array in (
        arrays | {"huge": [0, 300], "half": [0.5, 1], "x": [[1, 2], [3, 4]]}
    ).items():
        np.save(name, array)


@pytest.mark.parametrize("target", ["host", "neon", "sm_80"])
def test_every_pass_prints_a_graph_that_parses(uopc, target):
    table = uopc("compile", "product.uir", "--target", target, "--emit", "passes")
    *names, last = [line.split()[0] for line in table.splitlines()]
    assert last == "render" and {"prepare", "kernelize", "rangeify", "schedule"} < set(names)
    texts = [uopc("compile", "product.uir", "--target", target, "--emit", name) for name in names]
    assert parse(texts[0]).src == (parse(PRODUCT),)
    assert len(set(map(parse, texts))) > 4


def test_the_c_compiles_by_itself(uopc):
    source = uopc("compile", "lookup.uir", "--emit", "C", "--target", "generic")
    assert source == uopc("compile", "lookup.uir", "--target", "generic")
    assert re.search(r"^//   e_2_\w+\(output0, .*scalar2", source, re.MULTILINE)
    subprocess.run(["cc", "-fsyntax-only", "-x", "c", "-"], input=source.encode(), check=True)


def test_a_program_is_compiled_for_every_length_or_for_those_given(uopc):
    general = uopc("compile", "means.uir", "--target", "generic")
    assert general.startswith("// scalar1 is the length ") and "n, from 0 to 512." in general
    subprocess.run(["cc", "-fsyntax-only", "-x", "c", "-"], input=general.encode(), check=True)
    text = uopc("compile", "means.uir", "--length", "n=5", "--emit", "inline")
    assert parse(text).src == (parse(MEANS).resized({"n": 5}),)


def test_lengths_come_from_the_inputs_or_from_flags(uopc):
    run = ("run", "means.uir", "--param", 2)
    assert uopc(*run, "x.npy") == "[3. 7.]\n"
    assert uopc(*run, "a.npy") == "[ 7. 23. 39. 55.]\n"
    assert uopc(*run, "a.npy", "--length", "rows=2") == "[15. 47.]\n"
    assert uopc(*run, "zeros", "--length", "rows=1", "--length", "n=3") == "[0.]\n"
    assert uopc(*run, "zeros", "--length", "rows=0", "--length", "n=3") == "[]\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "takes 1 input (f32[n * rows]), got 0"),
        ("zeros --length n=2", "no input tells rows; add --length rows=NUMBER"),
        ("x.npy --length n=3", "the size of buffer 0 is 4, but must be n * rows, where n is 3"),
        ("x.npy --length m=3", "the graph has no length 'm'"),
        ("x.npy --length n=513", "the length n must be an integer from 0 to 512"),
        ("x.npy --length n=1 --length n=2", "gives n as both 1 and 2"),
        ("x.npy --length 3", "expected a name and a whole number, as in n=5"),
    ],
)
def test_lengths_that_do_not_suit_are_refused(refusal, arguments, cause):
    assert cause in refusal("run", "means.uir", "--param", 1, *arguments.split())


def test_the_assembly_defines_each_kernel(uopc):
    symbols = re.findall(r"^//   (\w+)\(", uopc("compile", "means.uir"), re.MULTILINE)
    assembly = uopc("compile", "means.uir", "--emit", "asm")
    assert symbols and all(f"{symbol}:" in assembly for symbol in symbols)
    subprocess.run(["cc", "-c", "-x", "assembler", "-"], input=assembly.encode(), check=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the registers are x86's")
def test_the_assembly_is_for_the_target_that_is_named(uopc, refusal):
    Path("wide.uir").write_text("%x = buffer 1024\n%y = mul %x, %x")
    for target, register in {"sse2": "%xmm", "avx2": "%ymm", "avx512": "%zmm"}.items():
        assembly = uopc("compile", "wide.uir", "--emit", "asm", "--target", target)
        assert max(re.findall("%[xyz]mm", assembly)) == register
    for target, cause in {"neon": "cannot write assembly for neon", "sm_80": "not go with"}.items():
        assert cause in refusal("compile", "wide.uir", "--emit", "asm", "--target", target)


def test_cuda_needs_no_gpu(uopc):
    source = uopc("compile", "product.uir", "--emit", "cuda")
    assert source.startswith("// For sm_90") and "__global__ void" in source


def test_loops_are_shown_in_outline(uopc, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(PRODUCT.encode("utf-16"))))
    assert uopc("compile", "-", "--opt", 0, "--emit", "loops").splitlines() == [
        "# kernel 1",
        "loop 4, loop 3:",
        "  local0[1] <- constants",
        "  reduce 8:",
        "    local0[1] <- local0[1], buffer1, buffer2",
        "  buffer0 <- local0[1]",
    ]


def test_a_result_is_printed_or_saved_in_its_shape(uopc):
    assert uopc("run", "product.uir", "a.npy", "b.npy") == f"{np.float32(A @ B)}\n"
    assert uopc("run", "product.uir", "--output", "c", "a.npy", "b.npy") == ""
    assert np.load("c").dtype == np.float32 and (np.load("c") == A @ B).all()


def test_slots_may_have_gaps_and_results_may_be_several(uopc):
    printed = uopc("run", "lookup.uir", "table.npy", "at.npy", "--param", -3)
    assert printed == f"{np.array([-3 * 2**40, -18])}\n[0 2]\n"


def test_a_loop_program_gives_the_buffers_that_it_stores_to(uopc):
    assert uopc("run", "squares.uir", "zeros", "x.npy") == "[ 1.  4.  9. 16.]\n"
    uopc("run", "squares.uir", "x.npy", "x.npy", "--output", "y.npy")
    assert np.load("y.npy").tolist() == [[1, 4], [9, 16]] and np.load("x.npy")[1, 1] == 4


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compile missing.uir", "missing.uir: No such file"),
        ("compile .", "Is a directory"),
        ("compile a.npy", "a.npy is not the UTF-8 text of a .uir program"),
        ("compile product.uir --emit cuda --target avx2", "does not go with --target avx2"),
        ("compile product.uir --emit c --target sm_80", "does not go with --target sm_80"),
        ("compile product.uir --emit spread --opt 0", "no stage 'spread'; --emit takes c, cuda"),
        ("compile squares.uir --emit rangeify", "inline, normalize"),
        ("compile product.uir --target z80", "invalid choice"),
        ("run product.uir a.npy", "takes 2 inputs (f32[32], f32[24]), got 1"),
        ("run product.uir a.npy a.npy", "a.npy holds float64[4, 8], but its buffer is f32[24]"),
        ("run product.uir a.npy product.uir", "product.uir is not a .npy array"),
        ("run product.uir a.npy objects.npy", "objects.npy is not a .npy array"),
        ("run product.uir a.npy cut.npy", "cut.npy is not a .npy array"),
        ("run product.uir a.npy header.npy", "header.npy is not a .npy array"),
        ("run lookup.uir table.npy at.npy --param 1 --output c --output ./c", "one file twice"),
        ("run product.uir a.npy b.npy --output c --output d", "takes 1 --output (f32[12]), got 2"),
        ("run product.uir a.npy b.npy --output no/c.npy", "no/c.npy: No such file"),
        ("run lookup.uir table.npy at.npy", "takes 1 --param (i64), got 0"),
        ("run lookup.uir table.npy at.npy --param 1.5", "--param 1.5 is not a value of i64"),
        ("run lookup.uir table.npy half.npy --param 1", "half.npy holds float64[2]"),
        ("run lookup.uir table.npy huge.npy --param 1", "does not fit i8"),
        ("run lookup.uir table.npy far.npy --param 1", "failed: an index is out of range"),
        ("cache empty", "invalid choice"),
    ],
)
def test_a_mistake_gets_one_line(refusal, command, message):
    np.save("objects.npy", np.array([None] * 24), allow_pickle=True)
    Path("cut.npy").write_bytes(Path("b.npy").read_bytes()[:-3])
    Path("header.npy").write_bytes(Path("b.npy").read_bytes().replace(b"3)", b"3 ", 1))
    assert message in refusal(*command.split())


def test_info_names_the_compiler_the_target_the_threads_and_the_cache(uopc, tmp_path):
    with settings(threads=3, cache=tmp_path / "cache"):
        report = uopc("info")
    assert re.search(r"device cpu +in use\n +compiler +\S*(gcc|cc|clang) .*\d", report)
    assert re.search(r"target +\w+: \d+ vector registers.*\n.*\n +threads +3\n", report)
    assert re.search(r"uopc-ir +\d", report) and f"{tmp_path}/cache: 1 file," in report


def test_info_still_reports_without_a_compiler(capsys):
    with settings(cc="no-such-compiler"):
        assert main(["info"]) == 1
    output = capsys.readouterr()
    assert "unavailable: no C compiler found" in output.out and "\ncache " in output.out
    assert output.err.startswith("uopc: error: no C compiler found")


def test_clearing_removes_entries_and_nothing_else(uopc, tmp_path):
    with settings(cache=tmp_path / "none"):
        assert uopc("cache") == f"{tmp_path}/none\n  empty\n"
        assert uopc("cache", "clear").startswith("removed 0 files")
    kept = ["data/text.txt", "cpu-v1/notes.txt", "thesis-v2/draft.tex", f"photos/{'a' * 32}.jpg"]
    for path in map(Path, kept):
        path.parent.mkdir()
        path.write_text("mine")
    before = set(tmp_path.rglob("*"))
    with settings(cache=tmp_path):
        uopc("run", "squares.uir", "zeros", "x.npy")
        count = len(set(tmp_path.rglob("*")) - before)
        shown = rf"cpu-v1 \(compiled\) +{count} files, .*\n +data \(downloads\) +1 file,"
        assert count > 1 and re.search(shown, uopc("cache", "show"))
        assert uopc("cache", "clear").startswith(f"removed {count} files")
    assert set(tmp_path.rglob("*")) == before
