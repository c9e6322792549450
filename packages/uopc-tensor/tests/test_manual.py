"""The examples in the README and the docs run, each page's in one namespace."""

import re
from pathlib import Path

import pytest

from uopc.tensor import Tensor

PACKAGE = Path(__file__).resolve().parents[1]
DOCS = PACKAGE.parents[1] / "docs"


@pytest.mark.parametrize(
    "page", [PACKAGE / "README.md", DOCS / "jit.md", DOCS / "checkpoints.md"], ids=lambda p: p.name
)
def test_the_examples_hold(page):
    if not page.exists():
        pytest.skip("the docs come only with a checkout")
    if page.name == "checkpoints.md":
        pytest.importorskip("safetensors")
    examples = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    assert any("assert " in example for example in examples)
    Tensor.manual_seed(0)
    exec(compile("\n".join(examples), page.name, "exec"), {})
