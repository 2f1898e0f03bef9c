"""Finds the GPU, if there is one, and an nvcc that suits the device."""

import ctypes
import functools
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from halfconv.diagnostics import Error
from halfconv.files import cuda_root

RUNTIME_MAJOR = 13  # Of the CUDA whose runtime the CPU device replaces.
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # From CUdevice_attribute.


@dataclass(frozen=True)
class Gpu:
    capability: int  # Such as 90.
    driver_major: int  # The newest CUDA that its driver runs.


@dataclass(frozen=True)
class Nvcc:
    path: Path
    major: int

    @property
    def is_wheel(self) -> bool:
        return self.path.resolve() == (cuda_root() / "bin/nvcc").resolve()


@functools.cache
def find_gpu() -> Gpu | None:
    """The first that the driver shows."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, version, major, minor = (ctypes.c_int() for _ in range(4))
    failed = (
        driver.cuInit(0)
        or driver.cuDriverGetVersion(ctypes.byref(version))
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    )
    return None if failed else Gpu(10 * major.value + minor.value, version.value // 1000)


def resolve_device(wanted: str) -> str:
    """Turns "auto", "gpu" or "cpu" into one of the last two."""
    if wanted == "cpu":
        return wanted
    if wanted == "gpu" and find_gpu() is None:
        raise Error("no-device", None, "there is no GPU, or no NVIDIA driver; try --device cpu")
    return "gpu" if find_gpu() else "cpu"


def find_nvcc(device: str) -> Nvcc:
    """The system's if it will do, since it comes with more headers and libraries; else the wheel's."""
    gpu = find_gpu() if device == "gpu" else None
    passed_over = ""
    for path in filter(None, (shutil.which("nvcc"), shutil.which(cuda_root() / "bin/nvcc"))):
        major = _major(str(path))
        if major and (major <= gpu.driver_major if gpu else major == RUNTIME_MAJOR):
            return Nvcc(Path(path), major)
        passed_over += f"{path} is of CUDA {major}, and " if major else f"{path} does not run, and "
    if gpu and gpu.driver_major < RUNTIME_MAJOR:
        need = (
            f"the GPU's driver needs an nvcc of CUDA {gpu.driver_major}; put one on PATH, or try --device cpu"
        )
    else:
        need = f"this needs an nvcc of CUDA {RUNTIME_MAJOR}; put one on PATH, or pip install 'halfconv[nvcc]'"
    raise Error("no-compiler", None, passed_over + need)


def host_tool(name: str) -> str:
    if found := shutil.which(name):
        return found
    raise Error("no-compiler", None, f"building a program needs {name}, which is not on PATH; install g++")


@functools.cache
def _major(nvcc: str) -> int | None:
    try:
        output = subprocess.run([nvcc, "--version"], capture_output=True, stdin=subprocess.DEVNULL).stdout
    except OSError:
        return None
    found = re.search(rb"release (\d+)\.", output)
    return int(found[1]) if found else None
