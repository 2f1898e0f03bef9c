"""Keeps an element of a buffer in a variable, for as long as a thread uses it.

    for (j = 0; j < n; j++)            const bool y_is_aliased = between(&y[i], &a[0], &a[n - 1]);
      y[i] += a[j];            ->      float y_value = y[i];
                                       for (j = 0; j < n; j++) {
                                         y_value += a[j];
                                         if (y_is_aliased) y[i] = y_value;
                                       }
                                       y[i] = y_value;

Another pointer may reach the same element. Where that cannot be ruled out the thread tests for it, and if
so keeps memory and the variable up to date as it goes. Subclasses choose the elements.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace

from halfconv.analysis.aliasing import Aliases, Place, Site, Transfer, alias_flags, sites_of
from halfconv.analysis.overlap import are_apart
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Node, Stmt, Symbol
from halfconv.ir.traverse import (
    contains,
    copied,
    defined,
    map_bodies,
    map_operands,
    reads,
    rewrite,
    substitution,
    surely_loaded,
    walk,
)
from halfconv.ir.types import BOOL, FLOAT, Type, element_of, is_floating, is_narrow, vector_of


@dataclass(frozen=True)
class Region:
    """Statements throughout which `access` names one element."""

    body: Body
    access: Transfer
    own: list[Site]
    others: list[Site]  # Those that may reach the element too, by their buffers.
    sites: list[Site]

    @property
    def changing(self) -> set[Symbol]:
        return defined(self.body)

    def is_followed(self, site: Site) -> bool:
        """Whether the element may be used after it."""
        last = self.own[-1]
        return self.sites.index(site) < self.sites.index(last) or site.shares_loop(last)

    def rivals(self, sites: list[Site]) -> list[tuple[Site, Site]]:
        """The element paired with each of them, unless it is shown never to reach it."""
        changing, itself = self.changing, replace(self.own[0], loops=(), choices=())
        return [(itself, site) for site in sites if not are_apart(itself, site, changing)]


@dataclass(frozen=True)
class Hold:
    is_used: Expr  # The element may be touched early, or written back, only if the original surely does so.
    is_aliased: Expr
    outdating: list[Site]  # The stores after which the variable may be out of date.
    defers: bool  # Whether stores wait until the end.
    is_present: bool = False  # It is surely loaded, even if `is_used` fails.


class Holder(ABC):
    def __init__(self, function: Function, aliases: Aliases) -> None:
        self.aliases, self.flags = aliases, alias_flags(function.body)
        self._changes: dict[int, tuple[Stmt, set[Symbol] | None]] = {}

    @abstractmethod
    def candidates(self, body: Body) -> Iterator[tuple[int, Transfer]]:
        """Accesses, each with the position of the statement that holds it."""

    @abstractmethod
    def is_barrier(self, node: Node) -> bool:
        """Whether memory must be up to date there."""

    @abstractmethod
    def has_steady_index(self, access: Transfer, stmt: Stmt) -> bool:
        """Whether `stmt` leaves alone whatever its address is loaded from."""

    @abstractmethod
    def promoted(self, body: Body, position: int, access: Transfer) -> Body | None: ...

    def refreshed(self, value: Expr, element: Expr) -> Expr:
        return element

    def body(self, body: Body, done: frozenset[Place] = frozenset()) -> Body:
        for position, access in self.candidates(body):
            place = Place.of(access)
            is_free = place not in done and self.is_steady(access, body[position])
            if is_free and (promoted := self.promoted(body, position, access)):
                return self.body(promoted, done | {place})
        return tuple(self.nested(stmt, done) for stmt in body)

    def nested(self, stmt: Stmt, done: frozenset[Place]) -> Stmt:
        if isinstance(stmt, ir.Loop):  # Its header takes no more statements.
            return replace(stmt, body=self.body(stmt.body, done))
        return map_bodies(stmt, lambda inner: self.body(inner, done))

    def is_steady(self, access: Transfer, stmt: Stmt) -> bool:
        """Whether `access` names one element throughout `stmt`, which no other thread may look at
        meanwhile, and control comes out at the end."""
        if id(stmt) not in self._changes:  # Every access asks about every statement around it.
            jumps = contains(stmt, ir.Return) or contains(stmt, ir.Break, ir.Continue, into_loops=False)
            is_open = jumps or any(map(self.is_barrier, walk(stmt)))
            self._changes[id(stmt)] = stmt, None if is_open else defined(stmt)
        changes = self._changes[id(stmt)][1]
        is_fixed = changes is not None and not reads((access.base, access.index)) & changes
        return is_fixed and self.has_steady_index(access, stmt)

    def span_of(self, body: Body, position: int, access: Transfer) -> tuple[int, int]:
        """The start and the end of the statements around `position` that can share the variable."""
        first, end = position, position + 1
        while first and self.is_steady(access, body[first - 1]):
            first -= 1
        while end < len(body) and self.is_steady(access, body[end]):
            end += 1
        mentions = [k for k in range(first, end) if Place.of(access).is_in(body[k])]
        return self._untested(body, position, access, mentions) or (mentions[0], mentions[-1] + 1)

    def _untested(
        self, body: Body, position: int, access: Transfer, uses: list[int]
    ) -> tuple[int, int] | None:
        """A shorter span that holds every loop, and leaves out whatever would need a test for overlap."""
        loops = [k for k in uses if contains(body[k], ir.Loop)]
        if not loops or len(uses) == 1:
            return None
        region = self.region(body[uses[0] : uses[-1] + 1], access)
        rivals = {uses[0] + site.position for _, site in region.rivals(region.others)}
        low, high = min(position, loops[0]), max(position, loops[-1])
        kept = [k for k in uses if rivals.isdisjoint(range(min(k, low), max(k, high) + 1))]
        return (kept[0], kept[-1] + 1) if kept else None

    def region(self, body: Body, access: Transfer) -> Region:
        place, sites = Place.of(access), sites_of(body, self.flags)
        own = [site for site in sites if place.is_at(site.node)]
        others = [site for site in sites if site not in own and self.aliases.may_alias(site.node, access)]
        return Region(body, access, own, others, sites)

    def held(self, region: Region, hold: Hold) -> Body:
        access, place = region.access, Place.of(region.access)
        name, setup = self.aliases.name_of(access), list[Stmt]()
        value = variable_for(access, f"{name}_value")
        aliased, used = hold.is_aliased, hold.is_used
        if not isinstance(aliased, ir.Literal):
            setup.append(flag := alias_flag(name, aliased))
            self.flags.add(flag.symbol)
            aliased = ir.read(flag.symbol)
        if not isinstance(used, ir.Literal):
            flag = ir.Declare(
                Symbol(f"{name}_is_{'updated' if hold.defers else 'read'}", BOOL, const=True), used
            )
            setup.append(flag)
            used = ir.read(flag.symbol)
        present = ir.TRUE if hold.is_present else used
        outdating = {id(site.node) for site in hold.outdating}

        def element() -> ir.Load:
            return ir.load(copied(access.base), copied(access.index), access.span)

        def write_back() -> Stmt:
            return ir.Store(copied(access.base), copied(access.index), ir.read(value), span=access.span)

        def expression(expr: Expr) -> Expr:
            return (
                replace(ir.read(value), span=expr.span)
                if place.is_at(expr)
                else map_operands(expr, expression)
            )

        def statement(stmt: Stmt) -> Iterator[Stmt]:
            new = map_bodies(map_operands(stmt, expression), statements)
            if isinstance(new, ir.Store) and place.is_at(stmt):
                yield ir.Assign(value, new.value, span=stmt.span, sugar=stmt.sugar)
                is_final = stmt is region.body[-1] and aliased != ir.TRUE  # The write-back comes next.
                yield from when(
                    ir.TRUE if not hold.defers else ir.FALSE if is_final else aliased, write_back()
                )
                return
            yield new
            if id(stmt) in outdating:
                newer = self.refreshed(ir.read(value), element())
                yield from when(ir.conjunction(aliased, present), ir.Assign(value, newer))

        def statements(body: Body) -> Body:
            return tuple(new for stmt in body for new in statement(stmt))

        body, first = statements(region.body), region.body[0]
        if present != ir.TRUE:
            setup += [ir.Declare(value, zero_of(value.type)), *when(used, ir.Assign(value, element()))]
        elif place.is_at(first) and not place.is_in(first, ir.Load):
            assert isinstance(body[0], ir.Assign)
            body = (ir.Declare(value, body[0].value, span=body[0].span), *body[1:])
        else:
            setup.append(ir.Declare(value, element()))
        return (*setup, *body, *(when(used, write_back()) if hold.defers and aliased != ir.TRUE else ()))


def variable_for(access: Transfer, name: str) -> Symbol:
    """One that can hold its element. An enumeration needs the author's name for it."""
    type_, root = element_of(access.base.type), Place.of(access).root
    is_spelt = isinstance(root, ir.Read) and not is_floating(type_) and not vector_of(root.type)
    return Symbol(
        name, type_, spelling=root.symbol.spelling if isinstance(root, ir.Read) and is_spelt else None
    )


