"""Finds the accesses in a run of statements that can share one vector access, by colouring a graph.

Two accesses have an edge if they cannot share. Those of different buffers, coefficients, directions or
vectors always have one, so the graph is first split along those lines. Within a part the edges are
dependences: a group's loads all move up to its first, and its stores down to its last, and none may pass an
access to the same element. Where only a test at run time can tell, there is no edge, and the test is noted.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations

from halfconv.analysis.aliasing import Aliases, Site, is_arithmetic
from halfconv.analysis.overlap import Range, meeting, plus, range_of, simplified
from halfconv.analysis.polynomial import Polynomial
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Symbol
from halfconv.ir.traverse import assigned, copied, declared, defined, find, reads
from halfconv.ir.types import BOOL, Pack, bits_of

WIDTHS = (16, 8, 6, 5, 4, 3, 2)
Crossing = tuple[Site, Site]  # An access that moves, and one that it passes.


@dataclass(frozen=True)
class Member:
    """Where an access falls in a vector."""

    number: int
    is_declared: bool = False  # The vector is an object of the author's, so it is aligned and all there.


@dataclass(frozen=True)
class Group:
    members: dict[Site, Member]  # In order.
    width: int
    address: Expr
    crossings: tuple[Crossing, ...]  # Those that need a test.
    was_blocked: bool  # Whether a compiler would have to leave them apart, not knowing what aliases.

    @property
    def first(self) -> Site:
        return next(iter(self.members))

    @property
    def is_declared(self) -> bool:
        return self.members[self.first].is_declared

    @property
    def position(self) -> int:
        """Of the statement before which it loads, or after which it stores."""
        return (max if self.first.writes else min)(site.position for site in self.members)


class Colouring:
    """`run` has no barrier or jump, and no statement in it changes a variable of a later one's addresses."""

    def __init__(self, run: Body, sites: list[Site], aliases: Aliases, may_test: bool) -> None:
        self.run, self.sites, self.aliases, self.may_test = run, sites, aliases, may_test
        self.changing, self.stores = defined(run), [site for site in sites if site.writes]
        self.order = {site: (site.position, number) for number, site in enumerate(sites)}
        self.is_refused = False  # Whether a dependence kept apart accesses that would fill a vector.
        self._variables = [variables_set_by(stmt) for stmt in run]

    def groups(
        self, member_of: Callable[[Site, int], Member | None], wants: Callable[[Group], bool]
    ) -> list[Group]:
        found, free = list[Group](), [site for site in self.sites if not site.is_rare and self.is_fixed(site)]
        for writes, width in ((writes, width) for writes in (False, True) for width in WIDTHS):
            parts = defaultdict[object, dict[Site, Member]](dict)
            for site in free:
                is_free = site.writes == writes and (not writes or site.node is self.run[site.position])
                if is_free and (member := member_of(site, width)):
                    start = site.place.offset - Polynomial.of(member.number)
                    parts[site.place.root, start, member.is_declared][site] = member
            for part in (part for part in parts.values() if self.fills(part, width)):
                colours = [one for one in self.colours(part) if self.fills(one, width)]
                self.is_refused |= not colours
                for group in filter(wants, filter(None, (self.group(one, width) for one in colours))):
                    found.append(group)
                    free = [site for site in free if site not in group.members]
                    # Stores that move down must stay clear of the loads in their new places.
                    self.order |= {site: (group.position, -1) for site in group.members if not writes}
        return found

    def is_fixed(self, site: Site) -> bool:
        """Whether its place can be compared with others'."""
        is_inside = site.loops or site.choices or isinstance(self.run[site.position], ir.Block | ir.Loop)
        return not (is_inside and reads(site.address) & self._variables[site.position])

    def fills(self, members: dict[Site, Member], width: int) -> bool:
        """No element may be touched that the original might leave alone, unless in a declared vector."""
        sure = {member.number for site, member in members.items() if not site.choices and not site.loops}
        site, member = next(iter(members.items()))
        is_whole = member.is_declared and not site.writes and len(set(members.values())) > 1
        return len(sure) == width or (is_whole and bool(sure))

    def colours(self, part: dict[Site, Member]) -> list[dict[Site, Member]]:
        edges = [pair for pair in combinations(part, 2) if self.crossings(*pair) is None]
        if not edges:
            return [part]
        import networkx  # A quarter of a second, which a graph with no edges need not pay.

        graph = networkx.Graph(edges)
        graph.add_nodes_from(part)
        colours: dict[Site, int] = networkx.greedy_color(graph, strategy=lambda *_: iter(part))
        return [
            {site: member for site, member in part.items() if colours[site] == colour}
            for colour in sorted(set(colours.values()))
        ]

    def passed(self, earlier: Site, later: Site) -> Iterator[Crossing]:
        if later.writes:
            between = (
                one for one in self.sites if self.order[earlier] < self.order[one] <= self.order[later]
            )
            return ((earlier, one) for one in between)
        stores = (one for one in self.stores if one.position >= earlier.position)
        return (
            (later, one) for one in stores if self.order[one] < self.order[later] or one.shares_loop(later)
        )

    def crossings(self, earlier: Site, later: Site) -> list[Crossing] | None:
        """What must be tested for them to happen together. None if they cannot."""
        is_inside = later.loops or later.choices or isinstance(self.run[later.position], ir.Block)
        stores = (
            one for one in self.stores if earlier.position <= one.position < later.position + bool(is_inside)
        )
        if any(self.redirects(store, later) for store in stores):
            return None
        found = []
        for moved, other in self.passed(earlier, later):
            gap = self.gap(moved, other)
            if gap or not self.aliases.may_alias(moved.node, other.node):
                continue
            is_testable = self.may_test and all(range_of(site, self.changing) for site in (moved, other))
            if gap == 0 or not is_testable:
                return None
            found.append((moved, other))
        return found

    def redirects(self, store: Site, site: Site) -> bool:
        """Whether it may change something that the address is loaded from."""
        loads = (load for load in find(site.address, ir.Load) if not isinstance(load.base.type, Pack))
        return any(self.aliases.may_alias(load, store.node) for load in loads)

    def gap(self, one: Site, other: Site) -> int | None:
        is_steady = is_arithmetic(one.address) or not any(self.redirects(store, one) for store in self.stores)
        return one.place.past(other.place) if is_steady and self.is_fixed(other) else None

    def group(self, members: dict[Site, Member], width: int) -> Group | None:
        first, *middle, last = members
        ends = [(site, last) if first.writes else (first, site) for site in middle]
        pairs = [(first, last), *ends]
        crossings = tuple(one for pair in pairs for one in self.crossings(*pair) or ())
        was_blocked = any(
            self.gap(moved, other) is None and self.aliases.may_share_buffer(moved.node, other.node)
            for pair in pairs
            for moved, other in self.passed(*pair)
        )
        # A load's address must make sense before the first statement that uses it.
        unknown = set() if first.writes else set(declared(self.run[first.position :]))
        sure = (site for site in members if not site.choices and not site.loops)
        for site in sorted(sure, key=lambda site: members[site].number):
            for base, index in ((site.node.base, site.node.index), (site.base, site.index)):
                if not reads((base, index)) & unknown:
                    start = ir.address(base, simplified(plus(index, -members[site].number)))
                    return Group(members, width, copied(start), crossings, was_blocked)
        return None

    def tests(self, groups: Iterable[Group]) -> list[Expr]:
        """Conditions of which one holds if the groups may not be made."""
        by_families = defaultdict[frozenset[tuple[Site, ...]], list[Crossing]](list)
        for crossing in (one for group in groups for one in group.crossings):
            by_families[frozenset(map(self.family, crossing))].append(crossing)
        tests: dict[Expr, None] = {}
        for crossings in by_families.values():
            ours, theirs = map(self.family, crossings[0])
            one, other = self.hull(ours), self.hull(theirs)
            tests |= dict.fromkeys((*one.doubts, *other.doubts, self.test(crossings, one, other)))
        return list(map(copied, tests))

    def test(self, crossings: list[Crossing], one: Range, other: Range) -> Expr:
        """Work in place is allowed, where no access passes the one that it would then coincide with."""
        ours, theirs = map(self.family, crossings[0])
        ranks = {site: site.place.past(family[0].place) for family in (ours, theirs) for site in family}
        span = ranks[ours[-1]]
        is_alike = span and span == ranks[theirs[-1]] and bits_of(ours[0].type) == bits_of(theirs[0].type)
        if not span or not is_alike or any(ranks[moved] == ranks[passed] for moved, passed in crossings):
            return meeting(one, other)
        arguments = ir.number(span + 1), one.one_end, other.one_end
        return ir.negation(ir.Helper("apart_or_same", arguments, type=BOOL))

    def family(self, site: Site) -> tuple[Site, ...]:
        """The accesses that lie a constant way from it, lowest first."""
        if site.loops:
            return (site,)
        plain = (one for one in self.sites if not one.loops and range_of(one, self.changing))
        gaps = {one: gap for one in plain if (gap := one.place.past(site.place)) is not None}
        return tuple(sorted(gaps, key=gaps.__getitem__))

    def hull(self, family: tuple[Site, ...]) -> Range:
        first, last = (range_of(site, self.changing) for site in (family[0], family[-1]))
        assert first and last
        return replace(first, one_end=simplified(first.one_end), other_end=last.other_end)


def variables_set_by(stmt: ir.Stmt) -> set[Symbol]:
    """After their declaration, and packs that have a lane set among them."""
    lanes = (store.base for store in find(stmt, ir.Store) if isinstance(store.base.type, Pack))
    return assigned(stmt) | reads(lanes)
