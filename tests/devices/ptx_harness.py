"""Runs CUDA snippets on the CPU engine, and rounds exactly for the tests to compare with."""

import math
import platform
from fractions import Fraction

import ml_dtypes
import numpy as np

from halfconv.devices.cpu import jit
from halfconv.devices.cpu.engine import Library, Module
from halfconv.devices.cpu.memory import Memory
from halfconv.devices.interface import Address, Launch
from halfconv.devices.nvrtc import compile_ptx
from halfconv.devices.requests import argument_bytes

HALF, BFLOAT, FLOAT, DOUBLE = map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))
PTX_TYPES = {HALF: "f16", BFLOAT: "bf16", FLOAT: "f32", DOUBLE: "f64"}
C_TYPES = {
    **{HALF: "__half", BFLOAT: "__nv_bfloat16", FLOAT: "float", DOUBLE: "double"},
    **{np.dtype(f"i{size}"): name for size, name in ((2, "short"), (4, "int"), (8, "long long"))},
    **{
        np.dtype(f"u{size}"): f"unsigned {name}"
        for size, name in ((2, "short"), (4, "int"), (8, "long long"))
    },
}
HEADERS = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n"
MODES = ("rn", "rz", "rm", "rp")

# On x86-64 this has neither F16C, FMA nor SSE4.
BASELINE = jit.Target(jit.host().triple, "x86-64" if platform.machine() == "x86_64" else "generic", "")
BUILDS = ((None, False), (None, True))  # The target, and whether it is optimised.


def launch_of(source, *arguments, grid=1, block=1, arch="sm_80", options=(), **more):
    """Launches the kernel `k`. Arrays become buffers, and Python integers become ints."""
    headers = HEADERS if "half" in source or "bfloat" in source else ""
    compiled = compile_ptx(headers + source, arch=arch, names=["k"], options=options)
    buffers, passed = [], []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            passed.append(Address(len(buffers)))
            buffers.append(argument)
        else:
            passed.append(np.int32(argument) if isinstance(argument, int) else argument)
    grid, block = ((*np.atleast_1d(sizes).tolist(), 1, 1)[:3] for sizes in (grid, block))
    return Launch(compiled.ptx, compiled.names["k"], grid, block, tuple(passed), tuple(buffers), **more)


def run_build(launch, target=None, optimised=None):
    """The buffers and the engine's `Run`, from this process."""
    memory = Memory()
    addresses = [memory.allocate(buffer.nbytes, f"buffer {i}") for i, buffer in enumerate(launch.buffers)]
    for address, buffer in zip(addresses, launch.buffers, strict=True):
        memory.write(address, buffer.tobytes())
    arguments = [item if isinstance(item, Address) else item.tobytes() for item in launch.arguments]
    run = Module(Library(launch.code, target), memory).launch(
        launch.entry,
        launch.grid,
        launch.block,
        argument_bytes(arguments, addresses),
        shared_bytes=launch.shared_bytes,
        count=launch.count,
        instruction_limit=launch.instruction_limit,
        optimised=optimised,
    )
    pairs = zip(addresses, launch.buffers, strict=True)
    return [memory.view(address).view(old.dtype).reshape(old.shape) for address, old in pairs], run


def run_everywhere(launch, builds=BUILDS):
    """The buffers, on which all builds must agree."""
    first, *others = (run_build(launch, *build)[0] for build in builds)
    for other in others:
        for got, expected in zip(other, first, strict=True):
            assert_same(got, expected, "another build")
    return first


def run(source, *arguments, **more):
    return run_everywhere(launch_of(source, *arguments, **more))


