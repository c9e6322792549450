"""Random scripts show the same values as on an eager model. `fuzz_scripts.py` runs more seeds."""

from unittest import mock

import fuzz_lengths
import pytest
from fuzz_scripts import failure_of, interpreted, random_script, run, shrunk

from uopc.tensor import settings
from uopc.tensor.lazy import ownership


@pytest.mark.parametrize("seed", range(6))
def test_scripts_on_compiled_kernels(seed):
    arguments, chosen = random_script(seed)
    with settings(**chosen):
        run(*arguments)


@pytest.mark.parametrize("first", range(100, 200, 20))
def test_scripts_on_the_interpreter(first):
    for seed in range(first, first + 20):
        arguments, chosen = random_script(seed)
        with settings(**chosen), interpreted():
            run(*arguments)


def test_overwriting_memory_that_is_still_in_use_is_noticed():
    lines = ["look(t)", "a = s * 0.5", "b = t * t", "realize(s.assign(s * s))", "look(a)"]
    with interpreted():
        run(lines, 3, 0.0)
        with mock.patch.object(ownership, "visible_inputs", lambda *_: set()):
            error = failure_of(lines, 3, 0.0)
            assert isinstance(error, AssertionError)
            assert shrunk(lines, (3, 0.0), error) == [lines[1], *lines[3:]]


@pytest.mark.parametrize(("seed", "device"), [(0, "cpu"), (1, "cpu"), (2, "cuda-sim")])
def test_changing_lengths_on_compiled_kernels(seed, device):
    fuzz_lengths.run(*fuzz_lengths.random_case(seed), jitted=seed % 2, device=device)


@pytest.mark.parametrize("jitted", [False, True])
def test_changing_lengths_on_the_interpreter(jitted):
    for seed in range(100 + jitted, 110, 2):
        fuzz_lengths.run(*fuzz_lengths.random_case(seed), jitted=jitted, compiled=False)
