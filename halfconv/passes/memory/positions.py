"""Frees a kernel from its launch geometry.

    int i = blockIdx.x * blockDim.x + threadIdx.x;        ->        int i = at_x;

Threads that share nothing are points in a space of up to three dimensions, and any physical thread may
do the work of any point. A pass that starts from here chooses its own blocks.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce

from halfconv.analysis.buffers import Buffers
from halfconv.analysis.polynomial import Atom, Polynomial, local_form
from halfconv.analysis.relations import Dim3
from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol, binary, converted, coordinate, read
from halfconv.ir.traverse import (
    assigned,
    conjuncts,
    contains,
    copied,
    declared,
    find,
    map_bodies,
    map_operands,
    meets,
    operands,
    reads,
    rewrite,
    substitution,
    walk,
    without_variables,
)
from halfconv.ir.types import UNSIGNED, Scalar, Type, bits_of, is_integer
from halfconv.passes.elementwise import divides_integers
from halfconv.passes.memory.geometry import (
    MOST_BLOCKS,
    MOST_POSITIONS,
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
    guarded: frozenset[str] = frozenset()  # The axes on which the author's own test stops surplus threads.

    def geometry(self, block: Dim3, covers: Mapping[str, tuple[str, int]]) -> Geometry:
        """`covers` gives, for an axis of the new grid, an axis of `at` and how much of it one block takes."""
        sizes = {axis: blocks_of(threads_along(old), count) for axis, (old, count) in covers.items()}
        x, y, z = (sizes.get(axis, wide(1)) for axis in "xyz")
        most = {axis: MOST_BLOCKS * count for axis, (_, count) in covers.items()}
        if "x" in covers:  # A physical thread's place must fit an int too.
            most["x"] = MOST_POSITIONS // max(block[0] // covers["x"][1], 1)
        fitting = (binary("<=", threads_along(covers[axis][0]), wide(most[axis])) for axis in covers)
        return Geometry((x, y, z), block, self.arguments, (*self.tests, *fitting))

    def is_launched(self, axis: str) -> Expr:
        """False for a surplus thread, unless the function already has it do nothing."""
        return ir.TRUE if axis in self.guarded else binary("<", read(self.at[axis]), read(self.threads[axis]))

    def stopping_surplus(self, axes: Iterable[str]) -> Body:
        test = reduce(ir.conjunction, [ir.TRUE, *map(self.is_launched, axes)])
        return () if test == ir.TRUE else (ir.If(ir.negation(test), (ir.Return(),)),)


def positions_of(function: Function) -> Positions:
    """Raises Declined if its threads depend on each other, or on where they run."""
    _check_independent(function)
    return _Freer(function).positions()


def position_along(axis: str) -> Expr:
    """A physical thread's place in its grid."""
    start = binary("*", coordinate("blockIdx", axis), coordinate("blockDim", axis))
    return binary("+", start, coordinate("threadIdx", axis))


def added_symbol(function: Function, name: str, is_parameter: bool = False) -> Symbol:
    """Indices and launches know a quantity by its name, so that must not be one of the author's."""
    taken = {one.name for one in (*function.parameters, *reads(function.body)) if one.space != "local"}
    taken |= {one.name for one in find(function.body, ir.Literal) if one.name}
    while name in taken:
        name += "_new"
    return Symbol(name, UNSIGNED, "parameter") if is_parameter else Symbol(name, UNSIGNED, const=True)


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


def _is_repeatable(function: Function) -> bool:
    """Whether the copies of a thread along an axis that it ignores do no more than one of them would."""
    buffers = Buffers(function)
    read, written = (
        {one for one in side if one.space != "local"} for side in (buffers.read, buffers.written)
    )
    is_apart = all(one is not other and (one.restrict or other.restrict) for one in written for other in read)
    sets_module = any(one.space == "module" for one in assigned(function.body))
    has_effects = contains(function.body, ir.Report) or any(map(ir.has_effects, walk(function.body)))
    return is_apart and not sets_module and not has_effects


