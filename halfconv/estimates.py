"""The estimated cost of a conversion, through whichever entry its launcher would pick."""

from math import prod

from halfconv.analysis.cost import Cost, estimate
from halfconv.analysis.relations import Setting
from halfconv.diagnostics import Diagnostic, Unsupported
from halfconv.emit.launcher import launcher_for
from halfconv.ir.nodes import Call, Function, Loop
from halfconv.ir.traverse import contains, walk
from halfconv.ir.types import is_floating
from halfconv.passes.memory.changes import Change
from halfconv.passes.pipeline import Entries, run_passes
from halfconv.plan import Plan
from halfconv.planner import Planner
from halfconv.remapping import TIE, relaunched

WORTHWHILE = 1.05
_BRIEF = 200  # Nodes.
_APART = 1 << 44  # In bytes.


def converted_cost(planner: Planner, plan: Plan, entries: Entries, launch: Setting) -> Cost:
    """For buffers that are aligned and apart, and float arguments that the format can hold."""
    function = planner.function
    assert launch.grid
    arguments = {symbol.name: 1.0 for symbol in function.parameters if is_floating(symbol.type)}
    arguments |= {buffer.name: (k + 1) * _APART for k, buffer in enumerate(function.buffers)}
    given = launch.grid, launch.block, {**arguments, **launch.values}
    if not entries.packed or not (launcher := launcher_for(plan, entries)).accepts(*given):
        if entries.fallback:
            return converted_cost(planner, plan.fallen_back, entries.fallback, launch)
        return estimate(entries.scalar, launch, gpu=plan.hardware)
    entry, mapped = entries.packed.function, entries.packed.mapped
    launch = relaunched(launch, entry, *launcher.packed(*given))
    return mapped.cost(launch) if mapped and mapped.cost else estimate(entry, launch, gpu=plan.hardware)


def want_of_gain(planner: Planner, plan: Plan, entries: Entries) -> str | None:
    """Says so if the conversion is predicted not to pay."""
    launch, hints = planner.launch, planner.hints
    is_guessed = not (hints.values or hints.geometry or hints.sizes or planner.launched().values)
    if is_guessed and (plan.mapping or _is_stream(planner.function, plan)):  # Estimates take a while.
        return None
    try:
        before = estimate(planner.function, launch, gpu=plan.hardware)
        after = converted_cost(planner, plan, entries, launch)
    except Unsupported:
        return None
    is_small = after.bound in ("launch", "latency")
    if before.seconds >= after.seconds * WORTHWHILE or (is_small and is_guessed):
        return None
    speed = f"{before.seconds / after.seconds:.2f}x the original's speed on {planner.options.profile.name}"
    where = f"bound by {after.bound} at {prod(launch.grid or ()) * prod(launch.block):,} threads"
    advice = "give a larger size in a `value` hint, or " * is_small
    return f"{speed}, {where}; {advice}leave it out with --kernel"


def _is_stream(function: Function, plan: Plan) -> bool:
    """Packed, and with too little arithmetic to hide its halved bytes."""
    is_brief = not contains(function.body, Loop, Call) and sum(1 for _ in walk(function.body)) <= _BRIEF
    return bool(plan.narrowed) and plan.width > 1 and is_brief


def unless_packing_costs(planner: Planner, plan: Plan) -> Plan:
    """In float, a warp's accesses fill their sectors already, and packing may only add to them."""
    options = planner.options
    is_free = options.pack == "auto" and plan.tunes_accesses and not planner.hints.width
    if plan.narrowed or plan.mapping or plan.width == 1 or not is_free:
        return plan
    try:
        before, after = (
            converted_cost(planner, one, run_passes(planner.function, one, planner.stated), planner.launch)
            for one in (plan.plain, plan)
        )
    except Unsupported:
        return plan
    if after.sectors <= before.sectors * TIE:
        return plan
    reason = "it would touch more sectors"
    planner.changes.append(Change("packing", False, reason, before, after, planner.function.span))
    message = f"{planner.function.name} is not packed: {reason}; --pack always overrides this"
    planner.notes.append(Diagnostic("note", "not-packed", planner.function.span, message))
    return plan.plain
