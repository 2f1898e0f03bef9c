"""A libcuda with the CPU engine in place of a GPU, behind NVIDIA's own Python bindings.

It must be installed before they first look for the driver, so it needs a process of its own.
"""

import ctypes
import subprocess
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np

from halfconv.devices.cpu import engine
from halfconv.devices.cpu.memory import Memory
from halfconv.devices.ptx_module import PtxModule

_LOOKUP = """
void *(*lookup)(const char *);
int cuGetProcAddress_v2(const char *name, void **found, int version, unsigned long flags, void *status) {
  *found = lookup(name);
  return 0;
}
"""
memory, calls, _functions, _objects = Memory(), [], {}, [None]
state = SimpleNamespace(depth=0, most_threads=1024)


class Array:
    """As CuPy's."""

    def __init__(self, values, stream=1, address=None):
        self.dtype, self.shape = values.dtype, values.shape
        self.address = address or memory.allocate(values.nbytes, "an array")
        memory.write(self.address, values.tobytes())
        self.__cuda_array_interface__ = {"shape": values.shape, "typestr": values.dtype.str, "version": 3}
        self.__cuda_array_interface__ |= {"data": (self.address, False), "strides": None, "stream": stream}

    def get(self):
        size = self.dtype.itemsize * int(np.prod(self.shape))
        return np.frombuffer(memory.view(self.address, size).tobytes(), self.dtype)


def _call(*types, needs_context=True):
    def register(function):
        def called(*arguments):
            if needs_context and not state.depth:
                return 201
            status = 999  # Should it raise.
            try:
                function(*arguments)
                status = 0
            finally:
                return status  # noqa: B012

        _functions[function.__name__.encode()] = ctypes.CFUNCTYPE(c_int, *types)(called)

    return register


def _handle(value):
    _objects.append(value)
    return len(_objects) - 1


@_call(c_uint, needs_context=False)
def cuInit(flags):
    assert flags == 0


@_call(POINTER(c_int), c_int, c_uint64, needs_context=False)
def cuPointerGetAttribute(value, attribute, address):
    assert attribute == 9 and memory.view(address, 1).size
    value[0] = 0


@_call(POINTER(c_int), c_int, needs_context=False)
def cuDeviceGet(device, ordinal):
    device[0] = ordinal


@_call(POINTER(c_int), c_int, c_int, needs_context=False)
def cuDeviceGetAttribute(value, attribute, device):
    value[0] = {75: 9, 76: 0}[attribute]


@_call(POINTER(c_void_p), c_int, needs_context=False)
def cuDevicePrimaryCtxRetain(context, device):
    context[0] = 77


@_call(c_void_p, needs_context=False)
def cuCtxPushCurrent(context):
    assert context == 77
    state.depth += 1


@_call(c_void_p)
def cuCtxPopCurrent(context):
    state.depth -= 1


@_call(POINTER(c_void_p), c_char_p)
def cuModuleLoadData(module, image):
    assert b".target sm_90" in image
    module[0] = _handle((engine.Module(engine.Library(image.decode()), memory), PtxModule(image.decode())))


@_call(POINTER(c_void_p), c_void_p, c_char_p)
def cuModuleGetFunction(function, module, name):
    function[0] = _handle((*_objects[module], name.decode()))


@_call(POINTER(c_int), c_int, c_void_p)
def cuFuncGetAttribute(value, attribute, function):
    assert attribute == 0
    value[0] = state.most_threads if "_x8" in _objects[function][2] else 1024


@_call(c_void_p, c_int, c_int)
def cuFuncSetAttribute(function, attribute, value):
    assert attribute == 8


@_call(c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p)
def cuLaunchKernel(function, *rest):
    (module, text, name), (*sizes, shared, stream, values, extra) = _objects[function], rest
    assert not extra
    parameters = text.signature(name).parameters
    arguments = [ctypes.string_at(values[at], one.size) for at, one in enumerate(parameters)]
    calls.append(("launch", stream or 0, name))
    module.launch(name, tuple(sizes[:3]), tuple(sizes[3:]), arguments, shared_bytes=shared)


@_call(c_void_p)
def cuStreamSynchronize(stream):
    calls.append(("wait", stream or 0))


@_call(POINTER(c_uint64), c_size_t)
def cuMemAlloc(address, size):
    calls.append(("allocate", size))
    address[0] = memory.allocate(size, "an allocation")


@_call(c_uint64)
def cuMemFree(address):
    calls.append(("free",))
    memory.free(address)


@_call(c_uint64, ctypes.c_ubyte, c_size_t, c_void_p)
def cuMemsetD8Async(address, value, size, stream):
    memory.write(address, bytes([value]) * size)


@_call(c_void_p, c_uint64, c_size_t)
def cuMemcpyDtoH(host, address, size):
    ctypes.memmove(host, memory.view(address, size).tobytes(), size)


@ctypes.CFUNCTYPE(c_void_p, c_char_p)
def _lookup(name):
    return ctypes.cast(_functions[name], c_void_p).value if name in _functions else None


def install(folder):
    path = folder / "libcuda.so.1"
    command = ["gcc", "-xc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-"]
    subprocess.run(command, input=_LOOKUP, text=True, check=True)
    c_void_p.in_dll(ctypes.CDLL(str(path)), "lookup").value = ctypes.cast(_lookup, c_void_p).value
