"""The rule for cvt."""

import operator

from halfconv.devices.cpu.builder import Value, join
from halfconv.devices.cpu.floats import clamped
from halfconv.devices.cpu.opcodes import Opcode, is_float, rule
from halfconv.devices.cpu.rounding import (
    DOUBLE,
    FLOAT,
    MODES,
    flushed,
    format_of,
    in_mode,
    is_nan,
    number,
    rounded,
)
from halfconv.devices.ptx_syntax import TYPE_BITS

_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


@rule("cvt", "integer float", "rn rz rm rp rna rni rzi rmi rpi ftz sat relu satfinite")
def _convert(opcode: Opcode, *sources: Value) -> Value:
    if len(opcode.types) != 2 or opcode.lanes != 1 or len(sources) != 1 + opcode.types[0].endswith("x2"):
        raise opcode.unsupported()
    target = opcode.types[0]
    if is_float(target):  # The first source goes in the upper half.
        return join([_to_float(opcode, source, target) for source in reversed(sources)])
    if is_float(opcode.type):
        return _float_to_integer(opcode, _float_source(opcode, sources[0]), target)
    return _integer_to_integer(opcode, sources[0], target)


def _float_source(opcode: Opcode, bits: Value) -> Value:
    format = format_of(opcode.type)
    value = number(flushed(bits, format) if "ftz" in opcode and format is FLOAT else bits, format)
    whole = opcode.choice(*_TO_WHOLE)
    return value.intrinsic(_TO_WHOLE[whole]) if whole else value


def _to_float(opcode: Opcode, source: Value, target: str) -> Value:
    format = format_of(target)
    mode = opcode.choice(*MODES) or "rn"
    if is_float(opcode.type):
        value = _float_source(opcode, source)
    else:
        value = _integer_source(source, opcode.signed, mode if format is DOUBLE else None)
    bits = rounded(value, format, mode)
    largest = format.infinity - 1
    if target == "tf32":
        bits = _tensor_float(opcode, bits)
        largest &= -1 << 13
    if "ftz" in opcode and format is FLOAT:
        bits = flushed(bits, format)
    if "satfinite" in opcode:
        bits = (bits & format.nan).test("eq", format.infinity).select((bits & format.sign) | largest, bits)
    return clamped(opcode, bits, format)


def _integer_source(integer: Value, signed: bool, mode: str | None) -> Value:
    """The integer as a double: rounded in `mode`, or to odd if that is None."""
    conversion = "sitofp" if signed else "uitofp"
    if integer.bits < 64:
        return integer.cast(conversion, "double")
    if mode is not None:
        upper = (integer >> 32).resize(32).cast(conversion, "double") * 2.0**32
        return in_mode(mode, operator.add, upper, integer.resize(32).cast("uitofp", "double"))
    exact = (integer + (1 << 53)).test("ult", 1 << 54) if signed else integer.test("ult", 1 << 53)
    odd = (integer | ((integer & 0x7FF) + 0x7FF)) & ~0x7FF
    return exact.select(integer, odd).cast(conversion, "double")


def _tensor_float(opcode: Opcode, bits: Value) -> Value:
    match opcode.required("rna", "rn", "rz"):
        case "rna":
            raised = bits + 0x1000
        case "rn":
            raised = bits + 0xFFF + ((bits >> 13) & 1)
        case _:
            raised = bits
    return is_nan(bits, FLOAT).select(bits, raised) & (-1 << 13)


def _float_to_integer(opcode: Opcode, value: Value, target: str) -> Value:
    bits = TYPE_BITS[target]
    conversion = "fptosi" if target.startswith("s") else "fptoui"
    result = value.code.external(f"llvm.{conversion}.sat.i{bits}.f{value.bits}", f"i{bits}", value)
    if 64 in (bits, opcode.bits):  # Here PTX turns a NaN into the top bit, not into zero.
        return value.test("uno", value).select(1 << (bits - 1), result)
    return result


def _integer_to_integer(opcode: Opcode, integer: Value, target: str) -> Value:
    bits = TYPE_BITS[target]
    if "sat" not in opcode:
        return integer.resize(bits, opcode.signed)
    lowest = -(1 << (bits - 1)) if target.startswith("s") else 0
    wide = integer.resize(128, opcode.signed)
    return wide.intrinsic("smax", lowest).intrinsic("smin", lowest + (1 << bits) - 1).resize(bits)
