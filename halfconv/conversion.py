"""The main job: plans, rewrites and validates each kernel of a file, backing off where one fails."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from halfconv.diagnostics import Diagnostic, Error, Severity, Span, Unsupported, as_refusal, listed
from halfconv.emit.kernel import Emitted, emit_kernel, is_generated, launcher_name, scalar_name
from halfconv.emit.source import edited, why_needed
from halfconv.frontend.program import Kernel, Program
from halfconv.passes.pipeline import run_passes
from halfconv.plan import DEFAULT_ARCH, Options, Plan, narrow_format
from halfconv.planner import Planner
from halfconv.validate.verdict import Verdict

if TYPE_CHECKING:
    from halfconv.devices.interface import Device

RECURSION_LIMIT = 20_000  # Enough for the deepest expression that the front end accepts.


@dataclass
class Attempt:
    """One kernel's conversion, as far as it has got."""

    kernel: Kernel
    planner: Planner | None = None
    emitted: Emitted | None = None  # None for a kept kernel.
    refusal: Unsupported | None = None
    verdict: Verdict = field(default_factory=lambda: Verdict("skipped"))
    tried: list[Plan] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)

    @property
    def plan(self) -> Plan | None:
        return self.tried[-1] if self.tried else None

    def say(self, severity: Severity, name: str, message: str, span: Span | None = None) -> None:
        self.diagnostics.append(Diagnostic(severity, name, span or self.kernel.span, message))

    @contextmanager
    def kept_on_refusal(self) -> Iterator[None]:
        try:
            yield
        except Exception as cause:
            self.emitted, self.refusal = None, as_refusal(cause, self.kernel.span)


@dataclass
class Conversion:
    program: Program
    options: Options
    attempts: list[Attempt]
    output: bytes
    diagnostics: list[Diagnostic]


def read_program(path: str, content: bytes, options: Options) -> Program:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), RECURSION_LIMIT))
    return Program(
        path, content, options.arch or DEFAULT_ARCH, options.include_dirs, options.defines, options.extra_args
    )


def chosen_kernels(program: Program, options: Options) -> list[Kernel]:
    kernels = [kernel for kernel in program.kernels if not is_generated(program, kernel)]
    for name in options.kernels:
        if not any(name in (kernel.name, kernel.cursor.qualified_name) for kernel in kernels):
            known = listed([kernel.name for kernel in kernels]) or "none"
            raise Error(
                "unknown-kernel", Span(program.path), f"there is no kernel {name}; the file has {known}"
            )
    return [
        k for k in kernels if not options.kernels or {k.name, k.cursor.qualified_name} & set(options.kernels)
    ]


def convert_file(path: str, content: bytes, options: Options) -> Conversion:
    device = open_device_or_fail(options.device) if options.check else None  # It starts while clang parses.
    program = read_program(path, content, options)
    attempts = [Attempt(kernel) for kernel in chosen_kernels(program, options)]
    for attempt in attempts:
        with attempt.kept_on_refusal():
            _check_convertible(program, attempt.kernel, options)
            assert attempt.kernel.function
            attempt.planner = Planner(attempt.kernel.function, attempt.kernel.hints, options)
            _apply(program, attempt, attempt.planner.plan())
    if device:
        _validate(program, attempts, options, device)

    converted = [(attempt.kernel, attempt.emitted) for attempt in attempts if attempt.emitted]
    dropped = [a.kernel for a in attempts if options.replace and a.emitted and _can_drop(program, a)]
    output = edited(program, converted, dropped, narrow_format(options.storage))
    diagnostics = [
        *program.diagnostics,
        *(one for attempt in attempts for one in _findings(attempt, options)),
    ]
    if not converted:
        why = "every kernel was kept" if attempts else "the file defines no kernel to convert"
        diagnostics.append(
            Diagnostic("warning", "nothing-converted", Span(path), f"nothing was converted: {why}")
        )
    return Conversion(program, options, attempts, output, diagnostics)


def open_device_or_fail(kind: str) -> "Device":
    from halfconv.devices.interface import DeviceError
    from halfconv.devices.select import open_device

    try:
        return open_device(kind)  # type: ignore[arg-type]
    except DeviceError as error:
        raise Error("no-device", None, str(error)) from None


def _check_convertible(program: Program, kernel: Kernel, options: Options) -> None:
    if kernel.refusal:
        raise kernel.refusal
    if kernel.scope + launcher_name(kernel) in program.declared_names:
        advice = f"delete {scalar_name(kernel)} and what follows it to convert again"
        raise Unsupported(f"it is already converted; {advice}", kernel.span, "already-converted")
    if kernel.place.file != program.path:
        raise Unsupported("it is in an included file; convert that file too", kernel.span, "included-file")
    for test in program.conditionals(kernel):
        if test.tells_gpus_apart and options.arch is None:
            raise Unsupported("its code differs between GPUs; choose one with --arch", test.span)
        if test.is_beyond_clang:
            raise Unsupported(f"it depends on `{test.condition}`, which only nvcc can decide", test.span)
    wanted = {kernel.scope + scalar_name(kernel) + ending for ending in ("", "_x2", "_x4", "_x8")}
    for name in sorted(wanted & program.declared_names):
        raise Unsupported(f"the name {name} is taken; rename that declaration", kernel.span, "name-taken")


