"""Folds a row of 16-bit values two at a time.

    most = fmaxf(most, x_value);        ->        most_pair = keep_greatest(most_pair, x_lanes);
                                                  ...
                                                  most = fmaxf(most, greatest(most_pair));

The greatest of some halves is a half, so it is exact. The pair starts as NaN, which a maximum passes over.
A sum starts from zero, and joins the float sum after as many terms as the analysis of precision allows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import nan

from halfconv.analysis.iterations import Fold
from halfconv.analysis.sums import Summand, half_summand
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol, read
from halfconv.ir.types import FLOAT, Pack, is_narrow
from halfconv.passes.memory.walks.teams import joined
from halfconv.plan import Plan

PAIRED_EXTREMES = 80  # Earlier GPUs take a maximum in float, whatever its type.


@dataclass(frozen=True)
class Paired:
    stmt: Stmt
    fold: Fold
    helper: str
    operands: tuple[Expr, ...]
    most_terms: int | None = None  # For each half of the pair of a sum.
    summand: Summand | None = None


class Pairs:
    """Those of one loop."""

    def __init__(self, folds: Sequence[Fold], width: int, plan: Plan) -> None:
        self.folds, self.width, self.plan = {fold.symbol: fold for fold in folds}, width, plan
        self.pairs: dict[int, tuple[Symbol, Paired]] = {}

    def of(self, stmt: Stmt) -> Paired | None:
        return self._sum(stmt) or self._extreme(stmt)

    def _sum(self, stmt: Stmt) -> Paired | None:
        found = None if self.plan.keeps_bits else half_summand(stmt)
        fold = self.folds.get(found[1].carried.symbol) if found else None
        if not found or not fold or 2 * found[0] < self.width:
            return None
        terms, summand = found
        helper = "add_terms" if len(summand.factors) == 1 else "add_products"
        return Paired(stmt, fold, helper, summand.factors, terms, summand)

    def _extreme(self, stmt: Stmt) -> Paired | None:
        match stmt:
            case ir.Assign(symbol, ir.Call(_, (left, right), "min" | "max" as op)):
                value, is_greatest = right if left == read(symbol) else left, op == "max"
            case ir.If(
                ir.Binary(order, _, right) | ir.Call(order, (_, right)), [ir.Assign(symbol, value)], ()
            ):
                is_greatest = (order in (">", ">=", "gt", "ge")) == (right == read(symbol))
            case _:
                return None
        fold = self.folds.get(symbol)
        if not fold or fold.is_sum or type(fold.update) is not type(stmt):
            return None
        if self.plan.capability < PAIRED_EXTREMES:
            return None
        value = value.operand if isinstance(value, ir.Convert) and value.type == FLOAT else value
        helper = "keep_greatest" if is_greatest else "keep_least"
        return Paired(stmt, fold, helper, (value,)) if is_narrow(value.type) else None

    def update(self, paired: Paired, packs: tuple[Expr, ...]) -> Stmt:
        fresh = Symbol(f"{paired.fold.symbol.name}_pair", Pack(paired.operands[0].type, 2))
        pair, _ = self.pairs.setdefault(id(paired.stmt), (fresh, paired))
        return ir.Assign(pair, ir.Helper(paired.helper, (read(pair), *packs), type=pair.type))

    @property
    def most_turns(self) -> int | None:
        """How many packs a pair may take; None for any number."""
        limits = (paired.most_terms for _, paired in self.pairs.values())
        return min((2 * terms // self.width for terms in limits if terms), default=None)

    def around(self, body: Body) -> Body:
        before: list[Stmt] = []
        after: list[Stmt] = []
        for pair, paired in self.pairs.values():
            total = paired.fold.symbol
            halves = [ir.converted(ir.load(read(pair), ir.number(half)), total.type) for half in range(2)]
            if summand := paired.summand:
                before.append(ir.Declare(pair, ir.Aggregate((), type=pair.type)))
                sign, both = "-" if summand.is_subtracted else "+", summand.unscaled(ir.binary("+", *halves))
                after.append(ir.Assign(total, ir.binary(sign, read(total), both), sugar="op="))
            else:
                nothing = ir.converted(ir.number(nan, FLOAT), paired.operands[0].type)
                before.append(ir.Declare(pair, ir.Helper("broadcast", (nothing,), type=pair.type)))
                after += (joined(paired.fold, half) for half in halves)
        return (*before, *body, *after)
