"""Decides which changes to a thread's own accesses are made, by the estimated cost of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from halfconv.analysis.accesses import Access
from halfconv.analysis.cost import Cost, estimate
from halfconv.analysis.relations import Setting
from halfconv.diagnostics import Span, listed
from halfconv.ir.nodes import Function
from halfconv.passes.memory.changes import Change, Offers
from halfconv.passes.memory.interleaved import as_judged, viewed_buffers
from halfconv.passes.memory.readonly import in_constant_memory, uniformly_read, why_not_constant, why_writable
from halfconv.passes.memory.tunings import TUNINGS, applied, offered
from halfconv.passes.pipeline import Stated, mapper_for, scalar_form
from halfconv.plan import Options, Plan

LEAST_GAIN = 1.1  # In sectors or in time. Less is not worth the tests and the longer code.


@dataclass
class Tuner:
    function: Function
    stated: Stated
    options: Options
    launch: Callable[[], Setting]
    changes: list[Change] = field(default_factory=list)

    def with_tunings(self, plan: Plan) -> Plan:
        """Each is judged after those before it."""
        if not (names := offered(self.function)):
            return plan
        function, before, chosen = scalar_form(self.function, plan, self.stated), None, list[str]()
        explained: set[tuple[str, str]] = set()
        for name in names:
            tuning, offers = TUNINGS[name], Offers()
            changed = applied(name, function, offers)
            for buffer, (span, reason) in offers.refused.items():
                if buffer not in offers.made and (buffer, reason) not in explained:
                    explained.add((buffer, reason))
                    self._decline(tuning.kind, f"{tuning.undone.format(buffer)}: {reason}", span)
            if not offers.made:  # It may yet apply, if validation keeps more buffers float.
                chosen += [name] * (not offers.refused)
                continue
            before = before or estimate(function, self.launch(), gpu=plan.hardware)
            after = estimate(changed, self.launch(), gpu=plan.hardware)
            text, span = tuning.done.format(listed(list(offers.made))), next(iter(offers.made.values()))
            if self._judge(Change(tuning.kind, True, text, before, after, span), before, after):
                chosen, function, before = [*chosen, name], changed, after
        return replace(plan, tunings=tuple(chosen))

    def with_placements(self, plan: Plan, accesses: Sequence[Access]) -> Plan:
        """`plan` has its second entry by now."""
        is_packed = plan.width > 1 and plan.lanes == "threads" and not plan.mapping
        if is_packed and (names := viewed_buffers(as_judged(self.function, plan))):
            text = f"the interleaved elements of {listed(names)} moved for {plan.width} threads at once"
            self.changes.append(Change("grouped", True, text, span=self.function.span))
        if not (uniform := uniformly_read(self.function, accesses)):
            return plan
        function = scalar_form(self.function, plan, self.stated)
        if plan.language == "opencl" and plan.width > 1 and not plan.mapping:
            plan = self._with_constants(plan, function, uniform)
        mapped = (
            mapper_for(self.function, plan, self.stated).mapped(plan.mapping)[0] if plan.mapping else None
        )
        tested = {buffer.name for buffer in mapped.function.buffers if buffer.restrict} if mapped else set()
        for name in (one.name for one in function.buffers if one.name in uniform.keys() - plan.constants):
            reason = why_writable(function, name)
            if reason and name not in tested:
                self._decline("read-only", f"{name} is read as any other buffer: {reason}", uniform[name])
            else:
                where = " in the second entry" * bool(reason)
                text = f"{name} marked `restrict`{where}, for the read-only cache"
                self.changes.append(Change("read-only", True, text, span=uniform[name]))
        return replace(plan, uniform=tuple(uniform))

    def _with_constants(self, plan: Plan, function: Function, uniform: dict[str, Span | None]) -> Plan:
        names: list[str] = []
        for name in (buffer.name for buffer in function.buffers if buffer.name in uniform):
            if reason := why_not_constant(function, name, names):
                self._decline("constant", f"{name} stays `__global`: {reason}", uniform[name])
            else:
                names.append(name)
        if not names:
            return plan
        before, after = (
            estimate(one, self.launch(), width=plan.width, lanes=plan.lanes, gpu=plan.hardware)
            for one in (function, in_constant_memory(function, names))
        )
        text = f"{listed(names)} in `__constant` memory in the packed entry"
        is_made = self._judge(Change("constant", True, text, before, after, uniform[names[0]]), before, after)
        return replace(plan, constants=tuple(names)) if is_made else plan

    def _decline(self, kind: str, reason: str, span: Span | None) -> None:
        self.changes.append(Change(kind, False, reason, span=span))

    def _judge(self, change: Change, before: Cost, after: Cost) -> bool:
        if self.options.memory == "always":
            reason = "it would touch no fewer sectors" * (after.sectors >= before.sectors)
        elif after.sectors * LEAST_GAIN > before.sectors and after.seconds * LEAST_GAIN > before.seconds:
            reason = "it would gain too little"
        else:
            reason = "it would take longer" * (after.seconds > before.seconds)
        self.changes.append(
            replace(change, made=False, text=f"with {change.text}, {reason}") if reason else change
        )
        return not reason
