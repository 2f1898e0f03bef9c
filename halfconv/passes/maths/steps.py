"""The changes to arithmetic that come before precision is chosen, and those that come after."""

from collections.abc import Mapping, Set
from dataclasses import dataclass

from halfconv.analysis.intervals import Interval
from halfconv.analysis.leeway import Leeway
from halfconv.analysis.magnitudes import operator_of
from halfconv.ir import nodes as ir
from halfconv.ir.inline import is_small
from halfconv.ir.nodes import Expr, Function, Symbol
from halfconv.ir.traverse import find, walk
from halfconv.ir.types import is_floating, is_narrow
from halfconv.ir.verify import verify
from halfconv.passes.inline import inline_calls
from halfconv.passes.maths.algebra import simplify
from halfconv.passes.maths.approximations import APPROXIMATED, approximate, with_folded_constants
from halfconv.passes.maths.fusing import fuse_products
from halfconv.passes.maths.reciprocals import is_quotient, multiply_by_reciprocals
from halfconv.passes.maths.sharing import share_values
from halfconv.passes.maths.shifts import without_shift
from halfconv.plan import Plan

_NARROWING_TOLERANCE = 5e-3  # A half exponential that is scaled twice errs by a third of this.


@dataclass(frozen=True)
class Maths:
    plan: Plan
    ranges: Mapping[Symbol, Interval]
    keep: Set[Symbol]

    @property
    def is_fast(self) -> bool:
        """OpenCL leaves the errors of its `native_` functions to each vendor."""
        return self.plan.fast_math and self.plan.language == "cuda"

    def with_calls_opened(self, function: Function) -> Function:
        """The author's functions are not edited, so one that has something to approximate is inlined."""
        callees = (call.function for call in find(function.body, ir.Call) if call.function)
        is_wanted = self.is_fast and any(is_small(one) and _has_maths(one) for one in callees)
        return verify(inline_calls(function), "inlining") if is_wanted else function

    def before_precision(self, function: Function) -> Function:
        if not self.is_fast:
            return function
        leeway = self._leeway(function)
        if (unshifted := without_shift(leeway)) is not function:
            leeway = self._leeway(verify(unshifted, "dropping a shift"))
        return verify(simplify(leeway), "algebra")

    def after_precision(self, function: Function) -> Function:
        if self.is_fast and _has_maths(function):
            may_narrow = self.plan.arith != "float" and self.plan.tolerance >= _NARROWING_TOLERANCE
            function = verify(approximate(self._leeway(function), may_narrow), "approximating")
        elif self._may_use_reciprocals and any(map(is_quotient, walk(function.body))):
            function = verify(multiply_by_reciprocals(self._leeway(function)), "reciprocals")
        function = fuse_products(function)
        return share_values(with_folded_constants(function)) if self.is_fast else function

    @property
    def _may_use_reciprocals(self) -> bool:
        return self.plan.language == "cuda" and is_narrow(self.plan.stored) and bool(self.plan.narrowed)

    def _leeway(self, function: Function) -> Leeway:
        ranges = {symbol.name: known for symbol, known in self.ranges.items()}
        kept = {symbol.name for symbol in self.keep}
        return Leeway(function, self.plan, kept, ranges)


def _has_maths(function: Function) -> bool:
    callees = (call.function for call in find(function.body, ir.Call) if call.function)
    values = (one for one in find(function.body, Expr) if is_floating(one.type))
    return any(operator_of(one) in APPROXIMATED for one in values) or any(
        is_small(one) and _has_maths(one) for one in callees
    )
