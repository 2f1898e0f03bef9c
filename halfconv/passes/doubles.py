"""Does in float the double arithmetic on buffers that are narrowed.

    double v = x[i];                     float v = (float)x[i];
    y[i] = 0.5 * sqrt(v);       ->       y[i] = (double)(0.5f * sqrtf(v));

The buffers keep their types here. Narrowing them comes next, and takes the casts away. What is pinned, and
what is computed from arguments and thread indices alone, stays double.
"""

from collections.abc import Mapping, Set
from dataclasses import replace

from halfconv.analysis.formats import LIMITS
from halfconv.analysis.intervals import Interval
from halfconv.analysis.pins import Pins
from halfconv.analysis.sensitivity import is_sum
from halfconv.analysis.values import Values
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol
from halfconv.ir.traverse import changed, find, map_bodies, map_operands, operands, walk
from halfconv.ir.types import BOOL, DOUBLE, FLOAT, Type, is_floating
from halfconv.passes.inline import inline_calls

_OVERLOADED = ("min", "max", "abs")  # The others have a float form that ends in `f`.
_OF_DOUBLES = ("bits", "convert", "rounded", "nextafter")  # What these mean depends on the format.
_EXPONENTIALS, _UNDOING = ("exp", "exp2", "exp10", "sinh", "cosh"), ("/", "log", "log2", "log10", "log1p")
_LARGEST_OFFSET = (
    1 << 12
)  # Beside a larger constant, float keeps fewer of a small term's digits than half does.


def demote_doubles(function: Function, narrowed: Set[Symbol], ranges: Mapping[Symbol, Interval]) -> Function:
    if any(call.function and call.type == DOUBLE for call in find(function.body, ir.Call)):
        function = inline_calls(function)
    return replace(function, body=_Demoter(Values(function, ranges), narrowed).body(function.body))


