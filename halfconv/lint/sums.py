"""Sums that are kept in 16 bits."""

import math
import re
from collections.abc import Iterator

from halfconv.diagnostics import Diagnostic
from halfconv.frontend.clang import Cursor
from halfconv.frontend.values import stripped
from halfconv.ir.types import Array
from halfconv.lint.functions import (
    CASTS,
    LOOPS,
    Function,
    callee_of,
    format_of,
    is_assignment,
    operation,
    pointee,
    results_of,
    variable,
    variables_in,
)
from halfconv.lint.rules import finding

_FEW = 16  # So many terms are a partial sum, and cost about two bits.
_ADDS = re.compile(r"\+|__hadd2?(_rn|_sat)?")
_SUBTRACTS = re.compile(r"-|__hsub2?(_rn|_sat)?")
_FUSED = re.compile(r"__h?fmaf?2?(_rn|_sat|_relu)?|fmaf?|mad")
_CONVERTS = re.compile(
    r"(make|convert)_\w+|float2|__(half|nv_bfloat16)2?|__(floats?|half|bfloat16|low|high)2+[a-z]\w+"
)
_FATES = {
    "half": "stalls at 2,048 times its terms and overflows at 65504",
    "bfloat16": "stalls at 256 times its terms",
}


def half_accumulators(function: Function) -> Iterator[Diagnostic]:
    for node in function.nodes:
        name, operands = operation(node)
        if re.fullmatch(r"(unsafeA|a)tomicAdd(_block|_system)?", name) and operands:
            element = pointee(operands[0].type)
            if format_ := element and format_of(element):
                message = (
                    f"this atomic adds up in {format_}, which {_FATES[format_]}; add into a float buffer"
                )
                yield finding("half-accumulator", node.span, message)
        for target in _added_to(node, function):
            if (format_ := format_of(target.type)) and _count(node, target, function) > _FEW:
                message = f"{function.text(target)} adds up in {format_}, which {_FATES[format_]}"
                yield finding(
                    "half-accumulator", node.span, f"{message}; keep the sum in float, and round once"
                )


def _added_to(node: Cursor, function: Function, follows_calls: bool = True) -> Iterator[Cursor]:
    name, operands = operation(node)
    if operands and is_assignment(name) and format_of(operands[0].type):
        target = stripped(operands[0])
        if name in ("+=", "-=", "x++", "++x") or (
            name == "=" and _is_term(_key(target), operands[1], function)
        ):
            yield target
    elif follows_calls and any(format_of(one.type) for one in operands) and (callee := callee_of(node)):
        inner = Function(callee, function.program)
        sums = {variable(target) for one in inner.nodes for target in _added_to(one, inner, False)}
        pairs = zip(callee.arguments, operands, strict=True)
        yield from (stripped(given) for one, given in pairs if one.is_reference and one in sums)


def _is_term(
    target: object, value: Cursor, function: Function, is_in_sum: bool = False, calls: int = 2
) -> bool:
    """Whether `value` is what has the key `target`, plus something."""
    if is_in_sum and target in (_key(value), _key(function.value_of(value))):
        return True
    value = function.value_of(value)
    name, operands = operation(value)
    if value.kind == "CONDITIONAL_OPERATOR":
        terms = value.expressions[1:]
    elif value.kind in (*CASTS, "MEMBER_REF_EXPR") or value.name.startswith("operator "):
        terms = value.expressions[-1:]
    elif _CONVERTS.fullmatch(name):
        terms = operands
    elif calls and (callee := callee_of(value)):
        inner, is_in_sum = Function(callee, function.program), True
        pairs = zip(callee.arguments, operands, strict=True)
        terms = [
            given
            for one, given in pairs
            if any(_is_term(one, result, inner, False, calls - 1) for result in results_of(callee))
        ]
    else:
        terms = operands if _ADDS.fullmatch(name) else operands[2:] if _FUSED.fullmatch(name) else []
        terms, is_in_sum = operands[:1] if _SUBTRACTS.fullmatch(name) and len(operands) == 2 else terms, True
    return any(_is_term(target, one, function, is_in_sum, calls) for one in terms)


def _key(cursor: Cursor) -> object:
    """Equal for two expressions that are written alike."""
    inner = stripped(cursor)
    if inner.kind == "INTEGER_LITERAL":
        return inner.constant
    return variable(inner) or (inner.kind, inner.name, *map(_key, inner.expressions))


