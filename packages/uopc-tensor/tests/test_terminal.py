"""What the commands print: one line for any failure, and no character that steers a terminal."""

import pytest

from uopc.cli import info, main
from uopc.cli.terminal import escaped


def test_control_characters_are_spelled_out_and_all_writing_is_kept():
    assert escaped("a\x1b[2J\r\n\t\x9b\u202eb") == r"a\x1b[2J\r\n\t\x9b\u202eb"
    assert escaped("a\n\tb\r\x07", lines=True) == "a\n\tb\\r\\x07"
    writing = "naïve\u00a0山 می\u200cروم 👩\u200d🔬 C:\\models"
    assert escaped(writing) == writing


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (ValueError("no \x1b]0;x\x07\rhere\nat all"), r"no \x1b]0;x\x07\rhere at all"),
        (FileNotFoundError(2, "No such file", "a\nb"), r"a\nb: No such file"),
        (RecursionError("maximum recursion depth"), "the input is nested too deeply"),
        (OverflowError("int too big"), "a number is too large (int too big)"),
        (KeyError("x"), "KeyError: 'x' (UOPC_DEBUG=1 shows where)"),
    ],
)
def test_every_failure_is_one_plain_line(error, line, monkeypatch, capsys):
    def fail(_):
        raise error

    monkeypatch.setattr(info, "run", fail)
    assert main(["info"]) == 1
    assert capsys.readouterr().err == f"uopc: error: {line}\n"
    monkeypatch.setenv("UOPC_DEBUG", "1")
    assert main(["info"]) == 1
    assert "in fail" in capsys.readouterr().err


def test_a_refused_argument_is_escaped_too(capsys):
    with pytest.raises(SystemExit):
        main(["info", "\x1b[2J"])
    assert r"\x1b[2J; see" in capsys.readouterr().err
