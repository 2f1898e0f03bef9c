"""The statements that add a term to a float sum, and how many of those terms half may add up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Stmt, Symbol
from halfconv.ir.traverse import reads
from halfconv.ir.types import FLOAT, HALF


@dataclass(frozen=True)
class Summand:
    """`sum += a`, `sum += a * b`, or the same with `-=`."""

    carried: ir.Read
    factors: tuple[Expr, ...]  # One or two.
    is_subtracted: bool = False
    product: Expr | None = None  # The node that multiplies the factors, if it is not the sum's own.
    scale: int = 1  # The product of the factors is this many times the term.

    def unscaled(self, part: Expr) -> Expr:
        """A float that adds up such products, as it joins the sum."""
        return part if self.scale == 1 else ir.binary("*", part, ir.number(1 / self.scale, FLOAT))


def summand_of(stmt: Stmt) -> Summand | None:
    if not isinstance(stmt, ir.Assign) or stmt.symbol.type != FLOAT:
        return None
    total, found = stmt.symbol, None
    match stmt.value:
        case ir.Call(_, (a, b, ir.Read(same) as carried), "fma") if same is total:
            found = Summand(carried, (a, b))
        case ir.Binary("+" | "-" as op, ir.Read(same) as carried, term) if same is total:
            found = _of_term(carried, term, op == "-")
        case ir.Binary("+", term, ir.Read(same) as carried) if same is total:
            found = _of_term(carried, term, False)
    return found if found and total not in reads(found.factors) else None


def _of_term(carried: ir.Read, term: Expr, is_subtracted: bool) -> Summand:
    if isinstance(term, ir.Binary) and term.op == "*":
        return Summand(carried, (term.left, term.right), is_subtracted, term)
    return Summand(carried, (term,), is_subtracted)


def half_summand(stmt: Stmt) -> tuple[int, Summand] | None:
    """How many terms may be added up in half, a power of two, and the term with factors that are half.

    Any that many may, in any order, starting from zero. That changes bits, so `Plan.keeps_bits` forbids it.
    The factors may be scaled, so such a partial sum must join the sum through `Summand.unscaled`.
    """
    summand = summand_of(stmt)
    if summand is None or not isinstance(stmt, ir.Assign) or not stmt.half_terms:
        return None
    halves = tuple(one.operand for one in summand.factors if isinstance(one, ir.Convert))
    if len(halves) < len(summand.factors) or any(one.type != HALF for one in halves):
        return None
    scales = stmt.half_scales if len(stmt.half_scales) == len(halves) else (1,) * len(halves)
    factors = tuple(map(_scaled, halves, scales))
    return stmt.half_terms, replace(summand, factors=factors, scale=math.prod(scales))


def shared_parts(updates: Sequence[ir.Assign]) -> dict[Symbol, tuple[int, Summand]]:
    """The sums whose updates can share a partial sum: over how many trips, and what unscales it."""
    parts = {}
    for total in dict.fromkeys(update.symbol for update in updates):
        own = [half_summand(update) for update in updates if update.symbol is total]
        found = [one for one in own if one]
        if len(found) == len(own) and len({summand.scale for _, summand in found}) == 1:
            parts[total] = min(terms for terms, _ in found) // len(found), found[0][1]
    return parts


def _scaled(factor: Expr, scale: int) -> Expr:
    times = ir.converted(ir.number(float(scale), FLOAT), HALF)
    return factor if scale == 1 else ir.Call("mul", (factor, times), "mul", type=HALF, span=factor.span)
