"""What is known at one point of a kernel that is being staged."""

from collections.abc import Set
from dataclasses import dataclass, replace

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Symbol, number, read
from halfconv.ir.traverse import assigned, copied, declared, find, reads, walk
from halfconv.ir.types import BOOL
from halfconv.passes.memory.tiles.copies import Names, named
from halfconv.passes.memory.tiles.counts import Count
from halfconv.passes.memory.tiles.forms import Path, Values, all_of, is_safe_alone, is_total
from halfconv.passes.memory.tiles.needs import Needs


@dataclass(frozen=True)
class Place:
    values: Values
    path: Path
    guard: Expr  # Whether a thread is one that the original would have here.
    names: Names
    known: frozenset[Expr] = frozenset()  # The tests that the whole block has passed.
    is_reached: bool = True  # Whether the original is sure to have a thread here, if this block has.
    written: frozenset[Symbol] = frozenset()  # So far.
    private: frozenset[Symbol] = frozenset()  # Variables that mean nothing where `guard` fails.
    is_last: bool = True  # Whether nothing comes after the statements at hand.

    def may_share(self, *exprs: Expr) -> bool:
        """Whether every thread may work out what the original's threads would here."""
        return self.is_reached or is_total(exprs)

    def after_writing(self, buffers: Set[Symbol]) -> "Place":
        return replace(self, written=self.written | buffers)

    def after_running(self, run: Body, given: Set[Symbol], changing: Set[Symbol]) -> "Place":
        """With the variables that `run` gives every thread, from those that are `given`."""
        names, changing = dict(self.names), {*changing, *assigned(run)}  # As under a guard.
        for stmt in run:
            if isinstance(stmt, ir.Declare) and stmt.value and stmt.symbol not in changing:
                value = self.values.get(stmt.symbol)
                is_shared = reads(stmt) <= {*given, *names.values()}
                if value and is_shared and not isinstance(value, ir.Literal | ir.Read):
                    names.setdefault(value, stmt.symbol)
        return replace(self, names=names, private=self.private.union(declared(run)))

    def entering(self, path: Path, own: Expr, needs: Needs) -> tuple[Expr, "Place", Body]:
        """Whether a block enters a branch, what is then known, and a flag for the threads that do."""
        inner, is_uniform = replace(self, path=self.path + path), True
        shared: list[Expr] = []
        for test in path:
            found, is_first = (inner.may_share(test) and needs.in_block(test)) or (ir.TRUE, False)
            shared += [found] * (found not in self.known)
            inner = replace(inner, known=inner.known | {found}, is_reached=inner.is_reached and is_first)
            is_uniform &= is_first and needs.is_uniform(test)
        entered = named(all_of(shared), self.names)
        if is_uniform:
            return entered, inner, ()
        active = Symbol("active", BOOL, const=True)
        flag = ir.Declare(active, ir.conjunction(copied(self.guard), own))
        return entered, replace(inner, guard=read(active), private=frozenset()), (flag,)

    def guard_of(self, loop: ir.Loop, tiles: Set[Symbol]) -> Expr:
        """None is needed if other threads would only spoil their own sums. Packing then needs no masks."""
        cells = (load for load in find(loop, ir.Load) if reads(load.base) & tiles)
        harmless = {id(node) for node in cells} | {id(loop)}
        kinds = ir.Declare | ir.Assign | ir.If | ir.Block | ir.Comment
        is_safe = all(
            id(node) in harmless or isinstance(node, kinds) or is_safe_alone(node) for node in walk(loop)
        )
        return (
            ir.TRUE
            if is_safe and assigned(loop) <= self.private.union(declared(loop))
            else copied(self.guard)
        )

    def counting(self, now: Symbol, count: Count, iterations: int, test: Expr, body: Body) -> ir.Loop:
        """A loop that takes so many iterations at a time."""
        parts = count.start, test, count.ahead(read(now), number(iterations))
        start, test, following = (named(part, self.names) for part in parts)
        return ir.Loop((ir.Declare(now, start),), test, body, (ir.Assign(now, following, sugar="op="),))
