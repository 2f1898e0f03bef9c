"""Whether any thread of a block passes its tests.

`a[i * n + k]` may be loaded for a tile only if some thread `(i, j)` would have loaded it, and must be if
one in this block does. The least such `j` is the block's first, or one at which a test turns true:

    j < n && j > i        ->        (first < n && first > i) || (i + 1 < threads && i + 1 < n)

Each alternative is the author's own test for one thread of her launch, so none can let too much through.
As in `analysis/lanes.py`, a signed index is taken not to overflow.
"""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass

from halfconv.analysis.polynomial import Polynomial, local_form, variable_atom
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol, binary, converted, number, read
from halfconv.ir.traverse import find, reads
from halfconv.ir.types import INT, UNSIGNED, Scalar, bits_of
from halfconv.passes.memory.tiles.forms import Path, bound, is_total, is_wide, plain_value, simplified

MOST_ALTERNATIVES = 4
LARGEST_TERM = 1 << 20  # A larger constant may be there to make a sum wrap.
MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}


@dataclass(frozen=True)
class Range:
    """The positions that a block takes along one axis."""

    first: Symbol  # An int.
    count: int
    threads: Expr  # How many the launch has.

    def at(self, offset: Expr) -> Expr:
        def after(start: Expr, more: Expr) -> Expr:
            if isinstance(more, ir.Binary) and more.op in ("+", "-"):
                return binary(more.op, after(start, more.left), more.right)
            return binary("+", start, more)

        return simplified(converted(after(read(self.first), offset), UNSIGNED))

    @property
    def start(self) -> Expr:
        return self.at(number(0))


class Needs:
    def __init__(self, ranges: Mapping[Symbol, Range], naturals: Set[Symbol]) -> None:
        self.ranges, self.naturals = ranges, {*naturals, *(one.first for one in ranges.values())}

    def is_uniform(self, expr: Expr) -> bool:
        return reads(expr).isdisjoint(self.ranges)

    def is_natural(self, expr: Expr) -> bool:
        """Whether it is neither negative nor an unsigned number that stands for a negative one."""
        match expr:
            case ir.Read(symbol):
                return symbol in self.naturals
            case ir.Convert(operand):
                return is_wide(expr) and self.is_natural(operand)
            case ir.Binary("+" | "*" | "/" | "%" | ">>", left, right):
                return self.is_natural(left) and self.is_natural(right)
        return plain_value(expr) in range(LARGEST_TERM)

    def in_block(self, test: Expr) -> tuple[Expr, bool] | None:
        """A test that holds if any thread's does, and whether it is the first thread's own."""
        if isinstance(test, ir.Binary) and test.op == "&&" and not self.is_uniform(test):
            left, right = self.in_block(test.left), self.in_block(test.right)
            if not left or not right or not is_total(test.right):
                return None
            return binary("&&", left[0], right[0]), left[1] and right[1]
        ends, is_first = {}, True
        for at in (at for at in self.ranges if at in reads(test)):
            op = self.against(test, at)
            if op not in ("<", "<=", ">", ">=") or not is_total(test):
                return None
            is_first &= op in ("<", "<=")
            ends[at] = self.ranges[at].at(number(0 if op in ("<", "<=") else self.ranges[at].count - 1))
        return bound(test, ends), is_first

    def for_any(self, path: Path, axes: Iterable[Symbol]) -> list[Path] | None:
        """Alternatives that do not read `axes`. None if the tests are beyond that."""
        paths = [path]
        for at in axes:
            alternatives = []
            for one in paths:
                points = [self.turning_points(test, at) for test in one if at in reads(test)]
                if None in points:
                    return None
                alternatives.append(tuple(bound(test, {at: self.ranges[at].start}) for test in one))
                for point in dict.fromkeys(point for found in points for point in found or ()):
                    is_launched = binary("<", point, self.ranges[at].threads)
                    alternatives.append((is_launched, *(bound(test, {at: point}) for test in one)))
            paths = [_folded(one) for one in alternatives]
        return paths if len(paths) <= MOST_ALTERNATIVES else None

    def turning_points(self, test: Expr, at: Symbol) -> list[Expr] | None:
        """The positions that may pass `test` although the one before does not."""
        if isinstance(test, ir.Binary) and test.op in ("&&", "||"):
            sides = [self.turning_points(side, at) for side in (test.left, test.right) if at in reads(side)]
            return None if None in sides else [point for side in sides for point in side or ()]
        op = self.against(test, at)
        if op in ("<", "<="):
            return []
        if op is None or not isinstance(test, ir.Binary) or not is_total(test):
            return None
        slope = _difference(test).slope(variable_atom(at))
        if not slope or slope.constant not in (1, -1):
            return None
        rising, other = (test.left, test.right) if slope.constant == 1 else (test.right, test.left)
        gap = bound(binary("-", other, rising), {at: number(0, UNSIGNED)})
        point = binary("+", gap, number(1, gap.type)) if op in (">", "!=") else gap
        match point:
            case ir.Binary("+", ir.Binary("-", start, less), more) if less == more:
                point = start
        return [simplified(converted(point, UNSIGNED))]

    def against(self, test: Expr, at: Symbol) -> str | None:
        """The `op` for which `test` amounts to `at op something`."""
        if not isinstance(test, ir.Binary) or test.op not in MIRRORED or not is_wide(test.left):
            return None
        for side in (side for side in (test.left, test.right) if at in reads(side)):
            widened = (one.operand for one in find(side, ir.Convert) if bits_of(one.type) > 32)
            may_wrap = (one for one in (side, *widened) if is_unsigned(one) and at in reads(one))
            if not all(map(self.is_natural, may_wrap)):
                return None
        slope = _difference(test).slope(variable_atom(at))
        if slope is None or not slope.atoms <= set(map(variable_atom, self.naturals)):
            return None
        signs = {coefficient > 0 for _, coefficient in slope.terms}
        if len(signs) > 1:
            return None
        return "<" if not signs else test.op if True in signs else MIRRORED[test.op]


def is_unsigned(expr: Expr) -> bool:
    return isinstance(expr.type, Scalar) and expr.type.kind == "unsigned"


def _difference(test: ir.Binary) -> Polynomial:
    return local_form(test.left) - local_form(test.right)


def _folded(path: Path) -> Path:
    """Less the tests that a turning point passes by its making."""

    def is_plain(test: Expr) -> bool:
        if not isinstance(test, ir.Binary) or test.left.type != INT:
            return False
        gap = _difference(test).constant
        passes = {"<": (-1,), "<=": (0,), ">": (1,), ">=": (0,), "==": (0,), "!=": (1, -1)}
        return gap in passes.get(test.op, ())

    return tuple(dict.fromkeys(test for test in path if not is_plain(test)))