def alias_flag(name: str, test: Expr, ending: str = "is_aliased") -> ir.Declare:
    """A packed thread has one flag, which is set whenever any of its lanes' would be."""
    return ir.Declare(Symbol(f"{name}_{ending}", BOOL, const=True), ir.Helper("whenever", (test,), type=BOOL))


def zero_of(type_: Type) -> Expr:
    if is_narrow(type_):
        return ir.converted(ir.number(0.0, FLOAT), type_)
    return ir.number(0.0, type_) if is_floating(type_) else ir.Aggregate((), type=type_)


def when(condition: Expr, *body: Stmt) -> Body:
    if isinstance(condition, ir.Literal) and not condition.name:
        return body if condition.value else ()
    return (ir.If(copied(condition), body),)


def surely_reaches(stmt: Stmt, place: Place, by_load: bool = False) -> Expr | None:
    """A condition, tested beforehand, that says whether `stmt` stores to the place, or else loads it."""
    if place.is_at(stmt) or (by_load and any(map(place.is_at, _loaded_first(stmt)))):
        return ir.TRUE
    inner = stmt.body if isinstance(stmt, ir.Loop | ir.Block) else ()
    if not inner or contains(inner, ir.Break, ir.Continue, into_loops=False):
        return None
    if isinstance(stmt, ir.Loop) and place.is_in((*stmt.start, stmt.condition)):
        return None  # Its header would read the variable even if the loop is not entered.
    tests = [surely_reaches(part, place, by_load) for part in inner if place.is_in(part)]
    test = ir.TRUE if ir.TRUE in tests else tests[0] if len(tests) == 1 else None
    if test is None or reads(test) & defined(stmt) or contains(test, ir.Load):
        return None
    entry = is_entered(stmt) if isinstance(stmt, ir.Loop) else ir.TRUE
    return None if entry is None else ir.conjunction(entry, test)


def _loaded_first(stmt: Stmt) -> Iterator[ir.Load]:
    if not isinstance(stmt, ir.Loop) or stmt.tests_first:
        yield from surely_loaded(stmt)


def is_entered(loop: ir.Loop) -> Expr | None:
    """Its first test, in terms of what is known before it."""
    if not loop.tests_first:
        return ir.TRUE
    entry = copied(loop.condition)
    for first in reversed(loop.start):
        if not isinstance(first, ir.Declare | ir.Assign) or first.value is None:
            return None
        entry = rewrite(entry, substitution({first.symbol: first.value}))
    return None if any(map(ir.has_effects, walk(entry))) else entry
