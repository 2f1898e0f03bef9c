"""Pointers to half that are read as pointers to half2.

That faults at an odd element, and loses or overruns the last element of an odd length.
"""

import re
from collections.abc import Iterator, Sequence

from halfconv.diagnostics import Diagnostic
from halfconv.frontend.clang import Cursor
from halfconv.frontend.values import stripped
from halfconv.ir.nodes import COMPARISONS
from halfconv.ir.types import Array, is_integer, is_narrow
from halfconv.lint.functions import (
    CASTS,
    Function,
    Functions,
    callee_of,
    is_pair,
    operation,
    pointee,
    variable,
    variables_in,
)
from halfconv.lint.rules import finding

_DEEPEST = 12
_TESTS = ("IF_STMT", "CONDITIONAL_OPERATOR", "STATIC_ASSERT")


def unguarded_casts(function: Function, functions: Functions) -> Iterator[Diagnostic]:
    for node in function.nodes:
        if node.kind not in CASTS or not node.expressions:
            continue
        wide, source = pointee(node.type), _uncast(node.expressions[-1])
        narrow = pointee(source.type)
        if node.kind == "CXX_REINTERPRET_CAST_EXPR" and source.kind == "ARRAY_SUBSCRIPT_EXPR" and not wide:
            wide, narrow = node.type, source.type  # To a reference.
        if not (wide and is_pair(wide) and narrow and is_narrow(narrow)):
            continue
        callers = functions.callers(function.cursor)
        near = [
            function,
            *callers,
            *(one for each in (function, *callers) for one in functions.callees(each)),
        ]
        if any(map(_tests_alignment, (one for one in near if one is function or not one.cursor.is_kernel))):
            continue
        if message := _hazard(source, function, callers):
            yield finding("unguarded-half2-cast", node.span, message)


def _hazard(source: Cursor, function: Function, callers: Sequence[Function]) -> str | None:
    base, offsets = _taken_apart(source, function)
    odd = [one for one in offsets if not _is_even(one, function, _DEEPEST)]
    passed = (one for each in (function, *callers) for one in each.nodes if callee_of(one))
    given = {named for call in passed for named in variables_in(call)}
    is_tested_outside = any(_tested_for_parity(one) & given for one in callers)
    tested = _tested_for_parity(function)
    if odd:
        named = {name for one in odd for name in variables_in(one) | variables_in(function.value_of(one))}
        if named & tested or (named and is_tested_outside):
            return None
        cause = f"{function.text(odd[0])} may be odd, and a half2 at an odd element faults"
        return f"{cause}; test the address, and keep a scalar path"
    is_own = isinstance(base.type, Array) or (
        (named_base := variable(base)) and "[" in named_base.layers.around
    )
    if is_own or tested or is_tested_outside or _has_tail(function, variable(base)):
        return None
    is_fixed = offsets and not any(is_integer(one.type) for one in function.cursor.arguments)
    if is_fixed or re.search(r"\bstatic_assert\s*\([^;]*(%|[^&]&[^&])", function.text(function.cursor)):
        return None  # Its lengths are constants.
    if not function.is_on_device and not any(map(_halves, function.nodes)):
        return None
    cause = f"nothing tests that {function.text(base)} is aligned, or that its length is even"
    return f"{cause}; assert both, or take an odd last element by itself"


def _uncast(pointer: Cursor) -> Cursor:
    """Under casts to `void *`, and those that add or drop `const`."""
    while (pointer := stripped(pointer)).kind in (*CASTS, "CXX_CONST_CAST_EXPR"):
        element = pointee(pointer.type)
        if element is None or is_narrow(element) or pointee(pointer.expressions[-1].type) is None:
            break
        pointer = pointer.expressions[-1]
    return pointer


def _taken_apart(pointer: Cursor, function: Function) -> tuple[Cursor, list[Cursor]]:
    """What it starts from, and each number of elements that is added."""
    pointer = function.value_of(pointer)
    name, operands = operation(pointer)
    element = stripped(operands[0]) if name == "&" and len(operands) == 1 else pointer
    if element.kind == "ARRAY_SUBSCRIPT_EXPR" and is_narrow(element.type):
        name, operands = "+", element.expressions
    if named := variable(pointer):
        changes = map(operation, function.updates.get(named, ()))
        return pointer, [sides[1] for op, sides in changes if op in ("+=", "-=")]
    if name not in ("+", "-") or len(operands) != 2:
        return pointer, []
    address, offset = sorted(operands, key=lambda one: is_integer(one.type))
    base, offsets = _taken_apart(address, function)
    return base, [*offsets, offset]


