"""The estimated cost of a conversion, through whichever entry its launcher would pick."""

from dataclasses import replace

from halfconv.analysis.cost import Cost, estimate
from halfconv.analysis.relations import Setting
from halfconv.emit.launcher import launcher_for
from halfconv.ir.nodes import Function
from halfconv.ir.types import is_floating
from halfconv.passes.memory.geometry import Mapped
from halfconv.passes.pipeline import Entries, Mapper, scalar_form
from halfconv.plan import Plan
from halfconv.planner import Planner

_APART = 1 << 44  # In bytes.


def converted_cost(planner: Planner, plan: Plan, entries: Entries, launch: Setting) -> Cost:
    """For buffers that are aligned and apart, and float arguments that the format can hold."""
    function = planner.function
    assert launch.grid
    arguments = {symbol.name: 1.0 for symbol in function.parameters if is_floating(symbol.type)}
    arguments |= {buffer.name: (k + 1) * _APART for k, buffer in enumerate(function.buffers)} | launch.values
    if not entries.packed or not launcher_for(plan, entries).accepts(launch.grid, launch.block, arguments):
        return estimate(entries.scalar, launch)
    if not plan.mapping:
        return estimate(scalar_form(function, plan, planner.stated), launch, {}, plan.width, plan.lanes)
    mapped, _ = Mapper(function, plan, planner.stated).mapped(plan.mapping)
    return estimate(mapped.function, _mapped_launch(mapped, function, launch), {}, plan.width, plan.lanes)


def _mapped_launch(mapped: Mapped, original: Function, launch: Setting) -> Setting:
    assert launch.grid
    grid, block, added = mapped.geometry.launch(launch.grid, launch.block, launch.values)
    names = [symbol.name for symbol in mapped.function.parameters[len(original.parameters) :]]
    return replace(
        launch, block=block, grid=grid, values={**launch.values, **dict(zip(names, added, strict=True))}
    )
