"""Rules for integer arithmetic and for bits. None may reach a case that LLVM leaves undefined."""

import functools
import operator

from halfconv.devices.cpu.builder import Value, join, split
from halfconv.devices.cpu.opcodes import Opcode, rule


def _sum(opcode: Opcode, a: Value, b: Value, carry: Value | None) -> tuple[Value, Value]:
    """The result and the carry.

    A subtraction adds the complement, so its flag means "no borrow". PTX's manual says the opposite,
    but NVIDIA's 128-bit division reads that flag with addc and needs it this way round.
    """
    subtracts = opcode.base.startswith("sub")
    if "sat" in opcode:
        return a.intrinsic("ssub.sat" if subtracts else "sadd.sat", b), a.code.constant("i1", 0)
    if carry is None and "cc" not in opcode:
        return a - b if subtracts else a + b, a.code.constant("i1", 0)
    partial = a + (~b if subtracts else b)
    total = partial + (int(subtracts) if carry is None else carry.resize(a.bits))
    return total, partial.test("ult", a) | total.test("ult", partial)


@rule("add sub addc subc", "integer", "cc sat")
def _add(opcode: Opcode, a: Value, b: Value, carry: Value | None = None) -> Value | tuple[Value, Value]:
    if opcode.lanes == 2:
        return join([_sum(opcode, *lane, None)[0] for lane in zip(split(a, 2), split(b, 2), strict=True)])
    return _sum(opcode, a, b, carry)


@rule("mul mul24", "integer", "lo hi wide")
def _multiply(opcode: Opcode, a: Value, b: Value) -> Value:
    part = opcode.required("lo", "hi", "wide")
    if opcode.base.endswith("24"):
        product = a.resize(24).resize(64, opcode.signed) * b.resize(24).resize(64, opcode.signed)
        return (product >> 16 if part == "hi" else product).resize(32)
    if part == "lo":
        return a * b
    product = a.resize(2 * a.bits, opcode.signed) * b.resize(2 * a.bits, opcode.signed)
    return product if part == "wide" else (product >> a.bits).resize(a.bits)


@rule("mad madc mad24", "integer", "lo hi wide cc sat", sources="_ _ result")
def _multiply_add(
    opcode: Opcode, a: Value, b: Value, c: Value, carry: Value | None = None
) -> tuple[Value, Value]:
    return _sum(opcode, _multiply(opcode, a, b), c, carry)


@rule("div rem", "integer")
def _divide(opcode: Opcode, a: Value, b: Value) -> Value:
    """PTX leaves division by zero unspecified; here the quotient is all ones and the remainder `a`."""
    by_zero = b.test("eq", 0)
    traps = by_zero
    if opcode.signed:
        traps |= a.test("eq", 1 << (a.bits - 1)) & b.test("eq", -1)
    result = a.apply(("s" if opcode.signed else "u") + opcode.base, traps.select(1, b))
    return by_zero.select(-1 if opcode.base == "div" else a, result)


@rule("min max", "integer", "relu")
def _extreme(opcode: Opcode, a: Value, b: Value) -> Value:
    name = ("s" if opcode.signed else "u") + opcode.base
    pairs = zip(split(a, opcode.lanes), split(b, opcode.lanes), strict=True)
    lanes = [left.intrinsic(name, right) for left, right in pairs]
    return join([lane.intrinsic("smax", 0) if "relu" in opcode else lane for lane in lanes])


@rule("sad", "integer")
def _add_distance(opcode: Opcode, a: Value, b: Value, c: Value) -> Value:
    return c + a.test("slt" if opcode.signed else "ult", b).select(b - a, a - b)


@rule("dp4a dp2a", "integer", "lo hi")
def _dot_product(opcode: Opcode, a: Value, b: Value, total: Value) -> Value:
    count = 4 if opcode.base == "dp4a" else 2
    right = split(b, 4)[2:] if "hi" in opcode else split(b, 4)[:count]
    for x, y in zip(split(a, count), right, strict=True):
        total += x.resize(32, opcode.types[0] == "s32") * y.resize(32, opcode.signed)
    return total


