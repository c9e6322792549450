"""Building and running exported C in the current folder.

EXPORT_TARGET=neon does so for Arm instead, with a cross compiler and qemu-user.
"""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

TARGET = os.environ.get("EXPORT_TARGET", "host")
CROSS = TARGET == "neon" and platform.machine() == "x86_64"
COMPILERS = ["aarch64-linux-gnu-gcc"] if CROSS else ["gcc", "clang"]
FLAGS = ["-O2", "-fwrapv", "-fno-strict-aliasing", "-Wall", "-Wextra", "-Werror"]


def build(*more, compiler=COMPILERS[0], files=("model.c", "main.c"), libraries=("-pthread",)):
    if not shutil.which(compiler) and not CROSS:
        pytest.skip(f"needs {compiler}")
    command = [compiler, *FLAGS, *["-static"] * CROSS, *more, *files, "-lm", *libraries]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert not done.returncode, done.stderr


def execute(*arguments):
    command = [*["qemu-aarch64"] * CROSS, "./a.out", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=300)


def outputs(*calls):
    """The lines that the example prints, given each call's arrays."""
    names = []
    for slot, arrays in enumerate(zip(*calls)):
        names.append(f"{slot}.bin")
        Path(names[-1]).write_bytes(b"".join(array.tobytes() for array in arrays))
    done = execute(*names)
    assert not done.returncode, done.stderr
    return [np.array(line.split(), float) for line in done.stdout.splitlines()]