def _apply(program: Program, attempt: Attempt, plan: Plan) -> None:
    assert attempt.planner
    attempt.tried.append(plan)
    entries = run_passes(attempt.planner.function, plan, attempt.planner.stated)
    attempt.emitted = emit_kernel(program, attempt.kernel, plan, entries)


def _validate(program: Program, attempts: list[Attempt], options: Options, device: "Device") -> None:
    # NumPy and NVRTC take longer to load than a conversion without them takes.
    from halfconv.validate.batch import Batch, Candidate

    batch, pending = Batch(program, options, device), [attempt for attempt in attempts if attempt.emitted]
    while pending:
        candidates = [
            Candidate(a.kernel, a.planner, a.plan, a.emitted)
            for a in pending
            if a.planner and a.plan and a.emitted
        ]
        for attempt, verdict in zip(pending, batch.check(candidates), strict=True):
            attempt.verdict = verdict
        pending = [attempt for attempt in pending if attempt.verdict.status == "failed"]
        for attempt in pending:
            with attempt.kept_on_refusal():
                _back_off(program, attempt)
        pending = [attempt for attempt in pending if attempt.emitted]


def _back_off(program: Program, attempt: Attempt) -> None:
    reason = f"on generated inputs {attempt.verdict.reason}"
    for plan, change in _safer_plans(attempt):
        if plan not in attempt.tried:
            attempt.say("warning", "backed-off", f"{attempt.kernel.name}: {reason}; trying {change}")
            return _apply(program, attempt, plan)
    advice = "; declare the real ranges with `#pragma halfconv range(...)`" * (
        attempt.verdict.blames == "precision"
    )
    raise Unsupported(reason + advice, attempt.kernel.span, "failed-validation")


def _safer_plans(attempt: Attempt) -> Iterator[tuple[Plan, str]]:
    plan, verdict, planner, emitted = attempt.plan, attempt.verdict, attempt.planner, attempt.emitted
    assert plan and planner and emitted
    if verdict.blames != "precision" and plan.width > 1:
        yield replace(plan, width=1, least_threads=0), "without packing"
    if emitted.has_narrow_arithmetic:
        yield replace(plan, arith="float"), "float arithmetic"
    if verdict.blames == "precision":
        first = attempt.tried[0].narrowed
        inputs = {buffer.name for buffer in planner.buffers.read}
        for start, wide in ((plan.narrowed, set(verdict.wrong)), (first, inputs)):
            narrowed = planner.narrowed_without(start, wide)
            if narrowed and narrowed != start:
                names = listed([name for name in start if name not in narrowed])
                yield replace(plan, narrowed=narrowed, arith="float"), f"with {names} kept float"


def _can_drop(program: Program, attempt: Attempt) -> bool:
    reason = why_needed(program, attempt.kernel)
    if reason:
        attempt.say("warning", "not-replaced", f"the original {attempt.kernel.name} stays, because {reason}")
    return reason is None


def _findings(attempt: Attempt, options: Options) -> list[Diagnostic]:
    name, verdict, refusal = attempt.kernel.name, attempt.verdict, attempt.refusal
    if refusal:
        severity: Severity = "note" if refusal.name == "already-converted" else "warning"
        attempt.say(severity, refusal.name, f"{name} is kept: {refusal.reason}", refusal.span)
        return attempt.diagnostics
    assert attempt.planner and attempt.plan
    if verdict.status == "skipped" and options.check:
        attempt.say("warning", "not-validated", f"{name} is converted but not validated: {verdict.reason}")
    if verdict.crossings:
        message = f"rounding the inputs of {name} moves {verdict.crossings} results across a threshold"
        attempt.say(
            "warning", "threshold", f"{message}; if those matter, add keep(...) for the buffer that is tested"
        )
    used = {buffer.name for buffer in attempt.planner.used}
    unseen = [
        buffer for buffer in attempt.plan.narrowed if buffer in used - attempt.kernel.hints.ranges.keys()
    ]
    if unseen and options.storage == "half":
        message = (
            f"nothing shows that your data in {listed(unseen)} stays within half's range of 6e-5 to 65504"
        )
        attempt.say(
            "note",
            "unverified-range",
            f"{message}; state it with `#pragma halfconv range({unseen[0]}, LOW, HIGH)`",
        )
    return attempt.planner.notes + attempt.diagnostics
