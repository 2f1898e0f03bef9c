"""A GPU in the caller's own process, for memory that CuPy or PyTorch holds there."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from halfconv.devices.interface import DeviceError, Dim3
from halfconv.devices.nvrtc import supported_architectures


@functools.cache
def _bindings() -> Any:
    from cuda.bindings import driver

    return driver


def _call(function: str, *arguments: object) -> Any:
    try:
        status, *results = getattr(_bindings(), function)(*arguments)
    except RuntimeError as error:  # As when there is no libcuda.
        raise DeviceError(f"NVIDIA's driver does not load ({error})") from None
    if status != 0:
        raise DeviceError(f"{function} failed with {status.name}")
    return results[0] if results else None


def gpu_of(address: int) -> "Gpu":
    _call("cuInit", 0)
    ordinal = _bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return _gpu(int(_call("cuPointerGetAttribute", ordinal, address)))


class Gpu:
    """In its primary context, which CuPy and PyTorch use too. Each method raises DeviceError."""

    def __init__(self, ordinal: int) -> None:
        device, names = _call("cuDeviceGet", ordinal), _bindings().CUdevice_attribute
        parts = (
            getattr(names, f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{one}") for one in ("MAJOR", "MINOR")
        )
        major, minor = (_call("cuDeviceGetAttribute", one, device) for one in parts)
        runnable = [arch for arch in supported_architectures() if int(arch[3:]) <= 10 * major + minor]
        if not runnable:
            raise DeviceError(f"the GPU is sm_{major}{minor}, too old for CUDA 13")
        self.arch, self._context = runnable[-1], _call("cuDevicePrimaryCtxRetain", device)
        self._module = functools.cache(lambda ptx: _call("cuModuleLoadData", ptx.encode() + b"\0"))
        self.function = functools.cache(
            lambda ptx, name: _call("cuModuleGetFunction", self._module(ptx), name.encode())
        )

    @contextmanager
    def current(self) -> Iterator[None]:
        """All the other methods need it."""
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _bindings().cuCtxPopCurrent()

    def most_threads(self, function: Any) -> int:
        """In a block, for the registers that it takes."""
        attribute = _bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        return int(_call("cuFuncGetAttribute", attribute, function))

    def launch(
        self, function: Any, grid: Dim3, block: Dim3, arguments: Sequence[bytes], shared: int, stream: int
    ) -> None:
        """It does not wait."""
        if shared:
            attribute = _bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call("cuFuncSetAttribute", function, attribute, shared)
        values = [np.frombuffer(one, np.uint8) for one in arguments]
        addresses = np.array([one.ctypes.data for one in values], np.uint64)
        _call("cuLaunchKernel", function, *grid, *block, shared, stream, addresses.ctypes.data, 0)

    def wait(self, stream: int) -> None:
        _call("cuStreamSynchronize", stream)

    @contextmanager
    def zeros(self, size: int, stream: int) -> Iterator[int]:
        address = _call("cuMemAlloc", max(size, 1))
        try:
            _call("cuMemsetD8Async", address, 0, size, stream)
            yield int(address)
        finally:
            _bindings().cuStreamSynchronize(stream)
            _bindings().cuMemFree(address)

    def count_at(self, address: int, stream: int) -> int:
        value = np.zeros(1, np.uint64)
        self.wait(stream)
        _call("cuMemcpyDtoH", value.ctypes.data, address, value.nbytes)
        return int(value[0])


_gpu = functools.cache(Gpu)
