"""One kernel's conversion: its plan, its text, and the safer plans to try when validation fails."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from halfconv.analysis.launches import launches_of
from halfconv.architectures import Alternative, alternatives_of, for_every_gpu, gpu_tests, narrowable
from halfconv.diagnostics import Diagnostic, Severity, Span, Unsupported, as_refusal, listed
from halfconv.emit.kernel import Emitted, emit_kernel, is_generated, launcher_name, scalar_name
from halfconv.emit.templates import constants_in_arithmetic
from halfconv.estimates import unless_packing_costs, want_of_gain
from halfconv.following import followed
from halfconv.frontend.program import Kernel, Program
from halfconv.frontend.records import Record
from halfconv.frontend.text import identifiers
from halfconv.ir.types import FLOAT, innermost
from halfconv.limits import budget
from halfconv.passes.memory.changes import Change
from halfconv.passes.memory.geometry import Declined
from halfconv.passes.memory.layouts import Layout
from halfconv.passes.memory.mappings import MAPPINGS
from halfconv.passes.pipeline import Entries, run_passes
from halfconv.plan import Options, Plan
from halfconv.planner import Planner
from halfconv.validate.verdict import Verdict


@dataclass
class Attempt:
    """One kernel's conversion, as far as it has got."""

    program: Program
    kernel: Kernel
    planner: Planner | None = None
    emitted: Emitted | None = None  # None for a kept kernel.
    entries: Entries | None = None  # What `emitted` is the text of.
    refusal: Unsupported | None = None
    verdict: Verdict = field(default_factory=lambda: Verdict("skipped"))
    tried: list[Plan] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    alternatives: list[Alternative] = field(default_factory=list)  # For GPUs whose code differs.
    is_exported: bool = False  # Whether its launcher is called where its definition is not seen.
    is_launched: bool = False  # Whether host code was rewritten to launch it.
    needs_validation: bool = False
    rearranged: "Attempt | None" = None  # What host code launches instead, for buffers in another layout.
    # That one has these two: its buffers' layouts, and the planner of the kernel as it was written.
    layouts: dict[str, Layout] = field(default_factory=dict)
    original: Planner | None = None

    @property
    def plan(self) -> Plan | None:
        return self.tried[-1] if self.tried else None

    @property
    def changes(self) -> list[Change]:
        """To memory access, as they stand after any backing off."""
        if not self.planner or not self.plan or not self.emitted:
            return []
        mapping, is_packed = self.plan.mapping, self.plan.width > 1
        return [
            replace(one, made=False, text="a safer plan was needed")
            if one.made
            and ((one.kind in MAPPINGS and one.kind != mapping) or (one.kind == "constant" and not is_packed))
            else one
            for one in self.planner.changes
        ]

    def say(self, severity: Severity, name: str, message: str, span: Span | None = None) -> None:
        self.diagnostics.append(Diagnostic(severity, name, span or self.kernel.span, message))

    @contextmanager
    def kept_on_refusal(self) -> Iterator[None]:
        try:
            with budget(self.kernel.span):
                yield
        except Exception as cause:
            self.emitted, self.refusal = None, as_refusal(cause, self.kernel.span)


def begin(attempt: Attempt, options: Options, read_only: Collection[str]) -> None:
    kernel = attempt.kernel
    _check_convertible(attempt.program, kernel, options, read_only)
    assert kernel.function
    hints, options = followed(kernel, options)
    attempt.planner = Planner(kernel.function, hints, options, lambda: launches_of(attempt.program, kernel))
    if options.arch is None and (tests := gpu_tests(attempt.program, kernel)):
        floats = (buffer for buffer in kernel.function.buffers if innermost(buffer.type) == FLOAT)
        if not attempt.planner.used and any(floats):  # Another GPU's branch may use them.
            raise Unsupported("its code differs between GPUs; choose one with --arch", tests[0].span)
        attempt.alternatives = (
            alternatives_of(attempt.program, kernel, options) if attempt.planner.used else []
        )
    plan = unless_packing_costs(attempt.planner, attempt.planner.plan())
    plan = narrowable(plan, attempt.planner, attempt.alternatives)
    fixed = [one.name for one, record in kernel.records.items() if _files_of(record) & set(read_only)]
    narrowed = attempt.planner.without(
        plan.narrowed, {name for name in plan.narrowed if name.partition(".")[0] in fixed}
    )
    if plan.narrowed and not narrowed:
        reason = f"the struct of {fixed[0]} is in a file that is also read as C, and cannot gain a variant"
        raise Unsupported(reason, kernel.span, "included-file")
    apply(attempt, replace(plan, narrowed=narrowed))


