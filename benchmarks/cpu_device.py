"""Measures the CPU device, and exits with 1 if any kernel runs under a billion instructions a second."""

import os
import sys
import tempfile
import time
from dataclasses import replace

import numpy as np

from halfconv.devices.interface import Address, Launch
from halfconv.devices.nvrtc import compile_ptx
from halfconv.devices.select import open_device

TARGET = 1e9
SOURCE = """
#include <cuda_fp16.h>

template <class T> __global__ void saxpy(int n, const T *x, const T *y, T *out) {
    int i = (blockIdx.y * gridDim.x + blockIdx.x) * 256 + threadIdx.y * 16 + threadIdx.x;
    if (i < n * n) out[i] = T(1.5f) * x[i] + y[i];
}

template <class T> __global__ void stencil(int n, const T *x, const T *y, T *out) {
    int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
    int i = row * n + column;
    if (row > 0 && row < n - 1 && column > 0 && column < n - 1)
        out[i] = T(0.25f) * (x[i - 1] + x[i + 1] + x[i - n] + x[i + n]) + y[i];
}

__device__ float fused(float a, float b, float c) { return fmaf(a, b, c); }
__device__ __half fused(__half a, __half b, __half c) { return __hfma(a, b, c); }

template <class T> __global__ void product(int n, const T *x, const T *y, T *out) {
    int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
    T sum = 0.0f;
    for (int k = 0; k < n; k++) sum = fused(x[row * n + k], y[k * n + column], sum);
    out[row * n + column] = sum;
}
"""
SIDES = {"saxpy": 2048, "stencil": 2048, "product": 400}
TYPES = {"float": np.float32, "__half": np.float16}


def square_launch(ptx: str, entry: str, side: int, dtype: type) -> Launch:
    values = np.random.default_rng(0).uniform(-1, 1, (3, side * side)).astype(dtype)
    arguments = (np.int32(side), Address(0), Address(1), Address(2))
    return Launch(ptx, entry, (side // 16, side // 16, 1), (16, 16, 1), arguments, tuple(values))


def main() -> int:
    device = open_device("cpu")
    cases = {
        f"{kernel}<{name}>": (side, dtype) for kernel, side in SIDES.items() for name, dtype in TYPES.items()
    }
    compiled = compile_ptx(SOURCE, names=list(cases))
    device.run(
        square_launch(compile_ptx(SOURCE, names=["saxpy<double>"]).ptx, "_Z5saxpyIdEviPKT_S2_PS0_", 16, float)
    )
    print(f"{'kernel':18}{'first launch':>14}{'instructions':>14}{'per second':>12}{'when counting':>15}")
    slowest = float("inf")
    for name, (side, dtype) in cases.items():
        small = square_launch(compiled.ptx, compiled.names[name], 64, dtype)
        start = time.perf_counter()
        device.run(small)
        latency = time.perf_counter() - start
        launch = square_launch(compiled.ptx, compiled.names[name], side, dtype)
        counted = device.run(replace(launch, count=True))
        assert counted.counts and counted.seconds
        instructions = counted.counts.instructions
        rate = instructions / min(device.run(launch).seconds or 0.0 for _ in range(5))
        slowest = min(slowest, rate)
        print(
            f"{name:18}{latency * 1e3:11.0f} ms{instructions / 1e6:12.0f} M{rate / 1e9:10.2f} G"
            f"{instructions / counted.seconds / 1e9:13.2f} G"
        )
    return 0 if slowest >= TARGET else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["HALFCONV_CACHE"] = empty_cache
        sys.exit(main())
