"""Carries elements in registers from one iteration of a loop to the next. No bit changes.

    for (j = 1; j < n; j++)                 float x_previous = x[0];
      y[j] = x[j] - x[j - 1];      ->       for (j = 1; j < n; j++) {
                                              float x_value = x[j];
                                              y[j] = x_value - x_previous;
                                              x_previous = x_value;
                                            }

Accesses whose addresses differ by whole steps of the loop form a window that slides along memory. Each of
its elements is loaded once, and stores go to memory as well as to the register. That is right unless
another store reaches the window, which isl rules out or the thread tests for before the loop.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from halfconv.analysis.aliasing import (
    Aliases,
    Site,
    alias_flags,
    hides_accesses,
    is_arithmetic,
    needs_flag,
    sites_of,
)
from halfconv.analysis.overlap import (
    Counter,
    Range,
    any_of,
    are_apart,
    counter_of,
    overlap_tests,
    range_of,
    simplified,
)
from halfconv.analysis.polynomial import Polynomial, local_form, variable_atom
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol
from halfconv.ir.traverse import (
    contains,
    copied,
    copied_body,
    defined,
    map_bodies,
    map_operands,
    reads,
    rewrite,
    substitution,
    walk,
)
from halfconv.passes.holding import alias_flag, variable_for, when, zero_of
from halfconv.passes.memory.changes import Offers
from halfconv.passes.memory.registers import MOST_HELD, MOST_TESTS, is_movable, repeats
from halfconv.passes.memory.unswitch import can_be_doubled

WIDEST_WINDOW = 9


@dataclass
class _Window:
    step: Polynomial  # How far it slides in an iteration.
    ages: dict[Site, int]  # How many iterations ago the leading access was where this one is.

    @property
    def sure(self) -> dict[int, Site]:
        """By age, the first access that happens in every iteration."""
        return {age: site for site, age in reversed(self.ages.items()) if not site.choices}

    def trimmed(self) -> "_Window":
        """To what lies between accesses that surely happen, with ages from 0."""
        least, most = min(self.sure, default=0), max(self.sure, default=-1)
        return _Window(
            self.step, {site: age - least for site, age in self.ages.items() if least <= age <= most}
        )

    def of_age(self, age: int) -> list[Site]:
        return [site for site, own in self.ages.items() if own == age]


def carry_values(function: Function, offers: Offers) -> Function:
    return replace(function, body=_Carrier(function, offers).body(function.body))


class _Carrier:
    def __init__(self, function: Function, offers: Offers) -> None:
        self.aliases, self.flags, self.offers = Aliases(function), alias_flags(function.body), offers

    def body(self, body: Body) -> Body:
        return tuple(new for stmt in body for new in self.statement(stmt))

    def statement(self, stmt: Stmt) -> Body:
        if isinstance(stmt, ir.If) and needs_flag(stmt.condition, self.flags):
            return (replace(stmt, otherwise=self.body(stmt.otherwise)),)
        if not isinstance(stmt, ir.Loop):
            return (map_bodies(stmt, self.body),)
        counter = counter_of(stmt) if contains(stmt.body, ir.Store) else None
        carried = self.loop(stmt, counter) if counter and _runs_through(stmt, counter) else None
        return carried or (replace(stmt, body=self.body(stmt.body)),)

    def loop(self, loop: ir.Loop, counter: Counter) -> Body | None:
        sites, changing = sites_of((loop,), self.flags), defined(loop)
        chosen, tests = list[_Window](), dict[Expr, None]()
        for window in self.windows(sites, counter, changing):
            first = next(iter(window.ages)).node
            stores = [one for one in sites if one.writes and self.aliases.may_alias(one.node, first)]
            if not _saves(window, sites, [store for store in stores if not store.is_rare]):
                continue
            more = _tests(window, [store for store in stores if store not in window.ages], changing)
            registers = sum(max(one.ages.values()) + 1 for one in (*chosen, window))
            if more is None:
                reason = "no test before the loop can show that other stores do not reach it"
            elif len(tests.keys() | more) > MOST_TESTS or registers > MOST_HELD:
                reason = "it would take too many tests or registers"
            else:
                chosen, tests, reason = [*chosen, window], tests | dict.fromkeys(more), ""
            self.offers.note(self.aliases.name_of(first), first.span, reason)
        if not chosen:
            return None
        usual = _Slider(loop, counter, self.aliases).statements(chosen)
        if not tests:
            return (ir.Block(usual),)
        flag = alias_flag(self.aliases.name_of(next(iter(chosen[0].ages)).node), any_of(tests))
        return flag, ir.If(ir.read(flag.symbol), copied_body((loop,)), usual, span=loop.span)

    def windows(self, sites: list[Site], counter: Counter, changing: set[Symbol]) -> Iterator[_Window]:
        found: list[_Window] = []
        for site in sites:
            is_known = is_arithmetic(site.address) and reads(site.address) & changing == {counter.symbol}
            if len(site.loops) != 1 or not is_known or not is_movable(site.node, self.aliases):
                continue
            slope = site.place.offset.slope(variable_atom(counter.symbol))
            if slope is None or not slope.terms or counter.symbol in reads(site.place.root):
                continue
            for window in found:
                other = next(iter(window.ages))
                gap = other.place.offset - site.place.offset
                ages = range(1 - WIDEST_WINDOW, WIDEST_WINDOW) if other.place.root == site.place.root else ()
                if (
                    age := next((k for k in ages if window.step * Polynomial.of(k) == gap), None)
                ) is not None:
                    window.ages[site] = age
                    break
            else:
                found.append(_Window(slope * local_form(counter.step), {site: 0}))
        return (window for window in map(_Window.trimmed, found) if len(window.ages) > 1)


def _runs_through(loop: ir.Loop, counter: Counter) -> bool:
    """Whether every iteration runs to its end, with no other thread looking on."""
    jumps = contains(loop.body, ir.Return) or contains(loop.body, ir.Break, ir.Continue, into_loops=False)
    is_plain = is_arithmetic((counter.first, counter.last, counter.step)) and can_be_doubled(loop)
    return is_plain and not jumps and not any(map(hides_accesses, walk(loop)))


def _saves(window: _Window, sites: list[Site], stores: list[Site]) -> bool:
    """Whether it saves a load that a compiler would make, because one of `stores` may be in the way."""
    oldest = max(window.ages.values())
    if not oldest:
        return any(not site.writes for site in repeats(sites, list(window.ages), stores))
    place = next(iter(window.ages)).place
    return not window.of_age(oldest)[0].writes and any(store.place.past(place) is None for store in stores)


def _tests(window: _Window, stores: list[Site], changing: set[Symbol]) -> list[Expr] | None:
    sure = window.sure
    oldest, newest = range_of(sure[max(sure)], changing), range_of(sure[0], changing)
    if oldest is None or newest is None:
        return None
    swept = Range(oldest.one_end, newest.other_end, oldest.doubts)
    rivals = [store for store in stores if not all(are_apart(site, store, changing) for site in window.ages)]
    if any(store.place.past(sure[0].place) is not None for store in rivals):  # A test would always fail.
        return None
    pairs = [(swept, range_of(store, changing)) for store in rivals]
    if max(sure) and window.step.constant is None and any(site.writes for site in window.ages):
        # With a step of nothing, its own stores would reach all of it.
        pairs.append((Range(oldest.one_end, oldest.one_end), Range(newest.one_end, newest.one_end)))
    return overlap_tests(pairs)


class _Slider:
    def __init__(self, loop: ir.Loop, counter: Counter, aliases: Aliases) -> None:
        self.loop, self.counter, self.aliases = loop, counter, aliases
        self.registers: dict[int, Symbol] = {}  # By the `id` of an access.
        self.ahead: dict[int, list[Stmt]] = {}  # By the `id` of the statement that needs them first.

    def statements(self, windows: list[_Window]) -> Body:
        before, after = list[Stmt](), list[Stmt]()
        for window in windows:
            lead, oldest = window.of_age(0)[0], max(window.ages.values())
            name = self.aliases.name_of(lead.node)
            endings = ["value", "previous", *(f"{age}_back" for age in range(2, oldest + 1))][: oldest + 1]
            registers = [variable_for(lead.node, f"{name}_{ending}") for ending in endings]
            self.registers |= {id(site.node): registers[age] for site, age in window.ages.items()}
            user = next(stmt for stmt in self.loop.body if any(node is lead.node for node in walk(stmt)))
            value = (
                None if user is lead.node else ir.load(copied(lead.base), copied(lead.index), lead.node.span)
            )
            self.ahead.setdefault(id(user), []).append(ir.Declare(registers[0], value))
            before += self.first_values(window, registers)
            after += (ir.Assign(registers[age], ir.read(registers[age - 1])) for age in range(oldest, 0, -1))
        return *before, replace(self.loop, body=(*self.body(self.loop.body), *after))

    def first_values(self, window: _Window, registers: list[Symbol]) -> Iterator[Stmt]:
        """An element between two accesses is loaded only if the loop runs until the older one reaches it."""
        sure, loads = window.sure, dict[int, list[Stmt]]()
        for age in range(len(registers) - 1, 0, -1):
            wait = min(older for older in sure if older >= age) - age
            site = sure[age + wait]
            element = ir.load(self.at(site.base, wait), self.at(site.index, wait), site.node.span)
            yield ir.Declare(registers[age], zero_of(element.type))
            loads.setdefault(wait, []).append(ir.Assign(registers[age], element))
        for wait in sorted(loads):
            tests = [self.at(self.loop.condition, iteration) for iteration in range(wait + 1)]
            yield from when(ir.negation(any_of(map(ir.negation, tests))), *loads[wait])

    def at(self, expr: Expr, iteration: int) -> Expr:
        value, type_ = self.counter.first, self.counter.symbol.type
        for _ in range(iteration):
            value = ir.binary("+", value, ir.converted(self.counter.step, type_))
        return simplified(rewrite(copied(expr), substitution({self.counter.symbol: value})))

    def body(self, body: Body) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            result += self.ahead.get(id(stmt), ())
            new = map_bodies(map_operands(stmt, self.expression), self.body)
            if isinstance(new, ir.Store) and (register := self.registers.get(id(stmt))):
                if result and result[-1] == ir.Declare(register):
                    result[-1] = ir.Declare(register, new.value, span=stmt.span)
                else:
                    result.append(ir.Assign(register, new.value, span=stmt.span, sugar=stmt.sugar))
                new = replace(new, value=ir.read(register), sugar=None)
            result.append(new)
        return tuple(result)

    def expression(self, expr: Expr) -> Expr:
        register = self.registers.get(id(expr))
        return replace(ir.read(register), span=expr.span) if register else map_operands(expr, self.expression)
