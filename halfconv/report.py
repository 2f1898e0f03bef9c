"""A conversion as the JSON of `--report`."""

import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from halfconv.attempt import Attempt
from halfconv.conversion import Conversion
from halfconv.diagnostics import Diagnostic
from halfconv.emit.kernel import launcher_name, parameter_types
from halfconv.frontend.templates import Template
from halfconv.passes.memory.changes import Change

if TYPE_CHECKING:
    from halfconv.host.buffers import Buffer

FORMAT = 1


def report_of(conversion: Conversion) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "input": conversion.sources[0].path,
        "inputs": [source.path for source in conversion.sources],
        "headers": [],  # The command adds those that it writes.
        "tolerance": conversion.options.tolerance,
        "kernels": [_kernel(attempt) for attempt in conversion.attempts],
        "buffers": [buffer_of(one) for one in conversion.buffers],
        "diagnostics": list(map(diagnostic_of, conversion.diagnostics)),
    }


def diagnostic_of(one: Diagnostic) -> dict[str, Any]:
    place = asdict(one.span) if one.span else {}
    return {"severity": one.severity, "name": one.name, "message": one.message, **place}


def buffer_of(buffer: "Buffer") -> dict[str, Any]:
    layout = None
    if decision := buffer.decision:
        cost = decision.rearranging
        rearranging = cost and {"sectors": cost.sectors, "seconds": cost.seconds}
        layout = {"layout": decision.layout, **change_of(decision.change), "rearranging": rearranging}
    return {
        "name": buffer.name,
        "format": buffer.format,
        "exponent": buffer.exponent,
        "reason": buffer.reason,
        "layout": layout,
        **asdict(buffer.span),
    }


def _rearranged(attempt: Attempt) -> dict[str, Any]:
    whole = _kernel(attempt)
    own = {key: whole[key] for key in ("entry", "scalar_entry", "launcher", "width", "memory", "validation")}
    return {"layouts": {name: str(layout) for name, layout in sorted(attempt.layouts.items())}, **own}


def _kernel(attempt: Attempt) -> dict[str, Any]:
    kernel, emitted, plan, verdict = attempt.kernel, attempt.emitted, attempt.plan, attempt.verdict
    parameters = emitted.parameters if emitted else kernel.parameters
    types = parameter_types(parameters, attempt.program.language)
    return {
        "name": kernel.name,
        "label": kernel.label,
        "template": _template(kernel.template) if kernel.template else None,
        "file": kernel.span.file,
        "line": kernel.span.line,
        "status": "converted" if emitted else "kept",
        "reason": attempt.refusal.reason if attempt.refusal else None,
        "entry": _entry(attempt),
        "scalar_entry": emitted.scalar_name if emitted else None,
        "launcher": launcher_name(kernel) if emitted else None,
        "rearranged": attempt.rearranged and _rearranged(attempt.rearranged),
        "launched": attempt.is_launched,
        "width": plan.width if emitted and plan else 1,
        "mapped_entry": emitted.packed_name if emitted and plan and plan.mapping else None,
        "fallback_entry": emitted.fallback.name if emitted and emitted.fallback else None,
        "memory": [change_of(change) for change in attempt.changes],
        "narrowed": list(plan.narrowed) if emitted and plan else [],
        "half_arithmetic": bool(emitted and emitted.has_narrow_arithmetic),
        "params": [
            {"name": symbol.name, "type": type_} for symbol, type_ in zip(parameters, types, strict=True)
        ],
        "validation": {
            "status": verdict.status,
            "device": verdict.device,
            "device_name": verdict.device_name,
            "untested": list(verdict.untested),
            "timing": asdict(verdict.timing) if verdict.timing else None,
            "error": _finite(verdict.error),
            "reason": verdict.reason,
            "threshold_crossings": verdict.crossings,
            "buffers": [
                {key: _finite(value) for key, value in asdict(one).items()} for one in verdict.buffers
            ],
        },
    }


def _entry(attempt: Attempt) -> str:
    """With a width of 1 it takes the original geometry."""
    emitted, plan = attempt.emitted, attempt.plan
    if not emitted or not plan:
        return attempt.kernel.name
    return (emitted.packed_name if plan.width > 1 else None) or emitted.scalar_name


def change_of(change: Change) -> dict[str, Any]:
    costs = {"before": change.before, "after": change.after}
    return {
        "kind": change.kind,
        "made": change.made,
        "text": change.text,
        "line": change.span.line if change.span else None,
        **{when: cost and {"sectors": cost.sectors, "seconds": cost.seconds} for when, cost in costs.items()},
    }


def _template(template: Template) -> dict[str, Any]:
    instantiations = () if template.is_guessed else dict.fromkeys(template.instances.values())
    return {
        "parameters": template.names,
        "arguments": list(template.arguments),
        "instantiations": [list(arguments) for arguments in instantiations if arguments],
        "cases": [dict(case) for case in template.cases],
        "excluded": [dict(case) for case in template.excluded],
    }


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
