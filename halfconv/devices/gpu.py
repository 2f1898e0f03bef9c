"""The GPU device in a worker, through CuPy's thin wrappers of the CUDA driver and runtime."""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from halfconv.devices.interface import Code, DeviceError, Identity, KernelFault
from halfconv.devices.nvrtc import supported_architectures
from halfconv.devices.ptx_module import PtxModule
from halfconv.devices.requests import (
    GUARD_BYTES,
    WARM_UP_LAUNCHES,
    Reply,
    Request,
    argument_bytes,
    check_arguments,
    check_geometry,
    check_guards,
    check_symbol,
)

SECONDS_PER_LAUNCH = 10.0
GUARD = b"\xff" * GUARD_BYTES  # A NaN in every format.
_HOW_TO_GET_ONE = "it needs an NVIDIA GPU, driver 580 or later, and halfconv's extra `gpu` (CuPy)"

# From CUDA's own enumerations.
_TO_DEVICE, _TO_HOST = 1, 2
_NOT_READY = 600
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
# An illegal address, a time-out, an assertion; then stack, instruction, alignment, space, counter, trap.
_KERNEL_ERRORS = frozenset({700, 702, 710, 714, 715, 716, 717, 718, 719})


class GpuBackend:
    def __init__(self) -> None:
        try:
            import cupy.cuda

            properties = cupy.cuda.runtime.getDeviceProperties(0)
            name = properties["name"].decode()
            capability = int(cupy.cuda.Device(0).compute_capability)
        except Exception as error:  # A broken installation of CuPy raises all sorts.
            reason = " ".join(str(error).split())[:200]
            raise DeviceError(f"there is no GPU device ({reason}); {_HOW_TO_GET_ONE}") from None
        runnable = [arch for arch in supported_architectures() if int(arch[3:]) <= capability]
        if not runnable:
            raise DeviceError(f"the {name} is sm_{capability}, too old for CUDA 13; use the CPU device")
        self.identity = Identity(
            "gpu",
            name,
            runnable[-1],
            multiprocessors=properties["multiProcessorCount"],
            cache_bytes=properties["l2CacheSize"],
            bus=cupy.cuda.Device(0).pci_bus_id,
        )
        self._cuda: Any = cupy.cuda
        self._loaded: tuple[str, PtxModule, Any] | None = None

    def run(self, code: Code, request: Request) -> Reply:
        assert isinstance(code, str)
        try:
            return self._run(code, request)
        except (self._cuda.runtime.CUDARuntimeError, self._cuda.driver.CUDADriverError) as error:
            raise DeviceError(f"the GPU cannot run {request.entry}: {error}") from None

    def _run(self, ptx: str, request: Request) -> Reply:
        text, module = self._module(ptx)
        signature = text.signature(request.entry)
        check_geometry(signature, request.grid, request.block)
        for name, content in request.symbols.items():
            check_symbol(name, text.variable(name).size, content)
            self._upload(module.get_global_var(name), content)
        function = module.get_function(request.entry)
        if request.shared_bytes:
            self._cuda.driver.funcSetAttribute(
                function.ptr, _MAX_DYNAMIC_SHARED_SIZE_BYTES, request.shared_bytes
            )
        with ExitStack() as allocations:
            addresses = [self._guarded_copy(content, allocations) for content in request.buffers]
            arguments = argument_bytes(request.arguments, addresses)
            check_arguments(signature, [len(argument) for argument in arguments])
            # CuPy passes a NumPy array of one element by value, whatever its type.
            values = tuple(np.frombuffer(bytearray(argument), f"V{len(argument)}") for argument in arguments)

            def launch() -> None:
                function(request.grid, request.block, values, request.shared_bytes)

            try:
                self._timed(launch, 1)
                buffers = tuple(
                    self._checked_download(index, address, len(request.buffers[index]))
                    for index, address in enumerate(addresses)
                )
                if request.repeats <= 0:
                    return Reply(buffers, None, None)
                seconds = self._timed(launch, WARM_UP_LAUNCHES + request.repeats)[WARM_UP_LAUNCHES:]
                return Reply(buffers, None, statistics.median(seconds))
            except KernelFault:
                allocations.pop_all()  # Freeing would fail, or wait for ever. The worker is replaced instead.
                raise

    def _module(self, ptx: str) -> tuple[PtxModule, Any]:
        """One that has variables is loaded afresh, so that each launch sees their initial values."""
        if self._loaded is None or self._loaded[0] != ptx or self._loaded[1].has_device_variables():
            module = self._cuda.Module()
            module.load(ptx.encode())
            self._loaded = ptx, PtxModule(ptx), module
        return self._loaded[1:]

    def _guarded_copy(self, content: bytes, allocations: ExitStack) -> int:
        start: int = self._cuda.runtime.malloc(len(content) + 2 * len(GUARD))
        allocations.callback(self._cuda.runtime.free, start)
        self._upload(start, GUARD + content + GUARD)
        return start + len(GUARD)

    def _upload(self, address: int, content: bytes) -> None:
        source = np.frombuffer(content, np.uint8)
        self._cuda.runtime.memcpy(address, source.ctypes.data, source.size, _TO_DEVICE)

    def _checked_download(self, index: int, address: int, size: int) -> bytes:
        whole = np.empty(size + 2 * len(GUARD), np.uint8)
        self._cuda.runtime.memcpy(whole.ctypes.data, address - len(GUARD), whole.size, _TO_HOST)
        return check_guards(index, whole, len(GUARD), size, GUARD[0])

    def _timed(self, launch: Callable[[], None], times: int) -> list[float]:
        """All launches are queued before any is awaited, which keeps the GPU busy between them."""
        pairs = [(self._cuda.Event(), self._cuda.Event()) for _ in range(times)]
        try:
            for start, end in pairs:
                start.record()
                launch()
                end.record()
            for _, end in pairs:
                self._wait(end)
        except (self._cuda.runtime.CUDARuntimeError, self._cuda.driver.CUDADriverError) as error:
            if error.status in _KERNEL_ERRORS:
                raise KernelFault(f"the kernel failed on the GPU: {error}") from None
            raise
        return [self._cuda.get_elapsed_time(start, end) / 1000 for start, end in pairs]

    def _wait(self, event: Any) -> None:
        deadline = time.monotonic() + SECONDS_PER_LAUNCH
        while (status := self._cuda.runtime.eventQuery(event.ptr)) == _NOT_READY:
            if time.monotonic() > deadline:
                raise KernelFault(
                    f"runaway loop: the kernel was still running after {SECONDS_PER_LAUNCH:g} s"
                )
            time.sleep(0.0002)
        if status != 0:
            raise self._cuda.runtime.CUDARuntimeError(status)
