"""Single PTX instructions on integers, against Python's."""

import itertools

import numpy as np
import pytest
from devices.ptx_harness import evaluate, execute, run


def signed(value, bits):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def operands(bits, count):
    top = 2 ** (bits - 1)
    edges = [0, 1, 7, bits - 1, bits, 300, top - 1, top, 2 * top - 1, 0x9E3779B97F4A7C15 % (2 * top)]
    return [
        np.array(column, f"u{bits // 8}")
        for column in zip(*itertools.product(edges, repeat=count), strict=True)
    ]


def check(cases, bits, inputs, result_bits=None):
    """A function gets signed values of the instruction's width if its opcode ends in a signed type."""
    result_bits = result_bits or bits
    for opcode, got in execute(cases, f"u{result_bits // 8}", *inputs).items():
        is_signed = opcode.endswith(f".s{bits}")
        columns = [
            array.view(f"i{bits // 8}").tolist()
            if is_signed and array.itemsize * 8 == bits
            else array.tolist()
            for array in inputs
        ]
        expected = [cases[opcode](*row) % 2**result_bits for row in zip(*columns, strict=True)]
        assert got.tolist() == expected, opcode


def quotient(a, b):
    return -1 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize("bits", [16, 32, 64])
def test_arithmetic_including_division_by_zero_and_overflow(bits):
    functions = {
        **{"add": lambda a, b: a + b, "sub": lambda a, b: a - b, "min": min, "max": max},
        **{"mul.lo": lambda a, b: a * b, "mul.hi": lambda a, b: a * b >> bits},
        **{"div": quotient, "rem": lambda a, b: a - b * quotient(a, b)},
    }
    cases = {f"{name}.{kind}{bits}": function for name, function in functions.items() for kind in "su"}
    check(cases, bits, operands(bits, 2))


@pytest.mark.parametrize("bits", [16, 32, 64])
def test_shifts_by_any_distance(bits):
    a, b = operands(bits, 2)
    cases = {f"shr.{kind}{bits}": lambda a, b: a >> min(b % 2**32, 99) for kind in "sub"}
    check({**cases, f"shl.b{bits}": lambda a, b: a << min(b, 99)}, bits, [a, b.astype("u4")])


@pytest.mark.parametrize("bits", [32, 64])
def test_counting_bits(bits):
    cases = {
        f"popc.b{bits}": int.bit_count,
        f"clz.b{bits}": lambda a: bits - a.bit_length(),
        f"bfind.u{bits}": lambda a: a.bit_length() - 1,
        f"bfind.s{bits}": lambda a: max(a, ~a).bit_length() - 1,
        f"bfind.shiftamt.u{bits}": lambda a: bits - a.bit_length() if a else -1,
    }
    check(cases, bits, operands(bits, 1), 32)


def extract(a, position, length):
    length %= 256
    return (a >> position % 256) % 2**length


def permute(a, b, selectors):
    pool = (a | b << 32).to_bytes(8, "little")
    chosen = [(pool[nibble & 7], nibble & 8) for nibble in (selectors >> shift for shift in (0, 4, 8, 12))]
    return int.from_bytes(bytes(255 * (byte >> 7) if sign else byte for byte, sign in chosen), "little")


def test_three_operands():
    def parts(value):
        return [signed(value >> shift, 8) for shift in (0, 8, 16, 24)]

    cases = {
        "mad.lo.s32": lambda a, b, c: a * b + c,
        "mad.hi.u32": lambda a, b, c: (a * b >> 32) + c,
        "mad24.lo.s32": lambda a, b, c: signed(a, 24) * signed(b, 24) + c,
        "mad24.hi.u32": lambda a, b, c: (a % 2**24 * (b % 2**24) >> 16) + c,
        "sad.s32": lambda a, b, c: abs(a - b) + c,
        "bfe.u32": extract,
        "bfe.s32": lambda a, b, c: signed(extract(a, b, c), c % 256) if c % 256 else 0,
        "prmt.b32": permute,
        "shf.l.wrap.b32": lambda a, b, c: (a | b << 32) << c % 32 >> 32,
        "shf.r.clamp.b32": lambda a, b, c: (a | b << 32) >> min(c, 32),
        "slct.s32.s32": lambda a, b, c: a if c >= 0 else b,
        "dp4a.s32.s32": lambda a, b, c: c + sum(x * y for x, y in zip(parts(a), parts(b), strict=True)),
    }
    check(cases, 32, operands(32, 3))


def test_two_operands():
    cases = {
        "add.sat.s32": lambda a, b: min(max(a + b, -(2**31)), 2**31 - 1),
        "bmsk.clamp.b32": lambda a, b: (2 ** min(b, 32) - 1) << min(a, 32),
        "szext.wrap.s32": lambda a, b: signed(a, b % 32) if b % 32 else 0,
        "max.u16x2": lambda a, b: max(a % 65536, b % 65536) | max(a >> 16, b >> 16) << 16,
        "set.lt.u32.s32": lambda a, b: -(a < b),
    }
    check(cases, 32, operands(32, 2))
    check({"mul.wide.s32": lambda a, b: a * b, "mul.wide.u32": lambda a, b: a * b}, 32, operands(32, 2), 64)


def test_one_operand():
    cases = {
        "abs.s32": abs,
        "brev.b32": lambda a: int(f"{a:032b}"[::-1], 2),
        "cvt.s32.s8": lambda a: signed(a, 8),
        "cvt.s8.u32": lambda a: signed(a, 8),
        "cvt.sat.u8.s32": lambda a: min(max(a, 0), 255),
        "cvt.sat.s16.u32": lambda a: min(a, 32767),
    }
    check(cases, 32, operands(32, 1))


def test_inserting_a_field():
    def insert(field, into, position, length):
        mask = (2 ** (length % 256) - 1) << position % 256
        return into & ~mask | field << position % 256 & mask

    check({"bfi.b32": insert}, 32, operands(32, 4))


def test_truth_table():
    a, b, c = operands(32, 3)
    text = """[=] { unsigned r;
        asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(r) : "r"(a), "r"(b), "r"(c)); return r; }()"""
    assert np.array_equal(evaluate([text], np.uint32, a, b, c)[text], a & b | ~a & c)


def test_carries_run_through_128_bits():
    a, b = 2**128 - 2**70 - 1, 2**96 + 2**64 + 2**32 + 5
    source = """__global__ void k(unsigned __int128 *x) {
        x[2] = x[0] + x[1]; x[3] = x[1] - x[0]; x[4] = x[0] * x[1]; x[5] = x[0] / x[1]; }"""
    words = np.frombuffer(b"".join(n.to_bytes(16, "little") for n in (a, b, 0, 0, 0, 0)), np.uint64)
    (got,) = run(source, words, options=["--device-int128"])
    results = [int.from_bytes(pair.tobytes(), "little") for pair in got.reshape(-1, 2)[2:]]
    assert results == [(a + b) % 2**128, (b - a) % 2**128, a * b % 2**128, a // b]
