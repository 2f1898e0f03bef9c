"""The main job: converts the kernels of some files, and the host code that holds their buffers."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TYPE_CHECKING

from halfconv.attempt import Attempt, apply, back_off, begin, findings
from halfconv.configuration import configuration_of
from halfconv.diagnostics import Diagnostic, Error, Span, Unsupported, as_refusal
from halfconv.emit.checks import element_checks
from halfconv.emit.edits import Edit
from halfconv.emit.records import definitions
from halfconv.emit.source import kernel_edits, top_edit, why_needed
from halfconv.emit.tree import Tree, mirrored, pasted
from halfconv.frontend.program import Kernel, Program, parse, read_source
from halfconv.frontend.text import Text
from halfconv.frontend.translation_unit import TranslationUnit
from halfconv.frontend.units import Unit
from halfconv.limits import RECURSION_LIMIT
from halfconv.plan import DEFAULT_ARCH, Options, narrow_format
from halfconv.project import Source, options_for
from halfconv.selection import chosen_kernels

if TYPE_CHECKING:
    from halfconv.devices.interface import Device
    from halfconv.host.buffers import Buffer
    from halfconv.host.program import HostCode, Settled
    from halfconv.validate.batch import Batch


@dataclass
class Conversion:
    sources: Sequence[Source]
    options: Options
    units: list[Unit] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)
    buffers: list["Buffer"] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)

    def add(self, other: "Conversion") -> None:
        """Takes in the files of the other language."""
        self.sources = [*self.sources, *other.sources]
        self.units += other.units
        self.attempts += other.attempts
        self.edits += other.edits
        self.buffers += other.buffers
        self.diagnostics += other.diagnostics

    @property
    def files(self) -> set[str]:
        """Those that it has read."""
        found = {file for unit in self.units for file in unit.files}
        found |= {file for source in self.sources for file in source.read_from}
        configured = {*(one.path for one in self.sources), *(one.kernel.place.file for one in self.attempts)}
        found |= {str(path) for path in map(configuration_of, configured) if path}
        return found | set(filter(os.path.isfile, [self.options.gpu or ""]))

    def one_file(self) -> bytes:
        """The output for the first source, by itself."""
        return pasted(self.units[0], self.edits)

    def file_in(self, folder: str, unit: Unit) -> bytes:
        """The output for one source, by itself, which builds in that folder with the original's options."""
        return pasted(unit, [edit for edit in self.edits if edit.place.file in unit.texts], folder)

    def host_header(self, unit: Unit) -> str | None:
        """What an OpenCL host includes. None for CUDA, or if none of the file's kernels was converted."""
        converted = [
            (one.kernel, one.emitted)
            for one in self.attempts
            if one.emitted and one.plan and one.plan.language == "opencl"
            if os.path.realpath(one.kernel.place.file) in unit.texts
        ]
        if not converted:
            return None
        from halfconv.emit.host_header import header_text

        return header_text(converted, self.options.stored)

    def tree(self) -> Tree:
        return mirrored(self.units, self.edits)


def read_program(source: Source, content: bytes, options: Options, is_converted: bool = True) -> Program:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), RECURSION_LIMIT))
    arch = options.arch or DEFAULT_ARCH
    settings = source.include_dirs, source.defines, source.extra_args
    language = options_for(source.path, options).language
    return Program(source.path, content, arch, *settings, options.narrow_double, language, is_converted)


def _is_idle(attempt: Attempt) -> bool:
    """Whether it is an instantiation with other types than float, and has nothing to narrow."""
    template, refusal = attempt.kernel.template, attempt.refusal
    if not template or not refusal or refusal.name != "nothing-to-narrow":
        return False
    return any(one.kind == "type" for one in template.parameters) and "float" not in template.arguments


def open_device_or_fail(kind: str, language: str = "cuda") -> "Device":
    from halfconv.devices.interface import DeviceError
    from halfconv.devices.select import open_device

    try:
        return open_device(kind, language)  # type: ignore[arg-type]
    except DeviceError as error:
        raise Error("no-device", None, str(error)) from None