class _Freer:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.asked = set(find(function.body, ir.Coordinate))
        used = {one.axis for one in self.asked}
        self.at = {axis: added_symbol(function, f"at_{axis}") for axis in "xyz" if axis in used}
        self.threads = {axis: added_symbol(function, f"threads_{axis}", True) for axis in self.at}
        self.sizes = {axis: added_symbol(function, f"block_size_{axis}", True) for axis in self.at}
        self.tests: dict[Expr, None] = {}
        self.known: dict[Symbol, Expr] = {}  # The variables that hold nothing but coordinates.
        changing = assigned(function.body)
        for stmt in find(function.body, ir.Declare):
            symbol, value = stmt.symbol, stmt.value
            is_index = _is_wide(symbol.type) and symbol not in changing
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
        unused = [] if _is_repeatable(self.function) else [axis for axis in "xyz" if axis not in self.at]
        flat = (binary("==", threads_along(axis), wide(1)) for axis in unused)
        # A size may well be more than one block covers.
        growing = {axis: at for axis, at in self.at.items() if coordinate("blockIdx", axis) in self.asked}
        ends = _own_ends(body, growing, set(self.function.parameters) - assigned(body))
        covered = (binary(">=", threads_along(axis), wide(copied(end))) for axis, end in ends.items())
        function = replace(self.function, parameters=(*self.function.parameters, *added), body=body)
        tests = *flat, *self.tests, *covered
        return Positions(function, self.at, self.threads, tuple(added.values()), tests, frozenset(ends))

    def body(self, body: Body) -> Body:
        return tuple(map(self.statement, body))

    def statement(self, stmt: Stmt) -> Stmt:
        return map_bodies(map_operands(stmt, self.expression), self.body)

    def expression(self, expr: Expr) -> Expr:
        if isinstance(expr, ir.Coordinate):
            return self.part(expr)
        if isinstance(expr, ir.Binary) and _is_wide(expr.type):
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
        # An axis on which only threads differ has one block, and one on which only blocks do has one thread.
        asked = {other.name for other in self.asked if other.axis == one.axis} & {"threadIdx", "blockIdx"}
        if asked == {one.name}:
            single = coordinate("gridDim" if one.name == "threadIdx" else "blockDim", one.axis)
            self.tests[binary("==", wide(single), wide(1))] = None
            return read(self.at[one.axis])
        size = read(self.sizes[one.axis])
        if one.name == "blockDim":
            return size
        whole = self.threads if one.name == "gridDim" else self.at
        return binary("%" if one.name == "threadIdx" else "/", read(whole[one.axis]), size)


def _own_ends(body: Body, at: Mapping[str, Symbol], fixed: set[Symbol]) -> dict[str, Expr]:
    """By axis, the `n` of an `if (i < n)` that stands before all that a thread does."""
    names, ends = {symbol: axis for axis, symbol in at.items()}, dict[str, Expr]()
    statements = code_of(body)
    for stmt in statements:
        if any(map(_may_fault, operands(stmt))):
            break
        match stmt:
            case ir.Declare(symbol, value):
                if (
                    (axis := _axis_of(value, names))
                    and symbol not in assigned(body)
                    and _is_wide(symbol.type)
                ):
                    names[symbol] = axis
                continue
            case ir.If(condition, [ir.Return()], ()):
                holds = ir.negation(condition)
            case ir.If(condition, _, ()) if stmt is statements[-1]:
                holds = condition
            case _:
                break
        for test in conjuncts(holds):
            if isinstance(test, ir.Binary) and test.op == "<" and (axis := _axis_of(test.left, names)):
                end = test.right.operand if isinstance(test.right, ir.Convert) else test.right
                # A negative end that is compared as unsigned stops no thread.
                is_kept = end.type == test.right.type or (isinstance(end, ir.Literal) and end.value >= 0)
                is_fixed = isinstance(end, ir.Literal) or (isinstance(end, ir.Read) and end.symbol in fixed)
                if is_kept and is_fixed and is_integer(end.type) and not is_huge(end.type):
                    ends.setdefault(axis, end)
    return ends


def _axis_of(value: Expr | None, names: Mapping[Symbol, str]) -> str | None:
    while isinstance(value, ir.Convert) and _is_wide(value.type):
        value = value.operand
    return names.get(value.symbol) if isinstance(value, ir.Read) else None


def _is_wide(type_: Type) -> bool:
    return is_integer(type_) and bits_of(type_) >= 32


def is_huge(type_: Type) -> bool:
    """Whether a launcher's signed arithmetic may not hold it."""
    return isinstance(type_, Scalar) and type_.kind == "unsigned" and type_.bits == 64


def _may_fault(expr: Expr) -> bool:
    return divides_integers(expr) or contains(expr, ir.Load, ir.Call, ir.Foreign)


def _is_plain(expr: Expr) -> bool:
    """Whether it is integer arithmetic on coordinates and literals."""
    kinds = ir.Coordinate | ir.Literal | ir.Binary | ir.Convert
    return all(isinstance(node, kinds) and is_integer(node.type) for node in walk(expr))
