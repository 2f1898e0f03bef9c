"""Narrows buffers, does the chosen operations in the narrow format, and converts in between.

    y[i] = a * x[i] + y[i];        ->        y[i] = __hfma(__float2half(a), x[i], y[i]);

A scalar argument may be one that half cannot hold. Each that is rounded becomes a guard, and the
scalar entry does its arithmetic in float when a guard fails.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import reduce

from halfconv.analysis.buffers import Buffers, is_address
from halfconv.analysis.intervals import Interval
from halfconv.analysis.rounding import Rounding, operation_of
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol
from halfconv.ir.traverse import changed, declared, map_bodies, map_operands
from halfconv.ir.types import BOOL, DOUBLE, FLOAT, Pointer, Scalar, Type, innermost, is_floating, is_narrow
from halfconv.passes.placement import place
from halfconv.plan import Plan


@dataclass(frozen=True)
class Narrowed:
    fast: Function  # Right if every guard is a value that the format holds.
    safe: Function  # Right for any arguments.
    guards: tuple[Expr, ...]


def narrow_precision(
    function: Function, plan: Plan, ranges: Mapping[Symbol, Interval], keep: set[Symbol]
) -> Narrowed:
    narrowed = {buffer for buffer in function.buffers if buffer.name in plan.narrowed}
    buffers = Buffers(function)
    symbols = {
        symbol: replace(symbol, type=replace(symbol.type, element=plan.narrow), spelling=None)
        for symbol in (*function.parameters, *declared(function.body))
        if isinstance(symbol.type, Pointer) and buffers.of(ir.read(symbol)) & narrowed
    }
    in_float = _Rewriter(plan.narrow, symbols, set(), None).function(function)
    if plan.arith == "float":
        return Narrowed(in_float, in_float, ())
    wide = (buffers.read | buffers.written) - narrowed
    kept = keep | {buffer for buffer in wide if narrowed and buffer.space == "parameter"}
    rounding = Rounding(function, narrowed, kept, ranges, plan.narrow, proven=plan.arith == "auto")
    chosen = place(rounding, wherever_allowed=plan.arith == "half")
    variables = {
        key: replace(key, type=plan.narrow, spelling=None) for key in chosen if isinstance(key, Symbol)
    }
    rewriter = _Rewriter(plan.narrow, symbols | variables, chosen, rounding)
    fast = rewriter.function(function)
    if not rewriter.guards:
        return Narrowed(fast, fast, ())
    tests: list[Expr] = [ir.Helper("fits", (guard,), type=BOOL) for guard in rewriter.guards]
    safe = _either(reduce(ir.conjunction, tests), fast.body, in_float.body)
    return Narrowed(fast, replace(fast, body=safe), tuple(rewriter.guards))


def _either(test: Expr, fast: Body, slow: Body) -> Body:
    """`if (test) fast else slow`, with what they share at the start written once."""
    shared = next((k for k, (a, b) in enumerate(zip(fast, slow, strict=True)) if a != b), len(fast))
    match fast[shared:], slow[shared:]:
        case [ir.If(condition, then, ()) as stmt], [ir.If(other, slow_then, ())] if condition == other:
            return (*fast[:shared], replace(stmt, then=_either(test, then, slow_then)))
    return (*fast[:shared], ir.If(test, fast[shared:], slow[shared:]))


class _Rewriter:
    def __init__(
        self, narrow: Scalar, symbols: dict[Symbol, Symbol], chosen: set[Hashable], rounding: Rounding | None
    ) -> None:
        self.narrow, self.symbols, self.chosen, self.rounding = narrow, symbols, chosen, rounding
        self.guards: dict[Expr, None] = {}

    def function(self, function: Function) -> Function:
        parameters = tuple(self.symbols.get(symbol, symbol) for symbol in function.parameters)
        return replace(function, parameters=parameters, body=self.body(function.body))

    def body(self, body: Body) -> Body:
        return tuple(self.statement(stmt) for stmt in body)

    def statement(self, stmt: Stmt) -> Stmt:
        match stmt:
            case ir.Declare(symbol, value) | ir.Assign(symbol, value) if symbol in self.symbols:
                symbol = self.symbols[symbol]
                return changed(stmt, symbol=symbol, value=value and self.value(value, symbol.type))
            case ir.Store(base, index, value):
                base = self.natural(base)
                return changed(
                    stmt, base=base, index=self.value(index), value=self.value(value, innermost(base.type))
                )
        return map_bodies(map_operands(stmt, self.value), self.body)

    def value(self, expr: Expr, wanted: Type | None = None) -> Expr:
        """`expr` as the type `wanted`, or else as the type that it had."""
        result = self.natural(expr)
        wanted = wanted or expr.type
        if not is_floating(wanted) or result.type == wanted:
            return result
        # Narrow formats convert to and from float alone.
        return ir.converted(
            ir.converted(result, FLOAT) if DOUBLE in (result.type, wanted) else result, wanted
        )

    def operand(self, expr: Expr) -> Expr:
        """`expr` for a narrow operation."""
        guard = self.rounding.guard_for(expr) if self.rounding else None
        if guard is not None:
            self.guards[guard] = None
        return self.value(expr, self.narrow)

    def natural(self, expr: Expr) -> Expr:
        """`expr` in whichever type it is computed."""
        if id(expr) in self.chosen:
            return self.narrow_operation(expr)
        match expr:
            case ir.Read(symbol) if symbol in self.symbols:
                return replace(ir.read(self.symbols[symbol]), span=expr.span)
            case ir.Helper("refreshed", (value, element)):
                return changed(expr, arguments=(self.value(value), self.natural(element)))
        expr = map_operands(expr, self.value)
        if isinstance(expr, ir.Load):
            return changed(expr, type=innermost(expr.base.type))
        if is_address(expr) and isinstance(expr.type, Pointer):
            sides = [getattr(expr, name, None) for name in ("left", "chosen", "other", "operand")]
            if any(side and is_address(side) and is_narrow(innermost(side.type)) for side in sides):
                return changed(expr, type=replace(expr.type, element=self.narrow))
        return expr

    def narrow_operation(self, expr: Expr) -> Expr:
        name, parts = operation_of(expr) or ("", [])
        arguments = [self.operand(part) for part in parts]
        if name == "copy":
            return arguments[0]
        if isinstance(expr, ir.Select):
            return ir.Select(
                self.value(expr.condition), arguments[0], arguments[1], type=self.narrow, span=expr.span
            )
        if name == "fma" and isinstance(expr, ir.Binary) and expr.op == "-":
            subtracted = 2 if parts[2] is expr.right else 0
            arguments[subtracted] = self.negated(arguments[subtracted])
        return ir.Call(
            name, tuple(arguments), name, type=BOOL if expr.type == BOOL else self.narrow, span=expr.span
        )

    def negated(self, value: Expr) -> Expr:
        if isinstance(value, ir.Convert):
            return replace(value, operand=ir.Unary("-", value.operand, type=value.operand.type))
        return ir.Call("neg", (value,), "neg", type=self.narrow, span=value.span)
