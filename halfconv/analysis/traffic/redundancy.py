"""Which accesses an optimising compiler removes.

    y[i] = 0;                                  y[i] = sum = 0;
    for (...) y[i] += a[j] * a[j];      ->     for (...) { t = a[j]; y[i] = sum += t * t; }

This predicts, and so need not be safe: no rewrite may rest on it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from halfconv.analysis.accesses import Access, element_bytes, trace
from halfconv.analysis.conditions import Condition
from halfconv.analysis.inductions import steps_of
from halfconv.analysis.polynomial import Atom, Polynomial, constant_value
from halfconv.analysis.traffic.unrolling import label, partial_unrolling, unrolled
from halfconv.ir import nodes as ir
from halfconv.ir.exits import always_exits
from halfconv.ir.nodes import Body, Expr, Function, Node, Stmt, Symbol
from halfconv.ir.traverse import assigned, children, contains, operands, reads, surely_loaded, walk
from halfconv.ir.types import Pack, Type, element_of, is_narrow, vector_of

WIDEST_ACCESS = 16  # In bytes.


@dataclass(frozen=True)
class Fate:
    """How often an access is still made."""

    share: float = 1.0
    once_in: frozenset[int] = frozenset()  # The label of each loop in whose first iteration alone it is.
    # The label of a loop, and by how much it was unrolled first. What is left over has its own copy.
    again_in: tuple[int, int] | None = None
    is_hoisted: bool = False  # Out of its `if`, whose other side has it too.


REMOVED = Fate(0.0)


@dataclass(frozen=True)
class _Place:
    buffer: Symbol
    index: Polynomial
    reach: int

    def may_meet(self, other: "_Place") -> bool:
        one, two = self.buffer, other.buffer
        if one is not two:
            is_apart = one.restrict or two.restrict or one.space == two.space == "module"
            return not is_apart and {one.space, two.space} <= {"parameter", "module"}
        gap = (other.index - self.index).constant
        return gap is None or -other.reach < gap < self.reach

    def moved(self, by: Polynomial) -> "_Place":
        return replace(self, index=self.index + by)


_Held = dict[_Place, Fate]  # What registers hold, each with the fate of a load of it.


def fates_of(function: Function) -> dict[int, list[Fate]]:
    """By the label of each access. One in a loop that is unrolled may meet several."""
    function = replace(function, body=unrolled(function.body))
    compiler = _Compiler(trace(function).accesses)
    compiler.body(function.body)
    copies = defaultdict[int, list[Fate]](list)
    for key, access in compiler.accesses.items():
        copies[label(access.node)].append(compiler.fates.get(key, Fate()))
    return {
        key: [
            replace(fate, share=fate.share * fates.count(fate) / len(fates)) for fate in dict.fromkeys(fates)
        ]
        for key, fates in copies.items()
    }


class _Compiler:
    def __init__(self, accesses: Iterable[Access]) -> None:
        self.accesses = {
            id(one.node): one for one in accesses if one.buffer.space in ("parameter", "module", "shared")
        }
        self.places = {
            key: _Place(one.buffer, one.index.substituted(constant_value), one.reach * elements_of(one.node))
            for key, one in self.accesses.items()
        }
        self.fates: dict[int, Fate] = {}
        self.held: _Held = {}
        self.unread: dict[_Place, Node] = {}  # Stores that a later one may make needless.
        self.guarded: dict[_Place, ir.Load] = {}  # Loads that a later one, in more threads, may replace.
        self.depth = 0

    def body(self, body: Body) -> None:
        for stmt in body:
            self.statement(stmt)

    def statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, ir.Loop):
            return self.loop(stmt)
        for operand in operands(stmt):
            self.expression(operand)
        match stmt:
            case ir.Store() | ir.Atomic() if id(stmt) in self.places:
                self.store(stmt)
            case ir.If():
                self.branch(stmt)
            case ir.Block(body):
                self.body(body)
            case ir.Barrier():
                self.fence()

    def fence(self) -> None:
        self.guarded = {}
        self.held, self.unread = (
            {place: fate for place, fate in self.held.items() if place.buffer.restrict},
            {},
        )

    def expression(self, expr: Expr) -> None:
        for position, operand in enumerate(operands(expr)):
            before = dict(self.held) if position and ir.short_circuits(expr) else self.held
            self.expression(operand)
            self.held = before
        if ir.has_effects(expr):
            self.fence()
        if isinstance(expr, ir.Load) and (place := self.places.get(id(expr))):
            is_volatile = place.buffer.volatile or getattr(expr.base.type, "volatile", False)
            self.fates[id(expr)] = fate = Fate() if is_volatile else self.held.get(place, Fate())
            if fate == Fate() and not is_volatile and not is_narrow(expr.type):
                earlier, self.guarded[place] = self.guarded.get(place), expr
                if earlier and earlier is not expr and self.conditions(expr) <= self.conditions(earlier):
                    self.fates[id(earlier)] = REMOVED
            if fate != REMOVED:
                self.unread = {
                    other: store for other, store in self.unread.items() if not place.may_meet(other)
                }
                self.held |= dict.fromkeys([*_groups(expr, place)][-1], REMOVED)

    def conditions(self, node: Node) -> set[Condition]:
        return set(self.accesses[id(node)].conditions)

    def store(self, stmt: ir.Store | ir.Atomic) -> None:
        place, self.fates[id(stmt)] = self.places[id(stmt)], Fate()
        self.held = {other: fate for other, fate in self.held.items() if not place.may_meet(other)}
        self.guarded = {other: load for other, load in self.guarded.items() if not place.may_meet(other)}
        if isinstance(stmt, ir.Atomic) or place.buffer.volatile or getattr(stmt.base.type, "volatile", False):
            self.unread = {}
            return
        for group in _groups(stmt, place):
            if all(member in self.unread or member == place for member in group):
                self.fates |= {id(self.unread[member]): REMOVED for member in group if member in self.unread}
        self.held[place], self.unread[place] = REMOVED, stmt

    def branch(self, stmt: ir.If) -> None:
        before, ends = self.held, []
        leading = [self.leading(side) for side in (stmt.then, stmt.otherwise)]
        common = [place for place in leading[0] if place in leading[1] and place not in before]
        before |= dict.fromkeys(common, REMOVED)
        for side in (stmt.then, stmt.otherwise):
            self.held, self.unread = dict(before), {}
            self.body(side)
            ends += [] if always_exits(side) else [self.held]
        first, *others = ends or [{}]
        self.held = {place: fate for place, fate in first.items() if all(place in end for end in others)}
        self.fates |= {id(leading[0][place]): Fate(is_hoisted=True) for place in common}
        self.unread = {}

    def leading(self, body: Body) -> dict[_Place, ir.Load]:
        """The loads that it makes before it branches or stores."""
        found: dict[_Place, ir.Load] = {}
        for stmt in body:
            loads = (
                load
                for load in surely_loaded(stmt)
                if id(load) in self.places and not isinstance(stmt, ir.Loop)
            )
            found = {self.places[id(load)]: load for load in loads} | found
            if not isinstance(stmt, ir.Declare | ir.Assign | ir.Comment):
                break
        return found

    def loop(self, loop: ir.Loop) -> None:
        self.body(loop.start)
        inside = [
            id(node) for node in walk((loop.condition, *loop.body, *loop.step)) if id(node) in self.places
        ]
        if not inside:
            return self.fence() if contains(loop, ir.Barrier) else None
        counter, before = self.accesses[inside[0]].counters[self.depth], self.held
        self.depth += 1
        after = self.iteration(loop, dict(before))
        fixed = {place: fate for place, fate in after.items() if counter not in place.index.all_atoms}
        start = {place: _once(before.get(place, Fate()), loop) for place in fixed}
        factor = partial_unrolling(loop)[0]
        copies = Counter(label(self.accesses[key].node) for key in inside)
        for key in inside:  # These come to look fixed only after the loop is unrolled.
            access, place = self.accesses[key], self.places[key]
            if place in fixed and place not in before and (access.writes or copies[label(access.node)] > 1):
                start[place] = replace(start[place], again_in=(label(loop), factor))
        pinned = (self.places.get(id(load)) for load in _after_assembly(loop))
        start |= {
            place: Fate(1 / factor) for place in pinned if place and place in fixed and place not in before
        }
        if factor > 1:
            start |= dict.fromkeys(_carried(after, counter), Fate(1 / factor))
        self.iteration(loop, start)
        self.sink(loop, inside, counter)
        self.depth -= 1
        self.held, self.unread, self.guarded = fixed, {}, {}

    def iteration(self, loop: ir.Loop, held: _Held) -> _Held:
        self.held, self.unread, self.guarded = held, {}, {}
        self.expression(loop.condition)
        self.body(_guarded_body(loop) + loop.step)
        return self.held

    def sink(self, loop: ir.Loop, inside: list[int], counter: Atom) -> None:
        """A store to one place waits for the loop's end, if nothing else in the loop may touch that place."""
        if contains(loop.body, ir.Barrier, ir.Atomic):
            return
        places = {self.places[key] for key in inside}
        for place, store in self.unread.items():
            if counter not in place.index.all_atoms and not any(map(place.may_meet, places - {place})):
                self.fates[id(store)] = _once(Fate(), loop)


