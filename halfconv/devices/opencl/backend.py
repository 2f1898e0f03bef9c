"""An OpenCL device in a worker."""

import functools
import os
import re
import statistics
import time
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from halfconv.devices import cache
from halfconv.devices.interface import (
    Address,
    Code,
    CompileError,
    DeviceError,
    Entry,
    Identity,
    KernelFault,
    Local,
    OpenClSource,
    Struct,
)
from halfconv.devices.opencl.memory import GuardedBuffer
from halfconv.devices.opencl.platforms import choose, has_half, import_pyopencl, kind_of, name_of
from halfconv.devices.requests import WARM_UP_LAUNCHES, Plain, Reply, Request
from halfconv.files import cache_path

SECONDS_PER_LAUNCH = 60.0
_SECONDS_TO_START = 120.0  # pocl compiles a kernel when it is first launched.
_BUILD_SETTINGS = ("PYOPENCL_BUILD_OPTIONS", "CL_CONFIG_", "AMD_OCL_BUILD_OPTIONS")  # In the environment.
_FILLING, _CONTRARY_FILLING = 0xFF, 0x47  # A NaN in every format, and a number in every format.

# No runtime takes work-items backwards, but they can be numbered backwards.
_MIRRORED_GROUPS = """\
#define get_group_id(d) (get_num_groups(d) - 1 - get_group_id(d))
#define get_global_id(d) (get_group_id(d) * get_local_size(d) + get_local_id(d) + get_global_offset(d))
"""
_MIRRORED_ITEMS = "#define get_local_id(d) (get_local_size(d) - 1 - get_local_id(d))\n"
_INCLUDE = re.compile(r"(?m)^\s*#\s*include")  # A header may change, so each build of such a program is new.
_SEES_REAL_ITEMS = re.compile(r"sub_group|work_group_(scan|broadcast)|_linear_id")


class _Kernel(NamedTuple):
    handle: Any
    local_bytes: int  # Asked before any argument is set, since runtimes differ in how they count those.


