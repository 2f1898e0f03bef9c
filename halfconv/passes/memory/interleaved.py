"""Shows packing that a thread's neighbouring elements are the members of a vector.

    gray[i] = p[3 * i] + p[3 * i + 1] + p[3 * i + 2];        ->        gray[i] = v[i].x + v[i].y + v[i].z;

The vectors of neighbouring threads are contiguous, so a packed thread moves them all at once, even where
one thread's three elements fit no access. The view exists only in the IR: afterwards each use of it is
an index into the buffer again.
"""

from dataclasses import replace
from typing import NamedTuple

from halfconv.analysis.aliasing import Site, sites_of
from halfconv.analysis.lanes import Lanes
from halfconv.analysis.overlap import plus, simplified
from halfconv.analysis.patterns import ACCESS_BYTES
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Symbol
from halfconv.ir.traverse import N, changed, copied, find, map_bodies, map_operands, operands, reads, walk
from halfconv.ir.types import (
    BOOL,
    Array,
    Pointer,
    Vector,
    bits_of,
    count_of,
    element_of,
    is_integer,
    vector_of,
)
from halfconv.passes.coordinates import coordinate_shapes
from halfconv.passes.holding import variable_for
from halfconv.passes.memory.changes import Offers
from halfconv.passes.memory.colours import Group, Member
from halfconv.passes.memory.groups import Grouper
from halfconv.passes.memory.registers import is_movable
from halfconv.passes.memory.tunings import is_small
from halfconv.passes.memory.unswitch import usual_path
from halfconv.passes.structure import structured
from halfconv.passes.vectors import row_of
from halfconv.passes.versions import without_newly_unread
from halfconv.plan import Plan

_VIEW = "interleaved elements"  # No struct can have this name.
_MOST_MEMBERS = 8
_LARGEST_CONSTANT = 1 << 28  # A larger one may be there to make an index wrap.


def as_vectors(function: Function) -> Function:
    return _viewed(function, None)


def as_judged(function: Function, plan: Plan) -> Function:
    """What the choice of a width should look at: the usual path, with the vectors that packing improves."""
    viewed = _viewed(function, plan)
    if viewed is function:
        return function
    viewed = usual_path(viewed)
    shaped = structured(viewed)
    lanes = Lanes(shaped, 2, coordinate_shapes(2))
    # Lanes that may disagree run under a mask, and then each moves its own elements.
    tests = (
        stmt.condition
        for stmt in walk(shaped.body)
        if isinstance(stmt, ir.If | ir.Loop) and any(map(_is_view, find(stmt, ir.Convert)))
    )
    compared = (
        side
        for test in tests
        for one in find(test, ir.Binary)
        if one.op in ir.COMPARISONS
        for side in operands(one)
    )
    return function if any(lanes.shape(side).stride is None for side in compared) else viewed


def viewed_buffers(function: Function) -> list[str]:
    views = filter(_is_view, find(function.body, ir.Convert))
    return list(dict.fromkeys(symbol.name for view in views for symbol in reads(view)))


def _viewed(function: Function, plan: Plan | None) -> Function:
    products = (
        node for node in find(function.body, ir.Binary) if node.op in ("*", "<<") and is_integer(node.type)
    )
    factors = (_literal(side) for node in products for side in operands(node))
    if not any(factor and 1 <= factor.value <= _MOST_MEMBERS for factor in factors) or not is_small(function):
        return function
    viewer = _Viewer(function, plan)
    viewed = viewer.function()
    if viewed is function or viewer.fills_accesses:
        return function
    return replace(viewed, body=without_newly_unread(viewed.body, function.body))


def _literal(factor: Expr) -> ir.Literal | None:
    inner = factor.operand if isinstance(factor, ir.Convert) and bits_of(factor.type) >= 32 else factor
    return inner if isinstance(inner, ir.Literal) and is_integer(inner.type) else None


def _is_view(expr: Expr) -> bool:
    vector = vector_of(expr.type)
    return isinstance(expr, ir.Convert) and vector is not None and vector.name == _VIEW


def without_views(function: Function) -> Function:
    def start_of(row: ir.Row, view: ir.Convert) -> tuple[Expr, Expr]:
        count = ir.number(count_of(element_of(view.type)), row.index.type)
        return expression(view.operand), simplified(ir.binary("*", count, expression(row.index)))

    def flat(node: N) -> N:
        match node:
            case ir.Load(ir.Row(ir.Convert() as view) as row, ir.Literal(int(member))) | ir.Store(
                ir.Row(ir.Convert() as view) as row, ir.Literal(int(member))
            ) if _is_view(view):
                buffer, start = start_of(row, view)
                return map_operands(changed(node, base=buffer, index=plus(start, member)), expression)
        return map_operands(node, expression)

    def expression(expr: Expr) -> Expr:
        if isinstance(expr, ir.Row) and isinstance(expr.base, ir.Convert) and _is_view(expr.base):
            return ir.address(*start_of(expr, expr.base))
        return flat(expr)

    def statements(body: Body) -> Body:
        return tuple(map_bodies(flat(stmt), statements) for stmt in body)

    return replace(function, body=statements(function.body))


class _Split(NamedTuple):
    buffer: Expr
    position: Expr  # In vectors.
    member: int
    macros: list[ir.Literal]  # Whose values it rests on.


