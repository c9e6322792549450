"""Graphs that once went wrong compile to C in which the sanitizers find no fault."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def assert_clean(names, **environment):
    cases = [HERE / "regressions" / f"{name}.uir" for name in names]
    done = subprocess.run(
        [sys.executable, HERE / "differential.py", *cases],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert f"0 of {len(cases)} programs failed" in done.stdout, done.stdout + done.stderr


def test_a_masked_load_forms_no_pointer_before_its_array():
    flags = "-fsanitize=undefined -fsanitize-undefined-trap-on-error"
    assert_clean(["padding-reads-before-scratch"], CFLAGS=flags)


def test_nothing_is_read_for_a_loop_that_makes_no_pass():
    command = [os.environ.get("CC", "cc"), "-print-file-name=libasan.so"]
    library = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    if not Path(library).is_absolute():
        pytest.skip("needs AddressSanitizer")
    assert_clean(
        ["a-length-of-at-most-one", "no-lookups-in-an-empty-axis"],
        CFLAGS="-O0 -fsanitize=address",
        LD_PRELOAD=library,
        ASAN_OPTIONS="detect_leaks=0",
    )