class _Demoter:
    def __init__(self, flow: Values, narrowed: Set[Symbol]) -> None:
        self.flow, self.narrowed = flow, narrowed
        data = [expr for expr in flow.nodes.values() if self._is_narrowed_load(expr)]
        pinned = Pins(flow, FLOAT).values.keys() | set(
            map(id, self._around_double_data() + self._beyond_float())
        )
        self.demoted = set(map(id, flow.closure(data, flow.float_users))) - pinned
        values: dict[Symbol, list[Expr | None]] = {}
        for node in walk(flow.function.body):
            if isinstance(node, ir.Declare | ir.Assign | ir.Atomic) and node.symbol:
                given = [None] if isinstance(node, ir.Atomic) else [node.value] if node.value else []
                values.setdefault(node.symbol, []).extend(given)
        self.variables = {
            symbol: replace(symbol, type=FLOAT, spelling=None)
            for symbol, given in values.items()
            if symbol.type == DOUBLE
            and symbol.space == "local"
            and any(id(value) in self.demoted for value in given)
            and all(value and id(value) not in pinned and not ir.has_effects(value) for value in given)
        }

    def _is_narrowed_load(self, expr: Expr) -> bool:
        return isinstance(expr, ir.Load) and bool(self.flow.buffers.of(expr.base) & self.narrowed)

    def _around_double_data(self) -> list[Expr]:
        """What comes from, or goes into, a buffer that stays double."""
        flow, kept = self.flow, set(self.flow.function.buffers) - self.narrowed
        doubles = [expr for expr in flow.nodes.values() if expr.type == DOUBLE]
        sources = [
            expr for expr in doubles if isinstance(expr, ir.Load) and flow.buffers.of(expr.base) & kept
        ]
        sinks = [
            expr
            for expr in doubles
            for stmt in flow.statements[id(expr)]
            if isinstance(stmt, ir.Atomic)
            or (isinstance(stmt, ir.Store) and flow.buffers.of(stmt.base) & kept)
        ]
        return flow.closure(sources, flow.float_users) + flow.closure(sinks, flow.float_inputs)

    def _beyond_float(self) -> list[Expr]:
        """What leans on double's digits or range for a result that float would hold."""
        flow = self.flow
        doubles = [expr for expr in flow.nodes.values() if expr.type == DOUBLE]
        # `(v + 0x1.8p52) - 0x1.8p52` rounds to a whole number.
        offsets = [
            expr
            for expr in filter(is_sum, doubles)
            if any(abs(flow.range(term).point or 0) > _LARGEST_OFFSET for term in operands(expr))
        ]
        # `exp(a) / (exp(a) + exp(b))` and `log(exp(a) + exp(b))` are small where their parts are not.
        powers = [
            expr
            for expr in doubles
            if getattr(expr, "op", None) in _EXPONENTIALS
            and flow.range(expr).greatest > LIMITS[FLOAT].greatest
        ]
        grown = set(map(id, flow.closure(powers, flow.float_users)))
        undone = [
            expr
            for expr in doubles
            if getattr(expr, "op", None) in _UNDOING and all(id(part) in grown for part in operands(expr))
        ]
        parts = [expr for expr in flow.closure(undone, flow.float_inputs) if id(expr) in grown]
        return flow.closure(offsets, flow.float_users) + parts

    def body(self, body: Body) -> Body:
        return tuple(map(self._statement, body))

    def _statement(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, ir.Declare | ir.Assign) and stmt.symbol in self.variables:
            value = stmt.value and _as(self._natural(stmt.value), FLOAT)
            return changed(stmt, symbol=self.variables[stmt.symbol], value=value)
        return map_bodies(map_operands(stmt, self._value), self.body)

    def _value(self, expr: Expr) -> Expr:
        result = self._natural(expr)
        return _as(result, expr.type) if is_floating(expr.type) else result

    def _natural(self, expr: Expr) -> Expr:
        """`expr` in whichever type it is computed."""
        is_demoted = id(expr) in self.demoted and expr.type == DOUBLE
        match expr:
            case ir.Helper("refreshed", (value, element)):
                return changed(expr, arguments=(self._value(value), map_operands(element, self._value)))
            case ir.Read(symbol) if symbol in self.variables:
                return replace(ir.read(self.variables[symbol]), span=expr.span)
            case ir.Load() if is_demoted and self._is_narrowed_load(expr):
                return ir.converted(map_operands(expr, self._value), FLOAT)
            case ir.Convert(operand) if {expr.type, operand.type} == {FLOAT, DOUBLE} and id(
                expr
            ) in self.demoted:
                return _as(self._natural(operand), FLOAT)
            case ir.Binary() | ir.Unary() | ir.Select() if is_demoted:
                return changed(map_operands(expr, self._in_float), type=FLOAT)
            case ir.Call(name, _, str(op), None) if is_demoted and op not in _OF_DOUBLES:
                plain = name.rpartition("::")[2]
                single = plain if plain in _OVERLOADED else f"{plain}f"
                return changed(map_operands(expr, self._in_float), name=single, type=FLOAT)
            case ir.Binary(_, left) if expr.type == BOOL and left.type == DOUBLE:
                return self._comparison(expr)
        return map_operands(expr, self._value)

    def _in_float(self, expr: Expr) -> Expr:
        return _as(self._natural(expr), FLOAT) if expr.type == DOUBLE else self._value(expr)

    def _comparison(self, test: ir.Binary) -> Expr:
        """In float only where that moves no threshold."""
        sides = [self._natural(side) for side in operands(test)]
        is_exact = all(
            side.type == FLOAT
            or (isinstance(side, ir.Literal) and not side.name and LIMITS[FLOAT].holds_exactly(side.value))
            for side in sides
        )
        left, right = (_as(side, FLOAT if is_exact else DOUBLE) for side in sides)
        return changed(test, left=left, right=right)


def _as(value: Expr, type_: Type) -> Expr:
    """With no detour through double."""
    if isinstance(value, ir.Convert) and value.type == DOUBLE and type_ == FLOAT:
        return ir.converted(value.operand, FLOAT)
    return ir.converted(value, type_)
