"""The floating-point formats, and exact rounding into each.

Rounding twice is wrong unless the first rounding is "to odd": truncate, then set the last bit if anything
was lost. A result rounded to odd with two bits to spare rounds again, in any mode, as the exact one would.
"""

from collections.abc import Callable
from dataclasses import dataclass

from halfconv.devices.cpu.builder import Value

MODES = ("rn", "rz", "rm", "rp")


@dataclass(frozen=True)
class Format:
    bits: int
    fraction_bits: int

    @property
    def sign(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def nan(self) -> int:
        """The one NaN that a GPU's arithmetic yields, below double. Also the mask of the magnitude."""
        return self.sign - 1

    @property
    def infinity(self) -> int:
        return self.sign - (1 << self.fraction_bits)

    @property
    def one(self) -> int:
        return (self.infinity >> 1) & self.infinity


HALF, BFLOAT, FLOAT, DOUBLE = Format(16, 10), Format(16, 7), Format(32, 23), Format(64, 52)
_FORMATS = {"f16": HALF, "bf16": BFLOAT, "f32": FLOAT, "tf32": FLOAT, "f64": DOUBLE}


def format_of(type: str) -> Format:
    """That of one lane."""
    return _FORMATS[type.removesuffix("x2")]


def is_nan(bits: Value, format: Format) -> Value:
    return (bits & format.nan).test("ugt", format.infinity)


def flushed(bits: Value, format: Format) -> Value:
    return (bits & format.infinity).test("eq", 0).select(bits & format.sign, bits)


def number(bits: Value, format: Format) -> Value:
    """The value of these bits: a double for a double, otherwise a float."""
    if format is BFLOAT:
        return (bits.resize(32) << 16).cast("bitcast", "float")
    if format is not HALF:
        return bits.cast("bitcast", "double" if format is DOUBLE else "float")
    if bits.code.unit.native_half:
        return bits.cast("bitcast", "half").cast("fpext", "float")
    return bits.code.helper("half_to_float", _half_to_float, bits)


def double(value: Value) -> Value:
    return value.cast("fpext", "double")


def rounded(value: Value, format: Format, mode: str = "rn") -> Value:
    """The bits of a float or double in this format."""
    if format is DOUBLE:
        return double(value).as_bits()
    if format is not FLOAT and value.type == "double":
        value = _odd_float(value)
    bits = nearest(value, format)
    if mode != "rn":
        bits = _directed(bits, value, format, mode)
    return value.test("uno", value).select(format.nan, bits)


def nearest(value: Value, format: Format) -> Value:
    """As `rounded`, but only from a float if to 16 bits, and not for a NaN."""
    if format is FLOAT:
        return value.cast("fptrunc", "float").as_bits()
    if format is BFLOAT:
        bits = value.as_bits()
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).resize(16)
    if value.code.unit.native_half:
        return value.cast("fptrunc", "half").as_bits()
    return value.code.helper("float_to_half", _float_to_half, value)


def odd_sum(a: Value, b: Value, mode: str) -> Value:
    """The sum of two doubles, rounded to odd. `mode` is the next rounding's: it signs a zero."""
    if mode == "rm":
        return -odd_sum(-a, -b, "rp")
    total = a + b
    part_of_b = total - a
    error = (a - (total - part_of_b)) + (b - part_of_b)  # Knuth's two-sum. NaN if the sum is not finite.
    bits = total.as_bits()
    too_large = (bits ^ error.as_bits()) >> 63
    return error.test("one", 0.0).select((bits - too_large) | 1, bits).cast("bitcast", "double")


def in_mode(mode: str, operation: Callable[..., Value], *operands: Value) -> Value:
    """An operation on doubles. Nothing is wider, so this has to change the CPU's rounding mode."""
    if mode == "rn":
        return operation(*operands)
    code = operands[0].code
    scratch = code.reserve("double").pointer

    def pinned(value: Value) -> Value:  # LLVM moves arithmetic freely, but not past a volatile access.
        code.emit(f"store volatile {value}, {scratch}")
        return code.value("double", f"load volatile double, {scratch}")

    code.external("llvm.set.rounding", "void", code.constant("i32", {"rz": 0, "rp": 2, "rm": 3}[mode]))
    result = pinned(operation(*map(pinned, operands)))
    code.external("llvm.set.rounding", "void", code.constant("i32", 1))
    return result


def _directed(bits: Value, value: Value, format: Format, mode: str) -> Value:
    """Steps from the nearest number to its neighbour, if it lies on the wrong side of `value`."""
    got = number(bits, format).cast("fpext", value.type)
    if mode == "rz":
        return got.intrinsic("fabs").test("ogt", value.intrinsic("fabs")).select(bits - 1, bits)
    negative = bits.test("slt", 0)
    if mode == "rm":
        return got.test("ogt", value).select(negative.select(bits + 1, bits - 1), bits)
    return got.test("olt", value).select(negative.select(bits - 1, bits + 1), bits)


def _odd_float(value: Value) -> Value:
    bits = _directed(nearest(value, FLOAT), value, FLOAT, "rz")
    inexact = double(number(bits, FLOAT)).test("one", value)
    return number(bits | inexact.resize(32), FLOAT)


def _half_to_float(bits: Value) -> Value:
    magnitude = (bits & HALF.nan).resize(32)
    subnormal = (magnitude.cast("sitofp", "float") * 2.0**-24).as_bits()
    normal = (magnitude << 13) + ((127 - 15) << 23)
    wide = magnitude.test("ult", 0x400).select(subnormal, normal)
    wide = magnitude.test("uge", HALF.infinity).select(wide | FLOAT.infinity, wide)
    return number(wide | ((bits & HALF.sign).resize(32) << 16), FLOAT)


def _float_to_half(value: Value) -> Value:
    size = value.intrinsic("fabs")
    magnitude = size.as_bits()
    subnormal = (size + 0.5).as_bits()  # Floats near 0.5 are as far apart as subnormal halves are.
    normal = (magnitude - ((127 - 15) << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    narrow = size.test("olt", 2.0**-14).select(subnormal, normal.intrinsic("umin", HALF.infinity))
    return (narrow | ((value.as_bits() >> 16) & HALF.sign)).resize(16)
