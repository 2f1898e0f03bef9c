"""Gives a warp several rows, so that it loads a vector that they share once.

    if (row < rows) {                        if (row < rows) {
      for (at...)                              const bool is_own2 = at_x + 8 < rows;
        dot += a[row * n + at] * x[at];  ->    int row2 = is_own2 ? at_x + 8 : at_x;
      y[row] = dot;                            for (at...) { dot += ...; dot2 += ...; }
    }                                          y[row] = dot;
                                               if (is_own2) y[row2] = dot2;

Rows are the work of independent threads, so their statements may take turns. They lie eight apart, and so are
aligned alike. One beyond the end repeats the first, and has no effects.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from halfconv.analysis.buffers import is_address
from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of
from halfconv.ir.nodes import Body, Expr, Node, Stmt, Symbol, binary, coordinate, number, read
from halfconv.ir.traverse import (
    assigned,
    conjuncts,
    contains,
    declared,
    defined,
    find,
    map_bodies,
    operands,
    reads,
    rewrite,
    substitution,
    walk,
)
from halfconv.ir.types import BOOL, UNSIGNED, Array, Pack, bits_of, is_integer
from halfconv.passes.elementwise import divides_integers
from halfconv.passes.memory.extents import Reach
from halfconv.passes.memory.positions import Positions
from halfconv.passes.memory.walks.cuts import Cut
from halfconv.passes.memory.walks.rows import is_shared
from halfconv.passes.memory.walks.teams import BLOCK

ROWS, APART = 4, BLOCK // ir.WARP
MOST_STREAMS = 2  # Of one row. More would leave too few registers.
MOST_NODES = 700


@dataclass(frozen=True)
class Bundle:
    body: Body
    rows: int
    first: Expr  # The position of a warp's first row.


def bundled(body: Body, positions: Positions, cuts: Sequence[Cut], reach: Reach) -> Bundle | None:
    """None unless every loop gains, and all rows take one path."""
    at, atom = positions.at["x"], reach.at["x"]
    for cut in cuts:
        own = [row for row in cut.rows if not is_shared(row, atom)]
        is_even = all(row.index.slope(atom) is not None for row in own)
        if not is_even or not 0 < len(own) <= MOST_STREAMS or len(own) == len(cut.rows):
            return None
    is_steered = any(one.kind == "unknown" for access in reach.accesses for one in access.index.all_atoms)
    has_arrays = any(isinstance(one.type, Array) for one in declared(body))
    if not cuts or is_steered or has_arrays or sum(1 for _ in walk(body)) > MOST_NODES:
        return None
    fixed = set(positions.function.parameters) - assigned(body)
    guard = _Guard(at, fixed)
    before, inside = guard.split(body)
    rows = _Rows(at, (*before, *inside), {cut.head for cut in cuts})
    if assigned(body) - set(declared(body)) or not guard.limits or not rows.keep_together(inside):
        return None
    start = tuple(rows.places(guard.limits))
    others = (copy for stmt in code_of(before) for copy in list(rows.statement(stmt))[1:])
    together = (*start, *others, *rows.body(inside))
    warp = binary("/", coordinate("threadIdx"), number(ir.WARP, UNSIGNED))
    first = binary("+", binary("*", coordinate("blockIdx"), number(ROWS * APART, UNSIGNED)), warp)
    return Bundle((*before, ir.If(reduce(ir.conjunction, guard.tests), together)), ROWS, first)


class _Guard:
    """The tests before all of a thread's work, if each holds for every row, or for those below a limit."""

    def __init__(self, at: Symbol, fixed: set[Symbol]) -> None:
        self.at, self.fixed = at, fixed
        self.known: dict[Symbol, Expr] = {}
        self.tests: list[Expr] = []
        self.limits: list[Expr] = []  # Those that read the position, in terms of it and of parameters.

    def split(self, body: Body) -> tuple[Body, Body]:
        """The declarations that come before the last of them, and what they all guard."""
        changing = assigned(body)
        for index, stmt in enumerate(body):
            rest = code_of(body[index + 1 :])
            match stmt:
                case ir.Comment():
                    continue
                case ir.Declare(symbol, value) if not value or _is_harmless(value):
                    if value and symbol not in changing:
                        self.known[symbol] = rewrite(value, substitution(self.known))
                    continue
                case ir.If(test, [ir.Return()], ()) if self.takes(ir.negation(test)):
                    before, inside = self.split(body[index + 1 :])
                case ir.If(test, then, ()) if not rest and self.takes(test):
                    before, inside = self.split(then)
                case _:
                    break
            return (*body[:index], *before), inside
        return (), body

    def takes(self, test: Expr) -> bool:
        parts = [rewrite(part, substitution(self.known)) for part in conjuncts(test)]
        limits = [part for part in parts if reads(part) - self.fixed]
        if not _is_harmless(test) or not all(map(self.is_limit, limits)):
            return False
        self.tests.append(test)
        self.limits += limits
        return True

    def is_limit(self, test: Expr) -> bool:
        if not isinstance(test, ir.Binary) or test.op not in ("<", "<=") or reads(test.right) - self.fixed:
            return False
        left = test.left
        while isinstance(left, ir.Convert) and is_integer(left.type) and bits_of(left.type) >= 32:
            left = left.operand
        return left == read(self.at)