class _Viewer(Grouper):
    """With a plan, it works on a kernel that is not yet narrowed, and the result is only to be looked at."""

    def __init__(self, function: Function, plan: Plan | None) -> None:
        super().__init__(function, Offers())
        steady = {symbol for site in sites_of(function.body) for symbol, _ in site.known}
        declarations = (one for one in find(function.body, ir.Declare) if one.symbol in steady)
        self.values, self.plan = {one.symbol: one.value for one in declarations if one.value}, plan
        self.fills_accesses = False  # Whether one thread does so by itself, and so would lose by packing.

    def wants(self, group: Group) -> bool:
        if self.plan:
            is_narrowed = self.aliases.name_of(group.first.node) in self.plan.narrowed
            size = group.width * bits_of(self.plan.stored if is_narrowed else group.first.type) // 8
            self.fills_accesses |= size % ACCESS_BYTES == 0
        return True

    def member_of(self, site: Site, width: int) -> Member | None:
        found = self.split(site, width)
        return Member(found.member) if found else None

    def split(self, site: Site, count: int) -> _Split | None:
        buffer, index = site.base, site.index
        if isinstance(index, ir.Literal) and not index.name and not index.assumes:  # `p = x + 3 * i; p[1]`.
            start = self.values.get(buffer.symbol, buffer) if isinstance(buffer, ir.Read) else buffer
            buffer, offset = ir.subscript(start)
            index = plus(offset, int(index.value))
        is_flat = (
            isinstance(buffer, ir.Read)
            and isinstance(buffer.type, Pointer)
            and buffer.type.element == site.type
        )
        if not is_flat or count > _MOST_MEMBERS or site.type == BOOL:
            return None
        division = _Division(count, self.values)
        found = division.of(index)
        if found is None or not division.is_exact or not is_movable(site.node, self.aliases):
            return None
        whole, rest = found
        return _Split(buffer, simplified(plus(whole, rest // count)), rest % count, division.macros)

    def macros_of(self, group: Group) -> list[ir.Literal]:
        splits = filter(None, (self.split(site, group.width) for site in group.members))
        return [macro for split in splits for macro in split.macros]

    def row(self, group: Group) -> ir.Row:
        site = next(site for site in group.members if not site.choices and not site.loops)
        found, count = self.split(site, group.width), group.width
        assert found and isinstance(found.buffer.type, Pointer)
        # Alignment would tell packing that two vectors cannot partly overlap. To the judge it gives a width.
        vector = Vector(_VIEW, tuple(map(str, range(count))), count & -count if self.plan else 1)
        type_ = replace(found.buffer.type, element=Array(site.type, count, vector))
        return row_of(ir.Convert(copied(found.buffer), type=type_), copied(found.position))

    def variables(self, group: Group, ending: str) -> list[Symbol]:
        name = self.aliases.name_of(group.first.node)
        return [
            replace(variable_for(group.first.node, f"{name}_{ending}{number}"), const=True)
            for number in range(group.width)
        ]

    def loaded(self, group: Group) -> tuple[Body, list[Expr]]:
        variables, span = self.variables(group, "at"), group.first.node.span
        loads = (ir.load(self.row(group), ir.number(number), span) for number in range(group.width))
        return tuple(map(ir.Declare, variables, loads)), list(map(ir.read, variables))

    def stored(self, group: Group, stores: list[ir.Store], are_adjacent: bool) -> list[Body]:
        variables = self.variables(group, "new")
        result: list[Body] = [
            (ir.Declare(variables[member.number], store.value, span=store.span),)
            for member, store in zip(group.members.values(), stores, strict=True)
        ]
        result[-1] += tuple(
            ir.Store(self.row(group), ir.number(number), ir.read(variable), span=stores[0].span)
            for number, variable in enumerate(variables)
        )
        return result


class _Division:
    """Writes an index as `count * whole + rest`, with a constant `rest`."""

    def __init__(self, count: int, values: dict[Symbol, Expr]) -> None:
        self.count, self.values = count, values
        self.macros: list[ir.Literal] = []
        self.is_exact = False  # Whether some variable has `count` itself for a factor.

    def of(self, index: Expr) -> tuple[Expr, int] | None:
        match index:
            case ir.Literal(int(value), None) if abs(value) < _LARGEST_CONSTANT and not index.assumes:
                return ir.number(0, index.type), value
            case ir.Read(symbol) if symbol in self.values:
                return self.of(self.values[symbol])
            case ir.Convert(operand) if (
                is_integer(operand.type) and bits_of(index.type) >= bits_of(operand.type) >= 32
            ):
                # The rest is made small first: unsigned parts may wrap, and their sum be right.
                if found := self.of(operand):
                    whole = plus(found[0], found[1] // self.count)
                    return ir.converted(whole, index.type), found[1] % self.count
            case ir.Binary("+" | "-" as op, left, right) if is_integer(index.type):
                if (first := self.of(left)) and (second := self.of(right)):
                    return ir.binary(op, first[0], second[0]), first[1] + (
                        second[1] if op == "+" else -second[1]
                    )
            case ir.Binary("*", left, right):
                return self.product(left, right) or self.product(right, left)
            case ir.Binary("<<", left, ir.Literal(int(places), None)) if (
                1 << min(max(places, 0), 8) == self.count
            ):
                self.is_exact = True
                return left, 0
        return None

    def product(self, factor: Expr, other: Expr) -> tuple[Expr, int] | None:
        literal = _literal(factor)
        if literal and literal.value == self.count and not literal.assumes and not _literal(other):
            self.macros += [literal] * bool(literal.name)
            self.is_exact = True
            return other, 0
        found = None if literal else self.of(factor)
        return (ir.binary("*", found[0], other), 0) if found and found[1] == 0 else None
