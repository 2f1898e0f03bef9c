"""Packs the iterations of a loop in which one thread walks along memory. The threads stay as they are.

    for (j = 0; j < n; j++)               for (j = 0; j + 7 < n; j += 8) {
      sum += x[row + j];         ->         x_lanes = load<8>(&x[row + j]);
                                            for (lane = 0; lane < 8; ++lane) sum += x_lanes[lane];
                                          }
                                          for (; j < n; j++) sum += x[row + j];

Iterations keep their order, so no bit changes. Only loads move up and stores move down, and where that
could reorder two accesses to one element, the thread tests for it and takes the plain loop.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import combinations, count, product

from halfconv.analysis.accesses import step_of
from halfconv.analysis.aliasing import alias_flags, needs_flag
from halfconv.analysis.buffers import Buffers
from halfconv.analysis.polynomial import Polynomial, local_form, variable_atom
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Node, Stmt, Symbol
from halfconv.ir.traverse import (
    assigned,
    children,
    contains,
    declared,
    defined,
    find,
    map_bodies,
    map_operands,
    operands,
    reads,
    rewrite,
    rewrite_body,
    substitution,
    surely_loaded,
    walk,
)
from halfconv.ir.types import (
    BOOL,
    INT,
    VOID,
    Pack,
    Pointer,
    Scalar,
    bits_of,
    element_of,
    is_floating,
    is_index,
    is_integer,
)
from halfconv.passes.widen import can_be_wide, over_lanes

_STAYS_IN_ORDER = (ir.Loop, ir.Break, ir.Continue, ir.Return, ir.Atomic, ir.Report, ir.Barrier)


@dataclass
class _Stream:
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


def pack_loops(function: Function, width: int) -> Function:
    buffers, flags = Buffers(function), alias_flags(function.body)

    def statement(stmt: Stmt) -> Stmt:
        if isinstance(stmt, ir.If) and needs_flag(stmt.condition, flags):  # Only the usual path is packed.
            return replace(stmt, otherwise=tuple(map(statement, stmt.otherwise)))
        walked = _Walk.of(stmt, buffers, width) if isinstance(stmt, ir.Loop) else None
        return walked.packed() if walked else map_bodies(stmt, lambda body: tuple(map(statement, body)))

    return replace(function, body=tuple(map(statement, function.body)))


def walked_accesses(function: Function, width: int) -> set[int]:
    """The `id` of each access that `pack_loops` would make wide."""
    buffers = Buffers(function)
    walks = filter(None, (_Walk.of(loop, buffers, width) for loop in find(function.body, ir.Loop)))
    return {id(node) for one in walks for stream in one.wide for node in stream.nodes.values()}


class _Walk:
    def __init__(self, loop: ir.Loop, counter: Symbol, buffers: Buffers, width: int) -> None:
        self.loop, self.counter, self.buffers, self.width = loop, counter, buffers, width
        self.streams = self._streams()
        self.wide = [stream for stream in self.streams if stream.is_wide]
        self.tests = self._tests()

    @staticmethod
    def of(loop: ir.Loop, buffers: Buffers, width: int) -> "_Walk | None":
        match loop.condition, loop.step:
            case ir.Binary("<" | "<=", left, bound), [ir.Assign(counter) as step] if loop.tests_first:
                amount, itself = step_of(step), Polynomial.of(variable_atom(counter))
            case _:
                return None
        counts = is_integer(counter.type) and bits_of(counter.type) >= 32 and local_form(left) == itself
        if not counts or amount is None or local_form(amount).constant != 1 or counter in assigned(loop.body):
            return None
        if contains(loop.body, *_STAYS_IN_ORDER) or any(map(_is_opaque, walk(loop))):
            return None
        if reads(bound) & defined(loop.body + loop.step) or (
            contains(bound, ir.Load) and contains(loop, ir.Store)
        ):
            return None
        if isinstance(bound, ir.Literal) and bound.value < width:
            return None
        found = _Walk(loop, counter, buffers, width)
        gains = any(is_floating(element_of(stream.first.base.type)) for stream in found.wide)
        return found if gains and found.tests is not None else None

    def _streams(self) -> list[_Stream]:
        body, known = self.loop.body, dict[Symbol, Expr]()
        inner, changing, order = defined(body), assigned(body), count()
        streams: dict[object, _Stream] = {}
        for stmt in body:
            sure = {id(load) for load in surely_loaded(stmt)} | {id(stmt)}
            for node in _in_order(stmt):
                if {buffer.space for buffer in self.buffers.of(node.base)} == {"local"}:
                    continue
                base, index = _with_offset_in_index(
                    *(rewrite(part, substitution(known)) for part in (node.base, node.index))
                )
                slope = local_form(index).slope(variable_atom(self.counter))
                is_known = not reads((base, index)) & inner and not contains((base, index), ir.Load)
                stride = (
                    slope.constant
                    if is_known and slope is not None and self.counter not in reads(base)
                    else None
                )
                address = ir.address(base, index) if stride in (0, 1) else None
                stream = streams.setdefault(
                    (base, local_form(index)) if address else id(node), _Stream(address, stride == 1)
                )
                stream.nodes[next(order)] = node
                stream.sure += [node] * (id(node) in sure)
                stream.can_be_wide &= can_be_wide(node, self.buffers)
            if (
                isinstance(stmt, ir.Declare)
                and stmt.value
                and is_index(stmt.symbol.type)
                and stmt.symbol not in changing
            ):
                known[stmt.symbol] = rewrite(stmt.value, substitution(known))
        return list(streams.values())

    def _tests(self) -> list[Expr] | None:
        """What shows that moving the wide accesses changes nothing; None if nothing can."""
        tests: list[Expr] = []
        for earlier, later in combinations(self.streams, 2):
            matters = (earlier.stores or later.stores) and (earlier.is_wide or later.is_wide)
            if not matters or not self._may_alias(earlier.first.base, later.first.base):
                continue
            if earlier.address is None or later.address is None:
                return None
            # An element that is read and then written in one iteration still is.
            in_place = (
                earlier.is_wide
                and later.is_wide
                and not earlier.stores
                and max(earlier.nodes) < min(later.stores)
            )
            arguments = ir.number(self.width), earlier.address, later.address
            tests.append(ir.Helper("apart_or_same" if in_place else "apart", arguments, type=BOOL))
        return tests

    def _may_alias(self, pointer: Expr, other: Expr) -> bool:
        ours, theirs = self.buffers.of(pointer), self.buffers.of(other)
        pairs = product(ours, theirs)
        return not (ours and theirs) or any(
            a is b or ((a.space == "shared") == (b.space == "shared") and not (a.restrict or b.restrict))
            for a, b in pairs
        )

    def packed(self) -> Stmt:
        loop, counter, lane = self.loop, self.counter, Symbol("lane", INT)
        of_node: dict[int, Symbol] = {}
        before: list[Stmt] = []
        after: list[Stmt] = []
        for stream in self.wide:
            assert stream.address
            name = min(buffer.name for buffer in self.buffers.of(stream.first.base))
            type_ = Pack(element_of(stream.first.base.type), self.width)
            pack = Symbol(f"{name}_lanes", type_, const=not stream.stores)
            is_overwritten = isinstance(stream.first, ir.Store) and stream.first is stream.sure[0]
            before.append(
                ir.Declare(
                    pack, None if is_overwritten else ir.Helper("load_any", (stream.address,), type=type_)
                )
            )
            if stream.stores:
                after.append(ir.Evaluate(ir.Helper("store_any", (stream.address, ir.read(pack)), type=VOID)))
            of_node |= dict.fromkeys(map(id, stream.nodes.values()), pack)

        def expression(expr: Expr) -> Expr:
            pack = of_node.get(id(expr))
            return (
                ir.load(ir.read(pack), ir.read(lane), expr.span) if pack else map_operands(expr, expression)
            )

        def statement(stmt: Stmt) -> Stmt:
            if isinstance(stmt, ir.Store) and (pack := of_node.get(id(stmt))):
                return ir.Store(ir.read(pack), ir.read(lane), expression(stmt.value), span=stmt.span)
            return map_bodies(map_operands(stmt, expression), lambda body: tuple(map(statement, body)))

        def ahead(by: Expr) -> dict[Symbol, Expr]:
            return {counter: ir.binary("+", ir.read(counter), ir.converted(by, counter.type))}

        each = rewrite_body(
            _without_unread(tuple(map(statement, loop.body))), substitution(ahead(ir.read(lane)))
        )
        has_room = rewrite(loop.condition, substitution(ahead(ir.number(self.width - 1))))
        # A counter just below zero is past its bound if it is compared as unsigned.
        left = operands(loop.condition)[0]
        may_wrap = isinstance(left.type, Scalar) and left.type.kind == "unsigned"
        test = reduce(ir.conjunction, [*[loop.condition] * may_wrap, has_room, *(self.tests or ())])
        step = ir.Assign(counter, ahead(ir.number(self.width))[counter], sugar="op=")
        wide = ir.Loop(
            (), test, (*before, over_lanes(lane, self.width, each), *after), (step,), span=loop.span
        )
        return ir.Block((*loop.start, wide, replace(loop, start=(), pragma=None)))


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


def _without_unread(body: Body) -> Body:
    """Less the indices that only the wide accesses used. Compilers warn of them."""
    while unread := set(declared(body)) - reads(body) - assigned(body):
        kept = tuple(stmt for stmt in body if not (isinstance(stmt, ir.Declare) and stmt.symbol in unread))
        if len(kept) == len(body):
            break
        body = kept
    return body