def _is_even(value: Cursor, function: Function, depth: int) -> bool:
    value = stripped(value)
    if isinstance(number := value.constant, int):
        return number % 2 == 0
    name, operands = operation(value)
    named = variable(value)
    if not depth:
        return False
    if named:
        changes = [operation(one) for one in function.updates.get(named, ())]
        values = [named.initialiser] if named.kind == "VAR_DECL" and named.initialiser else []
        if named.kind != "VAR_DECL" or any(op not in ("=", "+=", "-=") for op, _ in changes):
            return False
        operands, name = [*values, *(sides[1] for _, sides in changes)], "+"
    elif value.kind in (*CASTS, "CONDITIONAL_OPERATOR"):
        operands, name = value.expressions[-2 if value.kind == "CONDITIONAL_OPERATOR" else -1 :], "+"
    evens = (_is_even(one, function, depth - 1) for one in operands)
    if name in ("*", "&"):
        return any(evens)
    return (
        bool(operands[1].constant) if name == "<<" else name in ("+", "-", "%", "min", "max") and all(evens)
    )


def _remainders(function: Function) -> Iterator[Cursor]:
    """What it divides by an even number, or masks, to see the lowest bits."""
    for node in function.nodes:
        name, operands = operation(node)
        if name in ("%", "&") and len(operands) == 2 and is_integer(node.type):
            number = operands[1].constant
            if number is None or number % 2 == (name == "&") or number == -2:
                yield operands[0] if number is not None else node


def _tests_alignment(function: Function) -> bool:
    parts = (part for one in _remainders(function) for part in function.value_of(one).walk())
    parts = (inner for part in parts for inner in function.value_of(part).walk())
    return any(
        one.kind in CASTS and is_integer(one.type) and pointee(one.expressions[-1].type) for one in parts
    )


def _tested_for_parity(function: Function) -> set[Cursor]:
    """A thread's own coordinate says nothing of a length, and nor does a remainder by a variable."""
    values = (one for one in _remainders(function) if operation(one)[0] not in ("%", "&"))
    return {
        named
        for one in values
        if not _is_of_thread(one, function) or _is_compared(one, function)
        for named in variables_in(one)
        if named.is_users
    }


def _is_of_thread(value: Cursor, function: Function) -> bool:
    inner = (part for one in value.walk() for part in function.value_of(one).walk())
    return any(one.name in ("threadIdx", "blockIdx") or one.name.startswith("get_") for one in inner)


def _is_compared(value: Cursor, function: Function) -> bool:
    """Whether its last bit alone is asked for."""
    return operation(function.parents[id(value)])[1][1].constant in (1, 2) and any(
        one.kind in _TESTS for one in function.around(value)
    )


def _has_tail(function: Function, buffer: Cursor | None) -> bool:
    """Whether it tests for a pair's second element, or also takes that buffer one element at a time."""
    for node in function.nodes:
        name, operands = operation(node)
        for op, terms in (operation(stripped(one)) for one in operands if name in COMPARISONS):
            is_next = op in ("+", "-") and len(terms) == 2 and terms[1].constant in (1, 2)
            if is_next and not _halves(function.value_of(terms[0])):
                return True
        if node.kind == "ARRAY_SUBSCRIPT_EXPR" and is_narrow(node.type):
            user = next(one for one in function.around(node) if one.kind != "PAREN_EXPR")
            is_element = operation(user)[0] != "&" and user.kind != "CXX_REINTERPRET_CAST_EXPR"
            if is_element and variable(_taken_apart(node, function)[0]) == buffer:
                return True
    return False


def _halves(node: Cursor) -> bool:
    name, operands = operation(node)
    is_halving = len(operands) == 2 and (name, operands[1].constant) in (("/", 2), (">>", 1))
    return is_halving and node.constant is None
