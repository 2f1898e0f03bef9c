"""What the page shows of one kernel."""

import re
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from halfconv.analysis.cost import Cost, estimate
from halfconv.analysis.launches import launches_of
from halfconv.analysis.patterns import VERBS, Patterns, facts_of
from halfconv.analysis.relations import Setting
from halfconv.attempt import Attempt
from halfconv.diagnostics import Span, as_refusal
from halfconv.emit.layout import MARK
from halfconv.estimates import converted_cost
from halfconv.limits import budget
from halfconv.page.listing import Line, Stretch, lines_of, side_by_side
from halfconv.page.values import Value, values_of
from halfconv.plan import Options
from halfconv.planner import Planner


class AccessRow(NamedTuple):
    span: Span
    text: str
    kind: str
    facts: list[str]
    share: float  # Of the original's sectors.


@dataclass
class KernelView:
    attempt: Attempt
    original: list[Line]
    diff: list[Stretch] = field(default_factory=list)  # Against the scalar entry.
    entries: list[tuple[str, list[Line]]] = field(default_factory=list)  # The others, by name.
    values: list[Value] = field(default_factory=list)
    accesses: list[AccessRow] = field(default_factory=list)
    launch: Setting | None = None
    before: Cost | None = None
    after: Cost | None = None
    unanalysed: str | None = None


def view_of(attempt: Attempt, options: Options) -> KernelView:
    kernel, emitted, planner = attempt.kernel, attempt.emitted, attempt.planner
    text = attempt.program.text_of(kernel.place.file)
    source = text.content[kernel.place.start : kernel.place.end].decode(errors="replace")
    view = KernelView(attempt, lines_of(source, text.span(kernel.place.start).line))
    if emitted:
        parts = re.split(rf"(?m)^(?=[ \t]*// {MARK} )", emitted.parts.entries or emitted.text)
        scalar, *others = (
            part.strip("\n") for part in parts if re.search(rf"\b{emitted.scalar_name}\w*\(", part)
        )
        view.diff = side_by_side(view.original, lines_of(scalar), folds=False)
        for other in others:
            view.entries.append((re.findall(rf"\b({emitted.scalar_name}\w*)\(", other)[0], lines_of(other)))
    launched = partial(launches_of, attempt.program, kernel)
    try:
        with budget(kernel.span):
            view.values = values_of(attempt)
            if kernel.function:
                _estimate(view, planner or Planner(kernel.function, kernel.hints, options, launched))
    except Exception as cause:
        view.unanalysed = as_refusal(cause, kernel.span).reason
    return view


def _estimate(view: KernelView, planner: Planner) -> None:
    attempt = view.attempt
    view.launch = launch = planner.launch
    view.before = cost = estimate(planner.function, launch, gpu=planner.options.profile.hardware)
    patterns = Patterns(planner.accesses, Setting(launch.block), launch)
    sectors = {id(share.node): share.sectors for share in cost.shares}
    for access in sorted(planner.accesses, key=lambda one: one.node.span or attempt.kernel.span):
        pattern, share = patterns.of(access), sectors.pop(id(access.node), 0) / max(cost.sectors, 1)
        text = f"{VERBS[type(access.node)]} {access.buffer.name}[{pattern.index}]"
        span = access.node.span or attempt.kernel.span
        view.accesses.append(AccessRow(span, text, pattern.kind, facts_of(access, pattern), share))
    if attempt.emitted and attempt.plan and attempt.entries:
        view.after = converted_cost(planner, attempt.plan, attempt.entries, launch)
