"""Times streaming OpenCL kernels before and after conversion, on each CPU runtime.

It exits with 1 if one gains less than the target.
"""

import sys
import warnings
from typing import Any

import numpy as np

import halfconv
from halfconv.devices.interface import DeviceError
from halfconv.devices.opencl.platforms import HOW_TO_GET_ONE, all_devices, import_pyopencl, kind_of, name_of

TARGET = 1.7
ELEMENTS, GROUP, A, ROUNDS = 1 << 26, 256, 0.75, 9  # An array of floats is 256 MiB.
BODIES = {
    "saxpy": "if (i < n) z[i] = a * x[i] + z[i];",
    "triad": "if (i < n) z[i] = x[i] + a * y[i];",
    "scale": "if (i < n) z[i] = a * x[i];",
    "add": "if (i < n) z[i] = x[i] + y[i];",
    "relu": "if (i < n) { if (x[i] > 0) z[i] = x[i]; else z[i] = 0; }",
    "leaky_relu": "if (i >= n) return; float v = x[i]; if (v < 0) v *= a; z[i] = v;",
    "triad4": "if (i < n) z[i] = x[i] + a * y[i];",
    "stencil": "if (i > 0 && i < n - 1) z[i] = 0.25f * x[i - 1] + 0.5f * x[i] + 0.25f * x[i + 1];",
}


def members(name: str) -> int:
    return 4 if name.endswith("4") else 1


def source_of(name: str) -> str:
    type_ = f"float{members(name)}".removesuffix("1")
    buffers = f"__global const {type_} *x, __global const {type_} *y, __global {type_} *z"
    return f"__kernel void {name}(int n, float a, {buffers}) {{ int i = get_global_id(0); {BODIES[name]} }}\n"


class Version:
    """The buffers of the original kernels, or of the converted ones."""

    def __init__(self, cl: Any, queue: Any, arrays: np.ndarray) -> None:
        self.cl, self.queue, self.start = cl, queue, arrays[-1]
        self.buffers = [cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=one) for one in arrays]

    def seconds(self, kernel: Any, items: int, width: int) -> float:
        added = [np.uint32(items)] * (width > 1)
        arguments = np.int32(items), np.float32(A), *self.buffers, *added
        event = kernel(self.queue, (items // width,), (GROUP,), *arguments)
        event.wait()
        return (event.profile.end - event.profile.start) * 1e-9

    def result(self, *launch: Any) -> np.ndarray:
        """A sample of it."""
        values = np.empty_like(self.start)
        self.cl.enqueue_copy(self.queue, self.buffers[-1], self.start)
        self.seconds(*launch)
        self.cl.enqueue_copy(self.queue, values, self.buffers[-1])
        return values[::61].astype(np.float32)


def measure(cl: Any, device: Any, result: halfconv.Result, arrays: np.ndarray) -> bool:
    """Whether every kernel meets the target."""
    context = cl.Context([device])
    queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    with warnings.catch_warnings(action="ignore"):  # Intel's compiler reports each kernel that it vectorises.
        program = cl.Program(context, result.source).build()
    versions, gains = [Version(cl, queue, arrays.astype(type_)) for type_ in (np.float32, np.float16)], []
    print(f"\n{name_of(device)}\n  {'':12}{'float, ms':>10}{'converted':>11}{'gain':>7}")
    for kernel in result.report["kernels"]:
        name, items = kernel["name"], ELEMENTS // members(kernel["name"])
        launches = [
            (cl.Kernel(program, entry), items, width)
            for entry, width in ((name, 1), (kernel["entry"], kernel["width"]))
        ]
        pairs = list(zip(versions, launches, strict=True))
        expected, actual = (version.result(*launch) for version, launch in pairs)
        np.testing.assert_allclose(actual, expected, atol=2e-3)
        rounds = [[version.seconds(*launch) for version, launch in pairs] for _ in range(ROUNDS)]
        before, after = np.min(rounds, axis=0)
        gains.append(gain := before / after)
        verdict = "met" if gain >= TARGET else "MISSED"
        print(f"  {name:12}{before * 1e3:10.1f}{after * 1e3:11.1f}{gain:7.2f}  {verdict}", flush=True)
    return min(gains) >= TARGET


def main() -> int:
    try:
        cl = import_pyopencl()
    except DeviceError as error:
        print(f"Not measured: {error}")
        return 1
    devices = [device for device in all_devices(cl) if kind_of(cl, device) == "cpu"]
    if not devices:
        print(f"Not measured: there is no OpenCL runtime for the CPU; {HOW_TO_GET_ONE}")
        return 1
    source = "".join(map(source_of, sys.argv[1:] or BODIES))
    result = halfconv.convert(source, language="opencl", device="cpu")
    values = np.random.default_rng(0).random((3, ELEMENTS), np.float32)
    arrays = (2 * values - 1).astype(np.float16)
    print(f"Measured on {ELEMENTS:,} elements an array, as the best of {ROUNDS}. The target is {TARGET}.")
    are_met = [measure(cl, device, result, arrays) for device in devices]
    return 0 if all(are_met) else 1


if __name__ == "__main__":
    sys.exit(main())
