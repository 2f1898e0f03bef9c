"""Rebuilds a kernel around the loops whose accesses are staged, for one layout.

    if (i < n)                            if (first >= n) return;
      for (k = 0; k < m; k++)             active = i < n;
        sum += a[i * m + k];       ->     for (first_k = 0; first_k < m; first_k += 32) {
                                            the block copies a tile of a;  barrier
                                            if (active)
                                              for (step = 0; step < steps; ++step) sum += a_tile[tx][step];
                                            barrier
                                          }

Each thread still runs its own statements in their order. What encloses a barrier is the same for the whole
block: a test that differs between its threads becomes a flag, and a loop goes on while any thread's does.
"""

from dataclasses import replace

from halfconv.analysis.inductions import steps_of
from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol, converted, read
from halfconv.ir.traverse import (
    assigned,
    contains,
    copied,
    declared,
    defined,
    map_operands,
    reads,
    rewrite_body,
    substitution,
)
from halfconv.ir.types import INT
from halfconv.passes.memory.geometry import Declined
from halfconv.passes.memory.tiles.choice import Chooser
from halfconv.passes.memory.tiles.copies import named
from halfconv.passes.memory.tiles.counts import Count, count_of_loop
from halfconv.passes.memory.tiles.forms import Forms, Unknown, all_of, bound, without
from halfconv.passes.memory.tiles.guards import guarded, tidied
from halfconv.passes.memory.tiles.layouts import Layout, when
from halfconv.passes.memory.tiles.needs import Needs
from halfconv.passes.memory.tiles.places import Place
from halfconv.passes.memory.tiles.rounds import Rounds


