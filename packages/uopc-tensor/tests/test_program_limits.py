"""A `.uir` file that stands for too much, or is no program, is refused in one line."""

from pathlib import Path

import numpy as np
import pytest

from uopc.cli import compile as compile_command
from uopc.ir import ParseError, UOpError, parse, verify
from uopc.ir.abi import Target
from uopc.ir.text import syntax
from uopc.lower import lower


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def doubling(levels):
    lines = ["%x = param", "%c0 = sqrt %x"]
    for n in range(levels):
        lines += [f"%t{n} = call %c{n}, %x", f"%c{n + 1} = call %c{n}, %t{n}"]
    return "\n".join([*lines, "%b = buffer 1", "%at = index %b, 0", ""])


def nest(depth, count=2, kind="loop"):
    lines = ["%b = buffer 4", *[f"%k{n} = range {count} : kind={kind}" for n in range(depth)]]
    loops = ", ".join(f"%k{n}" for n in range(depth))
    lines += [f"%each = after %b, {loops}", "%at = index %each, 0", "%put = store %at, 1"]
    return "\n".join([*lines, f"%all = end %put, {loops}"])


def chained_nest(depth):
    """Each loop's count depends on the one around it, and no node on more than three loops."""
    lines = ["%b = buffer 4", "%e0 = sink", *[f"%k{n} = range 1" for n in range(depth + 1)]]
    for n in range(depth):
        lines += [f"%m{n} = after %b, %k{n}, %k{n + 1}", f"%a{n} = index %m{n}, 0"]
        lines += [f"%p{n} = store %a{n}, 1", f"%s{n} = sink %p{n}, %e{n}"]
        lines += [f"%e{n + 1} = end %s{n}, %k{n}"]
    return "\n".join([*lines, f"%all = end %e{depth}, %k{depth}"])


TOO_MUCH = {
    "500,000 nodes that calls expand to": [doubling(40) + "%r = call %c40, %at"],
    "100,000 nodes in a loop program": [
        doubling(15) + "%v = load %at\n%r = call %c15, %v\n%put = store %at, %r"
    ],
    "100 nested loops": [nest(101, 1), nest(3000), chained_nest(1200)],
    "passes of a loop": [nest(2, 2**40, "thread")],
    "elements in a value": [
        f"%x = buffer {2**63}",
        f"%x = const 1\n%y = expand %x, (0, {2**40}, {2**40})",
    ],
    "bytes in a buffer": [f"%x = buffer {2**62}\n%y = add %x, 1"],
    "1,024 lanes": [f"%x = buffer 4\n%i = arange {2**30}\n%at = index %x, %i\n%put = store %at, 1"],
    "number of a slot": [f"%x = buffer 1 : slot={2**40}", f"%x = param : slot={2**40}"],
    "bytes of scratch memory": [f"%s = alloc {2**62}\n%at = index %s, 0\n%put = store %at, 1"],
}
TOO_MUCH_TO_RUN = {
    "1,000,000,000,000 steps": [
        nest(2, 2**20),
        f"%x = buffer 1\n%y = expand %x, ({2**50})\n%z = reduce %y",
    ],
    "this machine's memory": [
        f"%x = buffer {2**60}\n%y = add %x, 1",
        f"%x = buffer 1\n%y = expand %x, ({2**50})",
    ],
}


@pytest.mark.parametrize("message", TOO_MUCH)
def test_what_a_file_expands_to_is_limited(refusal, message):
    for text in TOO_MUCH[message]:
        with pytest.raises(UOpError, match=f"over the limit of .*{message}"):
            lower(parse(text), Target())
        Path("p.uir").write_text(text)
        assert message in refusal("compile", "p.uir")
        assert message in refusal("run", "p.uir", "zeros")


@pytest.mark.parametrize("message", TOO_MUCH_TO_RUN)
def test_what_is_too_much_to_run_still_compiles(uopc, refusal, message):
    for text in TOO_MUCH_TO_RUN[message]:
        Path("p.uir").write_text(text)
        assert "void " in uopc("compile", "p.uir")
        assert message in refusal("run", "p.uir", "zeros")


def test_programs_at_the_limits_run(uopc):
    for text in (nest(100, 1), chained_nest(99), doubling(8) + "%r = call %c8, 1"):
        Path("p.uir").write_text(text)
        assert uopc("run", "p.uir", *["zeros"] * ("store" in text)).lstrip("[").startswith("1.")


def test_verifying_a_deep_nest_is_refused_too():
    with pytest.raises(UOpError, match="100 nested loops"):
        verify(parse(nest(3000)), "loops")


def test_a_long_file_is_refused_without_being_read_to_its_end(refusal, monkeypatch):
    for module in (syntax, compile_command):
        monkeypatch.setattr(module, "MAX_CHARACTERS", 1000)
    assert "at most 1000 characters" in refusal("compile", "/dev/zero")


def test_a_long_line_is_refused_before_it_is_split(monkeypatch):
    monkeypatch.setattr(syntax, "MAX_LINE", 20)
    with pytest.raises(ParseError, match=r"line 2.*a line has at most 20"):
        parse("%x = const 1\n%y = sink" + " %x," * 9)


@pytest.mark.parametrize("shape", [(2**64,), (2**40,), (2**40, 2**40), (-1,)])
def test_an_array_whose_header_claims_too_much_is_refused(refusal, shape):
    Path("p.uir").write_text("%x = buffer 6\n%y = add %x, 1")
    with open("x.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.write(bytes(24))
    assert "x.npy is not a .npy array" in refusal("run", "p.uir", "x.npy")


@pytest.mark.parametrize("command", ["compile", "run"])
@pytest.mark.parametrize("name", ["model.onnx", "model"])
def test_an_onnx_model_is_sent_to_export(refusal, command, name):
    Path(name).write_bytes(b"\x08\x08:\x80\x01\n\x0e\n\x01x")
    line = refusal(command, name)
    assert "use uopc export" in line and "save the file" not in line


def test_an_index_from_an_input_is_checked(refusal):
    Path("p.uir").write_text(
        "%y = buffer 4\n%k = param : dtype=i32\n%at = index %y, %k\n%put = store %at, 1"
    )
    assert "an index is out of range" in refusal("run", "p.uir", "zeros", "--param=4")


@pytest.mark.parametrize("is_param", [True, False])
def test_a_count_from_an_input_is_counted(uopc, refusal, is_param):
    loaded = "%c = buffer 1 : dtype=i64 slot=1\n%from = index %c, 0\n%n = load %from"
    program = nest(1, "%n").replace("buffer 4", "buffer 4 : slot=0")
    Path("p.uir").write_text(f"{'%n = param : dtype=i64' if is_param else loaded}\n{program}")

    def command(count):
        np.save("n.npy", [count])
        return "run", "p.uir", "zeros", f"--param={count}" if is_param else "n.npy"

    assert uopc(*command(3)).startswith("[1.")
    assert uopc(*command(-1)).startswith("[0.")
    assert "1,000,000,000,000 steps" in refusal(*command(2**62))
