"""Fixtures for all tests.

With no OpenCL runtime, a test that needs one is skipped. It fails if HALFCONV_REQUIRE_OPENCL is set.
"""

import gc
import os
import platform

import pytest

from halfconv.devices.interface import DeviceError
from halfconv.devices.select import open_device
from halfconv.frontend import translation_unit

# As PYOPENCL_CTX names them. Intel's has half arithmetic, and exists only for x86-64.
RUNTIMES = {"intel": "Intel(R) OpenCL"} if platform.machine() == "x86_64" else {}
RUNTIMES["pocl"] = "Portable Computing Language"


def pytest_collection_finish():
    """As in the command, and for the same reason."""
    gc.freeze()
    gc.set_threshold(200_000)


@pytest.fixture(autouse=True, scope="module")
def parsed_once(request):
    """Forking a long-lived pytest for a trial parse is slow. Commands, and the tests of limits, still try."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.name != "test_limits.py":
            patch.setattr(translation_unit, "try_parsing", lambda *_: None)
        yield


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
