"""Narrows buffers, does the chosen operations in the narrow format, and converts in between.

    y[i] = a * x[i] + y[i];        ->        y[i] = __hfma(__float2half(a), x[i], y[i]);

A scalar argument may be one that half cannot hold. Each that is rounded becomes a guard, and the
scalar entry does its arithmetic in float when a guard fails.
"""

from collections.abc import Callable, Hashable, Mapping, Set
from dataclasses import dataclass, replace
from functools import reduce

from halfconv.analysis import formats
from halfconv.analysis.aliasing import COHERENT
from halfconv.analysis.buffers import Buffers, is_address, is_dynamic
from halfconv.analysis.intervals import Interval
from halfconv.analysis.rounding import Rounding, operation_of
from halfconv.analysis.tiles import exact_arrays
from halfconv.analysis.values import Values
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol
from halfconv.ir.traverse import changed, copied, declared, map_bodies, map_operands, operands
from halfconv.ir.types import (
    BOOL,
    DOUBLE,
    FLOAT,
    Array,
    Scalar,
    Type,
    bits_of,
    element_of,
    innermost,
    is_floating,
    is_narrow,
    vector_of,
)
from halfconv.passes.doubles import demote_doubles
from halfconv.passes.placement import place
from halfconv.plan import Plan


@dataclass(frozen=True)
class Narrowed:
    fast: Function  # Right if every guard is a value that the format holds.
    safe: Function  # Right for any arguments.
    guards: tuple[Expr, ...]
    source: Function  # As it was before, but for doubles.
    rounding: Rounding | None = None  # Of `source`, unless all arithmetic is float.
    chosen: Set[Hashable] = frozenset()  # As `place` gives them.


def narrow_precision(
    function: Function,
    plan: Plan,
    ranges: Mapping[Symbol, Interval],
    keep: set[Symbol],
    finish: Callable[[Function], Function],
) -> Narrowed:
    """`finish` is done to each version before they are joined, so that all entries share its choices."""
    narrowed = {buffer for buffer in function.buffers if buffer.name in plan.narrowed}
    if any(innermost(buffer.type) == DOUBLE for buffer in narrowed):
        function = demote_doubles(function, narrowed, ranges)
    if narrowed and any(isinstance(symbol.type, Array) for symbol in declared(function.body)):
        narrowed |= exact_arrays(Values(function, ranges), narrowed, plan.stored)
    buffers = Buffers(function)
    symbols = {
        symbol: _narrowed_symbol(symbol, plan.stored)
        for symbol in (*function.parameters, *declared(function.body))
        if buffers.of(ir.read(symbol)) & narrowed
    }
    storage = _Storage(buffers, narrowed, plan.stored)
    in_float = finish(_Rewriter(plan.narrow, storage, symbols, set(), None).function(function))
    if plan.arith == "float":
        return Narrowed(in_float, in_float, (), function)
    wide = (buffers.read | buffers.written) - narrowed
    kept = keep | {buffer for buffer in wide if narrowed and buffer.space == "parameter"}
    if plan.stored == FLOAT:  # Doubles that are stored as float are no nearer to half.
        kept, narrowed = kept | narrowed, set()
    rounding = Rounding(function, narrowed, kept, ranges, plan)
    chosen = place(rounding, plan)
    variables = {
        key: replace(key, type=plan.narrow, spelling=None) for key in chosen if isinstance(key, Symbol)
    }
    rewriter = _Rewriter(plan.narrow, storage, symbols | variables, chosen, rounding)
    fast = finish(rewriter.function(function))
    if chosen:
        fast = replace(fast, assumes=tuple(dict.fromkeys((*fast.assumes, *rounding.allowance.assumes))))
    if not rewriter.guards:
        return Narrowed(fast, fast, (), function, rounding, chosen)
    tests: list[Expr] = [ir.Helper("fits", (guard,), type=BOOL) for guard in rewriter.guards]
    safe = _either(reduce(ir.conjunction, tests), fast.body, in_float.body)
    return Narrowed(fast, replace(fast, body=safe), tuple(rewriter.guards), function, rounding, chosen)


def _narrowed_symbol(symbol: Symbol, stored: Scalar) -> Symbol:
    result = replace(symbol, type=formats.narrowed(symbol.type, stored), spelling=None)
    if not is_dynamic(symbol):
        return result
    # The declarations of one name for dynamic memory must agree on its type, in every kernel.
    vector = vector_of(result.type)
    ending = vector.name.removeprefix(formats.GENERATED) if vector else stored.name
    return replace(result, name=f"{symbol.name}_as_{ending}", authored=False)


def _either(test: Expr, fast: Body, slow: Body) -> Body:
    """`if (test) fast else slow`, with what they share at the start written once."""
    shared = next((k for k, (a, b) in enumerate(zip(fast, slow, strict=False)) if a != b), len(fast))
    match fast[shared:], slow[shared:]:
        case [ir.If(condition, then, ()) as stmt], [ir.If(other, slow_then, ())] if condition == other:
            return (*fast[:shared], replace(stmt, then=_either(test, then, slow_then)))
    return (*fast[:shared], ir.If(test, fast[shared:], slow[shared:]))


