"""`halfconv analyze IN`."""

import sys
from contextlib import suppress
from dataclasses import asdict
from itertools import groupby
from typing import Any

from halfconv.analysis.accesses import Access
from halfconv.analysis.cost import Cost, busy_seconds, estimate
from halfconv.analysis.launches import launches_of
from halfconv.analysis.patterns import VERBS, Patterns, facts_of
from halfconv.analysis.relations import Setting
from halfconv.analysis.reuse import Reuse
from halfconv.analysis.typical import with_hints
from halfconv.cli.costs import (
    cost_as_json,
    launch_as_json,
    print_plan,
    said_of_cost,
    said_of_launch,
    said_of_share,
)
from halfconv.cli.layouts import analyze_layouts
from halfconv.cli.output import as_json, check_report_path, write_all
from halfconv.conversion import read_program
from halfconv.diagnostics import Diagnostic, Span, Unsupported
from halfconv.frontend.program import Kernel, Program, read_source
from halfconv.frontend.text import decode
from halfconv.plan import Options
from halfconv.planner import Planner
from halfconv.project import Source
from halfconv.report import FORMAT
from halfconv.selection import chosen_kernels

_READERS = {
    "iterations": "iterations of a thread",
    "thread": "loads of a thread",
    "warp": "threads of a warp",
    "block": "threads of a block",
    "launch": "blocks",
}


def analyze(source: Source, options: Options, report: str | None, relations: bool) -> None:
    check_report_path(report, path := source.path)
    program = read_program(source, read_source(path), options)
    for diagnostic in program.diagnostics:
        print(diagnostic, file=sys.stderr)
    chosen = [kernel for _, kernel in chosen_kernels([program], options)]
    launches = _own_launches(program, source, chosen, options)
    kernels = [_kernel(program, *pair, options, relations) for pair in zip(chosen, launches, strict=True)]
    if not kernels:
        print(Diagnostic("warning", "no-kernels", Span(path), "the file defines no kernel"), file=sys.stderr)
    buffers = analyze_layouts(source, program, options)
    if report:
        write_all(
            {report: as_json({"format": FORMAT, "input": path, "kernels": kernels, "buffers": buffers})}
        )


def _own_launches(
    program: Program, source: Source, kernels: list[Kernel], options: Options
) -> list[tuple[Span, Setting] | None]:
    if options.language == "cuda" and kernels and b"<<<" in program.text.content:
        from halfconv.host.own_launch import OwnLaunches

        with suppress(Unsupported):
            found = map(OwnLaunches(program, source.include_dirs, kernels, options).of, kernels)
            return [one and (one[0].cursor.span, one[1]) for one in found]
    return [None] * len(kernels)


def _kernel(
    program: Program, kernel: Kernel, own: tuple[Span, Setting] | None, options: Options, relations: bool
) -> dict[str, Any]:
    print(f"{kernel.span}: kernel {kernel.name}{kernel.explicit_arguments()}")
    if kernel.function is None:
        assert kernel.refusal
        print(f"  not analysed: {kernel.refusal.reason}\n")
        return {"name": kernel.name, "reason": kernel.refusal.reason, "accesses": []}
    planner = Planner(kernel.function, kernel.hints, options, lambda: launches_of(program, kernel))
    launch = with_hints(own[1] if own else planner.launch, kernel.function, kernel.hints)
    print(f"  estimated for {said_of_launch(launch)}" + (f", from the launch at {own[0]}" if own else ""))
    try:
        cost = estimate(kernel.function, launch, gpu=options.profile.hardware)
    except Unsupported as refusal:
        print(f"  not analysed: {refusal.reason}\n")
        return {"name": kernel.name, "reason": refusal.reason, "accesses": []}
    rows = _accesses(program, kernel, planner, launch, cost, relations)
    print(f"  original: {said_of_cost(cost)}")
    return {
        "name": kernel.name,
        "reason": None,
        "launch": launch_as_json(launch),
        "estimate": cost_as_json(cost),
        "accesses": rows,
        **print_plan(planner, launch),
    }


def _accesses(
    program: Program, kernel: Kernel, planner: Planner, launch: Setting, cost: Cost, relations: bool
) -> list[dict[str, Any]]:
    every, gpu = planner.accesses, planner.options.profile.hardware
    patterns, rows = Patterns(every, Setting(launch.block), launch), []
    shares = {id(share.node): share for share in cost.shares}
    ordered = sorted(every, key=lambda access: access.node.span or kernel.span)
    for (file, line), accesses in groupby(ordered, lambda access: _line_of(access, kernel)):
        print(f"  {line:4} | {decode(program.text_of(file).content.splitlines()[line - 1]).strip()}")
        for access in accesses:
            pattern, span, verb = (
                patterns.of(access),
                access.node.span or kernel.span,
                VERBS[type(access.node)],
            )
            # An access through a pointer that may stand for several buffers counts for the first.
            share = shares.pop(id(access.node), None)
            seconds = busy_seconds(share, cost, gpu) if share else 0.0
            print(f"  {span}: {verb} {access.buffer.name}[{pattern.index}]")
            print(f"         {'; '.join(facts_of(access, pattern))}")
            print(f"         {said_of_share(share, seconds, cost)}")
            if pattern.reuses:
                print(f"         read by {'; '.join(map(_said_of_reuse, pattern.reuses))}")
            if relations and pattern.relation:
                print(f"         {pattern.relation}")
            estimated = {"sectors": round(share.sectors) if share else 0, "seconds": seconds}
            estimated["exact"] = not share or share.exact
            rows.append(
                {
                    "buffer": access.buffer.name,
                    "access": verb,
                    **asdict(span),
                    **asdict(pattern),
                    "estimate": estimated,
                }
            )
    return rows


def _said_of_reuse(reuse: Reuse) -> str:
    return f"{reuse.factor:,} {_READERS[reuse.scope]} ({reuse.placement})"


def _line_of(access: Access, kernel: Kernel) -> tuple[str, int]:
    span = access.node.span or kernel.span
    return span.file, span.line
