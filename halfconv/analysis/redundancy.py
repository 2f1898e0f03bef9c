"""Which accesses an optimising compiler removes.

    y[i] = 0;                                  y[i] = sum = 0;
    for (...) y[i] += a[j] * a[j];      ->     for (...) { t = a[j]; y[i] = sum += t * t; }

This predicts, and so need not be safe: no rewrite may rest on it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from halfconv.analysis.accesses import Access, element_bytes
from halfconv.analysis.polynomial import Atom, Polynomial, constant_value
from halfconv.ir import nodes as ir
from halfconv.ir.exits import always_exits
from halfconv.ir.nodes import Body, Expr, Node, Stmt, Symbol
from halfconv.ir.traverse import contains, operands, walk
from halfconv.ir.types import Pack, vector_of

WIDEST_ACCESS = 16  # In bytes.
UNROLLED = 4  # Iterations of a small innermost loop that the compiler puts side by side.


@dataclass(frozen=True)
class Fate:
    """How often an access is still made."""

    share: float = 1.0
    once_in: frozenset[int] = frozenset()  # The `id` of each loop in whose first iteration alone it is.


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


def fates_of(body: Body, accesses: Iterable[Access]) -> dict[int, Fate]:
    """By the `id` of each access."""
    compiler = _Compiler(accesses)
    compiler.body(body)
    return compiler.fates


class _Compiler:
    def __init__(self, accesses: Iterable[Access]) -> None:
        self.accesses = {
            id(one.node): one for one in accesses if one.buffer.space in ("parameter", "module", "shared")
        }
        self.places = {
            key: _Place(one.buffer, one.index.substituted(constant_value), one.reach * _lanes(one.node))
            for key, one in self.accesses.items()
        }
        self.fates: dict[int, Fate] = {}
        self.held: _Held = {}
        self.unread: dict[_Place, Node] = {}  # Stores that a later one may make needless.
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
            if fate != REMOVED:
                self.unread = {
                    other: store for other, store in self.unread.items() if not place.may_meet(other)
                }
                self.held |= dict.fromkeys(max(_groups(expr, place), key=len), REMOVED)

    def store(self, stmt: ir.Store | ir.Atomic) -> None:
        place, self.fates[id(stmt)] = self.places[id(stmt)], Fate()
        self.held = {other: fate for other, fate in self.held.items() if not place.may_meet(other)}
        if isinstance(stmt, ir.Atomic) or place.buffer.volatile or getattr(stmt.base.type, "volatile", False):
            self.unread = {}
            return
        for group in _groups(stmt, place):
            if all(member in self.unread or member == place for member in group):
                self.fates |= {id(self.unread[member]): REMOVED for member in group if member in self.unread}
        self.held[place], self.unread[place] = REMOVED, stmt

    def branch(self, stmt: ir.If) -> None:
        before, ends = self.held, []
        for side in (stmt.then, stmt.otherwise):
            self.held, self.unread = dict(before), {}
            self.body(side)
            ends += [] if always_exits(side) else [self.held]
        first, *others = ends or [{}]
        self.held = {place: fate for place, fate in first.items() if all(place in end for end in others)}
        self.unread = {}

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
        once = frozenset([id(loop)])
        start = {place: before.get(place) or Fate(once_in=once) for place in fixed}
        if not contains(loop.body, ir.Loop):
            start |= dict.fromkeys(_carried(after, counter), Fate(1 / UNROLLED))
        self.iteration(loop, start)
        self.sink(loop, inside, counter)
        self.depth -= 1
        self.held, self.unread = fixed, {}

    def iteration(self, loop: ir.Loop, held: _Held) -> _Held:
        self.held, self.unread = held, {}
        self.expression(loop.condition)
        self.body(loop.body + loop.step)
        return self.held

    def sink(self, loop: ir.Loop, inside: list[int], counter: Atom) -> None:
        """A store to one place waits for the loop's end, if nothing else in the loop may touch that place."""
        if contains(loop.body, ir.Barrier, ir.Atomic):
            return
        places = {self.places[key] for key in inside}
        for place, store in self.unread.items():
            if counter not in place.index.all_atoms and not any(map(place.may_meet, places - {place})):
                self.fates[id(store)] = Fate(once_in=frozenset([id(loop)]))


def _carried(held: _Held, counter: Atom) -> Iterator[_Place]:
    """What an iteration leaves in registers, as the next one names it."""
    for place in held:
        if (slope := place.index.slope(counter)) and slope.terms:
            yield place.moved(-slope)


def _lanes(node: ir.Load | ir.Store | ir.Atomic) -> int:
    type_ = node.value.type if isinstance(node, ir.Store) else getattr(node, "type", None)
    return type_.width if isinstance(type_, Pack) else 1


def _groups(node: ir.Load | ir.Store, place: _Place) -> Iterator[list[_Place]]:
    """The sets of a vector's members that include this one, and that one aligned access can cover."""
    yield [place]
    vector = vector_of(node.base.base.type) if isinstance(node.base, ir.Row) else None
    if vector and isinstance(node.index, ir.Literal):
        member, most = int(node.index.value), WIDEST_ACCESS // element_bytes(node.base.type)
        for size in (size for size in (2, 4, 8, 16) if size <= min(vector.alignment, most)):
            yield [place.moved(Polynomial.of((k - member % size) * place.reach)) for k in range(size)]