def _is_harmless(expr: Expr) -> bool:
    return not contains(
        expr, ir.Load, ir.Call, ir.Foreign, ir.Helper, ir.Collective
    ) and not divides_integers(expr)


class _Rows:
    def __init__(self, at: Symbol, body: Body, alike: set[Symbol]) -> None:
        """Each of `alike` has one value in all rows, although it is worked out from the first."""
        self.at, self.varying = at, {at}
        count = 0
        while count < (count := len(self.varying)):
            for node in walk(body):
                if isinstance(node, Stmt) and self.differs(node):
                    lanes = (one.base for one in find(node, ir.Store) if isinstance(one.base.type, Pack))
                    self.varying |= (defined(node) | reads(lanes)) - alike
        self.names = [{one: replace(one, authored=False) for one in self.varying} for _ in range(1, ROWS)]
        self.is_own = [Symbol("is_own", BOOL, const=True) for _ in self.names]
        self.alike = alike

    def differs(self, stmt: Stmt) -> bool:
        """Whether each row needs a copy of the whole of it."""
        if isinstance(stmt, ir.Loop):
            return bool(reads((*stmt.start, stmt.condition, *stmt.step)) & self.varying)
        if isinstance(stmt, ir.If | ir.Block):
            return bool(reads(operands(stmt)) & self.varying)
        return _is_effect(stmt) or bool((reads(stmt) | defined(stmt)) & self.varying)

    def keep_together(self, body: Body) -> bool:
        """A row that is not the warp's own may see other data, which must then steer no access or shuffle."""
        for node in walk(body):
            if isinstance(node, ir.Loop) and self.differs(node):
                return False
            is_choice = isinstance(node, ir.If) or (isinstance(node, Expr) and ir.short_circuits(node))
            if is_choice and reads(operands(node)[0]) & self.varying:
                tested = set(map(id, walk(operands(node)[0])))
                if any(id(one) not in tested and _is_delicate(one) for one in walk(node)):
                    return False
        return True

    def places(self, limits: Sequence[Expr]) -> Iterator[Stmt]:
        for row, (names, is_own) in enumerate(zip(self.names, self.is_own, strict=True), 1):
            ahead = binary("+", read(self.at), number(row * APART, UNSIGNED))
            yield ir.Declare(is_own, rewrite(reduce(ir.conjunction, limits), substitution({self.at: ahead})))
            yield ir.Declare(names[self.at], ir.Select(read(is_own), ahead, read(self.at), type=UNSIGNED))

    def body(self, body: Body) -> Body:
        return tuple(new for stmt in body for new in self.statement(stmt))

    def with_shared_conversion(self, shared: dict[Expr, Symbol], node: Node) -> Node:
        match node:
            case ir.Convert(ir.Load(ir.Read(pack))) if (
                isinstance(pack.type, Pack) and not reads(node) & self.varying
            ):
                name = f"{pack.name.removesuffix('_lanes')}_value"
                return read(shared.setdefault(node, Symbol(name, node.type, const=True)))
        return node

    def statement(self, stmt: Stmt) -> Iterator[Stmt]:
        if (isinstance(stmt, ir.Declare) and stmt.symbol in self.alike) or not self.differs(stmt):
            yield map_bodies(stmt, self.body)
            return
        shared: dict[Expr, Symbol] = {}
        stmt = (
            rewrite(stmt, partial(self.with_shared_conversion, shared))
            if isinstance(stmt, ir.Assign)
            else stmt
        )
        yield from (ir.Declare(symbol, value) for value, symbol in shared.items())
        yield stmt
        for names, is_own in zip(self.names, self.is_own, strict=True):
            yield rewrite(rewrite(stmt, substitution(names)), partial(_only_if, is_own))


def _only_if(is_own: Symbol, node: Node) -> Node:
    return ir.If(read(is_own), (node,)) if isinstance(node, Stmt) and _is_effect(node) else node


def _is_effect(stmt: Stmt) -> bool:
    if isinstance(stmt, ir.Store):
        return is_address(stmt.base)
    return isinstance(stmt, ir.Atomic | ir.Report) or (
        isinstance(stmt, ir.Evaluate) and isinstance(stmt.call, ir.Helper)
    )


def _is_delicate(node: Node) -> bool:
    is_load = isinstance(node, ir.Load) and is_address(node.base)
    return is_load or isinstance(node, ir.Collective | ir.Helper | ir.Foreign | ir.Break | ir.Continue)
