"""Runs a step for all the lanes of a pack.

    sum += x_value * x_value;          for (lane = 0; lane < 8; ++lane) sum += x_lanes[lane] * x_lanes[lane];
    y_value = __hmul(x_value, a);  ->  y_lanes = hmul(x_lanes, a_lanes);

Each statement is done for every lane before the next is, which independent iterations allow. Arithmetic in
16 bits is done on pairs, and gives each lane the bits that it would get alone.
"""

from collections.abc import Mapping

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Node, Stmt, Symbol, read
from halfconv.ir.traverse import (
    contains,
    copied,
    declared,
    find,
    map_operands,
    operands,
    reads,
    rewrite,
    walk,
)
from halfconv.ir.types import FLOAT, INT, Pack, is_narrow
from halfconv.passes.elementwise import divides_integers
from halfconv.passes.memory.walks.pairs import Pairs
from halfconv.passes.memory.walks.rows import Step
from halfconv.passes.widen import over_lanes


def in_lanes(step: Step, packs: Mapping[Symbol, Expr], first: Expr, pairs: Pairs) -> tuple[Body, Body]:
    """What is needed once before the loop, and the step. `first` is the counter in the first lane."""
    own = [stmt.symbol for stmt in step.body if isinstance(stmt, ir.Declare)]
    trial = _Laner(step, packs, first, pairs, own)
    users = [{one.name for one in reads(stmt) if one in trial.made} for stmt in trial.output]
    whole = {one.name for stmt in trial.output if not isinstance(stmt, ir.Loop) for one in reads(stmt)}
    whole |= {one.name for one in trial.made if sum(one.name in used for used in users) > 1}
    whole |= {one.name for one in trial.set_whole}
    final = _Laner(step, packs, first, pairs, [one for one in own if _pack_name(one) in whole])
    return tuple(ir.Declare(symbol, value) for value, symbol in final.fixed.items()), tuple(final.output)


def _pack_name(symbol: Symbol) -> str:
    return f"{symbol.name.removesuffix('_value')}_lanes"


def pack_for(symbol: Symbol, width: int, const: bool = False) -> Symbol:
    return Symbol(_pack_name(symbol), Pack(symbol.type, width), const=const)


def set_pack(pack: Expr, value: Expr) -> Stmt:
    if isinstance(pack, ir.Load):
        return ir.Store(copied(pack.base), copied(pack.index), value)
    assert isinstance(pack, ir.Read)
    return ir.Assign(pack.symbol, value)


