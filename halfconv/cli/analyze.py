"""`halfconv analyze IN`."""

import sys
from dataclasses import asdict
from itertools import groupby
from typing import Any

from halfconv.analysis.accesses import Access
from halfconv.analysis.patterns import Pattern, Patterns
from halfconv.analysis.relations import TYPICAL_BLOCK, Setting
from halfconv.cli.layouts import analyze_layouts
from halfconv.cli.output import as_json, check_report_path, write_all
from halfconv.conversion import chosen_kernels, read_program
from halfconv.diagnostics import Diagnostic, Span, Unsupported, listed
from halfconv.frontend.program import Kernel, Program, read_source
from halfconv.frontend.text import decode
from halfconv.ir import nodes as ir
from halfconv.ir.types import FLOAT, innermost
from halfconv.passes.pipeline import run_passes
from halfconv.plan import Options
from halfconv.planner import Planner
from halfconv.project import Source
from halfconv.report import FORMAT
from halfconv.validate.sizing import Sizer, Underivable

_VERBS = {ir.Load: "load", ir.Store: "store", ir.Atomic: "atomic"}
_KINDS = {
    "uniform": "uniform (one element for the warp)",
    "contiguous": "coalesced (stride 1)",
    "reversed": "coalesced (stride -1)",
    "strided": "uncoalesced (stride {stride})",
    "irregular": "irregular (no fixed stride)",
    "indirect": "indirect (data decides the index)",
}


def analyze(source: Source, options: Options, report: str | None, relations: bool) -> None:
    check_report_path(report, path := source.path)
    program = read_program(source, read_source(path), options)
    for diagnostic in program.diagnostics:
        print(diagnostic, file=sys.stderr)
    kernels = [
        _kernel(program, kernel, options, relations) for _, kernel in chosen_kernels([program], options)
    ]
    if not kernels:
        print(Diagnostic("warning", "no-kernels", Span(path), "the file defines no kernel"), file=sys.stderr)
    buffers = analyze_layouts(source, program, options)
    if report:
        write_all(
            {report: as_json({"format": FORMAT, "input": path, "kernels": kernels, "buffers": buffers})}
        )


def _kernel(program: Program, kernel: Kernel, options: Options, relations: bool) -> dict[str, Any]:
    print(f"{kernel.span}: kernel {kernel.name}{kernel.explicit_arguments()}")
    if kernel.function is None:
        assert kernel.refusal
        print(f"  not analysed: {kernel.refusal.reason}\n")
        return {"name": kernel.name, "reason": kernel.refusal.reason, "accesses": []}
    planner = Planner(kernel.function, kernel.hints, options)
    example = _example(planner)
    patterns = Patterns(planner.accesses, Setting(example.block if example else TYPICAL_BLOCK), example)
    rows = []
    ordered = sorted(planner.accesses, key=lambda access: access.node.span or kernel.span)
    for (file, line), accesses in groupby(ordered, lambda access: _line_of(access, kernel)):
        print(f"  {line:4} | {decode(program.text_of(file).content.splitlines()[line - 1]).strip()}")
        for access in accesses:
            pattern, span, verb = (
                patterns.of(access),
                access.node.span or kernel.span,
                _VERBS[type(access.node)],
            )
            print(f"  {span}: {verb} {access.buffer.name}[{pattern.index}]")
            print(f"         {'; '.join(_facts(access, pattern))}")
            if relations and pattern.relation:
                print(f"         {pattern.relation}")
            rows.append({"buffer": access.buffer.name, "access": verb, **asdict(span), **asdict(pattern)})
    _print_plan(planner)
    return {"name": kernel.name, "reason": None, "accesses": rows}


def _line_of(access: Access, kernel: Kernel) -> tuple[str, int]:
    span = access.node.span or kernel.span
    return span.file, span.line


def _example(planner: Planner) -> Setting | None:
    try:
        setting = Sizer(planner.function, planner.hints).find(ragged=False).setting
    except Underivable as cause:
        print(f"  no example launch, so no counts: {cause}")
        return None
    values = "".join(f", {name} = {value}" for name, value in setting.values.items())
    print(f"  counted for grid {setting.grid}, block {setting.block}{values}")
    return setting


def _facts(access: Access, pattern: Pattern) -> list[str]:
    facts = [_KINDS[pattern.kind].format(stride=pattern.lane_stride)]
    if pattern.kind == "contiguous":
        conditional = f"aligned if {listed(pattern.aligned_if)} is a multiple of 8"
        facts.append({True: "aligned", False: "not aligned", None: conditional}[pattern.aligned])
    if pattern.sectors:
        narrow = f" ({pattern.narrow_sectors} in half)" if innermost(access.buffer.type) == FLOAT else ""
        facts.append(f"{pattern.sectors} sector{'s' * (pattern.sectors > 1)} per warp{narrow}")
    if pattern.footprint:
        facts.append(f"elements {pattern.footprint[0]} to {pattern.footprint[1]}")
    return facts + pattern.reuse


def _print_plan(planner: Planner) -> None:
    try:
        plan = planner.plan()
        packed = run_passes(planner.function, plan, planner.stated).packed
    except Unsupported as refusal:
        print(f"  plan: keep it, because {refusal.reason}\n")
        return
    stored = f"{listed(list(plan.narrowed))} in {plan.storage}" if plan.narrowed else "float storage"
    print(f"  plan: {stored}, {f'{plan.width} lanes' if packed else 'not packed'}")
    for note in (*planner.notes, *(packed.remarks if packed else ())):
        print(f"  {note}")
    print()
