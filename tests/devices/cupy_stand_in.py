"""The few parts of `cupy.cuda` that the GPU device calls, with the CPU engine in place of a GPU.

Like a GPU, it reports a kernel's error only when asked afterwards, and then for good.
"""

import ctypes
import os
from types import SimpleNamespace

from halfconv.devices import gpu
from halfconv.devices.cpu import engine
from halfconv.devices.cpu.memory import Memory
from halfconv.devices.interface import KernelFault

gpu.SECONDS_PER_LAUNCH = 0.1
memory = Memory()
state = SimpleNamespace(status=0, milliseconds=0.0, launches=0)


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


class CUDADriverError(RuntimeError):
    pass


def _properties(device):
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        raise CUDARuntimeError(100)
    return {"name": b"Stand-in", "multiProcessorCount": 4, "l2CacheSize": 1 << 20}


def _copy(target, source, size, kind):
    if state.status:
        raise CUDARuntimeError(state.status)
    if kind == 1:
        memory.write(target, ctypes.string_at(source, size))
    else:
        ctypes.memmove(target, memory.view(source, size).tobytes(), size)


def _free(address):
    if state.status:
        raise CUDARuntimeError(state.status)
    memory.free(address)


runtime = SimpleNamespace(
    CUDARuntimeError=CUDARuntimeError,
    getDeviceProperties=_properties,
    malloc=lambda size: memory.allocate(size, "an allocation"),
    free=_free,
    memcpy=_copy,
    eventQuery=lambda event: state.status,
)
driver = SimpleNamespace(CUDADriverError=CUDADriverError)


class Device:
    def __init__(self, index):
        self.compute_capability = "90"
        self.pci_bus_id = "0000:01:00.0"


class Module:
    def load(self, image):
        if b".version" not in image:
            raise CUDADriverError("CUDA_ERROR_INVALID_IMAGE")
        self._module = engine.Module(engine.Library(image.decode()), memory)

    def get_global_var(self, name):
        return self._module.address(name)

    def get_function(self, name):
        def launch(grid, block, args, shared_mem=0):
            assert all(argument.size == 1 for argument in args)
            state.launches += 1
            state.milliseconds += state.launches**2
            try:
                self._module.launch(name, grid, block, [a.tobytes() for a in args], instruction_limit=10**6)
            except KernelFault as fault:
                state.status = 600 if "runaway" in str(fault) else 700

        state.launches = 0
        return launch


class Event:
    ptr = 0

    def record(self):
        self.milliseconds = state.milliseconds


def get_elapsed_time(start_event, end_event):
    """The n-th launch of a function takes n squared milliseconds."""
    return end_event.milliseconds - start_event.milliseconds
