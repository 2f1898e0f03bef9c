"""Launches of a kernel's float, scalar and packed entries on the same workload."""

import math
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np

import halfconv
from halfconv.devices.interface import Address, Launch
from halfconv.validate.module import as_packed, by_name, qualified
from halfconv.validate.workloads import Workload

ROOT = Path(__file__).resolve().parents[2]
KERNELS = ROOT / "kernels"
WORKLOADS = runpy.run_path(str(KERNELS / "workloads.py"))["WORKLOADS"]
COPY_SOURCE = """
extern "C" __global__ void copy(const uint4 *from, uint4 *to, unsigned words) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < words) to[i] = from[i];
}
"""


def side_for(name: str, least_bytes: int) -> int:
    """A side with no ragged ends at which the workload's float version holds at least so many bytes."""

    def size(side: int) -> int:
        return sum(getattr(value, "nbytes", 0) for value in WORKLOADS[name](side).arguments.values())

    # The difference cancels the buffers that grow only with the side, and not with its square.
    bytes_per_square = (size(512) - 2 * size(256)) / (2 * 256**2)
    return 256 * math.ceil(math.sqrt(least_bytes / bytes_per_square) / 256)


def entries(result: halfconv.Result, name: str, side: int, device: str) -> dict[str, Launch]:
    """By "float", "scalar" and, if there is one, "packed". `device` decides the architecture."""
    loaded = halfconv.load(result, name, device)
    kernel, emitted, module = loaded.kernel, loaded.emitted, loaded.module
    grid, block, arguments = WORKLOADS[name](side)
    buffers = {key: value.ravel() for key, value in arguments.items() if isinstance(value, np.ndarray)}
    scalars = {key: value for key, value in arguments.items() if key not in buffers}
    starts = dict.fromkeys(buffers, 0)
    workload = Workload(grid, block, scalars, buffers, starts, {})

    def launch(entry, parameters) -> Launch:
        for_validation = workload.launch(module.ptx, module.names, qualified(kernel, entry), parameters)
        return replace(for_validation, instruction_limit=None)

    found = {
        "float": launch(name, kernel.parameters),
        "scalar": launch(emitted.scalar_name, emitted.parameters),
    }
    if emitted.launcher:
        if not emitted.launcher.accepts(grid, block, by_name(found["scalar"], emitted.inputs), any_size=True):
            raise ValueError(f"{emitted.packed_name} cannot take the workload")
        packed = module.names[qualified(kernel, emitted.packed_name)]
        found["packed"] = as_packed(found["scalar"], packed, emitted)
    return found


def copy_launch(ptx: str, size: int) -> Launch:
    """For COPY_SOURCE: reads half of `size` bytes and writes the other half."""
    words = size // 32
    source = np.random.default_rng(0).random(4 * words, np.float32)
    arguments = (Address(0), Address(1), np.uint32(words))
    return Launch(ptx, "copy", (-(-words // 256), 1, 1), (256, 1, 1), arguments, (source, -source))
