"""Rules for floating-point arithmetic, in every format, scalar and packed."""

import functools
import operator
from collections.abc import Callable

from halfconv.devices.cpu.builder import Value, join, split
from halfconv.devices.cpu.opcodes import Opcode, rule
from halfconv.devices.cpu.rounding import (
    DOUBLE,
    FLOAT,
    MODES,
    Format,
    double,
    flushed,
    format_of,
    in_mode,
    is_nan,
    nearest,
    number,
    odd_sum,
    rounded,
)

_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rcp": lambda a: a.like(1.0) / a,
    "sqrt": lambda a: a.intrinsic("sqrt"),
    "fma": lambda a, b, c: a.intrinsic("fma", b, c),
    "mad": lambda a, b, c: a.intrinsic("fma", b, c),
}
_C_FUNCTIONS = {"ex2": "exp2", "lg2": "log2", "sin": "sin", "cos": "cos", "tanh": "tanh"}


def lanewise(compute: Callable[..., Value]) -> Callable[..., Value]:
    """Makes a rule out of a function of one lane's bits, adding .ftz, .sat and .relu."""

    def packed(opcode: Opcode, *sources: Value) -> Value:
        if len(opcode.types) != 1:
            raise opcode.unsupported()
        format = format_of(opcode.type)
        results = []
        for lane in zip(*(split(source, opcode.lanes) for source in sources), strict=True):
            inputs = [flushed(bits, format) if "ftz" in opcode else bits for bits in lane]
            result = compute(opcode, format, *inputs)
            results.append(clamped(opcode, flushed(result, format) if "ftz" in opcode else result, format))
        return join(results)

    return packed


def clamped(opcode: Opcode, bits: Value, format: Format) -> Value:
    if "sat" in opcode:  # As unsigned integers, negative numbers and NaNs all lie above infinity.
        return bits.test("ugt", format.infinity).select(0, bits.intrinsic("umin", format.one))
    if "relu" in opcode:
        return bits.intrinsic("smax", 0)
    return bits


@rule("add sub mul div rcp sqrt fma mad", "float", "rn rz rm rp ftz sat relu approx full")
@lanewise
def _arithmetic(opcode: Opcode, format: Format, *sources: Value) -> Value:
    mode = opcode.choice(*MODES) or "rn"
    operation = _OPERATIONS[opcode.base]
    values = [number(bits, format) for bits in sources]
    if format is DOUBLE:
        if "approx" in opcode:
            return _on_upper_word(operation, sources[0])
        return in_mode(mode, operation, *values).as_bits()
    if mode != "rn":
        return rounded(_roundable(opcode.base, mode, *values), format, mode)
    if opcode.base == "div" and "approx" in opcode:  # It multiplies by a reciprocal, which may vanish.
        a, b = values
        vanishes = b.intrinsic("fabs").test("ogt", 2.0**126)
        return rounded(vanishes.select(a * b.like(0.0).intrinsic("copysign", b), a / b), format)
    if len(values) == 3 and format is not FLOAT:
        return _narrow_fma(format, *values)
    # A float has over twice the digits of either 16-bit format, so rounding one operation twice is safe.
    return rounded(operation(*values), format)


def _roundable(base: str, mode: str, *floats: Value) -> Value:
    """A double that rounds to a float, or anything narrower, just as the exact result would."""
    values = [double(value) for value in floats]
    match base, values:
        case "add", [a, b]:
            return odd_sum(a, b, mode)
        case "sub", [a, b]:
            return odd_sum(a, -b, mode)
        case "fma" | "mad", [a, b, c]:
            return odd_sum(a * b, c, mode)
    # A product is exact. An inexact quotient or root never comes within a double's ulp of a float.
    return _OPERATIONS[base](*values)


def _narrow_fma(format: Format, a: Value, b: Value, c: Value) -> Value:
    """Rounds through float, and looks again only if that may have landed on a tie. NaNs look like one."""
    code = a.code
    result = a.intrinsic("fma", b, c)
    bits = code.cell(nearest(result, format))
    below_tie = (1 << (FLOAT.fraction_bits - format.fraction_bits - 1)) - 1
    with code.when((result.as_bits() & below_tie).test("eq", 0), rare=True):
        bits.set(rounded(_roundable("fma", "rn", a, b, c), format))
    return bits.get()


@rule("ex2 lg2 sin cos tanh rsqrt", "float", "approx ftz")
@lanewise
def _approximation(opcode: Opcode, format: Format, bits: Value) -> Value:
    """Computed in double and rounded, which is within the error that PTX allows a GPU."""

    def function(value: Value) -> Value:
        if opcode.base == "rsqrt":
            return value.like(1.0) / value.intrinsic("sqrt")
        return value.code.external(_C_FUNCTIONS[opcode.base], "double", value, attributes="nobuiltin")

    if format is DOUBLE and "ftz" in opcode:
        return _on_upper_word(function, bits)
    return rounded(function(double(number(bits, format))), format)


def _on_upper_word(function: Callable[[Value], Value], bits: Value) -> Value:
    """The coarse forms of rcp and rsqrt neither read nor write a double's lower 32 bits."""
    upper = -1 << 32
    result = function(number(bits & upper, DOUBLE)).as_bits()
    return (is_nan(bits, DOUBLE) | is_nan(result, DOUBLE)).select(DOUBLE.nan, result) & upper


@rule("abs neg", "float", "ftz")
@lanewise
def _sign(opcode: Opcode, format: Format, bits: Value) -> Value:
    return bits & format.nan if opcode.base == "abs" else bits ^ format.sign


@rule("copysign", "float")
@lanewise
def _copy_sign(opcode: Opcode, format: Format, sign: Value, magnitude: Value) -> Value:
    return (sign & format.sign) | (magnitude & format.nan)


@rule("min max", "float", "ftz NaN xorsign abs")
@lanewise
def _extreme(opcode: Opcode, format: Format, *sources: Value) -> Value:
    def rank(bits: Value) -> Value:  # Orders as the numbers do, with -0 below +0.
        return bits.test("slt", 0).select(bits ^ format.nan, bits)

    def better(a: Value, b: Value) -> Value:
        a_is_nan, b_is_nan = is_nan(a, format), is_nan(b, format)
        a_wins = rank(a).test("slt" if opcode.base == "min" else "sgt", rank(b))
        chosen = ((a_wins & ~a_is_nan) | b_is_nan).select(a, b)
        return (a_is_nan | b_is_nan if "NaN" in opcode else a_is_nan & b_is_nan).select(format.nan, chosen)

    result = functools.reduce(better, [bits & format.nan if "abs" in opcode else bits for bits in sources])
    if "xorsign" in opcode:
        return is_nan(result, format).select(result, result | ((sources[0] ^ sources[1]) & format.sign))
    return result


@rule("testp", "float", "finite infinite number notanumber normal subnormal")
def _classify(opcode: Opcode, bits: Value) -> Value:
    format = format_of(opcode.type)
    magnitude = bits & format.nan
    finite = magnitude.test("ult", format.infinity)
    subnormal = (magnitude - 1).test("ult", (1 << format.fraction_bits) - 1)
    classes = {
        "finite": finite,
        "infinite": magnitude.test("eq", format.infinity),
        "number": ~is_nan(bits, format),
        "notanumber": is_nan(bits, format),
        "normal": finite & ~subnormal,  # PTX counts zero as normal.
        "subnormal": subnormal,
    }
    return classes[opcode.required(*classes)]
