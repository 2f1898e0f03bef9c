"""Packs the iterations of a loop in which one thread walks along memory. The threads stay as they are.

    for (j = 0; j < n; j++)               for (j = 0; j + 7 < n; j += 8) {
      sum += x[row + j];         ->         x_lanes = load<8>(&x[row + j]);
                                            for (lane = 0; lane < 8; ++lane) sum += x_lanes[lane];
                                          }
                                          for (; j < n; j++) sum += x[row + j];

Iterations keep their order, so no bit changes. Only loads move up and stores move down, and where that
could reorder two accesses to one element, the thread tests for it and takes the plain loop.
"""

from dataclasses import replace
from functools import reduce
from itertools import combinations, product

from halfconv.analysis.accesses import step_of
from halfconv.analysis.aliasing import alias_flags, needs_flag
from halfconv.analysis.buffers import Buffers
from halfconv.analysis.polynomial import Polynomial, local_form, variable_atom
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Stmt, Symbol
from halfconv.ir.traverse import (
    assigned,
    contains,
    defined,
    find,
    map_bodies,
    map_operands,
    operands,
    reads,
    rewrite,
    rewrite_body,
    substitution,
)
from halfconv.ir.types import (
    BOOL,
    INT,
    VOID,
    Pack,
    Scalar,
    bits_of,
    element_of,
    is_floating,
    is_integer,
)
from halfconv.passes.streams import stays_in_order, streams_of, without_unread
from halfconv.passes.widen import over_lanes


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
        self.streams = streams_of(loop, counter, buffers)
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
        if stays_in_order(loop):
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
            without_unread(tuple(map(statement, loop.body))), substitution(ahead(ir.read(lane)))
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
