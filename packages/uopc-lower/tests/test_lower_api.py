import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).resolve().parents[3] / "docs" / "api.py"


@pytest.mark.skipif(not TOOL.exists(), reason="the docs come only with a checkout")
def test_the_public_api_is_the_one_in_api_txt():
    assert subprocess.call([sys.executable, TOOL, "check", "uopc-lower"]) == 0
