"""Validates the kernels of one file, compiling them together because that is several times faster."""

import re
from collections.abc import Iterator, Sequence

from halfconv.devices.interface import Device, DeviceError
from halfconv.devices.nvrtc import CompileError
from halfconv.diagnostics import Error
from halfconv.emit.kernel import Emitted
from halfconv.frontend.program import Kernel, Program
from halfconv.plan import DEFAULT_ARCH, Options, Plan
from halfconv.planner import Planner
from halfconv.validate.kernel import Validator
from halfconv.validate.module import compile_module
from halfconv.validate.verdict import Verdict

KERNELS_PER_MODULE = 12

Candidate = tuple[Kernel, Planner, Plan, Emitted]


def architecture_for(device: Device, asked: str | None) -> str:
    """A GPU runs PTX for its own architecture or an older one."""
    try:
        choices = [arch for arch in (asked, device.arch) if arch]
    except DeviceError as error:
        raise Error("no-device", None, str(error)) from None
    return min(choices, key=lambda arch: int(re.sub(r"\D", "", arch)), default=DEFAULT_ARCH)


def first_error(log: str) -> str:
    line = next((line for line in log.splitlines() if "error" in line), log.strip())
    return line.partition("error: ")[2] or line


class Batch:
    def __init__(self, program: Program, options: Options, device: Device) -> None:
        self.program, self.options, self.device = program, options, device
        self._validators: dict[int, Validator] = {}

    def check(self, candidates: Sequence[Candidate]) -> Iterator[Verdict]:
        for start in range(0, len(candidates), KERNELS_PER_MODULE):
            yield from self._check_together(candidates[start : start + KERNELS_PER_MODULE])

    def _check_together(self, candidates: Sequence[Candidate]) -> Iterator[Verdict]:
        arch, narrow = architecture_for(self.device, self.options.arch), candidates[0][2].narrow
        try:
            module = compile_module(
                self.program, [(kernel, emitted) for kernel, _, _, emitted in candidates], narrow, arch
            )
        except DeviceError as error:
            raise Error("bad-option", None, str(error)) from None
        except CompileError as error:
            if len(candidates) > 1:
                yield from (
                    verdict for candidate in candidates for verdict in self._check_together([candidate])
                )
                return
            try:
                compile_module(self.program, [(candidates[0][0], None)], narrow, arch)
            except CompileError as original:
                yield Verdict(
                    "skipped", reason=f"NVRTC cannot compile the original: {first_error(original.log)}"
                )
            else:
                yield Verdict("failed", reason=f"the conversion does not compile: {first_error(error.log)}")
            return
        for kernel, planner, plan, emitted in candidates:
            validator = self._validators.pop(id(kernel), None)
            validator = validator or Validator(
                self.program, kernel, planner, self.device, self.options.tolerance
            )
            verdict = validator.check(module, plan, emitted)
            if verdict.status == "failed":  # The next plan is held to the same results.
                self._validators[id(kernel)] = validator
            yield verdict
