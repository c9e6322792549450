"""The page for people coming from PyTorch stays true."""

import re
from pathlib import Path

import pytest

from uopc.tensor import Tensor
from uopc.tensor.ops import Operations
from uopc.tensor.ops.base import TensorBase

PAGE = Path(__file__).resolve().parents[3] / "docs" / "pytorch.md"

pytestmark = pytest.mark.skipif(not PAGE.exists(), reason="the docs come only with a checkout")


def test_every_operation_is_listed_and_has_a_docstring():
    section = PAGE.read_text("utf-8").split("## Operations")[1]
    names = {name for name in dir(Operations) if name[0] != "_"} - set(dir(TensorBase))
    assert names - set(re.findall(r"\w+", section)) == set()
    assert [name for name in names if not getattr(Tensor, name).__doc__] == []
