"""Puts the members of an OpenCL vector back together, where the same is done to each.

    x_x = x_members.s0; x_y = x_members.s1;
    store(&y[i], {a * x_x, a * x_y});        ->        store(&y[i], a * x_members);

In a packed entry each member is a pack, and they become one vector in the order of memory, so nothing is
shuffled. Values are worked out anew at the store, from variables that have not changed since.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol
from halfconv.ir.traverse import (
    changed,
    contains,
    copied,
    declared,
    defined,
    find,
    map_bodies,
    operands,
    reads,
    walk,
    without_variables,
)
from halfconv.ir.types import FLOAT, Pack, is_narrow, lane_type
from halfconv.passes.elementwise import EXACT_IF_NARROW, divides_integers, vector_operation

_ON_PACKS = (*EXACT_IF_NARROW, "and", "or", "not", "select", "rounded", "widened")
_STORES = {"store": "store", "store_any": "store_any", "store_members": "store_any"}
_WIDTHS = (2, 4, 8, 16)
_MOST_DEPTH = 40

Changes = Mapping[Symbol, int]  # The position of the statement that last changed each.


@dataclass(frozen=True)
class _Value:
    """An expression, as it was at one statement."""

    expr: Expr
    changes: Changes


def join_members(function: Function) -> Function:
    if not any(map(_members_stored, find(function.body, ir.Evaluate))):
        return function
    body = _Joiner(function.body).joined()
    added = set(declared(body)) - set(declared(function.body))
    return replace(function, body=without_variables(body, (_needed(function.body) | added) - _needed(body)))


def _members_stored(stmt: Stmt) -> ir.Aggregate | None:
    match stmt:
        case ir.Evaluate(ir.Helper(name, (_, ir.Aggregate(items) as members))) if name in _STORES:
            return members if len(items) * _lanes(items[0]) in _WIDTHS else None
    return None


class _Joiner:
    def __init__(self, body: Body) -> None:
        self.body, self.output = body, list[Stmt]()
        self.history: list[Changes] = [{}]  # Before each statement.
        self.wholes: dict[Symbol, Symbol] = {}  # For the packs of `load_members`, the same in memory's order.
        self.variables: dict[tuple[int, ...], Symbol] = {}  # By the statements that set their members.

    def joined(self) -> Body:
        for position, stmt in enumerate(self.body):
            self.output.append(self.statement(stmt))
            match stmt:
                case ir.Declare(
                    symbol, ir.Helper("load_members", arguments, type=Pack(Pack(lane, width), count))
                ) if width * count in _WIDTHS:
                    whole = self.wholes[symbol] = replace(symbol, type=Pack(lane, width * count))
                    self.output.append(ir.Declare(whole, ir.Helper("load_any", arguments, type=whole.type)))
            self.history.append({**self.history[-1], **dict.fromkeys(_changed_by(stmt), position)})
        return tuple(self.output)

    def statement(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, ir.Loop):
            return changed(stmt, body=_Joiner(stmt.body).joined())
        if not (members := _members_stored(stmt)):
            return map_bodies(stmt, lambda body: _Joiner(body).joined())
        assert isinstance(stmt, ir.Evaluate) and isinstance(stmt.call, ir.Helper)
        values = self.join([_Value(item, self.history[-1]) for item in members.items], 0)
        if values is None or isinstance(values, ir.Aggregate):
            return stmt
        name = _STORES[stmt.call.name]
        return replace(stmt, call=replace(stmt.call, name=name, arguments=(stmt.call.arguments[0], values)))

    def join(self, members: Sequence[_Value], depth: int, is_term: bool = False) -> Expr | None:
        """`is_term` says that they stand in a sum, with which a product may be fused."""
        first = members[0].expr
        if depth > _MOST_DEPTH or any(one.expr.type != first.type for one in members):
            return None
        type_ = Pack(lane_type(first.type), len(members) * _lanes(first))
        must_open = is_term and any(_is_product(one.expr) for one in members)
        gathered = None if must_open else self.gathered(members, type_)
        if gathered and not isinstance(gathered, ir.Aggregate):
            return gathered
        return self.operation(members, type_, depth) or self.variable(members, type_, depth) or gathered

    def operation(self, members: Sequence[_Value], type_: Pack, depth: int) -> Expr | None:
        first = members[0].expr
        name = _operation_of(first)
        if name is None or any(
            (_operation_of(one.expr), type(one.expr)) != (name, type(first)) for one in members
        ):
            return None
        parts = []
        for group in zip(
            *([_Value(part, one.changes) for part in operands(one.expr)] for one in members), strict=True
        ):
            if (part := self.join(group, depth + 1, name in ("add", "sub", "neg"))) is None:
                return None
            parts.append(part)
        if isinstance(first, ir.Call) and lane_type(first.arguments[0].type) == FLOAT:
            return ir.Call(name, tuple(parts), first.op, type=type_)
        return ir.Helper(name, tuple(parts), type=type_)

    def variable(self, members: Sequence[_Value], type_: Pack, depth: int) -> Expr | None:
        """From the statements that gave those variables their values."""
        positions, values = [], []
        for member in members:
            position = member.changes.get(member.expr.symbol) if isinstance(member.expr, ir.Read) else None
            stmt = None if position is None else self.body[position]
            if position is None or not isinstance(stmt, ir.Declare | ir.Assign) or stmt.value is None:
                return None
            positions.append(position)
            values.append(_Value(stmt.value, self.history[position]))
            name = stmt.symbol.name.rpartition(".")[0] or stmt.symbol.name
        key = tuple(positions)
        if key not in self.variables:
            value = self.join(values, depth + 1)
            if value is None or isinstance(value, ir.Read):
                return value
            self.variables[key] = Symbol(name, type_, const=True)
            self.output.append(ir.Declare(self.variables[key], value))
        return ir.read(self.variables[key])

    def gathered(self, members: Sequence[_Value], type_: Pack) -> Expr | None:
        """Lane by lane, unless they are all one value, or are the lanes of one vector in order."""
        lanes = [self.lane(one, lane) for lane in range(_lanes(members[0].expr)) for one in members]
        found = [lane for lane in lanes if lane is not None]
        if len(found) < len(lanes):
            return None
        match found[0]:
            case first if all(_is_same(lane, first) for lane in found):
                return ir.Helper("broadcast", (first,), type=type_)
            case ir.Load(ir.Read() as whole) if whole.type == type_:
                if found == [ir.load(whole, ir.number(lane)) for lane in range(type_.width)]:
                    return whole
        return ir.Aggregate(tuple(map(copied, found)), type=type_)

    def lane(self, member: _Value, lane: int) -> Expr | None:
        """If it would still have that value."""
        expr, now = member.expr, self.history[-1]
        if any(member.changes.get(symbol) != now.get(symbol) for symbol in reads(expr)):
            return None
        # Memory may have changed too, and it may stand on a side of `?:` that is not taken.
        reaches_memory = any(not isinstance(load.base.type, Pack) for load in find(expr, ir.Load))
        is_opaque = contains(expr, ir.Foreign, ir.Collective) or any(
            one.function for one in find(expr, ir.Call)
        )
        if reaches_memory or is_opaque or divides_integers(expr):
            return None
        match expr:
            case ir.Helper("broadcast", (value,)):
                return value
            case ir.Read(type=Pack()):
                return ir.load(expr, ir.number(lane))
            case ir.Load(ir.Read(symbol), ir.Literal(position)) if symbol in self.wholes:
                assert isinstance(symbol.type, Pack)
                return ir.load(
                    ir.read(self.wholes[symbol]), ir.number(lane * symbol.type.width + int(position))
                )
        return None if isinstance(expr.type, Pack) else expr


def _lanes(member: Expr) -> int:
    return member.type.width if isinstance(member.type, Pack) else 1


def _is_same(one: Expr, other: Expr) -> bool:
    """Zeros of either sign are equal, and so are macros that another build may tell apart."""

    def spelling(expr: Expr) -> list[object]:
        return [(node.macro, repr(getattr(node, "value", None))) for node in find(expr, Expr)]

    return one == other and spelling(one) == spelling(other)


def _operation_of(expr: Expr) -> str | None:
    match expr:
        case ir.Helper(name) | ir.Call(name, type=Pack()):
            return name if name in _ON_PACKS else None
        case ir.Call(name, (first, *_), _, None) if is_narrow(first.type):
            return name if name in EXACT_IF_NARROW else None
        case ir.Convert(operand) if is_narrow(expr.type) and operand.type == FLOAT:
            return "rounded"
        case ir.Select() if is_narrow(expr.type):
            return "select"
    return vector_operation(expr)


def _is_product(expr: Expr) -> bool:
    name = _operation_of(expr)
    return name == "mul" or (name == "neg" and _is_product(operands(expr)[0]))


def _changed_by(stmt: Stmt) -> set[Symbol]:
    stores = (store.base for store in find(stmt, ir.Store) if isinstance(store.base.type, Pack))
    return defined(stmt) | reads(list(stores))


def _needed(body: Body) -> set[Symbol]:
    """The variables whose values go anywhere but into unneeded variables."""
    needed: set[Symbol] = set()
    feeds: list[tuple[Symbol, set[Symbol]]] = []
    for stmt in find(body, Stmt):
        if isinstance(stmt, ir.Declare | ir.Assign) and not any(map(ir.has_effects, walk(stmt))):
            feeds.append((stmt.symbol, reads(stmt)))
        else:
            needed |= reads(operands(stmt)) | set(filter(None, [getattr(stmt, "symbol", None)]))
    while more := set().union(*(sources for symbol, sources in feeds if symbol in needed)) - needed:
        needed |= more
    return needed
