"""The CPU device against a real GPU. Skipped without one."""

from dataclasses import replace

import numpy as np
import pytest
from devices.ptx_harness import (
    BFLOAT,
    DOUBLE,
    FLOAT,
    HALF,
    MODES,
    PTX_TYPES,
    assert_same,
    awkward,
    elementwise_launch,
    every,
    instructions_launch,
    launch_of,
    ulps_apart,
)
from devices.test_cpu_cooperation import COLLECTIVES, COLLECTIVES_SOURCE

from halfconv.devices.interface import KernelFault
from halfconv.devices.select import open_device

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def gpu():
    device = open_device("auto")
    if device.kind != "gpu":
        pytest.skip("needs a GPU and CuPy")
    return device


def on_both(gpu, launch, dtype, names):
    """Each name with its row of results from the CPU, and from the GPU."""
    rows = [device.run(launch).buffers[0].view(dtype) for device in (open_device("cpu"), gpu)]
    return zip(names, *rows, strict=True)


def require(gpu, number):
    if int(gpu.arch[3:]) < number:
        pytest.skip(f"needs sm_{number}")


@pytest.mark.parametrize("dtype", PTX_TYPES, ids=str)
def test_arithmetic_agrees_bit_for_bit(gpu, dtype):
    require(gpu, 90 if dtype == BFLOAT else 80)
    name, narrow = PTX_TYPES[dtype], dtype.itemsize == 2
    modes = ["rn"] if narrow else MODES
    binary = [f"{base}.{mode}" for base in ["add", "sub", "mul"] + ["div"] * (not narrow) for mode in modes]
    for count, stems in ((2, [*binary, "min", "max"]), (3, [f"fma.{mode}" for mode in modes])):
        opcodes = [f"{stem}.{name}" for stem in stems]
        launch = instructions_launch(opcodes, dtype, *awkward(dtype, count, 30000), arch=gpu.arch)
        for opcode, ours, theirs in on_both(gpu, launch, dtype, opcodes):
            assert_same(ours, theirs, opcode)
            assert dtype == DOUBLE or ours.tobytes() == theirs.tobytes(), f"{opcode}: the NaNs differ"


@pytest.mark.parametrize(
    ("source", "target", "name"),
    [
        (FLOAT, HALF, "f16"),
        (DOUBLE, HALF, "f16"),
        (DOUBLE, FLOAT, "f32"),
        (HALF, "i4", "s32"),
        (FLOAT, "u8", "u64"),
    ],
    ids=str,
)
def test_conversions_agree_bit_for_bit(gpu, source, target, name):
    opcodes = [f"cvt.{mode}{'i' * (name[0] != 'f')}.{name}.{PTX_TYPES[source]}" for mode in MODES]
    launch = instructions_launch(opcodes, target, *awkward(source, 1, 30000), arch=gpu.arch)
    for opcode, ours, theirs in on_both(gpu, launch, target, opcodes):
        assert_same(ours, theirs, opcode)


def test_approximate_instructions_agree_within_three_ulps(gpu):
    """PTX allows each two ulps here, and the CPU's own rounding adds up to one."""
    opcodes = [f"{base}.approx.ftz.f32" for base in ("rcp", "sqrt", "rsqrt", "ex2", "lg2")]
    launch = instructions_launch(opcodes, FLOAT, np.linspace(4, 100, 30000, dtype=FLOAT), arch=gpu.arch)
    for opcode, ours, theirs in on_both(gpu, launch, FLOAT, opcodes):
        assert ulps_apart(ours, theirs) <= 3, opcode


@pytest.mark.parametrize("dtype", [HALF, BFLOAT], ids=str)
def test_functions_of_every_number_agree_within_one_ulp(gpu, dtype):
    texts = [f"h2{name}(a)" for name in ("sqrt", "rsqrt", "rcp", "exp", "exp2", "log", "sin", "cos", "tanh")]
    launch = elementwise_launch(texts, dtype, every(dtype), lanes=2, arch=gpu.arch)
    for text, ours, theirs in on_both(gpu, launch, dtype, texts):
        assert ulps_apart(ours, theirs) <= 1, text


def test_shuffles_and_votes_agree(gpu):
    require(gpu, 80)
    launch = launch_of(COLLECTIVES_SOURCE, np.zeros((len(COLLECTIVES), 64), "u4"), block=64)
    for text, ours, theirs in on_both(gpu, launch, "u4", COLLECTIVES):
        if "activemask" not in text:  # A GPU does not promise to reconverge.
            assert_same(ours, theirs, text)


def test_symbols_timing_and_recovery_from_faults(gpu):
    source = "__constant__ int c; __global__ void k(int *x, long long i) { x[i] = c; }"
    good = launch_of(source, np.zeros(1, "i4"), np.int64(0), arch=gpu.arch, symbols={"c": np.int32([7])})
    for index in (1, 1 << 40):
        with pytest.raises(KernelFault):
            gpu.run(replace(good, arguments=(good.arguments[0], np.int64(index))))
    outcome = gpu.run(replace(good, repeats=5))
    assert outcome.buffers[0][0] == 7
    assert outcome.seconds > 0
