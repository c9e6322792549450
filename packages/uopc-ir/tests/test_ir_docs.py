"""The reference for the IR is complete."""

import re
from pathlib import Path

import pytest

from uopc import ir

DOCS = Path(__file__).resolve().parents[3] / "docs"


pytestmark = pytest.mark.skipif(not DOCS.is_dir(), reason="the docs come only with a checkout")


def test_every_public_name_and_operation_is_in_the_reference():
    text = "".join((DOCS / name).read_text(encoding="utf-8") for name in ("ir.md", "uir.md"))
    words = set(re.findall(r"\w+", text))
    assert {*ir.__all__, *[op.name for op in ir.Ops]} - words == set()
