"""A launch that differs from the author's, in terms of hers."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from halfconv.analysis.cost import Cost
from halfconv.analysis.evaluation import at_launch
from halfconv.analysis.relations import Dim3, Setting
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Node, Symbol, binary, converted, coordinate, number
from halfconv.ir.traverse import contains, find, reads, rewrite
from halfconv.ir.types import Scalar

WIDE = Scalar("long long", "signed", 64)  # Of all that a launcher works out.
MOST_THREADS = 0x7FFFFFFF  # Along one axis.
MOST_POSITIONS = 1 << 30  # Along one axis, with room for surplus threads.
MOST_BLOCKS = 0xFFFF  # Along y and z.

BUSY_BLOCKS, BRIEF_ROW = 64, 4096  # So many blocks occupy most of a GPU; so short a row takes microseconds.


class Declined(Exception):
    """Why a change is not made, in words that follow "because"."""


@dataclass(frozen=True)
class Extent:
    """Every access to `buffer` lies in `[first, end)`, counted in its scalars. It may be empty."""

    buffer: Symbol
    first: Expr
    end: Expr
    may_coincide: bool = False  # Whether it may also start where the other of its pair does.


@dataclass(frozen=True)
class Geometry:
    """Its expressions are over literals, integer parameters, and the author's `gridDim` and `blockDim`."""

    grid: tuple[Expr, Expr, Expr]
    block: Dim3
    arguments: tuple[Expr, ...] = ()  # For the unsigned parameters that follow the author's.
    tests: tuple[Expr, ...] = ()  # All must hold. They come before any other expression is worked out.
    apart: tuple[tuple[Extent, Extent], ...] = ()  # Pairs that must share no byte.
    gains: tuple[Expr, ...] = ()  # Tests that only say whether it pays. Validation leaves them out.

    def launch(
        self, grid: Dim3, block: Dim3, arguments: Mapping[str, float]
    ) -> tuple[Dim3, Dim3, tuple[int, ...]]:
        """The grid, the block and the added arguments."""
        x, y, z, *added = (at_launch(one, grid, block, arguments) for one in (*self.grid, *self.arguments))
        return (x, y, z), self.block, tuple(added)

    def requiring(
        self, tests: Iterable[Expr], apart: Iterable[tuple[Extent, Extent]], parameters: Iterable[Symbol]
    ) -> "Geometry":
        """`parameters` have the buffers' types in the end."""
        named = {symbol.name: symbol for symbol in parameters}
        pairs = ((replace(one, buffer=named[one.buffer.name]) for one in pair) for pair in apart)
        return replace(
            self,
            tests=tuple(test for test in dict.fromkeys((*tests, *self.tests)) if not _always_holds(test)),
            apart=tuple((one, other) for one, other in pairs),
        )

    def rewritten(self, rule: Callable[[Node], Node]) -> "Geometry":
        def each(*exprs: Expr) -> tuple[Expr, ...]:
            return tuple(rewrite(expr, rule) for expr in exprs)

        def extent(one: Extent) -> Extent:
            return replace(one, first=rewrite(one.first, rule), end=rewrite(one.end, rule))

        x, y, z = each(*self.grid)
        apart = tuple((extent(one), extent(other)) for one, other in self.apart)
        tests, gains = each(*self.tests), each(*self.gains)
        return Geometry((x, y, z), self.block, each(*self.arguments), tests, apart, gains)

    @property
    def when_it_gains(self) -> "Geometry":
        return replace(self, tests=(*self.tests, *self.gains), gains=())

    def with_one_more_block(self) -> "Geometry":
        return replace(self, grid=(binary("+", self.grid[0], wide(1)), *self.grid[1:]))

    def keeping_busy(self, row: Expr) -> "Geometry":
        """Refuses to walk a few long rows with far fewer blocks than the author has."""
        if contains(row, ir.Coordinate):
            return self
        blocks = self.grid[0]
        is_as_busy = binary(">=", binary("*", blocks, wide(2)), wide(coordinate("gridDim")))
        is_busy = binary("||", binary(">=", blocks, wide(BUSY_BLOCKS)), is_as_busy)
        return replace(self, tests=(*self.tests, binary("||", binary("<=", row, wide(BRIEF_ROW)), is_busy)))

    def with_fewer_threads(self, width: int) -> "Geometry":
        return replace(self, block=(self.block[0] // width, *self.block[1:]))

    def with_fewer_blocks(self, width: int) -> "Geometry":
        """As packing shrinks a grid: it adds the number of threads along x."""
        threads = binary("*", self.grid[0], wide(self.block[0]))
        return replace(
            self,
            grid=(blocks_of(self.grid[0], width), *self.grid[1:]),
            arguments=(*self.arguments, threads),
        )


@dataclass(frozen=True)
class Mapped:
    """A kernel that does the work of the author's under another launch."""

    function: Function
    geometry: Geometry
    summary: str  # What was done, such as "a and b staged in tiles of 32 by 32".
    reorders: bool = False  # Whether a sum adds its terms in another order.
    is_packed: bool = False  # Whether it makes its own accesses of 16 bytes, so that packing leaves it alone.
    aligned: tuple[Symbol, ...] = ()  # The buffers that it then takes to start on 16 bytes.
    cost: Callable[[Setting], Cost] | None = None  # At its own launch, if helpers hide its accesses.
    in_place: tuple[
        tuple[Symbol, Symbol], ...
    ] = ()  # Pairs of buffers for which it is right if they are one.
    longest_row: Expr | None = None  # What one warp walks alone, in the terms of `geometry`.

    def trimmed(self) -> "Mapped":
        """Less the added parameters that it does not read."""
        parameters, used = self.function.parameters, reads(self.function.body)
        own = len(parameters) - len(self.geometry.arguments)
        pairs = zip(parameters[own:], self.geometry.arguments, strict=True)
        added = {symbol: value for symbol, value in pairs if symbol in used}
        return replace(
            self,
            function=replace(self.function, parameters=(*parameters[:own], *added)),
            geometry=replace(self.geometry, arguments=tuple(added.values())),
        )


def _always_holds(test: Expr) -> bool:
    is_named = any(one.name for one in find(test, ir.Literal))
    is_fixed = not is_named and not contains(test, ir.Read, ir.Coordinate)
    return is_fixed and bool(at_launch(test, (1, 1, 1), (1, 1, 1), {}))


def wide(value: int | Expr) -> Expr:
    return number(value, WIDE) if isinstance(value, int) else converted(value, WIDE)


def threads_along(axis: str) -> Expr:
    return binary("*", wide(coordinate("gridDim", axis)), wide(coordinate("blockDim", axis)))


def blocks_of(count: Expr, size: int) -> Expr:
    if size == 1 or isinstance(count, ir.Literal):
        return count
    return binary("/", binary("+", count, wide(size - 1)), wide(size))