@rule("abs neg not cnot brev popc clz", "integer")
def _unary(opcode: Opcode, a: Value) -> Value:
    match opcode.base:
        case "abs":
            return a.test("slt", 0).select(-a, a)
        case "neg":
            return -a
        case "not":
            return ~a
        case "cnot":
            return a.test("eq", 0).resize(a.bits)
        case "brev":
            return a.intrinsic("bitreverse")
        case "popc":
            return a.intrinsic("ctpop").resize(32)
    return _leading_zeros(a)


def _leading_zeros(a: Value) -> Value:
    return a.intrinsic("ctlz", a.code.constant("i1", 0)).resize(32)


@rule("and or xor", "integer")
def _logic(opcode: Opcode, a: Value, b: Value) -> Value:
    return a.apply(opcode.base, b)


@rule("lop3", "integer")
def _truth_table(opcode: Opcode, a: Value, b: Value, c: Value, table: Value) -> Value:
    rows = [
        -((table >> row) & 1) & (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        for row in range(8)
    ]
    return functools.reduce(operator.or_, rows)


def _shifted(operation: str, a: Value, distance: Value) -> Value:
    """A shift by any distance."""
    result = a.apply(operation, distance.intrinsic("umin", a.bits - 1).resize(a.bits))
    return result if operation == "ashr" else distance.test("ult", a.bits).select(result, 0)


def _low_mask(model: Value, length: Value) -> Value:
    return ~_shifted("shl", model.like(-1), length)


@rule("shl shr", "integer", sources="_ u32")
def _shift(opcode: Opcode, a: Value, distance: Value) -> Value:
    return _shifted("shl" if opcode.base == "shl" else "ashr" if opcode.signed else "lshr", a, distance)


def _limited(opcode: Opcode, distance: Value) -> Value:
    return distance.intrinsic("umin", 32) if opcode.required("clamp", "wrap") == "clamp" else distance & 31


@rule("shf", "integer", "l r clamp wrap")
def _funnel_shift(opcode: Opcode, low: Value, high: Value, distance: Value) -> Value:
    both, count = join([low, high]), _limited(opcode, distance).resize(64)
    return ((both << count) >> 32 if "l" in opcode else both >> count).resize(32)


@rule("bmsk", "integer", "clamp wrap")
def _bit_mask(opcode: Opcode, position: Value, length: Value) -> Value:
    return _shifted("shl", _low_mask(length, _limited(opcode, length)), _limited(opcode, position))


@rule("szext", "integer", "clamp wrap")
def _extend(opcode: Opcode, a: Value, length: Value) -> Value:
    return _extract(opcode, a, a.like(0), _limited(opcode, length))


@rule("bfe", "integer", sources="_ u32 u32")
def _extract(opcode: Opcode, a: Value, position: Value, length: Value) -> Value:
    mask = _low_mask(a, length & 0xFF)
    field = _shifted("ashr" if opcode.signed else "lshr", a, position & 0xFF) & mask
    if not opcode.signed:
        return field
    return (field & ~(mask >> 1)).test("ne", 0).select(field | ~mask, field)


@rule("bfi", "integer", sources="_ _ u32 u32")
def _insert(opcode: Opcode, field: Value, into: Value, position: Value, length: Value) -> Value:
    mask = _shifted("shl", _low_mask(into, length & 0xFF), position & 0xFF)
    return (into & ~mask) | (_shifted("shl", field, position & 0xFF) & mask)


@rule("bfind", "integer", "shiftamt")
def _find_highest_bit(opcode: Opcode, a: Value) -> Value:
    if opcode.signed:
        a = a.test("slt", 0).select(~a, a)
    zeros = _leading_zeros(a)
    return a.test("eq", 0).select(-1, zeros if "shiftamt" in opcode else zeros.like(a.bits - 1) - zeros)


@rule("prmt", "integer")
def _permute(opcode: Opcode, a: Value, b: Value, selectors: Value) -> Value:
    both = join([a, b])
    chosen = []
    for index in range(4):
        selector = selectors >> (4 * index)
        byte = (both >> ((selector & 7) * 8).resize(64)).resize(8)
        chosen.append((selector & 8).test("ne", 0).select(byte.apply("ashr", 7), byte))
    return join(chosen)
