"""Prints a function in OpenCL C."""

import re
from collections.abc import Sequence
from dataclasses import replace

from halfconv.analysis.rounding import MATHS
from halfconv.diagnostics import Unsupported
from halfconv.emit.expressions import ExpressionPrinter
from halfconv.emit.opencl.formats import is_native
from halfconv.emit.opencl.packs import PackPrinter
from halfconv.emit.statements import Printer
from halfconv.frontend.text import identifiers
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Node, Stmt, Symbol
from halfconv.ir.traverse import (
    contains,
    declared,
    find,
    map_bodies,
    module_variables,
    rewrite_body,
    substitution,
)
from halfconv.ir.types import (
    UNSIGNED,
    Array,
    Pack,
    Pointer,
    Scalar,
    Type,
    bits_of,
    innermost,
    is_integer,
    is_narrow,
)

_WIDTHS = ("", "2", "3", "4", "8", "16")
_TYPES = "bool char uchar short ushort int uint long ulong half float double quad ulonglong"
_KEYWORDS = "global local constant private generic kernel read_only write_only read_write uniform pipe"
_CALLED = "all any select fma fabs fmin fmax barrier uintptr_t"
# What a variable may not be called, or what it would hide from the generated code.
RESERVED = {
    *(name + width for name in _TYPES.split() for width in _WIDTHS),
    *_KEYWORDS.split(),
    *_CALLED.split(),
    *MATHS,
    "complex",
    "imaginary",
}


class OpenCLPrinter(Printer):
    expressions: PackPrinter

    def __init__(
        self,
        function: Function,
        signature: Sequence[Symbol],
        reserved: set[str],
        hidden: set[str],
        narrow: Scalar,
        indent: str,
    ) -> None:
        # C has no `::` with which to reach past a variable.
        needed = RESERVED | {node.name for node in find(function.body, ir.Call)}
        needed |= {
            name for one in find(function.body, ir.Foreign) for name in re.findall(r"(\w+)\(", one.text)
        }
        needed |= {symbol.name for symbol in module_variables(function)}
        own = [one for one in (*function.parameters, *declared(function.body)) if one.authored]
        constants = {word for one in find(function.body, ir.Literal) for word in identifiers(one.name or "")}
        for one in (one for one in own if one.name in constants & reserved):
            raise Unsupported(f"the variable {one.name} hides a constant; rename it", one.span, "name-taken")
        renamed = {
            one: replace(one, authored=False) for one in own if one.name in needed and "." not in one.name
        }
        body = rewrite_body(function.body, substitution(renamed)) if renamed else function.body
        body = rewrite_body(body, _without_detour)
        parameters = tuple(renamed.get(one, one) for one in function.parameters)
        function = replace(function, parameters=parameters, body=_with_local_memory_outermost(body))
        signature = [renamed.get(one, one) for one in signature]
        super().__init__(function, signature, reserved | RESERVED, hidden, narrow, indent)

    def expression_printer(self, hidden: set[str], narrow: Scalar) -> ExpressionPrinter:
        return PackPrinter(self.name_of, narrow, self.function)

    def type_of(self, symbol: Symbol) -> Type:
        return declared_type(symbol, self.expressions)

    def declaration(self, symbol: Symbol, name: str, extents: tuple[Expr, ...], inferred: bool) -> str:
        type_ = self.type_of(symbol)
        if isinstance(symbol.type, Array) and isinstance(type_, Pointer):
            pointee = replace(type_, const=symbol.const, volatile=symbol.volatile)
            return super().declaration(replace(symbol, type=pointee, const=False), name, (), False)
        if isinstance(symbol.type, Pack) and isinstance(type_, Array):
            lane = replace(symbol, type=type_.element)
            return super().declaration(lane, f"{name}[{type_.length}]", extents, False)
        spelling = None if isinstance(type_, Pack) else symbol.spelling
        return super().declaration(replace(symbol, type=type_, spelling=spelling), name, extents, False)

    def simple(self, stmt: Stmt) -> str:
        printer = self.expressions
        match stmt:
            case ir.Barrier(fences):
                return f"barrier({fences})"
            case ir.Declare(Symbol(type=Array()) as array, Expr() as value) if is_narrow(
                innermost(array.type)
            ):
                if value != ir.Aggregate((), type=value.type):  # The array is declared as its bits.
                    raise Unsupported(f"the array {array.name} of halves has an initialiser", stmt.span)
            case ir.Store(base, index, value) if is_native(base.type):
                return f"{printer.element(base, index)} = {printer.lane_value(value)}"
            case ir.Store(base, index, value) if is_narrow(value.type):
                return printer.formats.store(
                    value.type, printer.stored(value), printer.text(base), printer.text(index)
                )
            case ir.Store(intrinsic=str()):
                return super().simple(replace(stmt, intrinsic=None))
            case ir.Assign(symbol, ir.Helper("broadcast", (value,), type=Pack(_, width))):
                if not is_native(symbol.type):
                    lanes = (f"{self.name_of(symbol)}[{lane}] = " for lane in range(width))
                    return "".join(lanes) + printer.text(value)
        return super().simple(stmt)


def declared_type(symbol: Symbol, printer: PackPrinter) -> Type:
    """With the address space of a pointer. A `__local` parameter is one."""
    type_ = symbol.type
    if isinstance(type_, Array):
        return (
            Pointer(type_.element, space="local") if symbol.space == "shared" and type_.length < 0 else type_
        )
    if isinstance(type_, Pack) and (is_native(type_) or isinstance(type_.element, Pack)):
        return type_
    placed = printer.spaces.placed(ir.read(symbol))
    return Array(placed, type_.width) if isinstance(type_, Pack) else placed


def _without_detour(node: Node) -> Node:
    """A packed entry's coordinates are no longer `size_t`, and need not pass through it."""
    match node:
        case ir.Convert(ir.Convert(operand, None, macro=None) as wide) if operand.type == UNSIGNED:
            return (
                replace(node, operand=operand) if is_integer(wide.type) and bits_of(wide.type) == 64 else node
            )
    return node


def _with_local_memory_outermost(body: Body) -> Body:
    """OpenCL allows it nowhere else, and passes put what follows a `return` into a branch."""

    def is_local(stmt: Stmt) -> bool:
        return isinstance(stmt, ir.Declare) and stmt.symbol.space == "shared"

    def without(inner: Body) -> Body:
        return tuple(map_bodies(stmt, without) for stmt in inner if not is_local(stmt))

    result: list[Stmt] = []
    for stmt in body:
        nested = {one.symbol: one for one in find(stmt, ir.Declare) if is_local(one) and one is not stmt}
        result += [replace(one, extents=()) if contains(one, ir.Read) else one for one in nested.values()]
        result.append(map_bodies(stmt, without) if nested else stmt)
    return tuple(result)
