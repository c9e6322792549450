"""The examples in the documentation run, in order, as one program for each page."""

import re
from pathlib import Path

import pytest

from uopc import ir

PACKAGE = Path(__file__).resolve().parents[1]
DOCS = PACKAGE.parents[1] / "docs"
PAGES = [PACKAGE / "README.md", DOCS / "ir.md", DOCS / "ir-guide.md", DOCS / "uir.md"]

pytestmark = pytest.mark.skipif(not DOCS.is_dir(), reason="the docs come only with a checkout")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page):
    text = page.read_text(encoding="utf-8")
    blocks, names = list(re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)), {}
    assert blocks
    for block in blocks:
        lines_before = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], str(page), "exec"), names)


def test_every_public_name_and_operation_is_in_the_reference():
    text = "".join((DOCS / name).read_text(encoding="utf-8") for name in ("ir.md", "uir.md"))
    words = set(re.findall(r"\w+", text))
    assert {*ir.__all__, *[op.name for op in ir.Ops]} - words == set()
