"""Constants that half cannot hold, and comparisons of two lanes that decide one branch."""

import math
import re
from collections.abc import Iterator

import numpy as np

from halfconv.diagnostics import Diagnostic
from halfconv.frontend.clang import Cursor
from halfconv.frontend.values import stripped
from halfconv.ir.nodes import COMPARISONS
from halfconv.ir.types import BOOL, Scalar, is_narrow
from halfconv.lint.functions import (
    CASTS,
    Function,
    callee_of,
    format_of,
    is_pair,
    operation,
    results_of,
    variable,
)
from halfconv.lint.rules import finding

_TO_HALF = re.compile(r"__(floats?2?|double|u?int|u?ll|u?short)2half2?(_r[nzud])?|convert_half\d*(_rt.)?")
_STORES_HALF = re.compile(r"vstorea?_half(_rt.)?")
_BOTH_LANES = re.compile(r"__hb(ne|lt|le|gt|ge)u?2|__h(lt|le|gt|ge)u?2_mask")
_MOST_ERROR = 0.01  # Of a constant among the subnormal numbers.


def constants_out_of_range(function: Function) -> Iterator[Diagnostic]:
    for node in function.nodes:
        for operand in _rounded_by(node):
            for value in _choices(operand):
                if (number := _number(value, function)) and (fate := _fate(number)):
                    advice = "keep it and what uses it in float, or scale the data"
                    yield finding("constant-out-of-range", value.span, f"{number:g} {fate}; {advice}")


def _number(value: Cursor, function: Function) -> float | None:
    if value.kind == "FLOATING_LITERAL" and is_narrow(value.type):  # Clang has rounded it already.
        written = re.fullmatch(r"([\d.]+(e[-+]?\d+)?)h", function.text(value), re.IGNORECASE)
        return float(written[1]) if written else None
    source = function.value_of(value)
    return source.constant if isinstance(source.type, Scalar) else None


def _rounded_by(node: Cursor) -> list[Cursor]:
    """The operands that it converts to half."""
    name, operands = operation(node)
    if _STORES_HALF.fullmatch(name):
        return operands[:1]
    if not node.is_expression or format_of(node.type) != "half":
        return []
    if node.kind == "FLOATING_LITERAL":
        return [node]
    if node.is_in_opencl and node.kind in ("UNEXPOSED_EXPR", *CASTS):
        operands = node.expressions
    elif name == "=" and node.kind == "CALL_EXPR":
        operands = operands[1:]
    elif name != "__half" and not _TO_HALF.fullmatch(name):
        return []
    return [one for one in operands if not is_narrow(one.type)]


def _choices(value: Cursor) -> Iterator[Cursor]:
    inner = stripped(value)
    if inner.kind == "CONDITIONAL_OPERATOR":
        yield from (one for side in inner.expressions[1:] for one in _choices(side))
    else:
        yield inner


def _fate(number: float) -> str | None:
    with np.errstate(all="ignore"):
        held = float(np.float16(number))
    if not math.isfinite(number) or abs(held - number) <= _MOST_ERROR * abs(number):
        return None
    if math.isinf(held):
        return "is beyond half, which ends at 65504"
    return f"is {held:.3g} in half, which loses digits below 6.1e-05"


def half2_branches(function: Function) -> Iterator[Diagnostic]:
    for node in function.nodes:
        for test in (one for one in _tests_of(node) if isinstance(one.type, Scalar)):  # OpenCL's is by lane.
            for comparison in _deciding(test, function, set()):
                message = (
                    "this comparison gives one answer for both lanes, so one lane may take the other's "
                    "branch; select with a mask such as __hgt2, or test each lane"
                )
                yield finding("half2-branch", comparison.span, message)


def _tests_of(node: Cursor) -> list[Cursor]:
    if node.kind in ("IF_STMT", "WHILE_STMT", "CONDITIONAL_OPERATOR"):
        return node.expressions[:1]
    if node.kind == "FOR_STMT":
        return [one for one in node.children[:-1] if one.is_expression and one.type == BOOL]
    return node.expressions[-1:] if node.kind == "DO_STMT" else []


def _deciding(test: Cursor, function: Function, seen: set[Cursor]) -> Iterator[Cursor]:
    """The comparisons of pairs from which its truth comes. Equality is asked of a pair as a whole."""
    test = stripped(test)
    name, operands = operation(test)
    is_comparison = (name in COMPARISONS and name != "==") or _BOTH_LANES.fullmatch(name)
    is_logic = name in ("!", "&&", "||", "__builtin_expect") or test.kind in CASTS
    if is_comparison and any(is_pair(one.type) for one in operands):
        yield test
    elif is_logic or (name in ("&", "|", "==", "!=") and stripped(operands[0]).type == BOOL):
        yield from (one for part in operands or test.expressions for one in _deciding(part, function, seen))
    elif (callee := callee_of(test)) and callee not in seen and test.type == BOOL:
        inner = Function(callee, function.program)
        yield from (one for part in results_of(callee) for one in _deciding(part, inner, seen | {callee}))
    elif (named := variable(test)) and named.kind == "VAR_DECL" and named not in seen:
        values = [named.initialiser, *(operation(one)[1][-1] for one in function.updates.get(named, ()))]
        yield from (one for value in values if value for one in _deciding(value, function, seen | {named}))
