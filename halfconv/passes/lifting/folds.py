"""Sums, maxima and minima as authors write them, and loops over the members of a team."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol, binary, converted, number, read
from halfconv.ir.traverse import Tree, find, reads, rewrite_body, substitution
from halfconv.ir.types import FLOAT, INT, UNSIGNED, Scalar, is_floating, is_narrow
from halfconv.passes.lifting.shares import is_constant


class Combination(NamedTuple):
    op: str  # "+", "max" or "min".
    left: Expr
    right: Expr
    compares: bool = False  # It is `left > right ? left : right` or the like, so a NaN on the right wins.


def combination(expr: Expr) -> Combination | None:
    if not isinstance(expr.type, Scalar) or expr.type.bits < 32 or is_narrow(expr.type):
        return None
    match expr:
        case ir.Binary("+", left, right):
            return Combination("+", left, right)
        case ir.Call(_, (left, right), "min" | "max" as op, None) if left.type == right.type == expr.type:
            return Combination(op, left, right)
        case ir.Select(ir.Binary("<" | "<=" | ">" | ">=" as op, left, right), chosen, other):
            if (chosen, other) in ((left, right), (right, left)):
                is_greater = (op[0] == ">") == (chosen == left)
                return Combination("max" if is_greater else "min", chosen, other, True)
    return None


def as_selection(stmt: ir.If) -> ir.Assign | ir.Store | None:
    """`if (x > most) most = x;` is `most = x > most ? x : most;`."""
    match code_of(stmt.then), code_of(stmt.otherwise):
        case [ir.Assign() | ir.Store() as update], ():
            old = read(update.symbol) if isinstance(update, ir.Assign) else ir.load(update.base, update.index)
            choice = ir.Select(stmt.condition, update.value, old, type=old.type)
            return replace(update, value=choice, sugar=None) if combination(choice) else None
    return None


def fold_in(tree: Tree, symbol: Symbol) -> Combination | None:
    """One of its updates, if all are alike and nothing else reads it. Their order is then free."""
    tested = {id(code_of(one.then)[0]): new for one in find(tree, ir.If) if (new := as_selection(one))}
    found, accounted = list[Combination](), 0
    for stmt in (one for one in find(tree, ir.Assign) if one.symbol is symbol):
        value, itself = tested.get(id(stmt), stmt).value, read(symbol)
        if _is_summand(value, symbol) and (one := combination(binary("+", itself, itself))):
            accounted += 1
        elif (one := combination(value)) and itself in (one.right, None if one.compares else one.left):
            accounted += 1 + (one.compares and id(stmt) not in tested)
        else:
            return None
        found.append(one)
    is_unseen = accounted == sum(one.symbol is symbol for one in find(tree, ir.Read))
    return found[0] if is_unseen and len({(one.op, one.compares) for one in found}) == 1 else None


def _is_summand(value: Expr, symbol: Symbol) -> bool:
    match value:
        case ir.Binary("+", left, right):
            return _is_summand(left, symbol) or _is_summand(right, symbol)
        case ir.Binary("-", left) | ir.Call(_, (_, _, left), "fma"):
            return _is_summand(left, symbol)
    return value == read(symbol)


def proportional_to(value: Expr) -> Symbol | None:
    """The variable of `sum`, or of a mean such as `sum / n`, which is the sum of its parts' means."""
    match value:
        case ir.Binary("*" | "/", ir.Read(symbol), factor) if is_floating(value.type):
            is_count = isinstance(factor, ir.Convert) and not is_floating(factor.operand.type)
            return symbol if (is_count or is_constant(factor)) and symbol not in reads(factor) else None
    return value.symbol if isinstance(value, ir.Read) else None


def updated(symbol: Symbol, op: str, term: Expr) -> ir.Assign:
    if op == "+":
        return ir.Assign(symbol, binary("+", read(symbol), term), sugar="op=")
    name = f"f{op}{'f' * (symbol.type == FLOAT)}" if is_floating(symbol.type) else op
    return ir.Assign(symbol, ir.Call(name, (read(symbol), term), op, type=symbol.type, span=term.span))


def zero_of(symbol: Symbol) -> Expr:
    return number(0.0 if is_floating(symbol.type) else 0, symbol.type)


class MemberLoops:
    """Makes the loops that do the work of each thread of a team in turn, and knows them again."""

    def __init__(self, lane: Symbol, size: Expr) -> None:
        self.lane, self.size = lane, size
        self._counters: set[Symbol] = set()

    def over(self, body: Sequence[Stmt]) -> ir.Loop:
        counter = Symbol("thread", INT)
        self._counters.add(counter)
        own: Body = rewrite_body(tuple(body), substitution({self.lane: converted(read(counter), UNSIGNED)}))
        test = binary("<", read(counter), converted(self.size, INT))
        return ir.Loop((ir.Declare(counter, number(0)),), test, own, (by_one(counter),))

    def counter_of(self, stmt: ir.Node) -> Symbol | None:
        match stmt:
            case ir.Loop([ir.Declare(counter)]) if counter in self._counters:
                return counter
        return None


def by_one(counter: Symbol) -> ir.Assign:
    return ir.Assign(counter, binary("+", read(counter), number(1, counter.type)), sugar="x++")
