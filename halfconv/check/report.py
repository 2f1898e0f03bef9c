"""A check as the JSON of `--report`."""

import math
from collections import Counter, defaultdict
from dataclasses import asdict
from typing import Any

from halfconv.check.comparison import Result
from halfconv.check.runs import Run
from halfconv.check.session import Outcome
from halfconv.check.trace import Buffer, Launch, Trace
from halfconv.diagnostics import Span

MOST_EVENTS = 20_000  # Of each kind, in the lists. The totals cover all.


def report_of(outcome: Outcome, tolerance: float) -> dict[str, Any]:
    match, culprit = outcome.match, outcome.culprit
    report: dict[str, Any] = {
        "format": 1,
        "status": outcome.status,
        "device": outcome.device,
        "tolerance": tolerance,
        "first_fault": culprit
        and {
            "cause": culprit.cause,
            "launch": culprit.launch.number,
            "kernel": culprit.launch.kernel,
            **_place(culprit.launch.site),
            "buffer": culprit.buffer.name,
            "advice": culprit.advice,
        },
        "buffers": [],
        "diagnostics": [
            {"severity": one.severity, "name": one.name, "message": one.message, **_place(one.span)}
            for one in (*outcome.conversion.diagnostics, *outcome.diagnostics)
        ],
    }
    if match:
        trace, results = match.original.trace, match.comparison.results
        transfers, uses = _traffic(trace)
        report["buffers"] = [
            _buffer(one, results.get(one, Result())) | {"transfers": transfers[one], "kernels": uses[one]}
            for one in trace.buffers
        ]
        report["outputs"] = [
            {"name": output.name, "changes": [asdict(change) for change in output.changes[:MOST_EVENTS]]}
            for output in match.outputs
        ]
        report |= {"original": _run(match.original), "converted": _run(match.other)}
    return report


def element_name(buffer: Buffer) -> str:
    return "unknown" if buffer.element is None else buffer.element.name


def _place(span: Span | None) -> dict[str, Any]:
    return {"file": span.file, "line": span.line} if span else {}


def _finite(value: float | None) -> float | None:
    """JSON has no NaN or infinity."""
    return value if value is not None and math.isfinite(value) else None


def _name(buffer: Buffer | None) -> str | None:
    return buffer.name if buffer else None


def _buffer(buffer: Buffer, result: Result) -> dict[str, Any]:
    worst = result.difference.worst if result.difference else None
    return {
        "name": buffer.name,
        **_place(buffer.span),
        "space": buffer.space,
        "bytes": buffer.size,
        "element": element_name(buffer),
        "narrowed_to": buffer.format,
        "reason": buffer.reason,
        "range": None if result.seen.low is None else [result.seen.low, result.seen.high],
        "error": _finite(result.error),
        "worst": worst
        and {"index": worst.index, "expected": worst.expected, "actual": _finite(worst.actual)},
        "histogram": result.difference and result.difference.histogram,
        "error_on_device": _finite(result.launch_error),
        "overflowed": int(result.overflowed),
        "flushed_to_zero": int(result.flushed),
        "already_non_finite": int(result.already_non_finite.already_non_finite)
        if result.already_non_finite
        else 0,
        "updates": sum(updates.made for updates in result.updates),
        "lost_updates": sum(updates.lost for updates in result.updates),
        "downloads": {"compared": result.downloads, "sampled": result.sampled, "skipped": result.skipped},
    }


def _traffic(
    trace: Trace,
) -> tuple[dict[Buffer, dict[str, Counter[str]]], dict[Buffer, list[dict[str, Any]]]]:
    """Each buffer's transfers by direction, and its uses by kernel and parameter."""
    transfers: dict[Buffer, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for one in trace.transfers:
        for buffer in filter(None, {one.source, one.target}):
            transfers[buffer][one.direction].update({"count": 1, "bytes": one.size, "seconds": one.seconds})
    counts = Counter(
        (use.buffer, launch.kernel, name, use.may_write)
        for launch in trace.launches
        for use in launch.uses
        for name in use.parameters
    )
    uses = defaultdict(list)
    for (buffer, kernel, name, may_write), count in counts.items():
        uses[buffer].append({"kernel": kernel, "parameter": name, "may_write": may_write, "launches": count})
    return transfers, uses


def _run(run: Run) -> dict[str, Any]:
    trace, kernels = run.trace, defaultdict[str, Counter[str]](Counter)
    for launch in trace.launches:
        kernels[launch.kernel].update({"launches": 1, "seconds": launch.seconds})
    return {
        "exit_status": run.ending.status,
        "seconds": run.seconds,
        "counts": {name: len(getattr(trace, name)) for name in ("allocations", "transfers", "launches")},
        "kernels": kernels,
        "allocations": [
            {
                "buffer": _name(one.buffer),
                "bytes": one.size,
                "seconds": one.seconds,
                "after_launch": one.launches_before,
            }
            for one in trace.allocations[:MOST_EVENTS]
        ],
        "transfers": [
            {
                "direction": one.direction,
                "from": _name(one.source),
                "to": _name(one.target),
                "bytes": one.size,
                "seconds": one.seconds,
                "after_launch": one.launches_before,
            }
            for one in trace.transfers[:MOST_EVENTS]
        ],
        "launches": [_launch(launch) for launch in trace.launches[:MOST_EVENTS]],
    }


def _launch(launch: Launch) -> dict[str, Any]:
    return {
        "number": launch.number,
        "kernel": launch.kernel,
        "entry": launch.entry,
        "grid": launch.grid,
        "block": launch.block,
        "shared_bytes": launch.shared,
        "buffers": [use.buffer.name for use in launch.uses],
        "seconds": launch.seconds,
        "error": launch.error or None,
    }
