"""Takes the zeros that pad a tile out of the loop that reads it.

    for (i = 0; i < padded; i++)                                    if (row >= m) return;
      sum += (row < m && i < k ? a[..] : 0) * (i < k ? b[..] : 0);  for (i = 0; i < k; i++)
    if (row < m) c[row] = sum;                                ->      sum += a[..] * b[..];

A thread that fails a test which stands before every effect may as well stop at once. An iteration may go if
it adds zero times zero. Zero times anything else stays, since that may be an infinity.
"""

from collections.abc import Iterator, Set

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol, read
from halfconv.ir.traverse import changed, conjuncts, declared, map_bodies, map_operands, reads, walk
from halfconv.ir.types import BOOL, bits_of, is_floating
from halfconv.passes.memory.tiles.forms import is_total


def is_effect(node: ir.Node, private: Set[Symbol]) -> bool:
    """`private` are a thread's own arrays."""
    if isinstance(node, ir.Store):
        base = node.base
        while isinstance(base, ir.Row):
            base = base.base
        return not (isinstance(base, ir.Read) and base.symbol in private)
    return isinstance(node, ir.Atomic | ir.Report | ir.Evaluate)


class Facts:
    def __init__(self, steady: Set[Symbol]) -> None:
        """`steady` are the variables that never change where they can be seen."""
        self.steady = steady

    def of(self, test: Expr) -> list[Expr]:
        return [one for one in conjuncts(test) if reads(one) <= self.steady and is_total(one)]

    def before_effects(self, body: Body, private: Set[Symbol]) -> list[Expr]:
        def paths(body: Body, path: list[Expr]) -> Iterator[list[Expr]]:
            for stmt in body:
                if isinstance(stmt, ir.If):
                    yield from paths(stmt.then, path + self.of(stmt.condition))
                    yield from paths(stmt.otherwise, path + self.of(ir.negation(stmt.condition)))
                elif isinstance(stmt, ir.Block):
                    yield from paths(stmt.body, path)
                elif any(is_effect(node, private) for node in walk(stmt)):
                    yield path

        first, *others = [*paths(body, [])] or [[]]
        return [test for test in dict.fromkeys(first) if all(test in path for path in others)]

    def body(self, body: Body, known: Set[Expr]) -> Body:
        """As it is where the `known` tests hold."""
        return tuple(new for stmt in body for new in self._statement(stmt, known))

    def _statement(self, stmt: Stmt, known: Set[Expr]) -> Body:
        stmt = map_operands(stmt, lambda operand: self._expression(operand, known))
        if not isinstance(stmt, ir.If):
            return (map_bodies(stmt, lambda inner: self.body(inner, known)),)
        then = self.body(stmt.then, {*known, *self.of(stmt.condition)})
        otherwise = self.body(stmt.otherwise, {*known, *self.of(ir.negation(stmt.condition))})
        if stmt.condition not in (ir.TRUE, ir.FALSE):
            return (changed(stmt, then=then, otherwise=otherwise),)
        taken = then if stmt.condition == ir.TRUE else otherwise
        return (ir.Block(taken),) if declared(taken) else taken

    def _expression(self, expr: Expr, known: Set[Expr]) -> Expr:
        if expr.type == BOOL and (expr in known or ir.negation(expr) in known):
            return ir.TRUE if expr in known else ir.FALSE
        if isinstance(expr, ir.Select):
            test = self._expression(expr.condition, known)
            chosen = self._expression(expr.chosen, {*known, *self.of(test)})
            other = self._expression(expr.other, {*known, *self.of(ir.negation(test))})
            if test in (ir.TRUE, ir.FALSE):
                return chosen if test == ir.TRUE else other
            return changed(expr, condition=test, chosen=chosen, other=other)
        return _folded(map_operands(expr, lambda operand: self._expression(operand, known)))


def _folded(expr: Expr) -> Expr:
    match expr:
        case ir.Binary("&&" | "||" as op, left, right):
            decisive, idle = (ir.FALSE, ir.TRUE) if op == "&&" else (ir.TRUE, ir.FALSE)
            if decisive in (left, right):
                return decisive
            return right if left == idle else left if right == idle else expr
        case ir.Unary("!", operand) if operand in (ir.TRUE, ir.FALSE):
            return ir.FALSE if operand == ir.TRUE else ir.TRUE
        # What `test ? a[i] : 0.0` leaves.
        case ir.Convert(ir.Convert(inner) as middle) if inner.type == expr.type and is_floating(inner.type):
            return inner if is_floating(middle.type) and bits_of(middle.type) > bits_of(inner.type) else expr
    return expr


def adds_only_zero(body: Body, zeros: Set[Symbol] = frozenset()) -> bool:
    """Whether it changes nothing, except perhaps the sign of a sum that is zero."""
    known = set(zeros)
    for stmt in body:
        match stmt:
            case ir.Declare(symbol, value):
                known |= {symbol} if value and _is_zero(value, known) else set()
            case ir.Block(inner) if adds_only_zero(inner, known):
                pass
            case ir.If(_, then, otherwise) if adds_only_zero(then, known) and adds_only_zero(
                otherwise, known
            ):
                pass
            case ir.Assign(symbol, value) if _is_same(value, symbol, known):
                pass
            case _ if not isinstance(stmt, ir.Comment):
                return False
    return True


def _is_same(value: Expr, total: Symbol, zeros: Set[Symbol]) -> bool:
    match value:
        case ir.Binary("+" | "-", left, right) if left == read(total):
            return _is_zero(right, zeros)
        case ir.Binary("+", left, right) if right == read(total):
            return _is_zero(left, zeros)
        case ir.Call(_, (left, right, rest), "fma", None) if rest == read(total):
            return _is_zero(left, zeros) and _is_zero(right, zeros)
    return False


def _is_zero(expr: Expr, zeros: Set[Symbol]) -> bool:
    match expr:
        case ir.Literal(value):
            return value == 0 and not (expr.name or expr.macro)
        case ir.Read(symbol):
            return symbol in zeros
        case ir.Convert(operand) | ir.Unary("-", operand) | ir.Call(_, (operand,), "abs", None):
            return _is_zero(operand, zeros)
        case ir.Binary("+" | "-" | "*", left, right) | ir.Select(_, left, right):
            return _is_zero(left, zeros) and _is_zero(right, zeros)
    return False
