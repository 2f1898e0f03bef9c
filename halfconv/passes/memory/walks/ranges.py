"""Finds the loops that follow each other over one range, so that a member takes the same iterations of each.

for (j...) sum += x[j];                if (n <= 1024) { the loops, with the row and its terms in registers }
for (j...) y[j] = x[j] / sum;    ->    else if (n <= 2048) { with the row alone }
                                       else { each reads the row again }
"""

from collections.abc import Mapping

from halfconv.analysis.buffers import Buffers
from halfconv.analysis.polynomial import Atom
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Symbol, binary, number
from halfconv.ir.traverse import (
    assigned,
    contains,
    copied,
    defined,
    find,
    map_bodies,
    reads,
    rewrite,
    substitution,
    without_variables,
)
from halfconv.passes.memory.walks.cuts import Cut
from halfconv.passes.memory.walks.held import Held, held
from halfconv.passes.memory.walks.rows import Row, Walk, is_shared, remainder
from halfconv.passes.memory.walks.sweeps import Sweep
from halfconv.plan import Plan


class Sweeper:
    def __init__(
        self, walks: Mapping[int, Walk], member: Symbol, position: Atom, buffers: Buffers, plan: Plan
    ) -> None:
        """`walks` is by the `id` of each loop."""
        self.walks, self.member, self.position, self.buffers, self.plan = (
            walks,
            member,
            position,
            buffers,
            plan,
        )
        self.aligned: dict[Symbol, None] = {}  # The buffers that must start on 16 bytes.
        self.holds = False
        self.cuts: list[Cut] = []

    def swept(self, body: Body) -> Body:
        body = self.body(body)
        bare = {stmt.symbol for stmt in find(body, ir.Declare) if not stmt.value}
        return without_variables(body, bare - reads(body) - assigned(body))

    def body(self, body: Body, may_hold: bool = True) -> Body:
        at = next((at for at, stmt in enumerate(body) if id(stmt) in self.walks), len(body))
        before = tuple(map_bodies(stmt, lambda inner: self.body(inner, may_hold)) for stmt in body[:at])
        return (*before, *self.group(body[at:], may_hold)) if body[at:] else before

    def group(self, body: Body, may_hold: bool) -> Body:
        """`body` starts with a loop."""
        first = self.walks[id(body[0])]
        leader = max(first.rows, key=lambda row: (row.is_stored, not is_shared(row, self.position)))
        count = self.span_of(body, leader)
        span, walks = body[:count], [self.walks[id(stmt)] for stmt in body[:count] if id(stmt) in self.walks]
        cut = Cut(walks, leader, self.member)
        self.aligned |= dict.fromkeys(cut.aligned)
        jumps = contains(body, ir.Break, ir.Continue, into_loops=False)
        may_keep = may_hold and len(walks) > 1 and not jumps
        tiers = _for_length(held(span, walks, self.buffers, self.plan), cut.length) if may_keep else []

        def version(kept: Held | None, may_hold: bool) -> Body:
            sweep = Sweep(cut, kept, self.plan)
            parts = (
                sweep.loop(self.walks[id(stmt)]) if id(stmt) in self.walks else self.body((stmt,), may_hold)
                for stmt in span
            )
            loops = [stmt for part in parts for stmt in part]
            return sweep.around((*loops, *self.body(body[count:], may_hold)))

        self.cuts.append(cut)
        self.holds |= bool(tiers)
        if tiers and isinstance(cut.length, ir.Literal) and not cut.length.name:
            return (*cut.start, *version(tiers[0], False))
        result = version(None, may_hold and not tiers)
        for kept in reversed(tiers):
            fits = binary("<=", copied(cut.length), number(kept.length))
            result = (ir.If(fits, version(kept, False), result),)
        return (*cut.start, *result)

    def span_of(self, body: Body, leader: Row) -> int:
        """How many statements reach to the last loop that can share the first one's cut."""
        first, count = self.walks[id(body[0])], 1
        for at, stmt in enumerate(body):
            if reads((first.start, first.bound)) & defined(stmt):
                break
            if walk := self.walks.get(id(stmt)):
                test = rewrite(walk.loop.condition, substitution({walk.counter: first.counter}))
                is_alike = (walk.start, test, walk.width) == (first.start, first.loop.condition, first.width)
                stored = (row.index - leader.index for row in walk.rows if row.is_stored)
                if at and (not is_alike or any(remainder(gap, walk.width).terms for gap in stored)):
                    break
                count = at + 1
        return count


def _for_length(tiers: list[Held], length: Expr) -> list[Held]:
    """A constant needs one at most."""
    return (
        [one for one in tiers if length.value <= one.length][:1] if isinstance(length, ir.Literal) else tiers
    )
