"""Says which buffers of a whole program get another layout, and why the others do not."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from halfconv.analysis.accesses import find_accesses
from halfconv.conversion import convert_sources
from halfconv.diagnostics import listed
from halfconv.frontend.program import Program
from halfconv.passes.memory.layouts import suggested
from halfconv.plan import Options
from halfconv.project import Source
from halfconv.report import buffer_of

if TYPE_CHECKING:
    from halfconv.analysis.cost import Cost
    from halfconv.host.buffers import Buffer


def layout_lines(buffers: Sequence["Buffer"]) -> Iterator[str]:
    decisions = {id(one.decision): one.decision for one in buffers if one.decision}
    for decision in decisions.values():
        names = listed(list(dict.fromkeys(one.name for one in buffers if one.decision is decision)))
        change = decision.change
        outcome = change.text if change.made else f"not {decision.layout}, because {change.text}"
        yield f"  layout of {names}: {outcome}" + (
            f" ({change.span})" if change.span and not change.before else ""
        )
        if change.before and decision.rearranging:
            costs = " -> ".join(_said(cost) for cost in (change.before, change.after) if cost)
            yield f"    estimated launches: {costs}; rearranging: {_said(decision.rearranging)}"


def _said(cost: "Cost") -> str:
    return f"{cost.sectors:,} sectors in {cost.seconds * 1e6:,.0f} us"


def analyze_layouts(source: Source, program: Program, options: Options) -> list[dict[str, Any]]:
    """Prints them, and returns the buffers for which a layout was weighed."""
    content, functions = program.text.content, (one.function for one in program.kernels if one.function)
    if options.memory == "never" or options.language != "cuda" or b"<<<" not in content:
        return []
    if not any(any(suggested(function, find_accesses(function))) for function in functions):
        return []
    buffers = convert_sources([source], replace(options, check=False), {source.path: content}).buffers
    if lines := list(layout_lines(buffers)):
        print("\n".join([f"{source.path}: device buffers", *lines, ""]))
    return [buffer_of(one) for one in buffers if one.decision]
