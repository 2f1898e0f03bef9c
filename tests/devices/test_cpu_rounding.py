"""Single PTX instructions on floating-point numbers, against exact arithmetic."""

import math
import operator
from fractions import Fraction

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
    bits_of,
    every,
    exactly,
    execute,
    round_exactly,
    wide,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
BINARY = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}


def fused(a, b, c):
    return a * b + c


def reference(name, dtype, mode, *inputs):
    if mode == "rm" and name in ("add", "sub", "fma"):  # Rounding down, terms that cancel give -0.
        mirrored = [-array for array in inputs] if name != "fma" else [-inputs[0], inputs[1], -inputs[2]]
        return -reference(name, dtype, "rp", *mirrored)
    return exactly(BINARY.get(name, fused), dtype, mode, *inputs)


@pytest.mark.parametrize("dtype", [FLOAT, DOUBLE], ids=str)
def test_arithmetic_in_every_mode(dtype):
    for names, inputs in ((BINARY, awkward(dtype, 2, 600)), (["fma"], awkward(dtype, 3))):
        cases = {f"{name}.{mode}.{PTX_TYPES[dtype]}": (name, mode) for name in names for mode in MODES}
        for opcode, got in execute(cases, dtype, *inputs).items():
            name, mode = cases[opcode]
            assert_same(got, reference(name, dtype, mode, *inputs), opcode)


@pytest.mark.parametrize("dtype", [FLOAT, DOUBLE], ids=str)
def test_roots_and_reciprocals_in_every_mode(dtype):
    (a,) = awkward(dtype, 1, 600)
    a = a[np.isfinite(a) & (a > 0)]

    def root(value):  # Exact, or else odd in a digit far below any that counts.
        scaled = int(value * 4**1200)
        whole = math.isqrt(scaled)
        return Fraction(whole | (whole * whole != scaled), 2**1200)

    functions = {"sqrt": root, "rcp": lambda value: 1 / value}
    cases = {f"{name}.{mode}.{PTX_TYPES[dtype]}": (name, mode) for name in functions for mode in MODES}
    for opcode, got in execute(cases, dtype, a).items():
        name, mode = cases[opcode]
        assert_same(
            got, [round_exactly(functions[name](Fraction(x)), dtype, mode) for x in a.tolist()], opcode
        )


@pytest.mark.parametrize("dtype", [HALF, BFLOAT], ids=str)
def test_narrow_arithmetic_scalar_and_packed(dtype):
    for names, inputs in (
        (["add", "sub", "mul"], awkward(dtype, 2, 3000)),
        (["fma"], awkward(dtype, 3, 9000)),
    ):
        opcodes = [f"{name}.rn.{PTX_TYPES[dtype]}" for name in names]
        scalar = execute(opcodes, dtype, *inputs)
        packed = execute([f"{opcode}x2" for opcode in opcodes], np.uint32, *(x.view("u4") for x in inputs))
        for name, opcode in zip(names, opcodes, strict=True):
            assert_same(scalar[opcode], reference(name, dtype, "rn", *inputs), opcode)
            assert packed[f"{opcode}x2"].tobytes() == scalar[opcode].tobytes()


