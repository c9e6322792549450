import pytest

from uopc.tensor import Tensor


@pytest.fixture(autouse=True)
def seeded():
    """A test draws the same numbers whichever tests ran before it."""
    Tensor.manual_seed(0)