class _Laner:
    def __init__(
        self, step: Step, packs: Mapping[Symbol, Expr], first: Expr, pairs: Pairs, own: list[Symbol]
    ) -> None:
        """`own` has the step's variables that are to be packs. The others live in one loop over lanes."""
        self.width, self.counter, self.first, self.pairs = step.walk.width, step.walk.counter, first, pairs
        made = {symbol: pack_for(symbol, self.width) for symbol in own}
        self.made, self.set_whole = set(made.values()), set[Symbol]()
        self.packs = {**packs, **{symbol: read(pack) for symbol, pack in made.items()}}
        self.folded = {fold.symbol for fold in step.walk.folds}
        self.varying = {*packs, *declared(step.body), self.counter, *self.folded}
        self.lane = Symbol("lane", INT)
        self.fixed: dict[Expr, Symbol] = {}
        self.output: list[Stmt] = []
        self.pending: list[Stmt] = []  # For each lane.
        for stmt in step.body:
            self.statement(stmt)
        self.flush()

    def flush(self) -> None:
        if all(isinstance(stmt, ir.Comment) for stmt in self.pending):
            self.output += self.pending
        else:
            self.output.append(over_lanes(self.lane, self.width, tuple(self.pending)))
        self.pending = []

    def emit(self, stmt: Stmt) -> None:
        self.flush()
        self.output.append(stmt)

    def statement(self, stmt: Stmt) -> None:
        if (paired := self.pairs.of(stmt)) and all(map(self.can_speculate, paired.operands)):
            self.emit(self.pairs.update(paired, tuple(map(self.as_pack, paired.operands))))
            return
        if isinstance(stmt, ir.Declare | ir.Assign) and (pack := self.packs.get(stmt.symbol)):
            own = pack.symbol if isinstance(stmt, ir.Declare) and isinstance(pack, ir.Read) else None
            if stmt.value and (self.is_wide(stmt.value) or self.is_pack(stmt.value)):
                value = self.as_pack(stmt.value)
                self.set_whole |= reads(pack)
                self.emit(ir.Declare(own, value) if own else set_pack(pack, value))
                return
            self.output += [ir.Declare(own)] if own else []
            if not stmt.value:
                self.set_whole |= reads(pack)
                return
        new = rewrite(map_operands(stmt, self.with_pairs), self.in_lane)
        self.pending.append(new)

    def in_lane(self, node: Node) -> Node:
        match node:
            case ir.Read(symbol) if symbol in self.packs:
                return ir.load(copied(self.packs[symbol]), read(self.lane), node.span)
            case ir.Read(symbol) if symbol is self.counter:
                return ir.binary("+", copied(self.first), ir.converted(read(self.lane), symbol.type))
            case ir.Declare(symbol, Expr() as value) | ir.Assign(symbol, value) if symbol in self.packs:
                return ir.Store(copied(self.packs[symbol]), read(self.lane), value, sugar=node.sugar)
        return node

    def is_pack(self, expr: Expr) -> bool:
        return isinstance(expr, ir.Read) and expr.symbol in self.packs

    def can_speculate(self, expr: Expr) -> bool:
        calls_users = any(call.function for call in find(expr, ir.Call))
        return not (calls_users or contains(expr, ir.Load, ir.Foreign) or divides_integers(expr))

    def is_wide(self, expr: Expr) -> bool:
        """Whether one operation on packs gives it in all lanes."""
        if not reads(expr) & self.varying or reads(expr) & self.folded:
            return False
        match expr:
            case ir.Call(_, arguments, _, None):
                return any(is_narrow(argument.type) for argument in arguments)
            case ir.Convert(operand):
                return is_narrow(expr.type) and operand.type == FLOAT
            case ir.Select(_, chosen, other):
                return is_narrow(expr.type) and self.can_speculate(chosen) and self.can_speculate(other)
        return False

    def with_pairs(self, expr: Expr) -> Expr:
        """Its operations on pairs are done beforehand."""
        if self.is_wide(expr):
            pack = Symbol("result", Pack(expr.type, self.width), const=True)
            self.emit(ir.Declare(pack, self.as_pack(expr)))
            return ir.load(read(pack), read(self.lane))
        is_sure = not ir.short_circuits(expr) or self.can_speculate(expr)
        return map_operands(expr, self.with_pairs) if is_sure else expr

    def as_pack(self, expr: Expr) -> Expr:
        type_ = Pack(expr.type, self.width)
        if isinstance(expr, ir.Read) and expr.symbol in self.packs:
            return copied(self.packs[expr.symbol])
        if not reads(expr) & self.varying:
            everywhere = ir.Helper("broadcast", (expr,), type=type_)
            if not self.can_speculate(expr):
                return everywhere
            name = next(
                (f"{one.symbol.name}_lanes" for one in walk(expr) if isinstance(one, ir.Read)), "same"
            )
            return read(self.fixed.setdefault(everywhere, Symbol(name, type_, const=True)))
        if self.is_wide(expr):
            name = getattr(expr, "name", "select" if isinstance(expr, ir.Select) else "rounded")
            return ir.Helper(name, tuple(map(self.as_pack, operands(expr))), type=type_)
        value, pack = rewrite(self.with_pairs(expr), self.in_lane), Symbol("result", type_)
        self.output.append(ir.Declare(pack))
        self.pending.append(ir.Store(read(pack), read(self.lane), value))
        return read(pack)
