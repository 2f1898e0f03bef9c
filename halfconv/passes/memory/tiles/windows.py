"""Loads that slide: `x[i + k]` is one element for all the threads and iterations with the same `i + k`.

A tile of them is a window, longer than the block by the iterations that it serves. Each element is copied
for the least thread that could load it: if that one does not pass the author's tests, no later one does.
"""

from dataclasses import dataclass, replace

from halfconv.analysis.buffers import is_address
from halfconv.analysis.polynomial import Polynomial, local_form, variable_atom
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol, converted
from halfconv.ir.traverse import find, operands, reads, walk
from halfconv.ir.types import INT, bits_of
from halfconv.passes.memory.tiles.counts import Count
from halfconv.passes.memory.tiles.forms import Path, is_wide, offset_form, plain_value, simplified
from halfconv.passes.memory.tiles.needs import Needs, is_unsigned


@dataclass(frozen=True)
class Window:
    at: Symbol
    now: Symbol
    sign: int  # It is `at + sign * now` that chooses the element.
    least: Expr | None = None  # An int. No thread before this position gets as far as the loop.

    def is_steady(self, expr: Expr) -> bool:
        """Whether `expr` is the same for all the pairs that have one sum."""
        if reads(expr).isdisjoint((self.at, self.now)):
            return True
        widened = (one.operand for one in find(expr, ir.Convert) if bits_of(one.type) > 32)
        may_wrap = any(is_unsigned(one) and not isinstance(one, ir.Read | ir.Literal) for one in widened)
        if isinstance(expr, ir.Load) and not may_wrap:
            # An unsigned offset may have wrapped before it is added to a pointer.
            is_flat = not any(
                is_unsigned(one) for part in walk(expr) if _offsets(part) for one in operands(part)
            )
            if is_flat and self._is_level(offset_form(expr)):
                return True
        if is_wide(expr) and not may_wrap and self._is_level(local_form(expr)):
            return True
        return not isinstance(expr, ir.Read) and all(map(self.is_steady, operands(expr)))

    def _is_level(self, form: Polynomial) -> bool:
        across, along = (form.slope(variable_atom(symbol)) for symbol in (self.at, self.now))
        if (
            across is None
            or along is None
            or {variable_atom(self.at), variable_atom(self.now)} & across.atoms
        ):
            return False
        return along == across * Polynomial.of(self.sign)

    def takes(self, path: Path, count: Count, needs: Needs) -> bool:
        """Whether its least thread stands for all that may pass `path`."""
        tests = [test for test in path if test not in count.tests and not self.is_steady(test)]
        if any(reads(test) & {self.now, *needs.ranges} != {self.at} for test in tests):
            return False
        starts = [
            _least_of(test, self.at, needs)
            for test in tests
            if needs.against(test, self.at) not in ("<", "<=")
        ]
        return set(starts) == ({self.least} if self.least else set())


def _offsets(node: ir.Node) -> bool:
    return isinstance(node, ir.Load | ir.Row) or (isinstance(node, ir.Binary) and is_address(node))


def window_of(element: ir.Load, path: Path, count: Count, needs: Needs) -> Window | None:
    if plain_value(count.stride) != 1 or not needs.is_uniform(count.test) or count.now.type != INT:
        return None
    for at in (at for at in needs.ranges if at in reads(element)):
        for window in (Window(at, count.now, sign) for sign in (1, -1)):
            if window.is_steady(element):
                starts = (_least_of(test, at, needs) for test in path if not window.is_steady(test))
                return replace(window, least=next(filter(None, starts), None))
    return None


def _least_of(test: Expr, at: Symbol, needs: Needs) -> Expr | None:
    """The `r` of `i >= r`."""
    if not isinstance(test, ir.Binary) or needs.against(test, at) not in (">", ">="):
        return None
    (point,) = needs.turning_points(test, at) or (None,)
    is_int = test.left.type == INT or all(map(needs.is_natural, (test.left, test.right)))
    return simplified(converted(point, INT)) if point and is_int and needs.is_uniform(point) else None
