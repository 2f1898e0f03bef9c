"""The address space of each pointer. Passes build pointers without one, and OpenCL C must name it."""

from dataclasses import replace

from halfconv.diagnostics import Unsupported
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Node, Symbol
from halfconv.ir.traverse import operands, walk
from halfconv.ir.types import Array, Pack, Pointer, Type, lane_type

_OF_ARRAYS = {"shared": "local", "module": "constant"}


class Spaces:
    def __init__(self, body: Body) -> None:
        self._given: dict[Symbol, str] = {}
        for node in walk(body):
            match node:
                case (
                    ir.Declare(symbol, Expr() as value)
                    | ir.Assign(symbol, value)
                    | ir.Store(ir.Read(Symbol(type=Pack()) as symbol), _, value)
                ) if isinstance(lane_type(symbol.type), Pointer) and (space := self._found(value)):
                    self._given.setdefault(symbol, space)
        for node in walk(body):
            match node:
                case ir.Assign(symbol, value) if self._found(ir.read(symbol)) != "generic":
                    self._check_agree(node, ir.read(symbol), value)
                case ir.Select(_, chosen, other):
                    self._check_agree(node, chosen, other)

    def _check_agree(self, node: Node, one: Expr, other: Expr) -> None:
        """A generic pointer of OpenCL C 2.0 is printed with the space that it is found to point into."""
        if len({self._found(one), self._found(other)} - {"", "generic"}) > 1:
            raise Unsupported("a generic pointer may point into two address spaces", node.span)

    def of(self, pointer: Expr) -> str:
        return self._found(pointer) or "private"

    def placed(self, pointer: Expr) -> Type:
        """Its type, with the space filled in."""
        type_ = lane_type(pointer.type)
        return replace(type_, space=self.of(pointer)) if isinstance(type_, Pointer) else type_

    def _found(self, pointer: Expr) -> str:
        type_ = lane_type(pointer.type)
        if not isinstance(type_, Pointer | Array):
            return ""
        stated = type_.space if isinstance(type_, Pointer) else ""
        match pointer:
            case ir.Read(symbol) if isinstance(type_, Array):
                is_global = symbol.space == "module" and not symbol.is_constant  # As OpenCL C 2.0 allows.
                return "global" if is_global else _OF_ARRAYS.get(symbol.space, "private")
            case ir.Read(symbol):
                return self._given.get(symbol) or stated or "global" * (symbol.space == "parameter")
            case ir.Load(base) if isinstance(base.type, Pack):
                return self._found(base)
            case ir.Load() | ir.Foreign() | ir.Call():
                return stated
        return next(filter(None, map(self._found, operands(pointer))), stated)
