"""Fixtures for the OpenCL runtimes at hand.

Without one, a test that needs it is skipped; or fails, where HALFCONV_REQUIRE_OPENCL is set, as .ci/run does.
"""

import os
import platform

import pytest

from halfconv.devices.interface import DeviceError
from halfconv.devices.select import open_device

# As PYOPENCL_CTX names them. Intel's has half arithmetic, and exists only for x86-64.
RUNTIMES = {"intel": "Intel(R) OpenCL"} if platform.machine() == "x86_64" else {}
RUNTIMES["pocl"] = "Portable Computing Language"


def _cpu_device():
    device = open_device("cpu", "opencl")
    try:
        device.identify()
    except DeviceError as error:
        (pytest.fail if os.environ.get("HALFCONV_REQUIRE_OPENCL") else pytest.skip)(str(error))
    return device


@pytest.fixture
def opencl():
    """The CPU device that halfconv chooses for OpenCL: `.name`, `.has_half`, `.build` and `.run`."""
    return _cpu_device()


@pytest.fixture(params=list(RUNTIMES))
def each_opencl(request, monkeypatch):
    """Each CPU runtime in turn. All that the test converts, loads or starts runs on it."""
    monkeypatch.setenv("PYOPENCL_CTX", RUNTIMES[request.param])
    return _cpu_device()