def elementwise_launch(expressions, result, *inputs, lanes=1, **more):
    """Evaluates each expression of a, b and c on every element, or with two lanes on every pair."""
    size, suffix = len(inputs[0]), "2" if lanes == 2 else ""
    result = np.dtype(result)
    result_type = "unsigned" if lanes == 2 and result == np.uint16 else C_TYPES[result] + suffix
    parameters = [f"const {C_TYPES[array.dtype]}{suffix} *in{i}" for i, array in enumerate(inputs)]
    reads = " ".join(f"auto {name} = in{i}[i];" for i, name in enumerate("abcd"[: len(inputs)]))
    writes = "\n".join(f"out[{row} * n + i] = {text};" for row, text in enumerate(expressions))
    source = f"""
        __global__ void k(int n, {result_type} *out, {", ".join(parameters)}) {{
            int i = blockIdx.x * blockDim.x + threadIdx.x;
            if (i >= n) return;
            {reads}
            {writes}
        }}"""
    out = np.zeros((len(expressions), size), result)
    return launch_of(source, size // lanes, out, *inputs, grid=-(-size // 256), block=256, **more)


def evaluate(expressions, result, *inputs, **more):
    """Optimising whole libraries is slow, so only the default architecture's code gets both builds."""
    builds = BUILDS if more.get("arch", "sm_80") == "sm_80" and not more.get("options") else BUILDS[:1]
    rows = run_everywhere(elementwise_launch(list(expressions), result, *inputs, **more), builds)[0]
    return dict(zip(expressions, rows, strict=True))


def instructions_launch(opcodes, result, *inputs, **more):
    """Applies each PTX instruction to the bits of the inputs."""
    inputs = [bits_of(array) for array in inputs]
    result = np.dtype(f"u{np.dtype(result).itemsize}")
    constraint = {2: "h", 4: "r", 8: "l"}
    operands = ", ".join(f"%{i}" for i in range(len(inputs) + 1))
    sources = ", ".join(f'"{constraint[array.itemsize]}"({"abcd"[i]})' for i, array in enumerate(inputs))
    expressions = [
        f'[=] {{ {C_TYPES[result]} r; asm("{opcode} {operands};" : "={constraint[result.itemsize]}"(r) '
        f": {sources}); return r; }}()"
        for opcode in opcodes
    ]
    return elementwise_launch(expressions, result, *inputs, **{"arch": "sm_90", **more})


def execute(opcodes, result, *inputs, **more):
    launch = instructions_launch(list(opcodes), result, *inputs, **more)
    rows = run_everywhere(launch, (*BUILDS, (BASELINE, False)))[0]
    return dict(zip(opcodes, rows.view(result), strict=True))


def bits_of(array):
    return array.view(f"u{array.itemsize}")


def wide(array):
    with np.errstate(all="ignore"):
        return array.astype(np.float64)


def assert_same(got, expected, what=""):
    """Bit for bit, except that any NaN matches any other."""
    with np.errstate(all="ignore"):
        expected = np.asarray(expected).astype(got.dtype)
    wrong = bits_of(got) != bits_of(expected)
    if got.dtype in PTX_TYPES:
        wrong &= ~(np.isnan(wide(got)) & np.isnan(wide(expected)))
    where = np.flatnonzero(wrong)[:5]
    assert not wrong.any(), f"{what}: at {where}, {got.ravel()[where]} is not {expected.ravel()[where]}"


def ulps_apart(got, expected):
    """The most representable numbers between two arrays, whose NaNs must be in the same places."""
    nans = np.isnan(wide(got))
    assert np.array_equal(nans, np.isnan(wide(expected)))
    sign = 1 << (8 * got.itemsize - 1)
    ranks = [
        np.array([sign - bits if bits >= sign else bits for bits in bits_of(array[~nans]).tolist()], object)
        for array in (got, expected)
    ]
    return abs(ranks[0] - ranks[1]).max(initial=0)


def every(dtype):
    return np.arange(1 << 16, dtype=np.uint16).view(dtype)


def awkward(dtype, count, size=1200):
    """`count` arrays: every combination of the edges of the format, then numbers of few and many digits."""
    info, random = ml_dtypes.finfo(dtype), np.random.default_rng(count)
    tiny, normal, epsilon = float(info.smallest_subnormal), float(info.smallest_normal), float(info.eps)
    edges = [0.0, -0.0, 1.0, -1.0, 1 + epsilon, tiny, -normal, float(info.max), np.inf, -np.inf, np.nan]
    arrays = []
    for corner in np.meshgrid(*[edges] * count):
        anything = np.frombuffer(random.bytes(size // 3 * dtype.itemsize), dtype)
        near_one = random.uniform(-2, 2, size // 3 + corner.size % 2)
        short = random.integers(-9, 10, size // 3) * epsilon ** random.choice([0, 0.5, 1, 2], size // 3)
        short += random.integers(0, 2, size // 3)
        parts = (corner.ravel().astype(dtype), anything, near_one.astype(dtype), short.astype(dtype))
        arrays.append(np.concatenate(parts))
    return arrays


def round_exactly(value, dtype, mode):
    """A non-zero Fraction, rounded to a Python float that `dtype` holds."""
    info = ml_dtypes.finfo(dtype)
    size = abs(value)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    away = mode == ("rp" if value > 0 else "rm")
    result = (round if mode == "rn" else math.ceil if away else math.floor)(size / step) * step
    if result > float(info.max):
        result = math.inf if away or mode == "rn" else float(info.max)
    return float(result) if value > 0 else -float(result)


def exactly(function, dtype, mode, *arrays):
    """`function` on the exact values, rounded once. Doubles decide infinities, NaNs and signs of zero."""
    results = []
    for values in zip(*(wide(array) for array in arrays), strict=True):
        try:
            exact = function(*(Fraction(float(value)) for value in values))
        except (ValueError, OverflowError, ZeroDivisionError):
            exact = None
        with np.errstate(all="ignore"):
            # Finite numbers shrink to their signs, so that they cannot overflow on the way.
            plain = function(*(np.sign(v) if exact is None and 0 < abs(v) < np.inf else v for v in values))
        results.append(round_exactly(exact, dtype, mode) if exact else plain)
    return np.array(results).astype(dtype)
