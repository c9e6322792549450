import pytest

from uopc.ir.abi import DeviceOptions
from uopc.runtime.cpu import CPUDevice


@pytest.fixture(scope="session")
def kernel_cache(tmp_path_factory):
    return str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(scope="session")
def device(kernel_cache):
    return CPUDevice(DeviceOptions(cache=kernel_cache, threads=4))
