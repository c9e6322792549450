"""The search of opt=2. Kernels really run, but a script says how long each took."""

import io
import itertools
import re
import sys

import numpy as np
import pytest

from uopc.lower.search import Candidates
from uopc.runtime.cpu.executable import CPUExecutable
from uopc.tensor import Tensor, jit, plan, settings
from uopc.tensor.plans import cache, search

X = np.random.default_rng(0).standard_normal((24, 40)).astype("f")


class Script:
    """`seconds(name, variant)` is a kernel's time, and the clock moves by those times alone."""

    def __init__(self, monkeypatch):
        self.now, self.timed, self.monkeypatch = 0.0, [], monkeypatch
        self.seconds = lambda name, variant: 0.005 if variant else 0.01
        real = CPUExecutable.profile

        def profile(executable, *arguments):
            real(executable, *arguments)
            launched = [(each.name, variant_of(each)) for each in executable._program.kernels]
            self.timed += launched
            times = list(itertools.starmap(self.seconds, launched))
            self.now += sum(times)
            return times

        monkeypatch.setattr(CPUExecutable, "profile", profile)
        monkeypatch.setattr(search, "monotonic", lambda: self.now)
        self.forget_plans()

    def forget_plans(self):
        cache.forget_plans()

    def offer(self, *edits):
        """Give every kernel these candidates, each a function of the default's source."""
        real = Candidates.lowered

        def lowered(candidates, position):
            default = real(candidates, 0)
            if not position:
                return default
            old = default.kernel
            symbol = f"{old.symbol}_v{position}"
            text = edits[position - 1](old.src).replace(old.symbol, symbol)
            return default.changed(symbol=symbol, src=text)

        self.monkeypatch.setattr(Candidates, "lowered", lowered)
        self.monkeypatch.setattr(Candidates, "__len__", lambda _: 1 + len(edits))


def variant_of(kernel):
    return int(found[1]) if (found := re.search(r"_v(\d+)$", kernel.symbol)) else 0


def same(text):
    return text


def then(statement):
    return lambda text: text.removesuffix("}\n") + statement + "}\n"


BUDGETS = itertools.count(100)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def script(monkeypatch, folder):
    """Choices are remembered for each budget, so tests share compiled kernels but no winners."""
    with settings(opt=2, cache=folder, threads=1, search_seconds=next(BUDGETS)):
        yield Script(monkeypatch)


def winners(expression):
    """The variant of each kernel after a first run, whose result must be the default's."""
    with settings(opt=1):
        want = expression().numpy()
    np.testing.assert_array_equal(expression().numpy(), want)
    return [variant_of(kernel) for kernel in plan(expression()).kernels]


def squares():
    return Tensor(X).square()


def two_kernels():
    return Tensor(X).square().contiguous().flip(0).sum(0)


def test_the_fastest_candidate_wins(script):
    script.offer(same, same, same)
    script.seconds = lambda name, variant: [0.01, 0.008, 0.005, 0.02][variant]
    assert winners(squares) == [2]


def test_a_gain_within_the_margin_is_not_taken(script):
    script.offer(same)
    script.seconds = lambda name, variant: [0.01, 0.0099][variant]
    assert winners(squares) == [0]


@pytest.mark.parametrize("later", [[0.011], [0.005, 0.011]])
def test_a_lucky_time_is_not_confirmed(script, later):
    times = itertools.chain([0.005] * 4, itertools.cycle(later))
    script.offer(same)
    script.seconds = lambda name, variant: next(times) if variant else 0.01
    assert winners(squares) == [0]
    assert script.timed.count(("e_24_40", 1)) > 4


def test_a_gain_at_another_kernels_cost_is_not_taken(script):
    def seconds(name, variant):
        if name.startswith("e_"):
            return 0.005 if variant else 0.01
        return 0.02 if script.timed[-2][1] or variant else 0.01

    script.offer(same)
    script.seconds = seconds
    assert winners(two_kernels) == [0, 0]