def convert_sources(
    sources: Sequence[Source], options: Options, contents: Mapping[str, bytes] | None = None
) -> Conversion:
    """`contents` stands in for the files of those paths. The files of each language are one program."""
    groups: dict[Options, list[Source]] = {}
    for source in sources:
        groups.setdefault(options_for(source.path, options), []).append(source)
    converters = [_Converter(own, settings, contents or {}) for settings, own in groups.items()]
    chosen = chosen_kernels(
        [unit.program for one in converters for unit in one.units if unit.program], options
    )
    result, *others = (converter.convert(chosen) for converter in converters)
    for other in others:
        result.add(other)
    if not any(attempt.emitted for attempt in result.attempts) and not options.choices:
        why = "every kernel was kept" if result.attempts else "the file defines no kernel to convert"
        converters[0].say("nothing-converted", f"nothing was converted: {why}")
    return result


class _Converter:
    def __init__(self, sources: Sequence[Source], options: Options, contents: Mapping[str, bytes]) -> None:
        texts = [contents[one.path] if one.path in contents else read_source(one.path) for one in sources]
        is_validated = options.check and not options.choices
        # The device starts while clang parses.
        self.device = open_device_or_fail(options.device, options.language) if is_validated else None
        self.options, self.narrow = options, narrow_format(options.storage)
        self.result = Conversion(sources, options)
        self.units, self.attempts = self.result.units, self.result.attempts
        self.units += map(self._read, sources, texts)
        self.texts = {file: text for unit in self.units for file, text in unit.texts.items()}
        self.host: HostCode | None = None
        self.settled: Settled | None = None
        self.batches: dict[Program, Batch] = {}

    def say(self, name: str, message: str, span: Span | None = None) -> None:
        span = span or Span(self.result.sources[0].path)
        self.result.diagnostics.append(Diagnostic("warning", name, span, message))

    def _read(self, source: Source, content: bytes) -> Unit:
        """Beside others, a file with no kernel need not be C++ that clang can read."""
        is_optional = len(self.result.sources) > 1 and b"__global__" not in content
        is_optional = is_optional and self.options.language == "cuda"
        try:
            if not (is_optional and source.path.endswith(".c")):
                program = read_program(source, content, self.options)
                self.result.diagnostics += program.diagnostics
                return Unit(program.text, program.unit, source.include_dirs, program)
        except Error as error:
            if not is_optional or error.diagnostic.name not in ("ill-formed-input", "empty-input"):
                raise
            cause = error.diagnostic
            self.say("does-not-compile", f"{cause.message}; this file is left as it is", cause.span)
        return Unit(Text(source.path, content), self._parse(source, content), source.include_dirs, None)

    def convert(self, chosen: Sequence[tuple[Program, Kernel]]) -> Conversion:
        self.attempts += [Attempt(*one) for one in chosen if one[0].language == self.options.language]
        self._read_host_code()
        read_only = {file for unit in self.units for file in unit.read_only}
        for attempt in self.attempts:
            attempt.is_exported = bool(self.host and self.host.launches_by_prototype(attempt.kernel))
            with attempt.kept_on_refusal():
                begin(attempt, self.options, read_only)
        # A kernel that backs off changes what its buffers are in every other.
        while self._settle() or self._keep_clashes() or self._validate():
            pass
        if self._rearrange():
            return self._conclude()
        self.result.edits = self._edits()
        if self.settled and self.settled.rewrite.edits and (fault := self._fault_in_host_code()):
            self._keep_host_code(fault)
            self.result.edits = self._edits()
        return self._conclude()

    def _rearrange(self) -> bool:
        """Whether buffers get another layout. The edits are then made."""
        plain = self.settled
        if not (self.host and plain and plain.formats.allocated) or self.options.memory == "never":
            return False
        if self.options.choices:  # A layout has copies of its own.
            return False
        from halfconv.rearranging.choice import Rearranger

        try:
            self.settled = Rearranger(self.host, plain, self.attempts, self.options).result(self._judge)
            if not any(attempt.rearranged for attempt in self.attempts):
                return False
            self.result.edits = self._edits()
            fault = self._fault_in_host_code()
        except Error:
            raise
        except Exception as cause:
            fault = as_refusal(cause, Span(self.units[0].text.name)).reason
        if fault:
            self.say("layouts-kept", f"every buffer keeps its layout: {fault}")
            self.settled = plain
            for attempt in self.attempts:
                attempt.rearranged = None
        return not fault

    def _read_host_code(self) -> None:
        is_host = (b"<<<" in text.code or b"cudaMalloc" in text.code for text in self.texts.values())
        if self.attempts and self.options.language == "cuda" and any(is_host):
            from halfconv.host.program import HostCode

            try:
                self.host = HostCode(self.units, [one.kernel for one in self.attempts], self.options)
            except Exception as cause:
                self._keep_host_code(as_refusal(cause, Span(self.units[0].text.name)).reason)

    def _keep_host_code(self, reason: str) -> None:
        self.host = self.settled = None
        self.say("host-code-kept", f"the host code is left as it is, and runs the original kernels: {reason}")

    def _settle(self) -> bool:
        """Gives each kernel the formats that its buffers have in the program. Whether any plan changed."""
        if self.host is None:
            return False
        try:
            offers = [(a.kernel, a.planner, a.plan if a.emitted else None, a.emitted) for a in self.attempts]
            self.settled = self.host.settle(offers)
        except Exception as cause:
            self._keep_host_code(as_refusal(cause, Span(self.units[0].text.name)).reason)
            return False
        has_changed = False
        for attempt in self.attempts:
            narrowed = self.settled.narrowed(attempt.kernel)
            if attempt.plan and narrowed is not None and narrowed != attempt.plan.narrowed:
                has_changed = True
                with attempt.kept_on_refusal():
                    apply(attempt, replace(attempt.plan, narrowed=narrowed))
        return has_changed

    def _keep_clashes(self) -> bool:
        """Overloads that differ only in what is narrowed would become one function. Whether there are any."""
        first: dict[object, Attempt] = {}
        for attempt in (attempt for attempt in self.attempts if attempt.kernel.is_overloaded):
            if attempt.emitted:
                key = attempt.program, attempt.kernel.scope, attempt.kernel.name, attempt.emitted.overload
                if (other := first.setdefault(key, attempt)) is not attempt:
                    reason = (
                        f"converted, it would have the same parameters as {other.kernel.label}; rename one"
                    )
                    attempt.emitted, attempt.refusal = (
                        None,
                        Unsupported(reason, attempt.kernel.span, "name-taken"),
                    )
                    return True
        return False

    def _validate(self) -> bool:
        """Whether any kernel failed, and has a safer plan or is kept."""
        pending = [attempt for attempt in self.attempts if attempt.emitted and attempt.needs_validation]
        self._judge(pending)
        failed = [attempt for attempt in pending if attempt.verdict.status == "failed"]
        for attempt in failed:
            with attempt.kept_on_refusal():
                back_off(attempt)
        return bool(failed)

    def _judge(self, pending: Sequence[Attempt]) -> None:
        for attempt in pending:
            attempt.needs_validation = False
        if self.device is None:
            return
        # NumPy and NVRTC take longer to load than a conversion without them takes.
        from halfconv.validate.batch import Batch, Candidate

        for program, group in groupby(pending, key=lambda attempt: attempt.program):
            batch = self.batches.setdefault(program, Batch(program, self.options, self.device))
            attempts = list(group)
            candidates = [
                Candidate(a.kernel, a.original or a.planner, a.plan, a.emitted, a.layouts)
                for a in attempts
                if a.planner and a.plan and a.emitted
            ]
            for attempt, verdict in zip(attempts, batch.check(candidates), strict=True):
                attempt.verdict = verdict

    def _edits(self) -> list[Edit]:
        rewrite = self.settled.rewrite if self.settled else None
        attempts = (one for attempt in self.attempts for one in (attempt, attempt.rearranged) if one)
        converted = [(attempt, attempt.emitted) for attempt in attempts if attempt.emitted]
        host_edits = (
            self.settled.edits([(a.kernel, emitted) for a, emitted in converted]) if self.settled else []
        )
        variants = {one for _, emitted in converted for one in emitted.records}
        variants |= rewrite.types.variants if rewrite else set()
        edits = [Edit(*found) for found in definitions(variants, self.narrow, self.texts.__getitem__)]
        dropped = set()
        for attempt, emitted in (one for one in converted if not one[0].layouts):
            drops = self.options.replace and attempt.kernel.home not in dropped
            drops = drops and not why_needed(attempt.program, attempt.kernel, self.texts, host_edits)
            dropped.add(attempt.kernel.home)
            narrowed = self.settled.narrowed(attempt.kernel) if self.settled else None
            text = emitted.text + element_checks(attempt.kernel, narrowed or ())
            if attempt.rearranged and attempt.rearranged.emitted:
                text += f"\n\n{attempt.rearranged.emitted.text}"
            edits += kernel_edits(attempt.program, attempt.kernel, text, drops)
        edits += host_edits
        changed, tops = {edit.place.file for edit in edits}, []
        for unit in (unit for unit in self.units if changed & unit.texts.keys()):
            own = [emitted for a, emitted in converted if os.path.realpath(a.kernel.place.file) in unit.texts]
            transfers = {name for file in unit.texts for name in rewrite.helpers[file]} if rewrite else set()
            inside = [edit for edit in edits if edit.place.file in unit.texts]
            vectors = self.settled.vectors(inside, (one for _, one in converted)) if self.settled else ()
            tops.append(top_edit(unit, own, transfers, self.narrow, vectors, inside))
        return tops + edits

    def _fault_in_host_code(self) -> str | None:
        """Buffers have changed type, so a use that was missed is most likely an error."""
        for unit, source in zip(self.units, self.result.sources, strict=True):
            edits = [edit for edit in self.result.edits if edit.place.file in unit.texts]
            try:
                output = pasted(unit, edits)
            except AssertionError as overlap:
                return as_refusal(overlap, Span(source.path)).reason
            if edits and self.options.check:
                known = {problem.message for problem in unit.parsed.problems}
                for problem in self._parse(source, output).problems:
                    if problem.message not in known:
                        return f"rewritten, {source.path} would not compile ({problem.message})"
        return None

    def _parse(self, source: Source, content: bytes) -> TranslationUnit:
        arch = self.options.arch or DEFAULT_ARCH
        return parse(source.path, content, arch, source.include_dirs, source.defines, source.extra_args)[0]

    def _conclude(self) -> Conversion:
        result = self.result
        # Most templates are also instantiated with types that hold nothing to narrow.
        converted = {attempt.kernel.home for attempt in self.attempts if attempt.emitted}
        self.attempts[:] = [a for a in self.attempts if not (a.kernel.home in converted and _is_idle(a))]
        for attempt in self.attempts:
            attempt.is_launched = bool(self.settled and self.settled.narrowed(attempt.kernel) is not None)
            if self.options.replace and attempt.emitted:
                host_edits = self.settled.rewrite.edits if self.settled else []
                if reason := why_needed(attempt.program, attempt.kernel, self.texts, host_edits):
                    attempt.say(
                        "warning",
                        "not-replaced",
                        f"the original {attempt.kernel.name} stays, because {reason}",
                    )
            result.diagnostics += findings(attempt, self.options)
        if self.settled:
            result.buffers, said = self.settled.buffers(self.options.storage)
            result.diagnostics += (one for one in said if not self.options.choices or one.severity == "note")
        result.diagnostics[:] = dict.fromkeys(result.diagnostics)
        return result
