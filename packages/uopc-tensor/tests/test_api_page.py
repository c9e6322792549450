"""docs/api.md is what docs/api.py makes of today's docstrings, and leaves nothing out."""

import re
import runpy
from pathlib import Path

import pytest

import uopc.ir
import uopc.nn
import uopc.tensor

PAGE = Path(__file__).resolve().parents[3] / "docs" / "api.md"

pytestmark = pytest.mark.skipif(not PAGE.exists(), reason="the docs come only with a checkout")


def test_the_page_is_current():
    pytest.importorskip("griffe")
    current = runpy.run_path(str(PAGE.with_suffix(".py")))["page"]() == PAGE.read_text("utf-8")
    assert current, "a docstring or a signature has changed: run `python docs/api.py`"


def test_reading_the_source_finds_every_name_that_importing_does():
    listed = set(re.findall(r"`(?:Tensor\.)?(\w+)", PAGE.read_text("utf-8")))
    names = {name for name in dir(uopc.tensor.Tensor) if name[0] != "_"}
    assert {*names, *uopc.ir.__all__, *uopc.nn.__all__, *uopc.tensor.__all__} - listed == set()
