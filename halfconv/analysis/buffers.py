"""Which buffer each pointer points into."""

from collections import defaultdict

from halfconv.diagnostics import Span
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Symbol
from halfconv.ir.traverse import operands, walk
from halfconv.ir.types import BOOL, Array, Pointer, innermost


def is_address(expr: Expr) -> bool:
    return isinstance(expr.type, Pointer | Array)


class Buffers:
    def __init__(self, function: Function) -> None:
        nodes = list(walk(function.body))
        self._targets: dict[Symbol, set[Symbol]] = defaultdict(set)
        copies = [
            (node.symbol, node.value)
            for node in nodes
            if isinstance(node, ir.Declare | ir.Assign)
            and isinstance(node.symbol.type, Pointer)
            and node.value
        ]
        while growing := [(to, value) for to, value in copies if self.of(value) - self._targets[to]]:
            for to, value in growing:
                self._targets[to] |= self.of(value)

        self.read: set[Symbol] = set()
        self.written: set[Symbol] = set()
        self.reinterpreted: dict[Symbol, Span | None] = {}
        self.alike: list[set[Symbol]] = []  # Buffers that one pointer may stand for need one element type.
        for node in nodes:
            if isinstance(node, ir.Load | ir.Atomic):
                self.read |= self.of(node.base)
            if isinstance(node, ir.Store | ir.Atomic):
                self.written |= self.of(node.base)
            if isinstance(node, ir.Convert) and is_address(node.operand) and not _keeps_elements(node):
                self.reinterpreted |= dict.fromkeys(self.of(node.operand), node.span)
            if isinstance(node, Expr):
                sides = [node] if is_address(node) else operands(node) if isinstance(node, ir.Binary) else []
                together = set().union(*(self.of(side) for side in sides))
                self.alike += [together] if len(together) > 1 else []
        self.alike += [self.of(ir.read(pointer)) for pointer, _ in copies]

    def of(self, pointer: Expr) -> set[Symbol]:
        """The parameters and arrays that `pointer` may point into."""
        if not is_address(pointer):
            return set()
        if isinstance(pointer, ir.Read):
            symbol = pointer.symbol
            is_buffer = symbol.space != "local" or isinstance(symbol.type, Array)
            return self._targets[symbol] | ({symbol} if is_buffer else set())
        return set().union(*(self.of(operand) for operand in operands(pointer)))


def _keeps_elements(cast: ir.Convert) -> bool:
    return cast.type == BOOL or (is_address(cast) and innermost(cast.type) == innermost(cast.operand.type))