@pytest.mark.parametrize(
    "edit",
    [
        then("out0[959] += 0.01f;"),
        then('out0[7] = __builtin_nanf("");'),
        lambda text: text.replace("{\n", "{ return;\n", 1),
        then("this does not compile;"),
    ],
)
def test_a_wrong_candidate_loses_however_fast(script, edit):
    script.offer(edit, same)
    script.seconds = lambda name, variant: [0.01, 0.001, 0.005][variant]
    assert winners(squares) == [2]


def test_a_candidate_must_write_even_zeros(script):
    script.offer(lambda text: text.replace("{\n", "{ return;\n", 1))
    assert winners(lambda: Tensor(X * 0).square()) == [0]


def test_nan_and_infinity_agree_with_themselves(script):
    script.offer(same)
    assert winners(lambda: Tensor(np.where(X > 1, np.inf, X)).sqrt()) == [1]


def test_state_is_updated_once_and_checked_in_place(script, capsys):
    script.offer(then("out0[0] = in1[0] * in1[0];"), same)  # Right, unless they are one buffer.
    script.seconds = lambda name, variant: [0.01, 0.001, 0.005][variant]
    state = Tensor(X)

    @jit
    def step():
        state.assign(state.square())

    with settings(debug=1):
        step()
    np.testing.assert_array_equal(state.numpy(), X * X)
    assert script.timed[-1] == ("e_24_40", 2)
    assert "did not give the default's result" in capsys.readouterr().err


def test_indices_come_from_the_real_run(script):
    script.offer(same)
    picks = np.arange(7, dtype="i") * 5

    def gathered():  # The second kernel trusts the bounds that the first gave its indices.
        return Tensor(X)[(Tensor(picks) % 24 + 10**9).contiguous() - 10**9]

    assert set(winners(gathered)) == {1}


def test_a_failed_check_changes_nothing_and_the_search_waits(script):
    script.offer(same)
    with pytest.raises(IndexError, match="out of range"):
        Tensor(X)[Tensor([3, 24])].numpy()
    assert set(winners(lambda: Tensor(X)[Tensor([3, 23])])) == {1}


def test_the_budget_goes_to_the_slowest_kernel_first(script):
    script.offer(same, same, same, same)
    script.seconds = lambda name, variant: (10 if name.startswith("r_") else 1) / (1 + variant)
    assert winners(two_kernels)[0] == 0
    tried = {(name, variant) for name, variant in script.timed if variant}
    assert tried == {("r_40", 1)}


def test_winners_are_remembered_for_other_programs_too(script):
    script.offer(same)
    assert winners(squares) == [1]
    script.forget_plans()
    script.timed.clear()
    script.seconds = lambda name, variant: 0.02 if variant else 0.01
    assert [variant_of(kernel) for kernel in plan(squares()).kernels] == [1]
    assert winners(squares) == [1] and not script.timed
    assert winners(two_kernels) == [1, 0]


def test_a_terminal_gets_a_progress_bar(script, monkeypatch, capsys):
    script.offer(same)
    squares().realize()
    assert not capsys.readouterr().err
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    two_kernels().realize()
    assert "uopc: searching" in terminal.getvalue()


def test_real_schedules_pass_the_check_and_can_win(script, monkeypatch, capsys):
    def product():
        return Tensor(X) @ Tensor(X).T

    (default,) = plan(product()).kernels
    monkeypatch.setattr(sys.modules[__name__], "variant_of", lambda k: k.symbol != default.symbol)
    with settings(debug=1):
        np.testing.assert_allclose(product().numpy(), X @ X.T, rtol=1e-5, atol=1e-5)
    said = capsys.readouterr().err
    assert re.search(r"searched \d+ schedules .* 2\.00x", said) and "did not give" not in said
    assert plan(product()).kernels[0].symbol != default.symbol
