"""Fixtures for all tests.

With no OpenCL runtime, a test that needs one is skipped. It fails if HALFCONV_REQUIRE_OPENCL is set.
"""

import gc
import os
import platform
import re
from collections import Counter

import pytest

from halfconv import attempt
from halfconv.devices.interface import DeviceError
from halfconv.devices.select import open_device
from halfconv.frontend import translation_unit

# As PYOPENCL_CTX names them. Intel's has half arithmetic, and exists only for x86-64.
RUNTIMES = {"intel": "Intel(R) OpenCL"} if platform.machine() == "x86_64" else {}
RUNTIMES["pocl"] = "Portable Computing Language"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Every other case of a test that is marked `sampled` is slow."""
    seen = Counter()
    for item in (
        one for one in items if one.get_closest_marker("sampled") and not one.get_closest_marker("slow")
    ):
        if seen[item.function] % 2:
            item.add_marker(pytest.mark.slow)
        seen[item.function] += 1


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


@pytest.fixture(autouse=True, scope="module")
def gain_unasked(request):
    """Predicting the gain takes a fifth of a conversion. Commands do, and the tests that look for it."""
    with pytest.MonkeyPatch.context() as patch:
        if not re.search(r"no-gain|test_the_first_screen", request.path.read_text()):
            patch.setattr(attempt, "want_of_gain", lambda *_: None)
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
