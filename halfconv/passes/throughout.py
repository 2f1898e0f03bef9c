"""Tests that show a condition true for every lane of a pack, or for the threads on both sides of it too.

    i > 0 && i < n        ->        i > 0 && i + 7 < n        ->        i - 7 > 0 && i + 14 < n

A misaligned pack lies across two aligned ones. Where the threads around it make the same load, the original
launch reads every byte of those two, so they may be loaded whole and shifted.
"""

from halfconv.analysis.lanes import Lanes, Shape
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, binary, number, read
from halfconv.ir.traverse import changed, conjuncts, contains, declared, reads
from halfconv.ir.types import UNSIGNED, Pointer, Scalar
from halfconv.passes.coordinates import Mapping
from halfconv.passes.memory.tiles.forms import all_of

MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}


def stepped(first: Expr, stride: int, lane: Expr) -> Expr:
    """The value in `lane`, from the value in lane 0."""
    step = lane if isinstance(first.type, Pointer) else ir.converted(lane, first.type)
    return binary("+" if stride > 0 else "-", first, step)


def throughout(condition: Expr, lanes: Lanes, margin: int = 0) -> Expr | None:
    """For the lanes, and `margin` more on each side. None if it depends on data."""
    if lanes.is_uniform(condition):
        return condition
    match condition:
        case ir.Unary("!", ir.Binary() as inner) if not isinstance(opposite := ir.negation(inner), ir.Unary):
            return throughout(opposite, lanes, margin)
        case ir.Binary("&&" | "||" as op, left, right):
            a, b = throughout(left, lanes, margin), throughout(right, lanes, margin)
            if a is None or b is None or (op == "||" and contains(right, ir.Load)):
                return None
            if ir.FALSE in (a, b):
                return ir.FALSE if op == "&&" else b if a == ir.FALSE else a
            return changed(condition, left=a, right=b)
        case ir.Binary(op, left, right) if lanes.is_uniform(left) and op in MIRRORED:
            return _compared(MIRRORED[op], right, left, lanes, margin)
        case ir.Binary(op, left, right) if lanes.is_uniform(right) and op in MIRRORED:
            return _compared(op, left, right, lanes, margin)
    return None


def _compared(op: str, value: Expr, bound: Expr, lanes: Lanes, margin: int) -> Expr | None:
    shape = lanes.shape(value)
    if shape.stride is None:
        return None
    if op == "==":
        return ir.FALSE
    low = stepped(value, -shape.stride, number(margin)) if margin else value
    high = stepped(value, shape.stride, number(lanes.width - 1 + margin))
    low, high = (low, high) if shape.stride > 0 else (high, low)
    test = binary(op, high if op in ("<", "<=") else low, bound)
    if op == "!=":
        test = binary("||", binary(">", low, bound), binary("<", high, bound))
    is_unsigned = isinstance(value.type, Scalar) and value.type.kind == "unsigned"
    is_steady = shape.stride > 0 and lanes.is_aligned(shape) and not shape.premises and not margin
    return binary("&&", binary("<", low, high), test) if is_unsigned and not is_steady else test


class Surroundings:
    """The threads within a pack's width on each side, where threads differ only in their place along x."""

    def __init__(self, mapping: Mapping, width: int) -> None:
        (first,) = (one for one in declared(mapping.prologue) if one in mapping.shapes)
        self._own = set(declared(mapping.prologue)) - {first}
        # What only a pack's alignment makes uniform may differ in the next pack.
        self.lanes = Lanes(mapping.function, width, mapping.shapes | {first: Shape(1, is_natural=True)})
        last = binary("+", read(first), number(2 * width, UNSIGNED))
        threads = read(mapping.function.parameters[-1])
        self.exist = binary(
            "&&", binary(">=", read(first), number(width, UNSIGNED)), binary("<=", last, threads)
        )

    def may_cross(self, load: ir.Load) -> bool:
        """Whether they read on from its pack."""
        return self.lanes.width > 2 and self.lanes.address(load.base, load.index).stride == 1

    def agree(self, condition: Expr) -> Expr | None:
        """A test that they pass `condition`, given that the pack does. A peeled pack's end is no matter."""
        open_tests = (one for one in conjuncts(condition) if reads(one).isdisjoint(self._own))
        tests = [
            throughout(one, self.lanes, self.lanes.width - 1)
            for one in open_tests
            if not self.lanes.is_uniform(one)
        ]
        known = [one for one in tests if one and one != ir.FALSE and not contains(one, ir.Load)]
        return all_of(known) if len(known) == len(tests) else None


def surroundings_of(mapping: Mapping, width: int) -> Surroundings | None:
    is_free = mapping.shrinks == "grid" and mapping.block_multiple == 1
    return Surroundings(mapping, width) if is_free else None
