"""Which buffer each pointer points into."""

from collections import defaultdict
from collections.abc import Iterator

from halfconv.diagnostics import Span
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Node, Symbol
from halfconv.ir.traverse import declared, operands, walk
from halfconv.ir.types import BOOL, Array, Pointer, Type, innermost


def is_address(expr: Expr) -> bool:
    return isinstance(expr.type, Pointer | Array)


def is_dynamic(symbol: Symbol) -> bool:
    return isinstance(symbol.type, Array) and symbol.type.length < 0 and symbol.space == "shared"


def holds_pointers(address: Type) -> bool:
    inner = address.element if isinstance(address, Pointer | Array) else None
    return isinstance(inner, Pointer) or (isinstance(inner, Array) and holds_pointers(inner))


class Buffers:
    def __init__(self, function: Function) -> None:
        nodes = list(walk(function.body))
        self.dynamic = set(filter(is_dynamic, declared(function.body)))  # They all start at one address.
        self._targets: dict[Symbol, set[Symbol]] = defaultdict(set)
        self._loose: set[Symbol] = set()  # What a pointer that comes from no other pointer may reach.
        self._settled: dict[int, tuple[Expr, set[Symbol]]] | None = (
            None  # Holding a node keeps its `id` its own.
        )
        copies = [
            (node.symbol, node.value)
            for node in nodes
            if isinstance(node, ir.Declare | ir.Assign)
            and isinstance(node.symbol.type, Pointer)
            and node.value
        ]
        let_go = [(node, pointer) for node in nodes for pointer in _let_go(node)]
        feeds = [(self._targets[to], value) for to, value in copies]
        feeds += [(self._loose, pointer) for _, pointer in let_go]
        while growing := [(targets, value) for targets, value in feeds if self.of(value) - targets]:
            for targets, value in growing:
                targets |= self.of(value)
        self._settled = {}

        self.read: set[Symbol] = set()
        self.written: set[Symbol] = set()
        self.reinterpreted: dict[Symbol, Span | None] = {}
        self.volatile: dict[Symbol, Span | None] = {}
        self.escaped: dict[Symbol, Node] = {}  # With what takes the address: foreign code, or memory.
        self.alike: list[set[Symbol]] = []  # Buffers that one pointer may stand for need one element type.
        for node in nodes:
            self._note(node)
        for taker, pointer in let_go:
            if not isinstance(taker, ir.Convert):
                self.escaped = dict.fromkeys(self.of(pointer), taker) | self.escaped
        self.alike += [self.of(ir.read(pointer)) for pointer, _ in copies]

    def _note(self, node: Node) -> None:
        if isinstance(node, ir.Load | ir.Atomic):
            self.read |= self.of(node.base)
        if isinstance(node, ir.Store | ir.Atomic):
            self.written |= self.of(node.base)
        if isinstance(node, ir.Foreign):
            reached = self.reached_by(node)
            self.read |= reached
            self.written |= {one for one in reached if node.effects != "none" and not _is_read_only(one)}
        if isinstance(node, ir.Convert) and is_address(node.operand) and not _keeps_elements(node):
            self.reinterpreted |= dict.fromkeys(self.of(node.operand), node.span)
        if isinstance(node, Expr):
            if _is_volatile(node):
                self.volatile |= dict.fromkeys(self.of(node), node.span)
            sides = [node] if is_address(node) else operands(node) if isinstance(node, ir.Binary) else []
            together = set().union(*(self.of(side) for side in sides))
            self.alike += [together] if len(together) > 1 else []

    def of(self, pointer: Expr) -> set[Symbol]:
        """The parameters and arrays that `pointer` may point into.

        Memory behind a pointer that a buffer holds counts as part of that buffer.
        """
        if not is_address(pointer):
            return set()
        if self._settled is None:
            return self._find(pointer)
        if id(pointer) not in self._settled:
            self._settled[id(pointer)] = pointer, self._find(pointer)
        return set(self._settled[id(pointer)][1])

    def _find(self, pointer: Expr) -> set[Symbol]:
        if isinstance(pointer, ir.Read):
            symbol = pointer.symbol
            is_buffer = symbol.space != "local" or isinstance(symbol.type, Array)
            own = self.dynamic if symbol in self.dynamic else {symbol} if is_buffer else set()
            return self._targets[symbol] | own
        is_made = isinstance(pointer, ir.Load | ir.Foreign | ir.Call | ir.Collective) or (
            isinstance(pointer, ir.Convert) and not is_address(pointer.operand) and not _is_null(pointer)
        )
        return self.reached_by(pointer) | (self._loose if is_made else set())

    def reached_by(self, node: Node) -> set[Symbol]:
        """What its operands may point into."""
        return set().union(*(self.of(operand) for operand in operands(node)))


def _let_go(node: Node) -> Iterator[Expr]:
    """The addresses that `node` puts where they can no longer be followed."""
    match node:
        case ir.Store(_, _, value) if is_address(value):
            yield value
        case ir.Convert(operand) if is_address(operand) and not is_address(node) and node.type != BOOL:
            yield operand
        case ir.Foreign() | ir.Aggregate() | ir.Call() | ir.Collective():
            yield from filter(is_address, operands(node))


def _is_null(cast: ir.Convert) -> bool:
    return isinstance(cast.operand, ir.Literal)


def _is_read_only(buffer: Symbol) -> bool:
    return buffer.type.const if isinstance(buffer.type, Pointer) else buffer.const


def _is_volatile(expr: Expr) -> bool:
    if isinstance(expr.type, Pointer):
        return expr.type.volatile
    return isinstance(expr, ir.Read) and expr.symbol.volatile


def _keeps_elements(cast: ir.Convert) -> bool:
    before, after = cast.operand.type, cast.type
    is_same = innermost(after) == innermost(before) and holds_pointers(after) == holds_pointers(before)
    return after == BOOL or (is_address(cast) and is_same)
