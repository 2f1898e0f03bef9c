"""The elements that the iterations of a loop touch, for the passes that make lanes of them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from halfconv.analysis.buffers import Buffers
from halfconv.analysis.polynomial import local_form, variable_atom
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Node, Symbol
from halfconv.ir.traverse import (
    assigned,
    children,
    contains,
    declared,
    defined,
    reads,
    rewrite,
    substitution,
    surely_loaded,
    walk,
)
from halfconv.ir.types import (
    Pointer,
    is_index,
)
from halfconv.passes.widen import can_be_wide

_STAYS_IN_ORDER = (ir.Loop, ir.Break, ir.Continue, ir.Return, ir.Atomic, ir.Report, ir.Barrier)


@dataclass
class Stream:
    """The accesses that name one element in any one iteration."""

    address: Expr | None  # In terms of what is known before the iteration; None if it cannot be.
    moves_by_one: bool
    nodes: dict[int, ir.Load | ir.Store] = field(default_factory=dict)  # By their order in the loop.
    sure: list[ir.Load | ir.Store] = field(default_factory=list)  # Those under no condition.
    can_be_wide: bool = True

    @property
    def first(self) -> ir.Load | ir.Store:
        return self.nodes[min(self.nodes)]

    @property
    def stores(self) -> list[int]:
        return [order for order, node in self.nodes.items() if isinstance(node, ir.Store)]

    @property
    def is_wide(self) -> bool:
        """An element that the original may leave alone may be another thread's, or nobody's."""
        is_sure = any(isinstance(node, ir.Store) or not self.stores for node in self.sure)
        return self.moves_by_one and self.can_be_wide and is_sure


def stays_in_order(loop: ir.Loop) -> bool:
    return contains(loop.body, *_STAYS_IN_ORDER) or any(map(_is_opaque, walk(loop)))


def streams_of(loop: ir.Loop, counter: Symbol, buffers: Buffers) -> list[Stream]:
    body, known = loop.body, dict[Symbol, Expr]()
    inner, changing, order = defined(body), assigned(body), count()
    streams: dict[object, Stream] = {}
    for stmt in body:
        sure = {id(load) for load in surely_loaded(stmt)} | {id(stmt)}
        for node in _in_order(stmt):
            if {buffer.space for buffer in buffers.of(node.base)} == {"local"}:
                continue
            base, index = _with_offset_in_index(
                *(rewrite(part, substitution(known)) for part in (node.base, node.index))
            )
            slope = local_form(index).slope(variable_atom(counter))
            is_known = not reads((base, index)) & inner and not contains((base, index), ir.Load)
            stride = slope.constant if is_known and slope is not None and counter not in reads(base) else None
            address = ir.address(base, index) if stride in (0, 1) else None
            stream = streams.setdefault(
                (base, local_form(index)) if address else id(node), Stream(address, stride == 1)
            )
            stream.nodes[next(order)] = node
            stream.sure += [node] * (id(node) in sure)
            stream.can_be_wide &= can_be_wide(node, buffers)
        if (
            isinstance(stmt, ir.Declare)
            and stmt.value
            and is_index(stmt.symbol.type)
            and stmt.symbol not in changing
        ):
            known[stmt.symbol] = rewrite(stmt.value, substitution(known))
    return list(streams.values())


def _in_order(node: Node) -> Iterator[ir.Load | ir.Store]:
    for child in children(node):
        yield from _in_order(child)
    if isinstance(node, ir.Load | ir.Store):
        yield node


def _is_opaque(node: Node) -> bool:
    """Whether it has effects, or may read memory unseen."""
    takes_pointer = isinstance(node, ir.Foreign) and any(
        isinstance(one.type, Pointer) for one in node.arguments
    )
    return takes_pointer or ir.has_effects(node)


def _with_offset_in_index(base: Expr, index: Expr) -> tuple[Expr, Expr]:
    """`*(x + j)` is `x[j]`."""
    return ir.subscript(base) if index == ir.number(0) else (base, index)


def without_unread(body: Body) -> Body:
    """Less the indices that only the wide accesses used. Compilers warn of them."""
    while unread := set(declared(body)) - reads(body) - assigned(body):
        kept = tuple(stmt for stmt in body if not (isinstance(stmt, ir.Declare) and stmt.symbol in unread))
        if len(kept) == len(body):
            break
        body = kept
    return body
