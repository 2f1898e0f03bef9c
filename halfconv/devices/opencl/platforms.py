"""Finds the OpenCL device to run on."""

import functools
import os
import platform
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from halfconv.devices.interface import DeviceError

_LOADER_SETTINGS = ("OCL_ICD_FILENAMES", "OCL_ICD_VENDORS")
SETTINGS = ("PYOPENCL_CTX", *_LOADER_SETTINGS)  # The environment variables that bear on the choice.

_POCL = "`apt install pocl-opencl-icd` (x86-64 and Arm)"
_INTEL = "`pip install intel-opencl-rt intel-cmplr-lib-rt` (x86-64, with half arithmetic)"
HOW_TO_GET_ONE = f"install your GPU's OpenCL driver, or a CPU runtime: {_INTEL} or {_POCL}"


def loader_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """Intel's wheel registers its runtime under a path that does not exist, so the loader must be told."""
    if any(environment.get(name) for name in _LOADER_SETTINGS) or platform.machine() != "x86_64":
        return {}
    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("intel-opencl-rt") or ():
            if file.name == "libintelocl.so":
                return {"OCL_ICD_FILENAMES": os.path.normpath(str(file.locate()))}
    return {}


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="halfconv-", ignore_cleanup_errors=True)


def cache_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """pocl offers no device unless it can write to its cache."""
    root = environment.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(environment.get("POCL_CACHE_DIR") or Path(root, "pocl"))
    nearest = next(one for one in (folder, *folder.absolute().parents) if os.path.exists(one))
    with suppress(OSError), tempfile.TemporaryFile(dir=nearest):
        return {}
    return {"POCL_CACHE_DIR": _scratch().name}


def import_pyopencl() -> Any:
    # Its cache waits on a lock that a worker leaves behind when it is killed.
    os.environ.update(loader_settings(os.environ), PYOPENCL_NO_CACHE="1")
    try:
        import pyopencl
    except Exception as error:  # A broken installation raises all sorts.
        cause = "is not installed" if getattr(error, "name", "") == "pyopencl" else f"does not load ({error})"
        advice = f"run `pip install 'halfconv[opencl]'`, and {HOW_TO_GET_ONE}"
        raise DeviceError(f"PyOpenCL {cause}; {advice}") from None
    return pyopencl


def all_devices(cl: Any) -> list[Any]:
    """Those that can build from source."""
    found = []
    with suppress(cl.Error):  # It is an error to have no platform, or a platform with no device.
        for one in cl.get_platforms():
            with suppress(cl.Error):
                found += [device for device in one.get_devices() if device.compiler_available]
    return found


def choose(cl: Any, kind: str) -> Any:
    """`kind` is "auto", "gpu" or "cpu"."""
    devices = all_devices(cl)
    if not devices:
        told = [f", going by {name}" for name in _LOADER_SETTINGS[1:] if os.environ.get(name)]
        raise DeviceError(f"there is no OpenCL platform{''.join(told)}; {HOW_TO_GET_ONE}")
    known = "; ".join(map(name_of, devices))
    if wanted := os.environ.get("PYOPENCL_CTX"):
        try:
            named = cl.choose_devices(interactive=False, answers=wanted.split(":"))[0]
        except (RuntimeError, cl.Error):
            raise DeviceError(f"PYOPENCL_CTX={wanted} names no OpenCL device; there is {known}") from None
        if kind in ("auto", kind_of(cl, named)):
            return named
    suitable = [device for device in devices if kind in ("auto", kind_of(cl, device))]
    if not suitable:
        advice = f"install {_INTEL} or {_POCL}" if kind == "cpu" else "install its OpenCL driver"
        raise DeviceError(f"no OpenCL platform has a {kind.upper()}, only {known}; {advice}")
    return max(
        suitable,
        key=lambda one: (bool(one.type & cl.device_type.GPU), kind_of(cl, one) == "cpu", has_half(one)),
    )


def kind_of(cl: Any, device: Any) -> str:
    return "cpu" if device.type & cl.device_type.CPU else "gpu"


def name_of(device: Any) -> str:
    return f"{device.name.strip()} ({device.platform.name.strip()})"


def has_half(device: Any) -> bool:
    return "cl_khr_fp16" in device.extensions.split()