def _guarded_body(loop: ir.Loop) -> Body:
    """A bound on the counter around the whole body becomes part of the loop's own test."""
    match loop.body:
        case (ir.If(ir.Binary("<" | "<=", ir.Read(counter), bound), then, ()),) if counter in steps_of(loop):
            is_fixed = not contains(bound, ir.Load) and not reads(bound) & assigned(loop)
            return then if is_fixed and not any(map(_is_assembly, walk(then))) else loop.body
    return loop.body


def _after_assembly(loop: ir.Loop) -> list[ir.Load]:
    """Conversions of 16-bit floats are inline assembly, and no load is hoisted from behind that."""

    def in_order(node: Node) -> Iterator[Node]:
        for child in children(node):
            yield from in_order(child)
        yield node

    nodes = [node for stmt in loop.body for node in in_order(stmt)]
    first = next((position for position, node in enumerate(nodes) if _is_assembly(node)), len(nodes))
    early = {node for node in nodes[:first] if isinstance(node, ir.Load)}
    return [node for node in nodes[first:] if isinstance(node, ir.Load) and node not in early]


def _is_assembly(node: Node) -> bool:
    return isinstance(node, ir.Convert) and is_narrow(node.type) != is_narrow(node.operand.type)


def _once(fate: Fate, loop: ir.Loop) -> Fate:
    return replace(fate, once_in=fate.once_in | {label(loop)}) if fate.share else fate


def _carried(held: _Held, counter: Atom) -> Iterator[_Place]:
    """What an iteration leaves in registers, as the next one names it."""
    for place in held:
        if (slope := place.index.slope(counter)) and slope.terms:
            yield place.moved(-slope)


def elements_of(node: Node) -> int:
    """How many an access moves."""
    type_ = node.value.type if isinstance(node, ir.Store) else getattr(node, "type", None)
    return lanes_of(type_)


def lanes_of(type_: Type | None) -> int:
    return type_.width * lanes_of(type_.element) if isinstance(type_, Pack) else 1


def _groups(node: ir.Load | ir.Store, place: _Place) -> Iterator[list[_Place]]:
    """The sets of a vector's members that include this one, and that one aligned access can cover."""
    yield [place]
    vector = vector_of(node.base.base.type) if isinstance(node.base, ir.Row) else None
    if vector and isinstance(node.index, ir.Literal) and not is_narrow(element_of(node.base.type)):
        member, most = int(node.index.value), WIDEST_ACCESS // element_bytes(node.base.type)
        for size in (size for size in (2, 4, 8, 16) if size <= min(vector.alignment, most)):
            yield [place.moved(Polynomial.of((k - member % size) * place.reach)) for k in range(size)]
