"""The words and JSON for estimates, and the plan that `analyze` prints after a kernel's accesses."""

from typing import Any

from halfconv.analysis.cost import Cost
from halfconv.analysis.relations import Setting
from halfconv.analysis.shares import Share
from halfconv.diagnostics import Unsupported, listed
from halfconv.estimates import converted_cost, unless_packing_costs
from halfconv.passes.memory.changes import Change
from halfconv.passes.pipeline import run_passes
from halfconv.planner import Planner
from halfconv.report import change_of


def said_of_launch(launch: Setting) -> str:
    values = "".join(f", {name} = {value}" for name, value in launch.values.items())
    return f"grid {launch.grid}, block {launch.block}{values}"


def launch_as_json(launch: Setting) -> dict[str, Any]:
    return {"grid": launch.grid, "block": launch.block, "values": dict(launch.values)}


def cost_as_json(cost: Cost) -> dict[str, Any]:
    return {key: getattr(cost, key) for key in ("sectors", "seconds", "exact", "dram_bytes", "bound")}


def _time(seconds: float) -> str:
    if seconds < 5e-8:
        return "under 0.1 us"
    value, unit = (seconds * 1e6, "us") if seconds < 1e-2 else (seconds * 1e3, "ms")
    return f"{value:,.{1 if value < 100 else 0}f} {unit}"


def _sectors(count: float, is_exact: bool) -> str:
    return f"{round(count):,} sector{'s' * (round(count) != 1)}{'' if is_exact else ' (a guess)'}"


def _briefly(cost: Cost) -> str:
    return f"{_sectors(cost.sectors, cost.exact)}, {_time(cost.seconds)}"


def said_of_cost(cost: Cost) -> str:
    return f"{_briefly(cost)} predicted, bound by {cost.bound}"


def said_of_share(share: Share | None, seconds: float, whole: Cost) -> str:
    if not share or not share.requests:
        return "no sectors: the compiler removes it, or no thread comes to it"
    if share.space == "constant":
        return f"no sectors: it goes through the constant cache, for {_time(seconds)}"
    part = share.sectors / max(whole.sectors, 1)
    sectors = _sectors(share.sectors, share.exact)
    return f"{sectors} in all, {part:.0%} of the kernel's; {_time(seconds)} of the caches' time"


def print_plan(planner: Planner, launch: Setting) -> dict[str, Any]:
    try:
        plan = unless_packing_costs(planner, planner.plan())
        entries = run_passes(planner.function, plan, planner.stated)
        packed, cost = entries.packed, converted_cost(planner, plan, entries, launch)
    except Unsupported as refusal:
        print(f"  plan: keep it, because {refusal.reason}\n")
        return {"converted": None, "memory": [], "memory_launch": None}
    stored = f"{listed(list(plan.narrowed))} in {plan.storage}" if plan.narrowed else "float storage"
    lanes = f"{plan.width} lanes" if packed and plan.width > 1 else "not packed"
    print(f"  plan: {', '.join(filter(None, (stored, plan.mapping, lanes)))}")
    print(f"  converted: {said_of_cost(cost)}")
    is_weighed = any(change.before for change in planner.changes)
    if is_weighed and planner.launch != launch:
        print(f"  memory changes are weighed at {said_of_launch(planner.launch)}")
    for change in planner.changes:
        print(f"  {_said_of_change(change)}")
    for note in (*planner.notes, *(packed.remarks if packed else ())):
        print(f"  {note}")
    print()
    return {
        "converted": cost_as_json(cost),
        "memory": [change_of(change) for change in planner.changes],
        "memory_launch": launch_as_json(planner.launch) if is_weighed else None,
    }


def _said_of_change(change: Change) -> str:
    outcome = f"made: {change.text}" if change.made else f"declined: {change.text}"
    if change.before and change.after:
        outcome += f"\n         {_briefly(change.before)} -> {_briefly(change.after)}"
    return f"{change.kind} {outcome}"
