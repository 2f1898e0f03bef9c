"""Frees a kernel from its launch geometry.

    int i = blockIdx.x * blockDim.x + threadIdx.x;        ->        int i = at_x;

Threads that share nothing are points in a space of up to three dimensions, and any physical thread may
do the work of any point. A pass that starts from here chooses its own blocks.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from halfconv.analysis.buffers import Buffers
from halfconv.analysis.polynomial import Atom, Polynomial, local_form
from halfconv.analysis.relations import Dim3
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol, binary, converted, coordinate, read
from halfconv.ir.traverse import (
    assigned,
    contains,
    copied,
    declared,
    find,
    map_bodies,
    map_operands,
    meets,
    reads,
    rewrite,
    substitution,
    walk,
    without_variables,
)
from halfconv.ir.types import UNSIGNED, bits_of, is_integer
from halfconv.passes.memory.geometry import (
    MOST_BLOCKS,
    MOST_THREADS,
    Declined,
    Geometry,
    blocks_of,
    threads_along,
    wide,
)


@dataclass(frozen=True)
class Positions:
    function: Function  # It reads `at` without declaring it, and has no coordinate.
    at: Mapping[str, Symbol]  # By axis, for those that it uses: which of the launch's threads this is.
    threads: Mapping[str, Symbol]  # The parameters that say how many there are. Others must do nothing.
    arguments: tuple[Expr, ...]
    tests: tuple[Expr, ...]

    def geometry(self, block: Dim3, covers: Mapping[str, tuple[str, int]]) -> Geometry:
        """`covers` gives, for an axis of the new grid, an axis of `at` and how much of it one block takes."""
        sizes = {axis: blocks_of(threads_along(old), count) for axis, (old, count) in covers.items()}
        x, y, z = (sizes.get(axis, wide(1)) for axis in "xyz")
        fitting = (binary("<=", size, wide(MOST_BLOCKS)) for axis, size in sizes.items() if axis != "x")
        return Geometry((x, y, z), block, self.arguments, (*self.tests, *fitting))

    def is_launched(self, axis: str) -> Expr:
        return binary("<", read(self.at[axis]), read(self.threads[axis]))


def positions_of(function: Function) -> Positions:
    """Raises Declined if its threads depend on each other, or on where they run."""
    _check_independent(function)
    return _Freer(function).positions()


def position_along(axis: str) -> Expr:
    """A physical thread's place in its grid."""
    start = binary("*", coordinate("blockIdx", axis), coordinate("blockDim", axis))
    return binary("+", start, coordinate("threadIdx", axis))


def _check_independent(function: Function) -> None:
    body = function.body
    if meets(body) or any(one.space == "shared" for one in (*function.parameters, *declared(body))):
        raise Declined("its threads already work together")
    if any(one.effects == "any" for one in find(body, ir.Foreign)):
        raise Declined("it holds code that may depend on which thread runs it")
    if any(one.symbol for one in find(body, ir.Atomic)) or Buffers(function).volatile:
        raise Declined("its threads may be waiting for each other")
    if any(one.axis == ir.ALL_AXES for one in find(body, ir.Coordinate)):
        raise Declined("it asks for a thread's rank in its block")


class _Freer:
    def __init__(self, function: Function) -> None:
        self.function = function
        used = {one.axis for one in find(function.body, ir.Coordinate)}
        self.at = {axis: Symbol(f"at_{axis}", UNSIGNED, const=True) for axis in "xyz" if axis in used}
        self.threads = {axis: Symbol(f"threads_{axis}", UNSIGNED, "parameter") for axis in self.at}
        self.sizes = {axis: Symbol(f"block_size_{axis}", UNSIGNED, "parameter") for axis in self.at}
        self.tests: dict[Expr, None] = {}
        self.known: dict[Symbol, Expr] = {}  # The variables that hold nothing but coordinates.
        changing = assigned(function.body)
        for stmt in find(function.body, ir.Declare):
            symbol, value = stmt.symbol, stmt.value
            is_index = is_integer(symbol.type) and bits_of(symbol.type) >= 32 and symbol not in changing
            if is_index and value is not None and _is_plain(value := self.spelt_out(value)):
                self.known[symbol] = value

    def spelt_out(self, expr: Expr) -> Expr:
        return rewrite(expr, substitution(self.known))

    def positions(self) -> Positions:
        if not self.at:
            raise Declined("all its threads do the same")
        body = self.body(self.function.body)
        while unread := (self.known.keys() & set(declared(body))) - reads(body):
            body = without_variables(body, unread)
        added = {symbol: threads_along(axis) for axis, symbol in self.threads.items()}
        added |= {
            symbol: wide(coordinate("blockDim", axis))
            for axis, symbol in self.sizes.items()
            if symbol in reads(body)
        }
        limits = (
            binary(*(("<=", threads_along(axis), wide(MOST_THREADS)) if axis in self.at else _flat(axis)))
            for axis in "xyz"
        )
        function = replace(self.function, parameters=(*self.function.parameters, *added), body=body)
        return Positions(function, self.at, self.threads, tuple(added.values()), (*limits, *self.tests))

    def body(self, body: Body) -> Body:
        return tuple(map(self.statement, body))

    def statement(self, stmt: Stmt) -> Stmt:
        return map_bodies(map_operands(stmt, self.expression), self.body)

    def expression(self, expr: Expr) -> Expr:
        if isinstance(expr, ir.Coordinate):
            return self.part(expr)
        if isinstance(expr, ir.Binary) and is_integer(expr.type) and bits_of(expr.type) >= 32:
            plain = self.spelt_out(expr)
            is_new = contains(expr, ir.Coordinate) or len(reads(expr) & self.known.keys()) > 1
            if is_new and _is_plain(plain) and (whole := self.whole(plain)):
                return converted(read(whole), expr.type)
        return map_operands(expr, self.expression)

    def whole(self, expr: Expr) -> Symbol | None:
        form = local_form(expr)
        for axis, at in self.at.items():
            if form == local_form(position_along(axis)):
                return at
            if form == local_form(threads_along(axis)):
                return self.threads[axis]
            # `blockIdx.x * TILE + threadIdx.x` is a position in the launches that its author had in mind.
            block, thread = (Polynomial.of(Atom(f"{name}.{axis}")) for name in ("blockIdx", "threadIdx"))
            for size in find(expr, ir.Literal):
                if size.value > 1 and form == block * local_form(size) + thread:
                    self.tests[binary("==", wide(coordinate("blockDim", axis)), wide(copied(size)))] = None
                    return at
        return None

    def part(self, one: ir.Coordinate) -> Expr:
        size = read(self.sizes[one.axis])
        if one.name == "blockDim":
            return size
        whole = self.threads if one.name == "gridDim" else self.at
        return binary("%" if one.name == "threadIdx" else "/", read(whole[one.axis]), size)


def _flat(axis: str) -> tuple[str, Expr, Expr]:
    return "==", threads_along(axis), wide(1)


def _is_plain(expr: Expr) -> bool:
    """Whether it is integer arithmetic on coordinates and literals."""
    kinds = ir.Coordinate | ir.Literal | ir.Binary | ir.Convert
    return all(isinstance(node, kinds) and is_integer(node.type) for node in walk(expr))