def _files_of(record: Record) -> set[str]:
    return {record.place.file}.union(
        *(_files_of(member.record) for member in record.members if member.record)
    )


def _check_convertible(
    program: Program, kernel: Kernel, options: Options, read_only: Collection[str]
) -> None:
    twins = (one for one in program.kernels if one.name == scalar_name(kernel))
    has_twin = program.language == "opencl" and any(is_generated(program, one) for one in twins)
    if has_twin or kernel.scope + launcher_name(kernel) in program.declared_names:
        advice = f"delete {scalar_name(kernel)} and what follows it to convert again"
        raise Unsupported(f"it is already converted; {advice}", kernel.span, "already-converted")
    if kernel.refusal:
        raise kernel.refusal
    if os.path.realpath(kernel.place.file) in read_only:
        reason = (
            "its file is included by an option or by C code, and cannot be changed; convert it on its own"
        )
        raise Unsupported(reason, kernel.span, "included-file")
    for test in program.conditionals(kernel):
        if test.is_beyond_clang:
            raise Unsupported(f"it depends on `{test.condition}`, which only nvcc can decide", test.span)
    endings = "", "_x2", "_x4", "_x8", *(f"_{mapping}" for mapping in MAPPINGS)
    wanted = {kernel.scope + scalar_name(kernel) + ending for ending in endings}
    for name in sorted(wanted & program.declared_names):
        raise Unsupported(f"the name {name} is taken; rename that declaration", kernel.span, "name-taken")


def apply(attempt: Attempt, plan: Plan) -> None:
    assert attempt.planner
    attempt.tried.append(plan)
    try:
        entries = run_passes(attempt.planner.function, plan, attempt.planner.stated)
    except Declined:  # It was chosen for other formats.
        return apply(attempt, attempt.planner.unmapped(plan))
    except Unsupported:
        if not plan.fallback:
            raise
        return apply(attempt, replace(plan, fallback=None))
    if plan.width > 1 and not entries.packed:  # Its loops could be packed only as the author wrote them.
        attempt.tried.append(plan := replace(plan, width=1))
    attempt.entries = entries
    attempt.emitted = emit_kernel(
        attempt.program, attempt.kernel, plan, entries, exported=attempt.is_exported
    )
    if alternatives := attempt.alternatives:
        if narrowable(plan, attempt.planner, alternatives) != plan:
            raise Unsupported("its code differs between GPUs; choose one with --arch", attempt.kernel.span)
        attempt.emitted = for_every_gpu(
            attempt.program, attempt.kernel, plan, attempt.emitted, alternatives, attempt.is_exported
        )
    if attempt.emitted is None:
        message = f"{attempt.kernel.label} is not packed: its code differs between GPUs"
        attempt.say("note", "not-packed", f"{message}; choose one with --arch")
        return apply(attempt, plan.plain)
    attempt.needs_validation = True
    # What half can hold was worked out from one instantiation's constants.
    is_narrow = attempt.emitted.has_narrow_arithmetic and plan.arith != "float"
    versions = [(attempt.program, attempt.kernel), *((one.program, one.kernel) for one in alternatives)]
    found = {name for one in versions if is_narrow for name in constants_in_arithmetic(*one)}
    if is_narrow and (template := attempt.kernel.template):
        assumed = " ".join(entries.scalar.assumes[len(attempt.planner.function.assumes) :])
        found |= {*template.names, *template.meanings}.intersection(identifiers(assumed))
    if names := sorted(found):
        message = f"{attempt.kernel.label} computes in float, because {listed(names)} may have any value"
        attempt.say("note", "float-arithmetic", message)
        attempt.tried.pop()
        apply(attempt, replace(plan, arith="float"))


def back_off(attempt: Attempt) -> None:
    reason = f"on generated inputs {attempt.verdict.reason}"
    for plan, change in _safer_plans(attempt):
        if plan not in attempt.tried:
            attempt.say("warning", "backed-off", f"{attempt.kernel.label}: {reason}; trying {change}")
            return apply(attempt, plan)
    advice = "; declare the real ranges with `#pragma halfconv range(...)`" * (
        attempt.verdict.blames == "precision"
    )
    raise Unsupported(reason + advice, attempt.kernel.span, "failed-validation")


