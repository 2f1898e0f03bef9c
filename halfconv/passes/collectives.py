"""Shuffles and votes among packed threads, with the results that each lane had as a thread of its own.

Each physical warp holds `width` logical warps. They share no masks, so they may part and leave as they did.
"""

from functools import cached_property

from halfconv.analysis.lanes import Lanes, WarpLanes
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Symbol
from halfconv.ir.types import BOOL, INT, UNSIGNED, VOID, Opaque
from halfconv.passes.widen import Widener
from halfconv.plan import Plan


class Collectives(Widener):
    def __init__(self, function: Function, lanes: Lanes, plan: Plan) -> None:
        super().__init__(function, lanes, plan)
        self._function = function

    @cached_property
    def _warp(self) -> WarpLanes:
        return WarpLanes(self._function, self.lanes)

    def is_wide(self, expr: Expr) -> bool:
        return isinstance(expr, ir.Collective) or super().is_wide(expr)

    def as_pack(self, expr: Expr) -> Expr:
        return self.collective(expr) if isinstance(expr, ir.Collective) else super().as_pack(expr)

    def collective(self, call: ir.Collective) -> ir.Helper:
        assert self.lanes.is_uniform(call.members) and self.lanes.is_uniform(call.width)
        threads = self.helper("threads_of", UNSIGNED, ir.number(self.width), call.members)
        if call.op == "sync":
            return self.helper("sync_warp", VOID, threads)
        if call.op in ir.VOTES:
            holds = ir.converted(call.arguments[0], BOOL)
            votes = self._of_active_lanes(ir.negation(holds) if call.op == "all" else holds)
            name, type_ = ("ballot", UNSIGNED) if call.op == "ballot" else ("any_in_warp", BOOL)
            return self.helper(name, type_, threads, votes)
        value, selector = call.arguments[0], ir.converted(call.arguments[1], INT)
        kind = ir.Literal(0, text=f"halfconv::{call.op}", type=Opaque("shuffle"))
        values, type_of_result = self.as_pack(value), self.pack_of(call.type)
        if self._warp.is_uniform(selector) and self._warp.is_uniform(call.width):
            return self.helper("shuffled", type_of_result, kind, threads, values, selector, call.width)
        return self.helper(
            "gathered", type_of_result, kind, threads, values, self.as_pack(selector), call.width
        )

    def vote(self, call: ir.Collective) -> Expr:
        """Its result, which all lanes share."""
        value = self.collective(call)
        result = Symbol("vote", value.type, const=True)
        self.output.append(ir.Declare(result, value, span=call.span))
        return ir.converted(ir.negation(ir.read(result)) if call.op == "all" else ir.read(result), call.type)

    def _of_active_lanes(self, condition: Expr) -> Expr:
        votes, value = Symbol("votes", self.pack_of(BOOL)), self.in_lane(condition)
        self.declare(votes)
        self.for_each_lane((self.set_element(votes, value),))
        return ir.read(votes)
