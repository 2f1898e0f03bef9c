"""Launches a kernel on arrays that are on a GPU already. One in the kernel's own format is not copied."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from halfconv.arguments import Allocation
from halfconv.devices.driver import Gpu, gpu_of
from halfconv.devices.interface import Address, Launch
from halfconv.devices.nvrtc import compile_ptx
from halfconv.devices.requests import argument_bytes
from halfconv.ir.nodes import Symbol
from halfconv.tensors import OnGpu

_TYPES = {"float16": "__half", "bfloat16": "__nv_bfloat16", "float32": "float", "float64": "double"}
_BLOCK, _MOST_BLOCKS = 256, 1 << 16
_CONVERT = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
template <class T> __device__ float wide(T value) { return float(value); }
__device__ double wide(double value) { return value; }
template <class To, class From>
__global__ void halfconv_convert(To *to, const From *from, size_t n, float scale, unsigned long long *lost) {
  for (size_t i = blockIdx.x * size_t(blockDim.x) + threadIdx.x; i < n; i += size_t(gridDim.x) * blockDim.x) {
    const bool was_finite = sizeof(To) < sizeof(From) ? isfinite(wide(from[i])) : isfinite(wide(to[i]));
    to[i] = To(wide(from[i]) * scale);
    if (was_finite && !isfinite(wide(to[i]))) atomicAdd(lost, 1ull);
  }
}
"""


class Resident:
    """One call. It runs in the arrays' stream, and waits only if it must convert or join several streams."""

    def __init__(self, allocations: Sequence[Allocation], scales: Mapping[str, int]) -> None:
        self._allocations, self._scales = allocations, scales
        views = [view for allocation in allocations for view in allocation.views]
        if on_host := [symbol.name for symbol, array in views if not isinstance(array, OnGpu)]:
            raise TypeError(f"{on_host[0]} is on the host and other arrays are on a GPU; put all on one side")
        gpus = {gpu_of(one.start) for one in allocations if one.end > one.start}
        if len(gpus) != 1:
            raise ValueError("the arrays are on several GPUs" if gpus else "every array is empty")
        self.gpu: Gpu = gpus.pop()
        streams = dict.fromkeys(getattr(array, "stream", None) for _, array in views)
        self._stream, *self._others = [one for one in streams if one is not None] or [0]

    def run(
        self, launches: Callable[[dict[Symbol, Address]], Sequence[Launch]], written: Collection[str]
    ) -> None:
        """`launches` gives the entries to choose from, best first, for addresses counted from zero."""
        gpu, addresses = self.gpu, dict[Symbol, Address]()
        with gpu.current(), ExitStack() as staged:
            for stream in self._others:
                gpu.wait(stream)
            for allocation in self._allocations:
                addresses |= staged.enter_context(self._stored(allocation, written))
            choices = [(one, gpu.function(one.code, one.entry)) for one in launches(addresses)]
            fitting = (pair for pair in choices if np.prod(pair[0].block) <= gpu.most_threads(pair[1]))
            launch, function = next(fitting, choices[-1])
            plain = [one.tobytes() if isinstance(one, np.generic) else one for one in launch.arguments]
            arguments = argument_bytes(plain, [0])
            gpu.launch(function, launch.grid, launch.block, arguments, launch.shared_bytes, self._stream)
            if self._others:
                gpu.wait(self._stream)

    @contextmanager
    def _stored(self, allocation: Allocation, written: Collection[str]) -> Iterator[dict[Symbol, Address]]:
        """Where each of its arrays is in the kernel's format."""
        (symbol, first), stored = allocation.views[0], allocation.stored_dtype(self._scales)

        def addresses(start: int) -> dict[Symbol, Address]:
            offsets = ((one, allocation.slice_of(array).start) for one, array in allocation.views)
            return {one: Address(0, start + offset * stored.itemsize) for one, offset in offsets}

        if stored == first.dtype or not first.size:
            yield addresses(allocation.start)
            return
        count, exponent = (
            (allocation.end - allocation.start) // first.itemsize,
            self._scales.get(symbol.name, 0),
        )
        with self.gpu.zeros(count * stored.itemsize, self._stream) as start:
            if lost := self._convert((start, stored), (allocation.start, first.dtype), count, -exponent):
                warnings.warn(f"{lost} values of {symbol.name} overflow {stored}", RuntimeWarning, 2)
            yield (placed := addresses(start))
            for one, array in (view for view in allocation.views if view[0].name in written):
                ends = (array.ctypes.data, array.dtype), (placed[one].offset, stored)
                if lost := self._convert(*ends, array.size, exponent):
                    message = f"{lost} values of {one.name} came back infinite or NaN in {stored}"
                    warnings.warn(message, RuntimeWarning, 2)

    def _convert(self, to: tuple[int, Any], source: tuple[int, Any], count: int, exponent: int) -> int:
        """Each end is an address and a type. Returns how many values were finite, and are no longer."""
        name = f"halfconv_convert<{_TYPES[to[1].name]}, {_TYPES[source[1].name]}>"
        module = compile_ptx(_CONVERT, arch=self.gpu.arch, names=[name])
        function, blocks = (
            self.gpu.function(module.ptx, module.names[name]),
            min(count // _BLOCK + 1, _MOST_BLOCKS),
        )
        with self.gpu.zeros(8, self._stream) as lost:
            values = *map(np.uint64, (to[0], source[0], count)), np.float32(2.0**exponent), np.uint64(lost)
            arguments = [np.asarray(one).tobytes() for one in values]
            self.gpu.launch(function, (blocks, 1, 1), (_BLOCK, 1, 1), arguments, 0, self._stream)
            return self.gpu.count_at(lost, self._stream)