@dataclass(frozen=True)
class _Storage:
    buffers: Buffers
    narrowed: set[Symbol]
    stored: Scalar

    def is_narrowed(self, pointer: Expr) -> bool:
        return bool(self.buffers.of(pointer) & self.narrowed)

    def intrinsic(self, access: ir.Load | ir.Store) -> str | None:
        """For 16 bits each is assembly, which would keep the members of a vector from moving as one."""
        is_member = isinstance(access.base, ir.Row) and vector_of(access.base.base.type)
        is_dropped = is_member and is_narrow(self.stored) and self.is_narrowed(access.base)
        return None if is_dropped and access.intrinsic not in COHERENT else access.intrinsic


def _converted(value: Expr, wanted: Type) -> Expr:
    """Widening is exact, and need not be undone. Narrow formats convert to and from float alone."""
    while value.type != wanted and isinstance(value, ir.Convert) and _widens(value):
        value = value.operand
    return value if value.type == wanted else ir.converted(ir.converted(value, FLOAT), wanted)


def _untyped(value: Expr) -> Expr:
    """`(float *)0` as a null that suits a narrowed pointer too."""
    is_cast = isinstance(value, ir.Convert) and is_address(value)
    return ir.NULL if is_cast and getattr(operands(value)[0], "value", None) == 0 else value


def _widens(cast: ir.Convert) -> bool:
    return is_floating(cast.operand.type) and bits_of(cast.operand.type) < bits_of(cast.type)


class _Rewriter:
    def __init__(
        self,
        narrow: Scalar,
        storage: _Storage,
        symbols: dict[Symbol, Symbol],
        chosen: set[Hashable],
        rounding: Rounding | None,
    ) -> None:
        self.narrow, self.symbols, self.chosen, self.rounding = narrow, symbols, chosen, rounding
        self.storage = storage
        self.guards: dict[Expr, None] = {}

    def function(self, function: Function) -> Function:
        parameters = tuple(self.symbols.get(symbol, symbol) for symbol in function.parameters)
        return replace(function, parameters=parameters, body=self.body(function.body))

    def body(self, body: Body) -> Body:
        return tuple(self.statement(stmt) for stmt in body)

    def statement(self, stmt: Stmt) -> Stmt:
        match stmt:
            case ir.Assign() if id(stmt) in self.chosen:
                return self.partial_sum(stmt)
            case ir.Declare(symbol, value) | ir.Assign(symbol, value) if symbol in self.symbols:
                symbol = self.symbols[symbol]
                value = value and _untyped(self.value(value, symbol.type))
                return changed(stmt, symbol=symbol, value=value)
            case ir.Store(base, index, value):
                base = self.natural(base)
                value = self.value(value, element_of(base.type))
                intrinsic = self.storage.intrinsic(stmt)
                return changed(stmt, base=base, index=self.value(index), value=value, intrinsic=intrinsic)
        return map_bodies(map_operands(stmt, self.value), self.body)

    def partial_sum(self, update: ir.Assign) -> Stmt:
        """It stays a float sum, of factors that are narrow. `partial_sums.py` does the rest."""
        summand = self.rounding and self.rounding.partial_sum(update)
        assert self.rounding and summand
        factors = {id(one): ir.converted(self.operand(one), FLOAT) for one in summand.factors}

        def rebuilt(expr: Expr) -> Expr:
            return factors.get(id(expr)) or map_operands(expr, rebuilt)

        terms, scales = self.rounding.allowance.terms[id(update.value)]
        return replace(update, value=rebuilt(update.value), half_terms=terms, half_scales=scales)

    def value(self, expr: Expr, wanted: Type | None = None) -> Expr:
        """`expr` as the type `wanted`, or else as the type that it had."""
        result = self.natural(expr)
        wanted = wanted or expr.type
        return _converted(result, wanted) if is_floating(wanted) else result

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
                return self.refreshed(expr, value, element)
            case ir.Convert(operand) if is_floating(operand.type) and is_floating(expr.type):
                inner = self.natural(operand)
                if inner.type != operand.type and not _widens(expr):
                    return _converted(inner, expr.type)
                return changed(expr, operand=_converted(inner, operand.type))
        result = map_operands(expr, self.value)
        if isinstance(expr, ir.Load) and isinstance(result, ir.Load):
            return changed(result, type=element_of(result.base.type), intrinsic=self.storage.intrinsic(expr))
        is_beside = isinstance(expr, ir.Select) or getattr(expr, "op", None) in ("==", "!=")
        if is_beside and any(is_address(one) and self.storage.is_narrowed(one) for one in operands(expr)):
            result = map_operands(result, _untyped)
        if is_address(expr) and self.storage.is_narrowed(expr):
            result = changed(result, type=formats.narrowed(expr.type, self.storage.stored))
            return changed(result, cast=None) if isinstance(result, ir.Convert) else result
        return result

    def refreshed(self, call: ir.Helper, value: Expr, element: Expr) -> Expr:
        held, stored = self.value(value), self.natural(element)
        if call.type == FLOAT:
            return changed(call, arguments=(held, stored))
        # The helper takes a float, so for a double this says what it would do.
        rounded = _converted(copied(held), stored.type)
        is_same = ir.binary("==", ir.converted(rounded, FLOAT), ir.converted(stored, FLOAT))
        return ir.Select(is_same, held, _converted(copied(stored), call.type), type=call.type)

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
