"""Where a thread's accesses go, in terms of its own variables, and which of them may reach one element."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from halfconv.analysis.buffers import Buffers, holds_pointers
from halfconv.analysis.polynomial import Atom, Polynomial, launched_form
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Node, Stmt, Symbol
from halfconv.ir.traverse import Tree, assigned, contains, find, operands, reads, rewrite, substitution
from halfconv.ir.types import (
    Array,
    Pointer,
    Scalar,
    Type,
    bits_of,
    element_of,
    is_index,
    is_narrow,
    vector_of,
)

Transfer = ir.Load | ir.Store
COHERENT = ("__ldcg", "__ldcv", "__stcg", "__stwt")  # These bypass a cache; the others are only hints.


@dataclass(frozen=True)
class Place:
    """Two places can be compared only where the variables in them have one value."""

    root: Expr
    offset: Polynomial  # In scalars.

    @staticmethod
    def at(base: Expr, index: Expr) -> "Place":
        offset = launched_form(index) * _scalars_in(element_of(base.type))
        match base:
            case ir.Binary("+", start, step) | ir.Row(start, step):
                inner = Place.at(start, step)
                return Place(inner.root, inner.offset + offset)
        return Place(base, offset)

    @staticmethod
    def of(access: Transfer) -> "Place":
        """Nodes never change, and passes ask again and again, so each keeps its answer."""
        if "_place" not in vars(access):
            vars(access)["_place"] = Place.at(access.base, access.index)
        found: Place = vars(access)["_place"]
        return found

    def is_at(self, node: Node) -> bool:
        return isinstance(node, Transfer) and Place.of(node) == self

    def is_in(self, tree: Tree, kind: type[Node] = Node) -> bool:
        return any(map(self.is_at, find(tree, kind)))

    def past(self, other: "Place") -> int | None:
        """How many scalars it lies beyond `other`, if that is a constant."""
        return (self.offset - other.offset).constant if self.root == other.root else None


def _scalars_in(type_: Type) -> Polynomial:
    if not isinstance(type_, Array):
        return Polynomial.of(1)
    is_fixed = (
        type_.vector or type_.is_bare
    )  # Any other length may be a macro's, and differ in another build.
    length = type_.length if is_fixed else Atom(f"length of {type_}", "constant", type_.length)
    return Polynomial.of(length) * _scalars_in(type_.element)


@dataclass(frozen=True, eq=False)
class Site:
    """An access as it is seen from the start of some statements, with the indices they declare spelt out."""

    node: Transfer
    base: Expr
    index: Expr
    position: int  # Of the statement that holds it.
    loops: tuple[ir.Loop, ...] = ()
    choices: tuple[tuple[Node, int], ...] = ()  # Each `if`, `?:`, `&&` or `||` around it, and the side.
    is_rare: bool = False  # It happens only when a test has found that arguments overlap.
    known: tuple[tuple[Symbol, Expr], ...] = ()  # The indices declared before it.

    @property
    def writes(self) -> bool:
        return isinstance(self.node, ir.Store)

    @property
    def type(self) -> Type:
        return element_of(self.base.type)

    @property
    def address(self) -> Expr:
        return ir.address(self.base, self.index)

    @cached_property
    def place(self) -> Place:
        return Place.at(self.base, self.index)

    def spelt_out(self, expr: Expr) -> Expr:
        return rewrite(expr, substitution(dict(self.known))) if self.known else expr

    def shares_loop(self, other: "Site") -> bool:
        return bool(self.loops and other.loops) and self.loops[0] is other.loops[0]

    def excludes(self, other: "Site") -> bool:
        """Whether they stand on different sides of one choice."""
        return any(a is b and x != y for (a, x), (b, y) in zip(self.choices, other.choices, strict=False))


def alias_flags(tree: Tree) -> set[Symbol]:
    """The variables that say whether a test at run time has found that arguments overlap."""
    declarations = find(tree, ir.Declare)
    return {
        one.symbol
        for one in declarations
        if isinstance(one.value, ir.Helper) and one.value.name == "whenever"
    }


def needs_flag(condition: Expr, flags: set[Symbol]) -> bool:
    """Whether it is false unless one of them is set."""
    match condition:
        case ir.Binary("&&" | "||" as op, left, right):
            return (any if op == "&&" else all)(needs_flag(side, flags) for side in (left, right))
    return isinstance(condition, ir.Read) and condition.symbol in flags


def sites_of(body: Body, flags: frozenset[Symbol] | set[Symbol] = frozenset()) -> list[Site]:
    """In the order in which they happen."""
    return list(_Walker(body, set(flags)).body(body, _Scope(), True))


@dataclass(frozen=True)
class _Scope:
    position: int = 0
    loops: tuple[ir.Loop, ...] = ()
    choices: tuple[tuple[Node, int], ...] = ()
    is_rare: bool = False
    known: tuple[tuple[Symbol, Expr], ...] = ()

    def on_side(self, choice: Node, side: int, is_rare: bool = False) -> "_Scope":
        return replace(self, choices=(*self.choices, (choice, side)), is_rare=self.is_rare or is_rare)

    def spelt_out(self, expr: Expr) -> Expr:
        return rewrite(expr, substitution(dict(self.known))) if self.known else expr


class _Walker:
    def __init__(self, body: Body, flags: set[Symbol]) -> None:
        self.flags, self.changing = flags, assigned(body)

    def body(self, body: Body, scope: _Scope, is_outermost: bool = False) -> Iterator[Site]:
        last_set = {symbol: k for k, stmt in enumerate(body) for symbol in assigned(stmt)}
        for position, stmt in enumerate(body):
            scope = replace(scope, position=position) if is_outermost else scope
            yield from self.statement(stmt, scope)
            if not isinstance(stmt, ir.Declare) or stmt.value is None or stmt.symbol in self.changing:
                continue
            if is_index(stmt.symbol.type) and is_arithmetic(stmt.value):
                value = scope.spelt_out(stmt.value)
                keeps_type = not isinstance(value.type, Pointer | Array) or element_of(
                    value.type
                ) == element_of(stmt.symbol.type)
                if keeps_type and all(last_set.get(symbol, -1) < position for symbol in reads(value)):
                    scope = replace(scope, known=(*scope.known, (stmt.symbol, value)))

    def statement(self, stmt: Stmt, scope: _Scope) -> Iterator[Site]:
        match stmt:
            case ir.If(condition, then, otherwise):
                yield from self.node(condition, scope)
                yield from self.body(then, scope.on_side(stmt, 0, needs_flag(condition, self.flags)))
                yield from self.body(otherwise, scope.on_side(stmt, 1))
            case ir.Loop(start, condition, body, step):
                yield from self.body(start, scope)
                inner = replace(scope, loops=(*scope.loops, stmt))
                # A test and a step see the counter one step beyond its range.
                yield from self.node(condition, inner.on_side(condition, 0))
                yield from self.body(body, inner)
                yield from self.body(step, inner.on_side(condition, 0))
            case ir.Block(body):
                yield from self.body(body, scope)
            case _:
                yield from self.node(stmt, scope)

    def node(self, node: Node, scope: _Scope) -> Iterator[Site]:
        chooses = isinstance(node, Expr) and ir.short_circuits(node)
        for side, operand in enumerate(operands(node)):
            yield from self.node(operand, scope.on_side(node, side) if chooses and side else scope)
        if isinstance(node, Transfer) and isinstance(node.base.type, Pointer | Array):
            base, index = scope.spelt_out(node.base), scope.spelt_out(node.index)
            yield Site(
                node, base, index, scope.position, scope.loops, scope.choices, scope.is_rare, scope.known
            )


def is_arithmetic(tree: Tree) -> bool:
    """Whether it gives one value wherever its variables have the same values."""
    return not contains(tree, ir.Load, ir.Foreign, ir.Collective, ir.Helper)


def lets_others_see(node: Node) -> bool:
    is_coherent = isinstance(node, Transfer) and node.intrinsic in COHERENT
    return is_coherent or isinstance(node, ir.Barrier) or ir.has_effects(node)


def hides_accesses(node: Node) -> bool:
    """Whether it may touch memory by other means than a `Load` or a `Store`, or signal to other threads."""
    if isinstance(node, ir.Helper) and node.name in (
        "whenever",
        "between",
        "overlap",
        "apart",
        "apart_or_same",
    ):
        return False
    if isinstance(node, ir.Foreign | ir.Call | ir.Report | ir.Helper):
        pointers = (one for one in operands(node) if isinstance(one.type, Pointer | Array))
        return lets_others_see(node) or any(reads(one) for one in pointers)
    is_volatile = isinstance(node, Transfer) and (
        getattr(node.base.type, "volatile", False) or any(symbol.volatile for symbol in reads(node.base))
    )
    return is_volatile or lets_others_see(node) or isinstance(node, ir.Atomic)


class Aliases:
    """With `among`, only those buffers are thought of."""

    def __init__(self, function: Function, among: set[Symbol] | None = None) -> None:
        self.buffers, self._among = Buffers(function), among

    def is_plain(self, access: Transfer) -> bool:
        """Whether it moves one number in global memory, with no hint and nothing that others wait on."""
        buffers = self.buffers.of(access.base)
        is_global = bool(buffers) and all(map(_is_global, buffers))
        is_number = isinstance(element_of(access.base.type), Scalar)
        return is_global and is_number and not access.intrinsic and not buffers & self.buffers.volatile.keys()

    def name_of(self, access: Transfer) -> str:
        return min(buffer.name for buffer in self.buffers.of(access.base)).rpartition("::")[2]

    def may_alias(self, one: Transfer, other: Transfer) -> bool:
        """Whatever their indices."""
        if _are_other_members(one.base, other.base) and one.index == other.index == ir.number(0):
            return False
        if are_other_lanes(one, other) and element_of(one.base.type) == element_of(other.base.type):
            return False
        return self.may_share_buffer(one, other)

    def may_share_buffer(self, one: Transfer, other: Transfer) -> bool:
        """Types do not tell, except that a narrowed buffer holds nothing else."""
        if is_narrow(element_of(one.base.type)) != is_narrow(element_of(other.base.type)):
            return False
        ours, theirs = self.buffers.of(one.base), self.buffers.of(other.base)
        if self._among is not None:
            ours, theirs = ours & self._among, theirs & self._among
        elif not ours or not theirs or any(holds_pointers(buffer.type) for buffer in ours | theirs):
            return True
        return any(_may_share(a, b) for a, b in product(ours, theirs))


def _is_global(buffer: Symbol) -> bool:
    """Constant memory has its own cache, and compilers know that no store reaches it."""
    if buffer.space == "module":
        return not buffer.const and not buffer.is_constant
    return buffer.space == "parameter" and getattr(buffer.type, "space", "") != "constant"


def _may_share(one: Symbol, other: Symbol) -> bool:
    is_global = {one.space, other.space} <= {"parameter", "module", "table"}
    is_free = isinstance(one.type, Pointer) or isinstance(other.type, Pointer)
    return one is other or (is_global and is_free and not one.restrict and not other.restrict)


def aligned_count(row: Expr) -> int:
    """How many members it has, if it is a vector that is aligned to its own size. Otherwise 0."""
    vector = vector_of(row.base.type) if isinstance(row, ir.Row) else None
    return vector.alignment if vector and len(vector.members) == vector.alignment else 0


def are_other_lanes(one: Transfer, other: Transfer) -> bool:
    """Two vectors that are aligned to their size are one and the same, or share nothing."""
    count = aligned_count(one.base)
    numbers = [ir.number(number) for number in range(count if count == aligned_count(other.base) else 0)]
    return one.index != other.index and one.index in numbers and other.index in numbers


def _are_other_members(one: Expr, other: Expr) -> bool:
    """Whether they are members of one struct, and share no byte."""
    if not isinstance(one, ir.Member) or not isinstance(other, ir.Member) or one.is_array or other.is_array:
        return False
    first, second = sorted((one, other), key=lambda member: member.offset)
    element = element_of(first.type)
    is_before = isinstance(element, Scalar) and first.offset + bits_of(element) // 8 <= second.offset
    return is_before and one.base == other.base and isinstance(one.base, ir.Read)
