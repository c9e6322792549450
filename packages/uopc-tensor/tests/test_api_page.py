"""The tools that hold the public API: docs/api.py and .ci/interfaces.py."""

import re
import runpy
from pathlib import Path

import pytest

import uopc.ir
import uopc.tensor
from uopc import nn

ROOT = Path(__file__).resolve().parents[3]
PAGE = ROOT / "docs" / "api.md"

pytestmark = pytest.mark.skipif(not PAGE.exists(), reason="the docs come only with a checkout")


@pytest.fixture(scope="module")
def api():
    pytest.importorskip("griffe")
    return runpy.run_path(str(PAGE.with_suffix(".py")))


def test_the_page_is_current(api):
    current = api["page"](api["read"]()) == PAGE.read_text("utf-8")
    assert current, "a docstring or a signature has changed: run `python docs/api.py`"


def test_reading_the_source_finds_every_name_that_importing_does():
    sections = dict(re.findall(r"(?s)### `(\w+)`(.*?)(?=\n##|$)", PAGE.read_text("utf-8")))
    assert {*uopc.ir.__all__, *nn.__all__, *uopc.tensor.__all__} <= set(sections)
    x, layer = uopc.tensor.Tensor([1.0]), nn.Conv2d(1, 1, 1)
    optimizer = nn.AdamW(nn.parameters(layer))
    layers = [layer, nn.BatchNorm(1), nn.Embedding(2, 2), nn.MultiheadAttention(2, 1)]
    for each in (x, x.uop, uopc.tensor.plan(x + 1), optimizer, nn.StepLR(optimizer, 1), *layers):
        listed = set(re.findall(r"`(?:\w+\.)?(\w+)", sections[type(each).__name__]))
        assert {name for name in dir(each) if name[0] != "_"} - listed == set()


@pytest.mark.parametrize(
    ("new", "is_break"),
    [
        ("m.f(a, b=1, *, c=2)", False),
        ("m.f(a, b=1, d=3, *, c=2, e=4)", False),
        ("m.f(a, b=1, c=2)", False),
        ("m.f(a, b=1, *rest, c=2, **options)", False),
        ("m.g(a, b=1, *, c=2)", True),
        ("m.f", True),
        ("m.f(x, b=1, *, c=2)", True),
        ("m.f(a, b=2, *, c=2)", True),
        ("m.f(a, d=3, b=1, *, c=2)", True),
        ("m.f(a, *, b=1, c=2)", True),
        ("m.f(a, /, b=1, *, c=2)", True),
        ("m.f(a, b=1)", True),
        ("m.f(a, b=1, *, c=2, e)", True),
    ],
)
def test_a_change_is_a_break_if_some_call_would_notice(api, new, is_break):
    old = ["m.f(a, b=1, *, c=2)"]
    assert api["breaks"](old, [new, "m.added"]) == (old if is_break else [])


def test_a_break_must_be_named_in_the_next_release(api):
    changelog = "# Changelog\n\n## Next\n\n`x.old()` is gone, in prose.\n\n## 0.1\n\n`earlier`\n"
    lines = ["m.X.old(a)", "m.prose", "m.earlier()"]
    assert api["unannounced"](lines, changelog) == lines[1:]


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("from uopc.a import Shown\nShown().size", None),
        ("from uopc import a\na.Shown.size", None),
        ("class Mine:\n    _kept = 1\nMine()._kept", None),
        ("from uopc.a import hidden", "uopc.a.hidden is private"),
        ("from uopc.a.inner import Shown", "uopc.a.inner.Shown is private"),
        ("from uopc.a import inner", "uopc.a.inner is private"),
        ("import uopc.a.inner", "uopc.a.inner is private"),
        ("import uopc.a\nuopc.a.hidden()", "uopc.a.hidden is private"),
        ("import uopc.a as b\nb.hidden()", "uopc.a.hidden is private"),
        ("importlib.import_module('uopc.a').hidden", "uopc.a.hidden is private"),
        ("def f(shown):\n    return shown._kept", "_kept is private"),
        ("def f(shown):\n    shown._kept = 2", "_kept is private"),
        ("getattr(shown, '_kept', None)", "_kept is private"),
        ("__all__ = ['f']\ndef f(): ...", "only re-exports"),
    ],
)
def test_lint_refuses_what_a_sibling_does_not_export(tmp_path, source, problem):
    files = {
        "a/src/uopc/a/__init__.py": "from uopc.a.inner import Shown, hidden\n__all__ = ['Shown']",
        "a/src/uopc/a/inner.py": "class Shown:\n    def __init__(self):\n        self._kept = 1",
        "b/src/uopc/b/user.py": source,
    }
    found = lint("source_problems", tmp_path, files)
    assert [problem in line for line in found] == ([True] if problem else [])


@pytest.mark.parametrize(
    ("version", "good", "bad"),
    [
        ("0.2.1", [">=0.2,<0.3", ">=0.2.1,<0.3"], [">=0.1,<0.3", ">=0.2.2,<0.3", ">=0.2,<1", ""]),
        ("1.4.0", [">=1.0,<2", ">=1.4,<2"], [">=1.5,<2", ">=1.4,<1.5", "==1.4.0"]),
    ],
)
def test_lint_holds_a_range_to_the_next_break(tmp_path, version, good, bad):
    project = '[project]\nname = "{}"\nversion = "{}"\ndependencies = {}'
    files = {
        "a/pyproject.toml": project.format("a", version, []),
        "b/pyproject.toml": project.format("b", version, [f"a{each}" for each in good + bad]),
    }
    assert [line.split()[1][1:] for line in lint("range_problems", tmp_path, files)] == bad


def lint(check, root, files):
    for name, text in files.items():
        path = root / "packages" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    return list(runpy.run_path(str(ROOT / ".ci" / "interfaces.py"))[check](root))
