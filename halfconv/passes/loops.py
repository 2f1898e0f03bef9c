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
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product

from halfconv.analysis.accesses import step_of
from halfconv.analysis.buffers import Buffers
from halfconv.analysis.polynomial import Polynomial, local_form, variable_atom
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Node, Stmt, Symbol
from halfconv.ir.traverse import (
    assigned,
    contains,
    declared,
    defined,
    find,
    map_bodies,
    map_operands,
    reads,
    rewrite,
    rewrite_body,
    substitution,
    surely_loaded,
    walk,
)
from halfconv.ir.types import BOOL, INT, VOID, Pack, Pointer, bits_of, element_of, is_floating, is_integer
from halfconv.passes.widen import can_be_wide, over_lanes

_STAYS_IN_ORDER = (ir.Loop, ir.Break, ir.Continue, ir.Return, ir.Atomic, ir.Report, ir.Barrier)


@dataclass(frozen=True)
class _Access:
    node: ir.Load | ir.Store
    address: Expr | None  # In terms of what is known before the iteration; None if it cannot be.
    stride: int | None
    is_wide: bool


def pack_loops(function: Function, width: int) -> Function:
    buffers = Buffers(function)

    def statement(stmt: Stmt) -> Stmt:
        walked = _Walk.of(stmt, buffers, width) if isinstance(stmt, ir.Loop) else None
        return walked.packed() if walked else map_bodies(stmt, lambda body: tuple(map(statement, body)))

    return replace(function, body=tuple(map(statement, function.body)))


def walked_accesses(function: Function, width: int) -> set[int]:
    """The `id` of each access that `pack_loops` would make wide."""
    buffers = Buffers(function)
    walks = filter(None, (_Walk.of(loop, buffers, width) for loop in find(function.body, ir.Loop)))
    return {id(access.node) for one in walks for access in one.accesses if access.is_wide}


class _Walk:
    def __init__(self, loop: ir.Loop, counter: Symbol, buffers: Buffers, width: int) -> None:
        self.loop, self.counter, self.buffers, self.width = loop, counter, buffers, width
        self.accesses = list(self._accesses())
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
        gains = any(
            access.is_wide and is_floating(element_of(access.node.base.type)) for access in found.accesses
        )
        return found if gains and found.tests is not None else None

    def _accesses(self) -> Iterator[_Access]:
        """In the order that they happen, but for those under a branch."""
        body, known = self.loop.body, dict[Symbol, Expr]()
        inner, changing = defined(body), assigned(body)
        for stmt in body:
            sure = {id(load) for load in surely_loaded(stmt)} | {id(stmt)}
            nodes: list[ir.Load | ir.Store] = [*find(stmt, ir.Load), *find(stmt, ir.Store)]
            for node in nodes:
                if all(buffer.space == "local" for buffer in self.buffers.of(node.base)) and self.buffers.of(
                    node.base
                ):
                    continue
                base, index = (rewrite(part, substitution(known)) for part in (node.base, node.index))
                base, index = _with_offset_in_index(base, index)
                slope = local_form(index).slope(variable_atom(self.counter))
                is_known = not reads((base, index)) & inner and not contains((base, index), ir.Load)
                stride = (
                    slope.constant
                    if is_known and slope is not None and self.counter not in reads(base)
                    else None
                )
                is_wide = stride == 1 and id(node) in sure and can_be_wide(node, self.buffers)
                yield _Access(node, ir.address(base, index) if stride in (0, 1) else None, stride, is_wide)
            if (
                isinstance(stmt, ir.Declare)
                and stmt.value
                and _is_index(stmt.symbol)
                and stmt.symbol not in changing
            ):
                known[stmt.symbol] = rewrite(stmt.value, substitution(known))

    def _tests(self) -> list[Expr] | None:
        """What shows that moving the wide accesses changes nothing; None if nothing can."""
        tests: dict[Expr, None] = {}
        for (first, earlier), (second, later) in product(enumerate(self.accesses), repeat=2):
            stores = [isinstance(one.node, ir.Store) for one in (earlier, later)]
            if first >= second or not any(stores) or not (earlier.is_wide or later.is_wide):
                continue
            if not self._may_alias(earlier.node.base, later.node.base):
                continue
            if earlier.address is None or later.address is None:
                return None
            # An element that is read and then written in one iteration still is.
            in_place = stores == [False, True] and earlier.is_wide and later.is_wide
            if earlier.address == later.address and not in_place:
                return None
            if earlier.address != later.address:
                name = "apart_or_same" if in_place else "apart"
                tests[ir.Helper(name, (ir.number(self.width), earlier.address, later.address), type=BOOL)] = (
                    None
                )
        return list(tests)

    def _may_alias(self, pointer: Expr, other: Expr) -> bool:
        ours, theirs = self.buffers.of(pointer), self.buffers.of(other)
        pairs = product(ours, theirs)
        return not (ours and theirs) or any(
            a is b or ((a.space == "shared") == (b.space == "shared") and not (a.restrict or b.restrict))
            for a, b in pairs
        )

    def packed(self) -> Stmt:
        loop, counter, lane = self.loop, self.counter, Symbol("lane", INT)
        packs: dict[tuple[Expr, bool], Symbol] = {}
        of_node: dict[int, Symbol] = {}
        before: list[Stmt] = []
        after: list[Stmt] = []
        for access in self.accesses:
            if not access.is_wide or access.address is None:
                continue
            node, is_load = access.node, isinstance(access.node, ir.Load)
            if (key := (access.address, is_load)) not in packs:
                name = min(buffer.name for buffer in self.buffers.of(node.base)) + (
                    "_lanes" if is_load else "_results"
                )
                packs[key] = pack = Symbol(name, Pack(element_of(node.base.type), self.width), const=is_load)
                before.append(
                    ir.Declare(
                        pack, ir.Helper("load_any", (access.address,), type=pack.type) if is_load else None
                    )
                )
                if not is_load:
                    after.append(
                        ir.Evaluate(ir.Helper("store_any", (access.address, ir.read(pack)), type=VOID))
                    )
            of_node[id(node)] = packs[key]

        def through_packs(node: Node) -> Node:
            pack = of_node.get(id(node))
            if pack and isinstance(node, ir.Load):
                return ir.load(ir.read(pack), ir.read(lane), node.span)
            node = map_operands(node, through_packs)  # type: ignore[arg-type]
            return (
                ir.Store(ir.read(pack), ir.read(lane), node.value)
                if pack and isinstance(node, ir.Store)
                else node
            )

        def ahead(by: Expr) -> dict[Symbol, Expr]:
            return {counter: ir.binary("+", ir.read(counter), ir.converted(by, counter.type))}

        each: Body = tuple(through_packs(stmt) for stmt in loop.body)  # type: ignore[misc]
        each = rewrite_body(_without_unread(each), substitution(ahead(ir.read(lane))))
        has_room = rewrite(loop.condition, substitution(ahead(ir.number(self.width - 1))))
        # A negative counter that is compared as unsigned is past its bound.
        is_converted = isinstance(getattr(loop.condition, "left", None), ir.Convert)
        test = reduce(ir.conjunction, [*[loop.condition] * is_converted, has_room, *(self.tests or ())])
        step = ir.Assign(counter, ahead(ir.number(self.width))[counter], sugar="op=")
        wide = ir.Loop(
            (), test, (*before, over_lanes(lane, self.width, each), *after), (step,), span=loop.span
        )
        return ir.Block((*loop.start, wide, replace(loop, start=(), pragma=None)))


def _is_index(symbol: Symbol) -> bool:
    return is_integer(symbol.type) or isinstance(symbol.type, Pointer)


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
