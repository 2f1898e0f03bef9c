"""Makes every access to a buffer one subscript of the buffer itself, counted in scalars.

    const float3 *body = bodies + i;              long long body = 3 * (long long)i;
    x = body->y;                        ->        x = ((const float *)bodies)[body + 1];

A pointer that can only point into that buffer is as good as its distance from the start.
"""

from dataclasses import replace
from typing import Any

from halfconv.analysis.buffers import Buffers, holds_pointers, is_address
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Node, Stmt, Symbol, converted, number
from halfconv.ir.traverse import assigned, changed, declared, map_bodies, map_operands
from halfconv.ir.types import BOOL, FLOAT, Pointer, bits_of, count_of, element_of, innermost, is_integer
from halfconv.passes.memory.geometry import WIDE, Declined
from halfconv.passes.memory.rows import plus, times

Touch = ir.Load | ir.Store | ir.Atomic


def with_offsets(function: Function, buffer: Symbol) -> tuple[Function, Symbol]:
    """With the pointer to scalars that is now subscripted. Raises Declined."""
    buffers, name = Buffers(function), f"{buffer.name} in {function.name}"
    if innermost(buffer.type) != FLOAT or holds_pointers(buffer.type) or buffer in buffers.reinterpreted:
        raise Declined(f"{name} is used as something other than floats")
    if buffer in buffers.escaped:
        raise Declined(f"the address of {name} goes to code that halfconv does not look into")
    if any(buffer in group and len(group) > 1 for group in buffers.alike):
        raise Declined(f"one pointer stands for {name} and for another buffer")
    offsets = _Offsets(function, buffer, buffers)
    return replace(function, body=(*offsets.opening, *offsets.body(function.body))), offsets.scalars


class _Offsets:
    def __init__(self, function: Function, buffer: Symbol, buffers: Buffers) -> None:
        self.buffer, self.buffers, self.name = buffer, buffers, f"{buffer.name} in {function.name}"
        pointers = (one for one in declared(function.body) if buffer in buffers.of(ir.read(one)))
        self.variables = {one: Symbol(one.name, WIDE, const=one.const, span=one.span) for one in pointers}
        self.scalars, self.opening = buffer, list[Stmt]()
        stem = buffer.name.replace(".", "_")
        if buffer in assigned(function.body):
            self.variables[buffer] = Symbol(f"{stem}_offset", WIDE)
            self.opening.append(ir.Declare(self.variables[buffer], number(0, WIDE)))
        assert isinstance(buffer.type, Pointer)
        if buffer.type.element != FLOAT:
            self.scalars = Symbol(f"{stem}_scalars", replace(buffer.type, element=FLOAT), const=True)
            self.opening.append(ir.Declare(self.scalars, converted(ir.read(buffer), self.scalars.type)))

    def body(self, body: Body) -> Body:
        return tuple(map_bodies(self.node(stmt), self.body) for stmt in body)

    def points_in(self, expr: Expr) -> bool:
        return self.buffer in self.buffers.of(expr)

    def node(self, node: Any) -> Any:
        match node:
            case ir.Load(base, index) | ir.Store(base, index) | ir.Atomic(_, base, index) if self.points_in(
                base
            ):
                return self.touch(node, self.moved(base, index) or number(0))
            case ir.Declare(symbol, value) | ir.Assign(symbol, value) if symbol in self.variables:
                offset = value and converted(self.offset(value) or number(0), WIDE)
                return changed(node, symbol=self.variables[symbol], value=offset)
            case ir.Convert(ir.Read(symbol)) if node.type == BOOL and self.is_start(symbol):
                return node
            case ir.Binary("==" | "!=", ir.Read(symbol), other) if self.is_start(symbol) and _is_null(other):
                return node
            case ir.Binary(op, left, right) if op in ir.COMPARISONS and self.points_in(left):
                ends = (converted(self.offset(side) or number(0), WIDE) for side in (left, right))
                return ir.binary(op, *ends)
            case Expr() if self.points_in(node):
                raise self.unexplained(node)
        return map_operands(node, self.node)

    def is_start(self, symbol: Symbol) -> bool:
        return symbol is self.buffer and symbol not in self.variables

    def touch(self, node: Touch, index: Expr) -> Touch:
        assert isinstance(node.base.type, Pointer) and isinstance(self.scalars.type, Pointer)
        if node.base.type.element != FLOAT or node.base.type.volatile != self.scalars.type.volatile:
            raise self.unexplained(node)
        if self.scalars.type.const and not isinstance(node, ir.Load):
            raise self.unexplained(node)
        rest = map_operands(changed(node, base=ir.NULL, index=number(0)), self.node)
        return changed(rest, base=ir.read(self.scalars), index=index)

    def moved(self, base: Expr, index: Expr, op: str = "+") -> Expr | None:
        """The offset of `base op index`."""
        start, step, size = self.offset(base), self.node(index), count_of(element_of(base.type))
        # The address was worked out in 64 bits.
        if size > 1 or op == "-" or (start is not None and not isinstance(step, ir.Literal)):
            step = converted(step, WIDE)
        if start is not None and bits_of(start.type) < 64:
            start = converted(start, WIDE)
        return plus(start, times(number(size), step) if size > 1 else step, op)

    def offset(self, pointer: Expr) -> Expr | None:
        """None stands for zero."""
        match pointer:
            case ir.Read(symbol) if symbol in self.variables:
                return ir.read(self.variables[symbol])
            case ir.Read(symbol) if symbol is self.buffer:
                return None
            case ir.Binary("+" | "-" as op, base, index) if is_integer(index.type):
                return self.moved(base, index, op)
            case ir.Row(base, index):
                return self.moved(base, index)
            case ir.Convert(operand) if is_address(operand):
                return self.offset(operand)
            case ir.Select(condition, chosen, other):
                a, b = (converted(self.offset(side) or number(0), WIDE) for side in (chosen, other))
                return ir.Select(self.node(condition), a, b, type=WIDE, span=pointer.span)
        raise self.unexplained(pointer)

    def unexplained(self, node: Node) -> Declined:
        where = f" at line {node.span.line}" if node.span else ""
        return Declined(f"halfconv cannot follow the use of {self.name}{where}")


def _is_null(pointer: Expr) -> bool:
    return isinstance(pointer.operand if isinstance(pointer, ir.Convert) else pointer, ir.Literal)
