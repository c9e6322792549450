"""Graphs that once went wrong compile to C in which the sanitizer finds no undefined behaviour."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_a_masked_load_forms_no_pointer_before_its_array():
    case = HERE / "regressions" / "padding-reads-before-scratch.uir"
    flags = "-fsanitize=undefined -fsanitize-undefined-trap-on-error"
    done = subprocess.run(
        [sys.executable, HERE / "differential.py", case],
        env=os.environ | {"CFLAGS": flags},
        capture_output=True,
        text=True,
        check=False,
    )
    assert "0 of 1 programs failed" in done.stdout, done.stdout + done.stderr