def _count(update: Cursor, target: Cursor, function: Function) -> float:
    """How often it adds to one element."""
    count, named = 1.0, _sources(target, function)
    for loop in (one for one in function.around(update) if one.kind in LOOPS):
        inside = list(loop.walk())
        changing = {variable(operation(one)[1][0]) for one in inside if _is_update(one)}
        declared = {one for one in loop.children[-1].walk() if one.kind == "VAR_DECL"}
        declared |= {one for one in loop.children[:-1] if one.kind == "VAR_DECL"}  # That of a range `for`.
        root = _root(target)
        if root in declared and (pointee(root.type) is None or root.initialiser is None or _is_array(root)):
            break  # It starts anew in each iteration.
        if any(_resets(one, target, function) and _always_precedes(one, update, function) for one in inside):
            break
        loaded = {one for one in named & declared if _is_loaded(one)}
        if not (named - {variable(target)} - declared) & changing and not loaded:
            count *= _trips(loop)
    return count


def _is_update(node: Cursor) -> bool:
    name, operands = operation(node)
    return bool(operands) and is_assignment(name)


def _is_array(declaration: Cursor) -> bool:
    return declaration.layers.around.startswith("[")


def _is_loaded(declaration: Cursor) -> bool:
    """Whether its value may differ from one iteration to the next for a reason that is not in sight."""
    value = declaration.initialiser
    return value is None or any(one.kind == "CALL_EXPR" for one in value.walk())


def _root(target: Cursor) -> Cursor | None:
    while not variable(target) and target.expressions:
        target = target.expressions[0]
    return variable(target)


def _sources(target: Cursor, function: Function) -> set[Cursor]:
    """The variables that choose its element, at any depth."""
    found = variables_in(target)
    pending = [one for one in found if not format_of(one.type)]
    while pending:
        named = pending.pop()
        values = [*function.updates.get(named, ()), named.initialiser if named.kind == "VAR_DECL" else None]
        more = {one for value in values if value for one in variables_in(value)} - found
        pending += (one for one in more if not format_of(one.type))
        found |= more
    return found


def _resets(node: Cursor, target: Cursor, function: Function) -> bool:
    """A constant stored to any element of a local array is taken to start that array again."""
    name, operands = operation(node)
    if name != "=" or len(operands) != 2 or not format_of(operands[0].type):
        return False
    root = _root(target)
    is_same = _key(operands[0]) == _key(target) or (root and _is_array(root) and _root(operands[0]) == root)
    return bool(is_same) and root not in _sources(operands[1], function) | variables_in(
        function.value_of(operands[1])
    )


def _always_precedes(reset: Cursor, update: Cursor, function: Function) -> bool:
    branches = {id(one) for one in function.around(reset) if one.kind == "IF_STMT"}
    return branches <= set(map(id, function.around(update)))


def _trips(loop: Cursor) -> float:
    """Of `for (int i = a; i < b; i += c)`, with constants."""
    if loop.kind == "DO_STMT" and loop.children[-1].constant == 0:
        return 1
    if loop.kind == "CXX_FOR_RANGE_STMT":
        ranges = (stripped(one).type for one in loop.children[:-1] if one.is_expression)
        return next((one.length for one in ranges if isinstance(one, Array) and one.length > 0), math.inf)
    if loop.kind != "FOR_STMT" or len(loop.children) != 4:
        return math.inf
    start, test, step, _ = loop.children
    declared = [one.initialiser for one in start.children if one.kind == "VAR_DECL"]
    first = next((one.constant for one in (*declared, *operation(start)[1][1:]) if one), None)
    while operation(test := stripped(test))[0] == "&&":
        test = min(
            test.expressions, key=lambda one: all(side.constant is None for side in stripped(one).expressions)
        )
    (compare, sides), (change, amounts) = operation(test), operation(stripped(step))
    last = sides[1].constant if len(sides) == 2 and compare in ("<", "<=", ">", ">=", "!=") else None
    stride = 1 if "x" in change else amounts[1].constant if change in ("+=", "-=") else None
    if first is None or last is None or not stride:
        return math.inf
    return math.ceil((abs(last - first) + (compare in ("<=", ">="))) / abs(stride))