class Stager:
    """A method that gives None has found nothing to stage."""

    def __init__(self, layout: Layout, forms: Forms) -> None:
        space = layout.space
        self.layout, self.forms, self.function = layout, forms, space.function
        self.needs = Needs(layout.ranges, space.naturals)
        self.chooser = Chooser(forms, self.needs, layout)
        self.rounds = Rounds(self.chooser)
        self.changing = assigned(self.function.body)
        self.launch_tests: dict[Expr, None] = {}
        self.renamed: dict[Symbol, Symbol] = {}
        firsts = (span.first for span in layout.ranges.values())
        values = {symbol: read(symbol) for symbol in (*self.function.parameters, *space.at.values(), *firsts)}
        computes = layout.among_first(layout.shape.counts[0]) if layout.has_helpers else ir.TRUE
        known = frozenset(ir.binary("<", span.start, span.threads) for span in layout.ranges.values())
        self.start = Place(values, space.launched, all_of([computes, *space.launched]), {}, known)

    def staged(self) -> Body | None:
        stage = self.body if self.layout.shape.depth else self.rounds.of_kernel
        body = stage(self.function.body, self.start)
        if body is None:
            return None
        body = (*self.rounds.storage.declarations(), *self.layout.prologue(), ir.Comment(""), *body)
        return tidied(rewrite_body(body, substitution(self.renamed)))

    def body(self, body: Body, place: Place) -> Body | None:
        result: list[Stmt] = []
        begun = 0
        for position, stmt in enumerate(body):
            if contains(stmt, ir.Loop):
                later = body[position:]
                run = guarded(body[begun:position], place.guard, reads(later) | assigned(later), self.renamed)
                here = place.after_running(run, self.start.values.keys(), self.changing)
                staged = self.statement(stmt, replace(here, is_last=place.is_last and not code_of(later[1:])))
                if staged is not None:
                    result += run + staged
                    begun, place = position + 1, here
            place = place.after_writing(self.forms.written_in(stmt))
            place = replace(place, values=self.forms.after(stmt, place.values))
        return (*result, *guarded(body[begun:], place.guard, set(), self.renamed)) if begun else None

    def statement(self, stmt: Stmt, place: Place) -> Body | None:
        match stmt:
            case ir.Block(body):
                inner = self.body(body, place)
                return inner and (ir.Block(inner),)
            case ir.If():
                return self.branch(stmt, place)
        assert isinstance(stmt, ir.Loop)
        return self.loop(stmt, place)

    def branch(self, stmt: ir.If, place: Place) -> Body | None:
        """A block takes the two sides one after the other."""
        paths = [self.forms.tests(stmt.condition, holds, place.values) for holds in (True, False)]
        if any(isinstance(test, Unknown) for path in paths for test in path):
            self.chooser.reasons.append("whether a thread reaches its loop cannot be told beforehand")
            return None
        flags: list[Stmt] = []
        sides: list[Stmt] = []
        is_staged, place = False, replace(place, is_last=place.is_last and not code_of(stmt.otherwise))
        tests = stmt.condition, ir.negation(stmt.condition)
        for side, path, test in zip((stmt.then, stmt.otherwise), paths, tests, strict=True):
            entered, inner, flag = place.entering(path, copied(test), self.needs)
            staged = self.body(side, inner)
            if staged is not None and place.is_last:
                return *when(ir.negation(entered), (ir.Return(),) * (entered != ir.TRUE)), *flag, *staged
            is_staged |= staged is not None
            flags += flag
            if staged is None:
                sides += when(inner.guard if flag else ir.conjunction(entered, inner.guard), side)
            else:
                sides += (ir.Block(staged),) if entered == ir.TRUE else when(entered, staged)
            place = place.after_writing(self.forms.written_in(side))
        return (*flags, *sides) if is_staged else None

    def loop(self, loop: ir.Loop, place: Place) -> Body | None:
        """The innermost loops that gain are the ones that are staged."""
        place = replace(place, is_last=False).after_writing(self.forms.written_in(loop.start))
        loop, place = self.in_step(loop, place) or (loop, place)
        values = self.forms.after_all(loop.start, place.values)
        try:
            count = count_of_loop(loop, values, self.forms, self.needs, self.layout.space.given)
            goes_on = self.needs.in_block(count.test)
            if not goes_on or not place.may_share(*count.left(count.start)):
                raise Declined(f"a block cannot tell when the loop over {count.counter.name} ends")
        except Declined as reason:
            self.chooser.reasons.append(str(reason))
            return self.as_written(loop, None, place)
        if self.shared_counter(loop, place) is count.counter and count.is_direct:
            staged, rest = self.as_written(loop, count, place), None
        else:
            staged, rest = None, self.by_count(loop, count, place)
        place = replace(place, private=place.private.union(declared(loop.start)))
        if not staged and (rest := rest or self.rounds.of_loop(loop, count, goes_on[0], place)):
            staged = *guarded(loop.start, place.guard, set(declared(loop.start)), self.renamed), *rest
        self.launch_tests |= dict.fromkeys(count.launch_tests if staged else ())
        return staged

    def in_step(self, loop: ir.Loop, place: Place) -> tuple[ir.Loop, Place] | None:
        """From `j = i`, all threads start where the block's first does, and each waits for its own `i`."""
        match loop:
            case ir.Loop(
                [ir.Declare(counter, Expr() as first) as start], ir.Binary("<" | "<=", left, end), body
            ) if left == read(counter) and counter.type == INT and counter not in reads(end):
                entry = self.forms.closed(first, place.values)
            case _:
                return None
        if not entry or self.needs.is_uniform(entry) or steps_of(loop).get(counter) != ir.number(1):
            return None
        has_begun = ir.binary(">=", read(counter), entry)
        match self.needs.in_block(has_begun):
            case ir.Binary(_, _, least) as any_has, True:
                waiting = ir.If(named(has_begun, place.names), body)
                loop = replace(loop, start=(replace(start, value=least),), body=(waiting,))
                if self.shared_counter(loop, place):
                    return loop, replace(place, known=place.known | {any_has})
        return None

    def shared_counter(self, loop: ir.Loop, place: Place) -> Symbol | None:
        """That of a loop whose header every thread can run."""
        match loop:
            case ir.Loop([ir.Declare(counter, Expr() as first)], test, body, [ir.Assign(updated, following)]):
                values = {**without(place.values, defined(body)), counter: read(counter)}
                parts = (self.forms.closed(part, values) for part in (first, test, following))
                is_shared = all(
                    part and self.needs.is_uniform(part) and place.may_share(part) for part in parts
                )
                is_cut = counter in assigned(body) or contains(body, ir.Break, into_loops=False)
                return counter if updated is counter and is_shared and not is_cut else None
        return None

    def as_written(self, loop: ir.Loop, count: Count | None, place: Place) -> Body | None:
        """For a loop around staged ones, whose header can stay."""
        counter = self.shared_counter(loop, place)
        if not counter or not contains(loop.body, ir.Loop):
            return None
        values = {**without(place.values, defined(loop)), counter: read(counter)}
        if count:
            now = {count.now: converted(read(counter), count.now.type)}
            values = {symbol: bound(value, now) for symbol, value in count.values.items()} | values
        body = self.body(loop.body, replace(place, values=values).after_writing(self.forms.written_in(loop)))

        def spelt(part: Expr) -> Expr:
            return named(self.forms.closed(part, values) or part, place.names)

        start, step = (tuple(map_operands(stmt, spelt) for stmt in part) for part in (loop.start, loop.step))
        return body and (ir.Loop(start, spelt(loop.condition), body, step, span=loop.span),)

    def by_count(self, loop: ir.Loop, count: Count, place: Place) -> Body | None:
        """For any other loop around staged ones. It leaves out the start."""
        if not contains(loop.body, ir.Loop):
            return None
        inside = replace(place, values=count.values).after_writing(self.forms.written_in(loop))
        goes_on, inner, flag = inside.entering(count.tests, named(count.test, place.names), self.needs)
        body = self.body((*loop.body, *loop.step), inner)
        self.renamed[count.now] = replace(count.now, name=f"{count.now.name}_count", const=False)
        return body and (
            replace(place.counting(count.now, count, 1, goes_on, (*flag, *body)), span=loop.span),
        )