def _safer_plans(attempt: Attempt) -> Iterator[tuple[Plan, str]]:
    plan, verdict, planner, emitted = attempt.plan, attempt.verdict, attempt.planner, attempt.emitted
    assert plan and planner and emitted
    if verdict.blames in ("fallback", "everything") and plan.fallback:
        yield replace(plan, fallback=None), "without the packed entry behind the mapped one"
    if verdict.blames != "precision" and plan.mapping:
        yield planner.unmapped(plan), "with the threads as they were"
    if verdict.blames != "precision" and plan.width > 1:
        yield plan.plain, "without packing"
    if plan.fast_math:
        yield replace(plan, fast_math=False), "without --fast-math"
    if emitted.has_narrow_arithmetic:
        yield replace(plan, arith="float"), "float arithmetic"
    if verdict.blames == "precision":
        first = attempt.tried[0].narrowed
        inputs = {buffer.name for buffer in planner.buffers.read}
        for start, wide in ((plan.narrowed, set(verdict.wrong)), (first, inputs)):
            narrowed = planner.without(start, wide)
            if narrowed != start and any(buffer.name in narrowed for buffer in planner.used):
                names = listed([name for name in start if name not in narrowed])
                yield replace(plan, narrowed=narrowed, arith="float"), f"with {names} kept float"


def findings(attempt: Attempt, options: Options) -> list[Diagnostic]:
    name, verdict, refusal = attempt.kernel.label, attempt.verdict, attempt.refusal
    if refusal:
        severity: Severity = "note" if refusal.name in ("already-converted", "not-in-plan") else "warning"
        attempt.say(severity, refusal.name, f"{name} is kept: {refusal.reason}", refusal.span)
        return attempt.diagnostics
    assert attempt.planner and attempt.plan
    if options.choices:  # The rest is about what tuning has measured.
        return attempt.planner.notes + attempt.diagnostics
    for part in verdict.untested:
        attempt.say(
            "note", "partly-validated", f"{name} is validated on {verdict.device_name} but for {part}"
        )
    if verdict.lacks_device:  # The same for every kernel, so that it is said once.
        message = f"the kernels are converted but not validated: {verdict.reason}"
        attempt.say("warning", "no-opencl-device", message, Span(attempt.program.path))
    elif verdict.status == "skipped" and options.check:
        attempt.say("warning", "not-validated", f"{name} is converted but not validated: {verdict.reason}")
    template = attempt.kernel.template
    if template and template.is_guessed and template.constants.keys() - template.varying:
        guess = attempt.kernel.name + attempt.kernel.explicit_arguments()
        message = f"{guess} is a guess, and is converted for those constants alone"
        attempt.say("warning", "guessed-arguments", f"{message}; add explicit instantiations for yours")
    if attempt.alternatives and verdict.status == "passed":
        message = f"{name} has other code for other GPUs, which is converted too; validate that with --arch"
        attempt.say("note", "other-gpus", message)
    if verdict.crossings:
        message = f"rounding the inputs of {name} moves {verdict.crossings} results across a threshold"
        attempt.say(
            "warning", "threshold", f"{message}; if those matter, add keep(...) for the buffer that is tested"
        )
    assert attempt.entries
    if not attempt.rearranged and (said := want_of_gain(attempt.planner, attempt.plan, attempt.entries)):
        attempt.say("warning", "no-gain", f"converting {name} will not pay: it is predicted to have {said}")
    used = {buffer.name for buffer in attempt.planner.used}
    unseen = [
        buffer for buffer in attempt.plan.narrowed if buffer in used - attempt.kernel.hints.ranges.keys()
    ]
    if unseen and options.storage == "half":
        message = (
            f"nothing shows that your data in {listed(unseen)} stays within half's range of 6e-5 to 65504"
        )
        advice = f"{'run `halfconv check`, or ' * attempt.is_launched}state it with `#pragma halfconv range"
        attempt.say("note", "unverified-range", f"{message}; {advice}({unseen[0]}, LOW, HIGH)`")
    return attempt.planner.notes + attempt.diagnostics
