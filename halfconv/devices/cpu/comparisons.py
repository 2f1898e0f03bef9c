"""Rules for comparing and selecting."""

from halfconv.devices.cpu.builder import Value, join, split
from halfconv.devices.cpu.opcodes import Opcode, is_float, rule
from halfconv.devices.cpu.rounding import flushed, format_of, number
from halfconv.devices.ptx_syntax import TYPE_BITS

_ORDERS = ("lt", "le", "gt", "ge")
_SIGNED = {"eq": "eq", "ne": "ne", **{order: f"s{order}" for order in _ORDERS}}
_UNSIGNED = {
    **{"eq": "eq", "ne": "ne", "lo": "ult", "ls": "ule", "hi": "ugt", "hs": "uge"},
    **{order: f"u{order}" for order in _ORDERS},
}
_FLOAT = {
    **{"num": "ord", "nan": "uno"},
    **{relation: f"o{relation}" for relation in _SIGNED},
    **{f"{relation}u": f"u{relation}" for relation in _SIGNED},
}
_MODIFIERS = " ".join([*_UNSIGNED, *_FLOAT, "and or xor ftz"])


def _compare(opcode: Opcode, a: Value, b: Value) -> list[Value]:
    """The outcome in each lane."""
    if not is_float(opcode.type):
        predicates = _SIGNED if opcode.signed else _UNSIGNED
        return [a.test(predicates[opcode.required(*predicates)], b)]
    predicate = _FLOAT[opcode.required(*_FLOAT)]
    lanes = zip(split(a, opcode.lanes), split(b, opcode.lanes), strict=True)
    return [_number(opcode, left).test(predicate, _number(opcode, right)) for left, right in lanes]


def _number(opcode: Opcode, bits: Value) -> Value:
    format = format_of(opcode.type)
    return number(flushed(bits, format) if "ftz" in opcode else bits, format)


def _combined(opcode: Opcode, outcome: Value, other: Value | None) -> Value:
    return outcome if other is None else outcome.apply(opcode.required("and", "or", "xor"), other)


@rule("setp", "integer float", _MODIFIERS, sources="_ _ pred")
def _set_predicate(opcode: Opcode, a: Value, b: Value, other: Value | None = None) -> tuple[Value, ...]:
    outcomes = _compare(opcode, a, b)
    if len(outcomes) == 1:
        outcomes.append(~outcomes[0])
    return tuple(_combined(opcode, outcome, other) for outcome in outcomes)


@rule("set", "integer float", _MODIFIERS, sources="_ _ pred")
def _set(opcode: Opcode, a: Value, b: Value, other: Value | None = None) -> Value:
    result = opcode.types[0]
    lane_type = f"i{TYPE_BITS[result] // opcode.lanes}"
    true = a.code.constant(lane_type, format_of(result).one if is_float(result) else -1)
    return join([_combined(opcode, outcome, other).select(true, 0) for outcome in _compare(opcode, a, b)])


@rule("selp", "integer float", sources="_ _ pred")
def _select(opcode: Opcode, a: Value, b: Value, condition: Value) -> Value:
    return condition.select(a, b)


@rule("slct", "integer float", "ftz", sources="result result _")
def _select_by_sign(opcode: Opcode, a: Value, b: Value, c: Value) -> Value:
    return (_number(opcode, c).test("oge", 0.0) if is_float(opcode.type) else c.test("sge", 0)).select(a, b)
