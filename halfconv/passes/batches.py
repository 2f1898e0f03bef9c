"""Takes a loop's iterations a fixed number at a time, in their order.

                                    int j = 0;
                                    for (; j < n && n - j > 7; j += 8)
for (int j = 0; j < n; j++)   ->        for (int term = 0; term < 8; ++term) f(j + term);
    f(j);                           for (; j < n; j++) f(j);
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from halfconv.analysis.errors.trace import counted
from halfconv.analysis.overlap import Counter, counter_of
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol
from halfconv.ir.traverse import (
    contains,
    copied,
    copied_body,
    declared,
    meets,
    rewrite_body,
    substitution,
    walk,
)
from halfconv.ir.types import INT, Array, bits_of

TERM = "term"
MOST_UNROLLED = 1200  # Nodes. Carried round a loop, packs are taken apart and joined in each trip.


@dataclass(frozen=True)
class Batching:
    loop: ir.Loop
    counter: Counter
    stride: int
    trips: int | None  # In this build.
    is_fixed: bool  # Whether every build has as many.

    def batched(self, count: int, around: Callable[[ir.Loop], Body], rest_first: bool = False) -> Body:
        """`around` turns the loop over one batch into the body of the loop over batches.

        With `rest_first`, which is for a loop that falls by one to a constant, the last batch ends there.
        """
        loop, old = self.loop, self.counter.symbol
        symbol = replace(old, authored=False) if declared(loop.start) else old  # Its scope grows.
        start, plain = rewrite_body((*loop.start, replace(loop, start=())), substitution({old: symbol}))
        assert isinstance(plain, ir.Loop) and isinstance(plain.condition, ir.Binary)
        test = plain.condition
        sign, size = "+" if self.stride > 0 else "-", abs(self.stride)
        step = ir.Assign(
            symbol, ir.binary(sign, ir.read(symbol), ir.number(count * size, symbol.type)), sugar="op="
        )
        batch = around(self._batch(plain.body, symbol, count))
        # An author's loop may have to be unrolled, for an array to stay in registers.
        is_short = self.trips is not None and self.trips * sum(1 for _ in walk(loop.body)) <= MOST_UNROLLED
        pragma = "unroll" if is_short or loop.pragma == "unroll" else None
        whole = replace(plain, condition=copied(test), body=batch, step=(step,), pragma=pragma)
        if self.is_fixed and self.trips is not None and self.trips % count == 0:
            return start, whole
        plain = replace(plain, body=tuple(stmt for stmt in plain.body if not isinstance(stmt, ir.Comment)))
        plain = replace(plain, pragma="unroll 1") if self.trips is None else plain
        if rest_first:
            last = self.counter.last
            above = (
                ir.read(symbol)
                if last == ir.number(0, last.type)
                else ir.binary("-", ir.read(symbol), copied(last))
            )
            rest = ir.binary("%", above, ir.number(count, symbol.type))
            is_loose = ir.binary("!=", rest, ir.number(count - 1, symbol.type))
            return start, replace(plain, condition=ir.conjunction(test, is_loose)), whole
        # The distance is taken only where it is not negative, so that nothing wraps.
        ends = (test.right, test.left) if self.stride > 0 else (test.left, test.right)
        distance = ir.binary("-", *map(copied, ends))
        has_room = ir.binary(
            ">=" if "=" in test.op else ">", distance, ir.number((count - 1) * size, distance.type)
        )
        return start, replace(whole, condition=ir.conjunction(whole.condition, has_room)), plain

    def _batch(self, body: Body, counter: Symbol, count: int) -> ir.Loop:
        term = Symbol(TERM, INT)
        offset: Expr = ir.converted(ir.read(term), counter.type)
        if abs(self.stride) != 1:
            offset = ir.binary("*", offset, ir.number(abs(self.stride), counter.type))
        own: dict[Symbol, Expr | Symbol] = {symbol: replace(symbol) for symbol in declared(body)}
        own[counter] = ir.binary("+" if self.stride > 0 else "-", ir.read(counter), offset)
        step = ir.Assign(term, ir.binary("+", ir.read(term), ir.number(1)), sugar="++x")
        test = ir.binary("<", ir.read(term), ir.number(count))
        body = rewrite_body(copied_body(body), substitution(own))
        return ir.Loop((ir.Declare(term, ir.number(0)),), test, body, (step,), pragma="unroll")


def batching_of(loop: ir.Loop) -> Batching | None:
    """None unless its trips are settled when it starts, and its body may be written twice."""
    counter = counter_of(loop) if loop.tests_first and loop.pragma != "unroll 1" else None
    if (
        counter is None
        or not counter.stride
        or bits_of(counter.symbol.type) < 32
        or abs(counter.stride) > 1 << 20
    ):
        return None
    if any(one.name or one.assumes for one in walk(counter.step) if isinstance(one, ir.Literal)):
        return None
    if meets(loop.body) or contains(loop.body, ir.Return) or contains(loop.body, ir.Break, into_loops=False):
        return None
    if any(map(ir.has_effects, walk(loop.body))) or any(
        isinstance(one.type, Array) for one in declared(loop.body)
    ):
        return None
    if contains(loop.condition, ir.Load, ir.Helper) and contains(loop.body, ir.Store, ir.Atomic, ir.Evaluate):
        return None
    known = counted(loop)
    return Batching(
        loop, counter, counter.stride, len(known[1]) if known else None, bool(known and not known[2])
    )


def term_of(stmt: Stmt) -> Symbol | None:
    """The counter of a loop over one batch."""
    symbols = declared(stmt.start) if isinstance(stmt, ir.Loop) and stmt.pragma == "unroll" else []
    return next((symbol for symbol in symbols if symbol.name == TERM and not symbol.authored), None)
