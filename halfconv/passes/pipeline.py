"""The passes, in order."""

from dataclasses import dataclass, replace

from halfconv.analysis.intervals import Interval
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Symbol
from halfconv.ir.traverse import find
from halfconv.ir.types import is_narrow
from halfconv.ir.verify import verify
from halfconv.passes.accumulators import hold_accumulators
from halfconv.passes.cached import merge_cached
from halfconv.passes.inline import inline_calls
from halfconv.passes.loops import pack_loops, walked_accesses
from halfconv.passes.packing import Packed, pack_threads
from halfconv.passes.precision import Narrowed, narrow_precision
from halfconv.passes.vectors import merge_members
from halfconv.plan import Plan


@dataclass(frozen=True)
class Stated:
    """What the user has said of a kernel's parameters."""

    ranges: dict[Symbol, Interval]
    keep: set[Symbol]


@dataclass(frozen=True)
class Entries:
    scalar: Function
    packed: Packed | None
    guards: tuple[Expr, ...]  # Values that the format must hold for the packed entry to be right.


def run_passes(function: Function, plan: Plan, stated: Stated) -> Entries:
    # Inlining costs the reader the author's calls, so it stays only if it narrows more arithmetic.
    narrowed = _narrow(function, plan, stated)
    if plan.arith != "float" and any(call.function for call in find(function.body, ir.Call)):
        inlined = _narrow(verify(inline_calls(function), "inlining"), plan, stated)
        narrowed = max(narrowed, inlined, key=lambda choice: _narrow_results(choice.fast))
    # Packing comes last: it changes no bits, so both entries share every decision about precision.
    packed = _pack(narrowed.fast, plan) if plan.width > 1 else None
    if packed:
        packed = replace(packed, function=verify(_merged(packed.function), "packing"))
    return Entries(_merged(narrowed.safe), packed, narrowed.guards)


def _pack(function: Function, plan: Plan) -> Packed | None:
    if plan.lanes == "threads":
        return pack_threads(function, plan)
    return (
        Packed(pack_loops(function, plan.width), "nothing") if walked_accesses(function, plan.width) else None
    )


def _merged(function: Function) -> Function:
    return merge_cached(merge_members(function))


def _narrow(function: Function, plan: Plan, stated: Stated) -> Narrowed:
    # Sums leave memory before precision is chosen, which then finds them as variables and pins them.
    buffers = {buffer for buffer in function.buffers if buffer.name in plan.narrowed}
    function = verify(hold_accumulators(function, buffers), "holding accumulators")
    narrowed = narrow_precision(function, plan, stated.ranges, stated.keep)
    verify(narrowed.safe, "narrowing precision")
    return narrowed


def _narrow_results(function: Function) -> int:
    return sum(is_narrow(call.type) for call in find(function.body, ir.Call))
