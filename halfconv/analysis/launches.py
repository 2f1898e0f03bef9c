"""The constants in a file's own launches of a kernel. They are guesses: a variable may change before then."""

import math
import re
from dataclasses import dataclass, replace

from halfconv.analysis.relations import Dim3
from halfconv.frontend.clang import Cursor
from halfconv.frontend.program import Kernel, Program

_CONFIGURATION = "__cudaPushCallConfiguration"
_MOST_STEPS = 12  # From an argument to the constant behind it.
_MOST_IN_BLOCK = 1024


@dataclass(frozen=True)
class Launched:
    blocks: tuple[Dim3, ...] = ()
    values: tuple[tuple[str, int], ...] = ()
    unsure: frozenset[str] = frozenset()  # Those of `values` that some launch may pass otherwise.
    bound: int = 0  # The threads in its `__launch_bounds__`, if it has any.


def launches_of(program: Program, kernel: Kernel) -> Launched:
    written = re.compile(rf"\b{re.escape(kernel.cursor.name)}\s*(<[^;()]*>\s*)?<<".encode())
    blocks, values, unsure = list[Dim3](), dict[str, int](), set[str]()
    for function in program.declarations:
        at = function.place
        if not at.file or not written.search(program.text_of(at.file).code, at.start, at.end):
            continue
        for call in function.walk():
            if call.kind != "CALL_EXPR" or call.name != kernel.cursor.name:
                continue
            configurations = (one.arguments for one in call.children if one.name == _CONFIGURATION)
            blocks += filter(None, (_block(arguments[1]) for arguments in configurations if arguments))
            for parameter, argument in zip(kernel.parameters, call.arguments, strict=False):
                if (value := _integer(argument)) is not None:
                    values.setdefault(parameter.name, value)
                if argument.constant != values.get(parameter.name, 0):
                    unsure.add(parameter.name)
    return Launched(
        tuple(dict.fromkeys(blocks)), tuple(values.items()), frozenset(unsure), _bound(program, kernel)
    )


def _bound(program: Program, kernel: Kernel) -> int:
    """The greatest, unless it is a number or a macro for one."""
    code = program.active_code(replace(kernel.place, end=kernel.cursor.children[-1].place.start))
    macros = {one.name: one.body for one in program.macros.used_by(code)}
    found = re.search(r"__launch_bounds__\s*\(([^,)]*)", " ".join([code, *macros.values()]))
    text = macros.get(found[1].strip(), found[1]).strip("() ") if found else "0"
    return int(text) if text.isdecimal() else _MOST_IN_BLOCK


def _source(expression: Cursor) -> Cursor | None:
    """The expression that this one takes its value from."""
    if expression.kind == "DECL_REF_EXPR":
        variable = expression.referenced
        return variable.initialiser if variable and variable.kind == "VAR_DECL" else None
    is_wrapper = expression.kind in ("UNEXPOSED_EXPR", "PAREN_EXPR", "CXX_FUNCTIONAL_CAST_EXPR")
    is_copy = expression.kind == "CALL_EXPR" and expression.name == "dim3"
    return expression.expressions[0] if (is_wrapper or is_copy) and expression.expressions else None


def _integer(expression: Cursor, steps: int = _MOST_STEPS) -> int | None:
    if isinstance(value := expression.constant, int):
        return value
    source = _source(expression)
    return _integer(source, steps - 1) if source and steps else None


def _block(expression: Cursor, steps: int = _MOST_STEPS) -> Dim3 | None:
    if expression.kind == "CALL_EXPR" and expression.name == "dim3" and len(expression.arguments) == 3:
        x, y, z = (_integer(argument) or 0 for argument in expression.arguments)
        return (x, y, z) if min(x, y, z) > 0 and 1 < math.prod((x, y, z)) <= _MOST_IN_BLOCK else None
    source = _source(expression)
    return _block(source, steps - 1) if source and steps else None
