"""Validates the kernels of one file, compiling them together because that is several times faster."""

import math
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from halfconv.devices.interface import CompileError, Device, DeviceError
from halfconv.diagnostics import Error, Unsupported
from halfconv.emit.kernel import Emitted
from halfconv.frontend.program import Kernel, Program
from halfconv.limits import budget
from halfconv.passes.memory.layouts import Layout
from halfconv.plan import DEFAULT_ARCH, Options, Plan
from halfconv.planner import Planner
from halfconv.validate.kernel import Validator
from halfconv.validate.layouts import RearrangedValidator
from halfconv.validate.module import Module, ModuleSource, module_source
from halfconv.validate.opencl import ProgramSource, program_source
from halfconv.validate.verdict import Verdict

KERNELS_PER_MODULE = 6
THREADS = 2


class Candidate(NamedTuple):
    kernel: Kernel
    planner: Planner
    plan: Plan
    emitted: Emitted
    layouts: Mapping[str, Layout] | None = None  # If `emitted` is re-indexed. `planner` never is.


def architecture_for(device: Device, asked: str | None) -> str:
    """A GPU runs PTX for its own architecture or an older one."""
    try:
        choices = [arch for arch in (asked, device.arch) if arch]
    except DeviceError as error:
        raise Error("no-device", None, str(error)) from None
    return min(choices, key=lambda arch: int(re.sub(r"\D", "", arch)), default=DEFAULT_ARCH)


class Batch:
    def __init__(self, program: Program, options: Options, device: Device) -> None:
        self.program, self.options, self.device = program, options, device
        self._is_opencl = options.language == "opencl"
        self._is_abandoned = False
        self._validators: dict[int, Validator] = {}  # Each plan for a kernel is held to the same results.

    def check(self, candidates: Sequence[Candidate]) -> list[Verdict]:
        if self._is_opencl:
            try:
                self.device.identify()
            except DeviceError as absence:
                return [Verdict("skipped", reason=str(absence), lacks_device=True)] * len(candidates)
        for one in candidates:
            if id(one.kernel) not in self._validators:
                given = self.program, one.kernel, one.planner, self.device, self.options.tolerance
                validator = RearrangedValidator(*given, one.layouts) if one.layouts else Validator(*given)
                self._validators[id(one.kernel)] = validator
        size = min(math.ceil(len(candidates) / THREADS), KERNELS_PER_MODULE)
        size = len(candidates) if self._is_opencl else size  # Each build is of the whole file.
        groups = [candidates[start : start + size] for start in range(0, len(candidates), size)]
        # NVRTC, the device and the comparisons take turns, so two groups at once fill the gaps.
        pool = ThreadPoolExecutor(THREADS)
        try:
            futures = [pool.submit(self._check_together, group, self._source(group)) for group in groups]
            outcomes = [future.result() for future in futures]
        except BaseException:
            self._is_abandoned = True  # Python waits for its threads at exit, even after Ctrl-C.
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        verdicts: list[Verdict] = []
        for group, outcome in zip(groups, outcomes, strict=True):
            verdicts += self._after_rejection(group, outcome) if isinstance(outcome, Exception) else outcome
        return verdicts

    def _source(self, group: Sequence[Candidate], converted: bool = True) -> ModuleSource | ProgramSource:
        kernels = [(one.kernel, one.emitted if converted else None) for one in group]
        if self._is_opencl:
            return program_source(self.program, kernels, group[0].plan.narrow)
        source = module_source(self.program, kernels, group[0].plan.narrow)
        return replace(source, options=(*source.options, "-DHALFCONV_GENERATED_TEXTURES"))

    def _compile(self, source: ModuleSource | ProgramSource) -> Module | CompileError | DeviceError:
        try:
            if isinstance(source, ProgramSource):
                return source.build(self.device, every_branch=True)
            return source.compile(architecture_for(self.device, self.options.arch))
        except DeviceError as error:
            if self._is_opencl:
                return error
            raise Error("bad-option", None, str(error)) from None
        except CompileError as error:
            return error

    def _check_together(
        self, group: Sequence[Candidate], source: ModuleSource | ProgramSource
    ) -> list[Verdict] | CompileError | DeviceError:
        module = self._compile(source)
        if isinstance(module, Exception):
            return module
        wanted = (one for one in group if not self._is_abandoned)
        return [self._verdict(one, module) for one in wanted]

    def _verdict(self, one: Candidate, module: Module) -> Verdict:
        try:
            with budget(one.kernel.span):
                return self._validators[id(one.kernel)].check(module, one.plan, one.emitted)
        except Unsupported as refusal:
            return Verdict("skipped", reason=refusal.reason)

    def _after_rejection(
        self, group: Sequence[Candidate], error: CompileError | DeviceError
    ) -> list[Verdict]:
        """Finds out whose fault it is."""
        if len(group) == 1 or self._is_opencl:
            original = self._compile(self._source(group, converted=False))
            if isinstance(original, Exception):
                compiler = self.device.name if self._is_opencl else "NVRTC"
                reason = f"{compiler} cannot compile the original: {_cause(original)}"
                return [Verdict("skipped", reason=reason)] * len(group)
        if len(group) > 1:
            return [verdict for one in group for verdict in self.check([one])]
        return [Verdict("failed", reason=f"the conversion does not compile: {_cause(error)}")]


def _cause(error: CompileError | DeviceError) -> str:
    return error.first_error if isinstance(error, CompileError) else str(error)
