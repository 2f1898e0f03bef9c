"""Keeps in a register what a thread would otherwise load or store again. No bit changes.

    for (j = 0; j < n; j++)             const bool s_is_aliased = between(&s[i], &y[0], &y[n - 1]);
      y[j] *= s[i];            ->       float s_value = s[i];
                                        for (j = 0; j < n; j++) {
                                          y[j] *= s_value;
                                          if (s_is_aliased) s_value = s[i];
                                        }

A compiler does this by itself unless a pointer that may alias stands in the way, so only such cases are
taken, and every element that is stored in a loop, which the mappings want as a variable.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from halfconv.analysis.aliasing import (
    Aliases,
    Place,
    Site,
    Transfer,
    hides_accesses,
    is_arithmetic,
    needs_flag,
    sites_of,
)
from halfconv.analysis.inductions import scalings_of, steps_of
from halfconv.analysis.overlap import any_of, meeting_tests
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Node, Stmt
from halfconv.ir.traverse import contains, find, reads
from halfconv.ir.types import element_of, is_floating
from halfconv.passes.holding import Hold, Holder, Region, surely_reaches
from halfconv.passes.memory.changes import Offers

MOST_TESTS = 8  # Before a loop. Outside loops, two for each access that is saved.
MOST_HELD = 16  # Each takes a register.


def hold_updated(function: Function, offers: Offers) -> Function:
    """The elements that a loop stores to again and again."""
    return replace(function, body=_Registers(function, offers, "sums").body(function.body))


def hold_invariant(function: Function, offers: Offers) -> Function:
    """Those that a loop loads again and again."""
    return replace(function, body=_Registers(function, offers, "invariants").body(function.body))


def hold_reread(function: Function, offers: Offers) -> Function:
    """Those that are loaded or stored twice with no loop around."""
    return replace(function, body=_Registers(function, offers, "repeats").body(function.body))


def is_movable(access: Transfer, aliases: Aliases) -> bool:
    """A member that is no float may be an enumeration, which a variable would not match."""
    is_typed = is_floating(element_of(access.base.type)) or isinstance(Place.of(access).root, ir.Read)
    return is_typed and aliases.is_plain(access)


class _Registers(Holder):
    def __init__(
        self, function: Function, offers: Offers, takes: Literal["sums", "invariants", "repeats"]
    ) -> None:
        super().__init__(function, Aliases(function))
        self.offers, self.takes, self.count = offers, takes, 0

    def candidates(self, body: Body) -> Iterator[tuple[int, Transfer]]:
        if self.count >= MOST_HELD or not (self.takes == "repeats" or contains(body, ir.Loop)):
            return
        sites = [
            site
            for site in sites_of(body, self.flags)
            if not site.is_rare and is_movable(site.node, self.aliases)
        ]
        last, seen = {Place.of(site.node): site for site in sites}, set[tuple[int, Place]]()
        for site in sites:
            place = Place.of(site.node)
            if self.takes == "repeats":
                is_reused = not site.loops and last[place].position > site.position
            else:
                is_reused = bool(site.loops) and site.writes == (self.takes == "sums")
            if is_reused and (site.position, place) not in seen:
                seen.add((site.position, place))
                yield site.position, site.node

    def body(self, body: Body, done: frozenset[Place] = frozenset()) -> Body:
        return super().body(body, done) if contains(body, ir.Store) else body

    def nested(self, stmt: Stmt, done: frozenset[Place]) -> Stmt:
        if isinstance(stmt, ir.If) and needs_flag(stmt.condition, self.flags):
            return replace(stmt, otherwise=self.body(stmt.otherwise, done))
        return super().nested(stmt, done)

    def is_barrier(self, node: Node) -> bool:
        return hides_accesses(node)

    def has_steady_index(self, access: Transfer, stmt: Stmt) -> bool:
        loads = list(find((access.base, access.index), ir.Load))
        return not any(
            self.aliases.may_alias(load, store) for load in loads for store in find(stmt, ir.Store)
        )

    def promoted(self, body: Body, position: int, access: Transfer) -> Body | None:
        for first, end in dict.fromkeys([self.span_of(body, position, access), (position, position + 1)]):
            region = self.region(body[first:end], access)
            if any(site.node.intrinsic for site in region.own):
                return None
            if hold := self.deferred(region) or self.written_through(region):
                self.count += 1
                self.offers.note(self.aliases.name_of(access), access.span)
                return body[:first] + self.held(region, hold) + body[end:]
        return None

    def deferred(self, region: Region) -> Hold | None:
        stores = [site for site in region.own if site.writes and not site.is_rare]
        saved = repeats(region.sites, stores, [site for site in region.others if not site.is_rare])
        is_wanted = (
            any(site.loops for site in stores) if self.takes == "sums" else saved and self.takes == "repeats"
        )
        return self.hold(region, region.others, saved, defers=True) if is_wanted else None

    def written_through(self, region: Region) -> Hold | None:
        own = [site for site in region.own if not site.is_rare]
        stores = [site for site in region.others if site.writes]
        saved = [
            site
            for site in repeats(region.sites, own, [one for one in stores if not one.is_rare])
            if not site.writes
        ]
        followed = list(filter(region.is_followed, stores))
        is_wanted = self.takes != "sums" and any(site.loops or self.takes == "repeats" for site in saved)
        return self.hold(region, followed, saved, defers=False) if is_wanted else None

    def hold(self, region: Region, others: list[Site], saved: list[Site], defers: bool) -> Hold | None:
        place, rivals = Place.of(region.access), region.rivals(others)
        is_present = any(surely_reaches(stmt, place, by_load=True) == ir.TRUE for stmt in region.body)
        used = _is_used(region, defers, is_present)
        tests = meeting_tests(rivals, region.changing)
        in_loop = any(site.loops for site in region.own)
        if not defers and not all(_is_counted(loop) for site in region.own for loop in site.loops):
            reason = "its loop may be waiting for another thread to change it"
        elif used is None:
            reason = "the original may leave it alone, and then it may not be touched"
        elif tests is None:
            reason = "no test before the loop can show that other accesses do not reach it"
        elif len(tests) > (MOST_TESTS if in_loop else 2 * len(saved)):
            reason = "too many other accesses may reach it"
        else:
            return Hold(used, any_of(tests), [site for _, site in rivals if site.writes], defers, is_present)
        if in_loop:
            self.offers.note(self.aliases.name_of(region.access), region.access.span, reason)
        return None


def _is_counted(loop: ir.Loop) -> bool:
    return not reads(loop.condition).isdisjoint(steps_of(loop) | scalings_of(loop))


def _is_used(region: Region, by_store: bool, is_present: bool) -> Expr | None:
    """A condition, tested before the region, that says whether it reaches the element."""
    place = Place.of(region.access)
    users = [k for k, stmt in enumerate(region.body) if place.is_in(stmt, ir.Store if by_store else Node)]
    conditions = [surely_reaches(region.body[k], place, by_load=not by_store) for k in users]
    if ir.TRUE in conditions:
        return ir.TRUE
    # Where the condition fails the variable holds nothing, unless the element is surely loaded.
    is_covered = is_present or all(site.position in users for site in region.own)
    if len(users) != 1 or conditions[0] is None or not is_covered:
        return None
    is_known = not users[0] or (is_arithmetic(conditions[0]) and not reads(conditions[0]) & region.changing)
    return conditions[0] if is_known else None


def repeats(sites: list[Site], own: list[Site], obstacles: list[Site]) -> list[Site]:
    """Those of `own` that follow another, with an obstacle between that a compiler cannot see past."""
    order = {site: position for position, site in enumerate(sites)}
    obstacles = [site for site in obstacles if not site.place.past(own[0].place)] if own else []

    def is_kept_from(earlier: Site, later: Site) -> bool:
        between = (site for site in obstacles if order[earlier] < order[site] < order[later])
        return not earlier.excludes(later) and any(not site.excludes(later) for site in between)

    return [
        site
        for k, site in enumerate(own)
        if (k and is_kept_from(own[k - 1], site))
        or (any(map(site.shares_loop, obstacles)) and not (k and site.shares_loop(own[k - 1])))
    ]
