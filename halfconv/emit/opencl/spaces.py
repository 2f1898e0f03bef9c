"""The address space of each pointer. Passes build pointers without one, and OpenCL C must name it."""

from dataclasses import replace

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Symbol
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
                return _OF_ARRAYS.get(symbol.space, "private")
            case ir.Read(symbol):
                return self._given.get(symbol) or stated or "global" * (symbol.space == "parameter")
            case ir.Load(base) if isinstance(base.type, Pack):
                return self._found(base)
            case ir.Load() | ir.Foreign() | ir.Call():
                return stated
        return next(filter(None, map(self._found, operands(pointer))), stated)