@pytest.mark.parametrize(("dtype", "digits", "tiny"), [(HALF, 11, 2.0**-24), (BFLOAT, 8, 2.0**-120)], ids=str)
def test_fma_is_not_rounded_twice(dtype, digits, tiny):
    """Each product lies on a tie, which an addend too small for float, or even double, has to break."""
    odd = np.arange(2 ** (digits - 1) + 1, 2**digits * 2 // 3, 2)
    a, b = np.tile(odd, 2).astype(dtype), np.full(2 * odd.size, 3).astype(dtype)
    c = np.repeat([tiny, -tiny], odd.size).astype(dtype)
    (got,) = execute([f"fma.rn.{PTX_TYPES[dtype]}"], dtype, a, b, c).values()
    assert wide(got).tolist() == [*(3 * odd + 1), *(3 * odd - 1)]


def around_ties(source, target):
    """Numbers of the target, the midpoints between them, and the source's neighbours of both."""
    (low,) = awkward(target, 1, 300)
    high = (bits_of(low) + 1).view(target)
    points = np.concatenate([wide(low), wide(low) / 2 + wide(high) / 2, [65519.99, 65520]]).astype(source)
    steps = [bits_of(points), bits_of(points) + 1, bits_of(points) - 1, bits_of(awkward(source, 1, 300)[0])]
    return np.concatenate(steps).view(source)


@pytest.mark.parametrize(
    ("source", "target"),
    [(FLOAT, HALF), (FLOAT, BFLOAT), (DOUBLE, HALF), (DOUBLE, BFLOAT), (DOUBLE, FLOAT)],
    ids=str,
)
def test_narrowing_in_every_mode(source, target):
    a = around_ties(source, target)
    cases = {f"cvt.{mode}.{PTX_TYPES[target]}.{PTX_TYPES[source]}": mode for mode in MODES}
    for opcode, got in execute(cases, target, a).items():
        assert_same(got, exactly(operator.pos, target, cases[opcode], a), opcode)


@pytest.mark.parametrize("dtype", [HALF, BFLOAT], ids=str)
def test_widening_every_number(dtype):
    for target in (FLOAT, DOUBLE):
        (got,) = execute([f"cvt.{PTX_TYPES[target]}.{PTX_TYPES[dtype]}"], target, every(dtype)).values()
        assert_same(got, wide(every(dtype)))


@pytest.mark.parametrize("target", PTX_TYPES, ids=str)
@pytest.mark.parametrize("size", [4, 8])
def test_integers_to_floats_in_every_mode(target, size):
    ties = [(1 << top) + (1 << max(top - digits, 0)) for top in range(8 * size) for digits in (8, 11, 24, 53)]
    values = {(sign * tie + step) % 256**size for tie in ties for step in (-1, 0, 1) for sign in (1, -1)}
    a = np.array(sorted(values | {0}), f"u{size}")
    cases = {
        f"cvt.{mode}.{PTX_TYPES[target]}.{kind}{8 * size}": (mode, kind) for mode in MODES for kind in "su"
    }
    for opcode, got in execute(cases, target, a).items():
        mode, kind = cases[opcode]
        integers = a.view(f"i{size}" if kind == "s" else a.dtype).tolist()
        assert_same(got, [round_exactly(Fraction(n), target, mode) if n else 0.0 for n in integers], opcode)


@pytest.mark.parametrize("source", PTX_TYPES, ids=str)
@pytest.mark.parametrize("target", ["i2", "u4", "i8"])
def test_floats_to_integers_saturate(source, target):
    a = np.concatenate([awkward(source, 1, 300)[0], np.arange(-4, 4, 0.5).astype(source)])
    limits = np.iinfo(target)
    whole = {"rni": round, "rzi": math.trunc, "rmi": math.floor, "rpi": math.ceil}
    nan = 1 << (limits.bits - 1) if limits.bits == 64 or source == DOUBLE else 0
    name = f"{'s' if limits.min else 'u'}{limits.bits}"
    for opcode, got in execute(
        [f"cvt.{mode}.{name}.{PTX_TYPES[source]}" for mode in whole], target, a
    ).items():
        expected = [
            nan if math.isnan(x) else whole[opcode[4:7]](min(max(x, limits.min), limits.max))
            for x in wide(a).tolist()
        ]
        assert bits_of(got).tolist() == [value % 2**limits.bits for value in expected], opcode


INF, NAN, TINY = math.inf, math.nan, 2.0**-140


@pytest.mark.parametrize(
    ("opcode", "dtype", "inputs", "expected"),
    [
        ("add.ftz.f32", FLOAT, [[TINY, -(2.0**-125)], [2.0**-126, 1.5 * 2.0**-126]], [2.0**-126, -0.0]),
        ("mul.ftz.f16", HALF, [[2.0**-20, 2.0**-10], [1024, -(2.0**-10)]], [0, -0.0]),
        ("add.sat.f32", FLOAT, [[0.25, 3, -1, NAN, INF], [0.25, 0, 0, 0, 0]], [0.5, 1, 0, 0, 1]),
        ("fma.rn.sat.f16", HALF, [[0.5, 2, -1, NAN], [0.5, 2, 1, 1], [0, 0, 0, 0]], [0.25, 1, 0, 0]),
        ("fma.rn.relu.bf16", BFLOAT, [[3, -3, NAN], [2, 2, 2], [1, 1, 1]], [7, 0, NAN]),
        ("min.f32", FLOAT, [[NAN, 1, 0.0, -2, NAN], [1, NAN, -0.0, -3, NAN]], [1, 1, -0.0, -3, NAN]),
        ("max.f64", DOUBLE, [[NAN, 1, -0.0, -2], [1, NAN, 0.0, -3]], [1, 1, 0.0, -2]),
        ("max.NaN.f16", HALF, [[NAN, 1, 2], [1, NAN, 3]], [NAN, NAN, 3]),
        ("min.xorsign.abs.f32", FLOAT, [[-3, -3], [2, -5]], [-2, 3]),
        ("copysign.f32", FLOAT, [[-1, 0.0], [3, -4]], [-3, 4]),
        ("div.approx.f32", FLOAT, [[6, 2.0**127, INF], [3, -(2.0**127), 2.0**127]], [2, -0.0, NAN]),
        ("rcp.approx.ftz.f64", DOUBLE, [[2 + 2.0**-30, 3, 2.0**-1030]], [0.5, 0x155555 * 2.0**-22, INF]),
        ("cvt.rna.tf32.f32", FLOAT, [[1 + 2.0**-11, 1 + 2.0**-12]], [1 + 2.0**-10, 1]),
        ("cvt.rmi.ftz.f32.f32", FLOAT, [[-TINY, -0.5]], [-0.0, -1]),
    ],
)
def test_modifiers(opcode, dtype, inputs, expected):
    (got,) = execute([opcode], dtype, *(np.array(values).astype(dtype) for values in inputs)).values()
    assert_same(got, expected)


def test_packing_conversion_puts_its_first_source_on_top():
    upper, lower = np.float32([1, 1e6]), np.float32([-2, -INF])
    got = execute(["cvt.rn.f16x2.f32", "cvt.rn.relu.satfinite.f16x2.f32"], np.uint32, upper, lower)
    assert_same(got["cvt.rn.f16x2.f32"].view(HALF), [-2, 1, -INF, INF])
    assert_same(got["cvt.rn.relu.satfinite.f16x2.f32"].view(HALF), [0, 1, 0, 65504])


@pytest.mark.parametrize("dtype", [HALF, BFLOAT, FLOAT], ids=str)
def test_arithmetic_yields_the_one_nan_that_gpus_do(dtype):
    a, b = np.array([INF, -NAN, 1]).astype(dtype), np.array([0, 1, NAN]).astype(dtype)
    name = PTX_TYPES[dtype]
    results = [
        *execute([f"mul.{name}"], dtype, a, b).values(),
        *execute([f"fma.rn.{name}"], dtype, a, b, a).values(),
    ]
    assert set(bits_of(np.concatenate(results)).tolist()) == {2 ** (8 * dtype.itemsize - 1) - 1}
