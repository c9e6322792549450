import re
import sys

import pytest

from uopc.cli import main
from uopc.tensor import Tensor
from uopc.tensor.plans import builds, cache


@pytest.fixture(autouse=True)
def seeded():
    """A test draws the same numbers whichever tests ran before it."""
    Tensor.manual_seed(0)


@pytest.fixture(autouse=True)
def first_sizes():
    """The sizes that earlier tests used do not give this one plans with lengths."""
    cache._FAMILIES.clear()
    cache._SIZED.clear()


@pytest.fixture
def compiles(monkeypatch):
    """A list that grows whenever a plan is made, starting from an empty plan cache."""
    made, original = [], builds.program_for
    cache.forget_plans()
    monkeypatch.setattr(builds, "program_for", lambda *args: made.append(None) or original(*args))
    return made


@pytest.fixture
def uopc(capsys):
    def run(*arguments):
        assert main([str(argument) for argument in arguments]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            sys.exit(main([str(argument) for argument in arguments]))
        (line,) = re.sub("downloading .*\n", "", capsys.readouterr().err).splitlines()
        assert stop.value.code in (1, 2) and line.startswith("uopc: error: ")
        return line

    return run
