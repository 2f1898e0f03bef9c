"""Guesses at the sizes of launches and the lengths of host loops. Only estimates rest on them."""

import math
import operator
from collections.abc import Callable

from halfconv.analysis.relations import Dim3
from halfconv.frontend.clang import Cursor
from halfconv.host.expressions import CASTS, bare
from halfconv.host.facts import Instance, Launch, Site
from halfconv.host.integers import Integers
from halfconv.host.syntax import configuration_of
from halfconv.ir.types import is_integer

UNKNOWN_TRIPS = 100
_MOST_STEPS = 24  # From an expression to the constants behind it.
_OPERATORS: dict[str, Callable[[float, float], float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": operator.mod,
    "<<": lambda value, places: value * 2 ** min(places, 64),
    "min": min,
    "max": max,
}


class Likely:
    def __init__(self, integers: Integers) -> None:
        self._outline = integers.outline
        self._values: dict[tuple[Cursor, Instance | None], float | None] = {}

    def times(self, site: Site, passed: tuple[Site, ...] = ()) -> float:
        """How often it runs in one run of the program."""
        instance = site.instance
        if instance is None or site in passed:
            return 1.0
        outline = self._outline(instance)
        position = outline.position(site.cursor)
        loops = outline.loops_around(position) if position is not None else []
        calls = sum(self.times(call, (*passed, site)) for call in instance.callers) + instance.is_entry
        return calls * math.prod(self._trips(loop, instance) for loop in loops)

    def _trips(self, loop: Cursor, instance: Instance) -> float:
        if loop.kind != "FOR_STMT" or len(loop.children) != 4:
            return UNKNOWN_TRIPS
        start, test, step, _ = loop.children
        first = start.children[0].initialiser if start.kind == "DECL_STMT" else None
        first = start.expressions[-1] if start.name == "=" else first
        test = next((bare(part) for part in test.expressions[:1] if test.name == "&&"), test)
        if first is None or test.name not in ("<", "<=", ">", ">=", "!=") or len(test.expressions) != 2:
            return UNKNOWN_TRIPS
        size = self.value(step.expressions[-1], instance) if step.name in ("+=", "-=") else None
        size = 1 if step.kind == "UNARY_OPERATOR" else size
        begin, end = self.value(first, instance), self.value(test.expressions[1], instance)
        if begin is None or end is None or not size:
            return UNKNOWN_TRIPS
        return max(math.ceil((abs(end - begin) + (test.name in ("<=", ">="))) / abs(size)), 1)

    def value(self, expr: Cursor, instance: Instance | None, steps: int = _MOST_STEPS) -> float | None:
        """A variable is taken to keep its first value, unless that is zero."""
        if (expr, instance) not in self._values:
            found = expr.constant
            found = self._worked_out(expr, instance, steps - 1) if found is None and steps else found
            is_usable = found is not None and abs(found) < 1 << 62
            self._values[expr, instance] = (
                (int(found) if is_integer(expr.type) else found) if is_usable and found is not None else None
            )
        return self._values[expr, instance]

    def _worked_out(self, expr: Cursor, instance: Instance | None, steps: int) -> float | None:
        if source := _source(expr, instance):
            return self.value(*source, steps) or None
        parts = expr.arguments if expr.kind == "CALL_EXPR" else expr.expressions
        if expr.kind == "CONDITIONAL_OPERATOR":
            return next(filter(None, (self.value(side, instance, steps) for side in parts[1:])), None)
        if expr.kind == "MEMBER_REF_EXPR" and expr.name in ("x", "y", "z") and parts:
            extents = self._extents(parts[0], instance, steps)
            return extents and extents["xyz".index(expr.name)]
        values = [one for part in parts[:2] if (one := self.value(part, instance, steps)) is not None]
        if expr.name in ("ceil", "ceilf") and values:
            return math.ceil(values[0])
        is_known = expr.name in _OPERATORS and len(values) == len(parts) == 2
        return _OPERATORS[expr.name](*values) if is_known and (values[1] or expr.name not in "/%") else None

    def _extents(self, expr: Cursor, instance: Instance | None, steps: int) -> Dim3 | None:
        if expr.kind == "CALL_EXPR" and expr.name == "dim3" and len(expr.arguments) == 3:
            x, y, z = (int(self.value(argument, instance, steps) or 0) for argument in expr.arguments)
            return (x, y, z) if min(x, y, z) > 0 else None
        source = _source(expr, instance)
        return self._extents(*source, steps - 1) if source and steps else None

    def geometry(self, launch: Launch) -> tuple[Dim3 | None, Dim3 | None]:
        """Its grid and its block."""
        arguments = configuration_of(launch.cursor).arguments
        grid, block = (self._extents(one, launch.instance, _MOST_STEPS) for one in arguments[:2])
        return grid, block if block and 1 < math.prod(block) <= 1024 else None


def _source(expr: Cursor, instance: Instance | None) -> tuple[Cursor, Instance | None] | None:
    """The expression that this one takes its value from."""
    variable = expr.referenced if expr.kind == "DECL_REF_EXPR" else None
    if variable and variable.kind == "VAR_DECL" and variable.initialiser:
        return variable.initialiser, instance
    if variable and instance and instance.callers and variable in instance.routine.definition.arguments:
        call, index = instance.callers[0], instance.routine.definition.arguments.index(variable)
        return next(((one, call.instance) for one in call.cursor.arguments[index : index + 1]), None)
    is_copy = expr.kind == "CALL_EXPR" and expr.name == "dim3" and len(expr.arguments) == 1
    is_wrapper = expr.kind in ("UNEXPOSED_EXPR", "PAREN_EXPR", *CASTS) or is_copy
    return (expr.expressions[-1], instance) if is_wrapper and expr.expressions else None
