"""A mapped entry's launch, and the tests before it, as C++."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from halfconv.emit.expressions import CONDITIONAL
from halfconv.emit.statements import Printer
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr
from halfconv.ir.traverse import changed, map_operands, rewrite, walk
from halfconv.ir.types import INT, element_of, innermost
from halfconv.passes.memory.geometry import (
    MOST_BLOCKS,
    MOST_POSITIONS,
    MOST_THREADS,
    WIDE,
    Extent,
    Geometry,
    threads_along,
)
from halfconv.passes.memory.tiles.counts import LARGEST_END

_CONJUNCT = CONDITIONAL + 3
_LIMITS = {
    MOST_POSITIONS: ("most_positions", "1 << 30;  // So that an int holds a surplus thread's position too."),
    MOST_BLOCKS: ("most_blocks", f"{MOST_BLOCKS};  // That a grid may have along y and z."),
    LARGEST_END: ("longest_loop", f"{LARGEST_END};  // So that an int has room to look a tile ahead."),
    MOST_THREADS: ("largest_int", f"{MOST_THREADS:#x};"),
}


class GeometryText:
    def __init__(self, geometry: Geometry, printer: Printer, grid: str, block: str) -> None:
        self.geometry, self.expressions = geometry, printer.expressions
        names = {axis: printer.fresh(f"threads_{axis}") for axis in "xyz"}
        threads: dict[Expr, str] = {threads_along(axis): name for axis, name in names.items()}
        self.names = LaunchNames(threads, {"gridDim": grid, "blockDim": block})
        # An argument that also sizes the grid is worked out once, after the tests.
        choices = (
            one for one in geometry.arguments if isinstance(one, ir.Select) and one in walk(geometry.grid)
        )
        chosen: dict[Expr, str] = {one: printer.fresh("chosen") for one in choices}
        self.choices = [f"const long long {name} = {self._text(one)};" for one, name in chosen.items()]
        self._after_tests = replace(self.names, threads=threads | chosen)
        ends = (end for pair in geometry.apart for one in pair for end in (one.first, one.end))
        used = set(walk((*geometry.grid, *geometry.arguments, *geometry.tests, *ends)))
        self.declarations = [
            f"const long long {name} = 1ll * {grid}.{axis} * {block}.{axis};"
            for axis, name in names.items()
            if threads_along(axis) in used  # Compilers warn of the others.
        ]
        self._limits: dict[int, str] = {}
        for limit, _ in filter(None, map(_limit_in, walk(geometry.tests))):
            if limit not in self._limits:
                name, definition = _LIMITS[limit]
                self._limits[limit] = printer.fresh(name)
                self.declarations.append(f"const long long {self._limits[limit]} = {definition}")

    def tests(self) -> Iterator[str]:
        def named(test: Expr) -> Expr:
            if not (found := _limit_in(test)):
                return test
            return changed(test, right=ir.Foreign(self._limits[found[0]] + found[1], type=WIDE))

        yield from (self._text(rewrite(test, named), _CONJUNCT) for test in self.geometry.tests)
        for pair in self.geometry.apart:
            self.expressions.helpers.add("disjoint")
            test, (one, other) = f"halfconv::disjoint({', '.join(map(self._extent, pair))})", pair
            yield f"({one.buffer.name} == {other.buffer.name} || {test})" if one.may_coincide else test

    def shape(self) -> tuple[str, str]:
        """The grid and the block."""
        return _dim3(map(self._unsigned, self.geometry.grid)), _dim3(map(str, self.geometry.block))

    def arguments(self) -> list[str]:
        return list(map(self._unsigned, self.geometry.arguments))

    def _unsigned(self, value: Expr) -> str:
        text = self.expressions.text(self._after_tests.spelt(value)[0])
        return text if isinstance(value, ir.Literal) else f"unsigned({text})"

    def _extent(self, extent: Extent) -> str:
        buffer, element = extent.buffer, innermost(extent.buffer.type)
        cast = "" if element == element_of(buffer.type) else f"(const {self.expressions.type(element)} *)"
        return f"{cast}{buffer.name}, {self._text(extent.first)}, {self._text(extent.end)}"

    def _text(self, expr: Expr, context: int = CONDITIONAL) -> str:
        return self.expressions.text(self.names.spelt(expr)[0], context)


@dataclass(frozen=True)
class LaunchNames:
    """A launcher's variables."""

    threads: Mapping[Expr, str]
    shapes: Mapping[str, str]

    def spelt(self, expr: Expr) -> tuple[Expr, bool]:
        """With a cast only where C++ would otherwise work in 32 bits, and whether it is wide as written."""
        if expr in self.threads:
            return ir.Foreign(self.threads[expr], type=WIDE), True
        match expr:
            case ir.Literal(value, None) if expr.type == WIDE:
                return ir.Foreign(f"({value})" if value < 0 else str(value), type=WIDE), abs(
                    value
                ) > MOST_THREADS
            case ir.Coordinate(name, axis):
                return ir.Foreign(f"{self.shapes[name]}.{axis}", type=expr.type), False
            case ir.Convert(operand) if expr.type == WIDE:
                leaf = ir.Foreign("{0:operand}", (self.spelt(operand)[0],), type=WIDE)
                return (leaf, False) if operand.type == INT else (_cast(leaf), True)
            case ir.Binary(op, left, right) if expr.type == WIDE:
                (left, is_left_wide), (right, is_right_wide) = self.spelt(left), self.spelt(right)
                left = left if is_left_wide or is_right_wide else _cast(left)
                return changed(expr, op=op, left=left, right=right), True
        return map_operands(expr, lambda operand: self.spelt(operand)[0]), False


def _limit_in(test: ir.Node) -> tuple[int, str] | None:
    """The one of `_LIMITS` that it compares with, and the text that scales it."""
    match test:
        case ir.Binary("<" | "<=", _, ir.Literal(int(value), None) as literal) if literal.type == WIDE:
            if value in _LIMITS:
                return value, ""
            if value > 0 and value % MOST_BLOCKS == 0:
                return MOST_BLOCKS, f" * {value // MOST_BLOCKS}"
            if value > MOST_POSITIONS >> 8 and MOST_POSITIONS % value == 0:
                return MOST_POSITIONS, f" / {MOST_POSITIONS // value}"
    return None


def _cast(value: Expr) -> Expr:
    return ir.Foreign("(long long){0:operand}", (value,), type=WIDE)


def _dim3(sizes: Iterable[str]) -> str:
    return f"dim3({', '.join(sizes).removesuffix(', 1').removesuffix(', 1')})"