class OpenClBackend:
    def __init__(self, kind: str) -> None:
        self._cl = cl = import_pyopencl()
        self._device = device = choose(cl, kind)
        try:
            self._context = cl.Context([device])
            profiling = cl.command_queue_properties.PROFILING_ENABLE
            self._queue = cl.CommandQueue(self._context, properties=profiling)
        except cl.Error as error:
            raise DeviceError(f"cannot open {name_of(device)}: {error}") from None
        self.identity = Identity(
            kind_of(cl, device),
            name_of(device),
            None,
            has_half(device),
            "cl_khr_fp64" in device.extensions.split(),
            device.max_compute_units,
            device.global_mem_cache_size,
            device.max_clock_frequency,
        )
        self._kernels = functools.lru_cache(maxsize=16)(self._built)
        self._unfinished: list[GuardedBuffer] = []  # Memory that a kernel may still be using.
        warnings.simplefilter("ignore")

    def build(self, code: Code) -> dict[str, Entry]:
        assert isinstance(code, OpenClSource)
        if _INCLUDE.search(code.text):
            self._kernels.cache_clear()
        return {name: self._entry(kernel.handle) for name, kernel in self._kernels(code).items()}

    def run(self, code: Code, request: Request) -> Reply:
        assert isinstance(code, OpenClSource)
        if request.contrary:
            items = _MIRRORED_ITEMS * (not _SEES_REAL_ITEMS.search(code.text))
            code = replace(code, text=items + _MIRRORED_GROUPS + code.text)
        try:
            kernel = self._kernels(code).get(request.entry)
            if kernel is None:
                raise DeviceError(f"the program has no kernel {request.entry} on this device")
            self._check_local_memory(kernel, request)
            return self._run(kernel.handle, request)
        except CompileError as error:
            raise DeviceError(f"the program does not build: {error.first_error}") from None
        except self._cl.Error as error:
            raise DeviceError(f"OpenCL refuses {request.entry}: {error}") from None

    def _built(self, source: OpenClSource) -> dict[str, _Kernel]:
        cl, device = self._cl, self._device
        # pocl keeps a cache of its own.
        is_cached = not _INCLUDE.search(source.text) and "Portable" not in device.platform.name
        told = sorted(one for one in os.environ.items() if one[0].startswith(_BUILD_SETTINGS))
        path = cache_path(
            "opencl", name_of(device), device.version, device.driver_version, repr((source, told))
        )
        if is_cached and (binary := cache.read(path)):
            with suppress(cl.Error):
                return self._by_name(cl.Program(self._context, [device], [binary]).build())
        text = source.text.encode(errors="replace").replace(b"\0", b" ").decode()
        try:
            program = cl.Program(self._context, text).build(list(source.options))
        except cl.Error as error:
            raise CompileError(str(error)) from None
        if is_cached:
            cache.write(path, bytes(program.binaries[0]))
        return self._by_name(program)

    def _by_name(self, program: Any) -> dict[str, _Kernel]:
        question = self._cl.kernel_work_group_info.LOCAL_MEM_SIZE, self._device
        return {
            one.function_name: _Kernel(one, one.get_work_group_info(*question))
            for one in program.all_kernels()
        }

    def _entry(self, kernel: Any) -> Entry:
        about = self._cl.kernel_work_group_info
        x, y, z = kernel.get_work_group_info(about.COMPILE_WORK_GROUP_SIZE, self._device)
        width, height, depth, *_ = self._device.max_work_item_sizes
        most = kernel.get_work_group_info(about.WORK_GROUP_SIZE, self._device)
        return Entry(most, (width, height, depth), (x, y, z) if x else None)

    def _check_local_memory(self, kernel: _Kernel, request: Request) -> None:
        """Not every runtime does."""
        needed = kernel.local_bytes + sum(one.size for one in request.arguments if isinstance(one, Local))
        if needed > (room := self._device.local_mem_size):
            raise DeviceError(f"{request.entry} needs {needed} bytes of local memory, and there are {room}")

    def _run(self, kernel: Any, request: Request) -> Reply:
        if len(request.arguments) != kernel.num_args:
            raise DeviceError(
                f"{request.entry} takes {kernel.num_args} arguments, not {len(request.arguments)}"
            )
        origins = {at.buffer: at.offset for at in reversed(request.arguments) if isinstance(at, Address)}
        filling = _CONTRARY_FILLING if request.contrary else _FILLING
        self._unfinished = buffers = [
            GuardedBuffer(self._cl, self._queue, content, size, origins.get(index, 0), filling)
            for index, (content, size) in enumerate(zip(request.buffers, request.item_sizes, strict=True))
        ]
        for index, argument in enumerate(request.arguments):
            kernel.set_arg(index, self._argument(argument, buffers))
        seconds = self._timed(kernel, request, 1)
        results = tuple(buffer.download(index) for index, buffer in enumerate(buffers))
        if request.repeats > 0:
            seconds = self._timed(kernel, request, WARM_UP_LAUNCHES + request.repeats)[WARM_UP_LAUNCHES:]
        self._unfinished = []
        return Reply(results, None, statistics.median(seconds))

    def _argument(self, argument: Plain, buffers: list[GuardedBuffer]) -> Any:
        match argument:
            case Address(buffer, offset):
                return buffers[buffer].at(offset)
            case Local(size):
                return self._cl.LocalMemory(max(size, 1))
            case Struct(content, addresses):
                if addresses:
                    raise DeviceError("OpenCL takes no pointer inside a struct")
                return content
        return argument

    def _timed(self, kernel: Any, request: Request, times: int) -> list[float]:
        sizes = [blocks * threads for blocks, threads in zip(request.grid, request.block, strict=True)]
        offset = request.offset if any(request.offset) else None
        used = request.dimensions
        geometry = sizes[:used], None if request.any_block else request.block[:used], offset and offset[:used]
        events = [self._cl.enqueue_nd_range_kernel(self._queue, kernel, *geometry) for _ in range(times)]
        self._queue.flush()
        try:
            for event in events:
                self._wait(event, request.time_limit or SECONDS_PER_LAUNCH)
        except self._cl.Error as error:
            raise KernelFault(f"the kernel failed on the device: {error}") from None
        return [(event.profile.end - event.profile.start) * 1e-9 for event in events]

    def _wait(self, event: Any, limit: float) -> None:
        """On a CPU the time must also have been spent working, or a busy machine would fail a good kernel."""
        states, is_cpu = self._cl.command_execution_status, self.identity.kind == "cpu"
        queued = started = time.monotonic()
        worked = time.process_time()
        while (status := event.command_execution_status) > states.COMPLETE:
            now = time.monotonic()
            if is_cpu and status != states.RUNNING and now - queued < _SECONDS_TO_START:
                started, worked = now, time.process_time()
            has_worked = not is_cpu or time.process_time() - worked > limit or now - started > 10 * limit
            if now - started > limit and has_worked:
                raise KernelFault(f"runaway loop: the kernel was still running after {limit:g} s")
            time.sleep(min(max((now - queued) / 8, 0.0001), 0.02))
        event.wait()
