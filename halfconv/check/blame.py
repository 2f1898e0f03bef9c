"""Traces a wrong result back to the first launch and buffer that went wrong, and says what to try."""

from collections.abc import Sequence
from dataclasses import dataclass

from halfconv.analysis.formats import LIMITS
from halfconv.check.comparison import Comparison, Fault
from halfconv.check.kernels import Kernels
from halfconv.check.trace import Buffer, Launch
from halfconv.check.updates import Stall
from halfconv.diagnostics import Diagnostic
from halfconv.ir.types import HALF


@dataclass(frozen=True)
class Culprit:
    cause: str  # "overflow", "flush-to-zero", "lost-updates" or "rounding".
    launch: Launch
    buffer: Buffer
    account: str
    advice: str

    @property
    def diagnostic(self) -> Diagnostic:
        return Diagnostic("error", self.cause, self.launch.site, f"{self.account}; try {self.advice}")


class Blame:
    def __init__(self, comparison: Comparison, kernels: Kernels, storage: str) -> None:
        self._comparison, self._kernels, self._storage = comparison, kernels, storage

    def culprit(self, wrong: Sequence[Buffer]) -> Culprit | None:
        """Of what is `wrong` in the end. If no sample shows a fault, the last launch to write it."""
        comparison, feeding = self._comparison, self._comparison.original.feeding(wrong)
        faults = [fault for fault in comparison.faults.values() if fault.buffer in feeding]
        overflows = [fault for fault in faults if fault.kind == "overflow"]
        if overflows and any(comparison.results[buffer].overflowed for buffer in wrong):
            return self._of_fault(overflows[0])
        stall = next((one for one in comparison.stalls(with_erased=True) if one.buffer in feeding), None)
        if stall and not (faults and faults[0].launch.number <= stall.launch.number):
            return self._of_stall(stall)
        if faults:
            return self._of_fault(faults[0])
        for buffer in wrong:
            download = comparison.results[buffer].download
            earlier = comparison.original.launches[: download.launches_before if download else None]
            for launch in reversed(earlier):
                if any(use.buffer is buffer and use.may_write for use in launch.uses):
                    cause = "overflow" if comparison.results[buffer].overflowed else "rounding"
                    account = f"{buffer.name} goes wrong in {launch}, the last to write it, or before"
                    return Culprit(cause, launch, buffer, account, self.advice(cause, launch, buffer))
        return None

    def _of_stall(self, stall: Stall) -> Culprit:
        launch, buffer = stall.launch, stall.buffer
        account = (
            f"from {launch} on, {buffer.name} loses {stall.lost} of the {stall.made} updates seen: "
            f"each is about {stall.rate:.1e} of its value, too little for {self._storage}, so the "
            f"accumulated change is off by {stall.error:.0%}"
        )
        return Culprit("lost-updates", launch, buffer, account, self.advice("lost-updates", launch, buffer))

    def _of_fault(self, fault: Fault) -> Culprit:
        launch, buffer, sample = fault.launch, fault.buffer, fault.sample
        when = f"in the copy before {launch}" if fault.is_input else f"first in {launch}"
        if fault.kind == "overflow":
            cause = "overflow"
            account = f"{buffer.name} overflows {when}: {fault.overflowed} of its values become non-finite"
            seen = fault.original
            reach = max(abs(seen.low or 0), abs(seen.high or 0)) if seen else sample.largest
            if self._storage == "half" and buffer.format and reach > LIMITS[HALF].greatest:
                account += f", as the original's reach {reach:.6g} and half ends at 65504"
        elif buffer.format == "half" and 0 < sample.largest < LIMITS[HALF].least:
            cause = "flush-to-zero"
            account = (
                f"{buffer.name} underflows {when}: its values, at most {sample.largest:.3g}, are off by "
                f"{sample.relative_l2:.1e}, with {sample.flushed} of {sample.elements} seen flushed to zero"
            )
        else:
            cause = "rounding"
            extent = f"by {sample.relative_l2:.1e}" if sample.norm_squared else "where the original has zeros"
            account = f"{buffer.name} goes beyond the tolerance {when}: it is off {extent}"
        return Culprit(cause, launch, buffer, account, self.advice(cause, launch, buffer))

    def advice(self, cause: str, launch: Launch, buffer: Buffer) -> str:
        """Rounding may come from any of a launch's buffers, and one that is float is not at fault."""
        is_own = buffer.format and cause != "rounding"
        suspects = [buffer] if is_own else [use.buffer for use in launch.uses if use.buffer.format]
        choices = []
        attempt = self._kernels.attempt(launch.kernel)
        if attempt and attempt.emitted and attempt.emitted.has_narrow_arithmetic and cause != "lost-updates":
            choices.append("--arith float")
        if pragma := self._pragma(launch, suspects):
            choices.insert(0 if is_own else len(choices), pragma)
        if self._storage == "half" and cause in ("overflow", "flush-to-zero"):
            choices.insert(1, "--storage bfloat16")
        if self._storage == "bfloat16" and cause == "rounding":
            choices.append("--storage half")
        return (
            ", or ".join(choices) or "`#pragma halfconv keep(...)` above the kernels that compute its inputs"
        )

    def _pragma(self, launch: Launch, buffers: Sequence[Buffer]) -> str | None:
        attempt, names = self._kernels.attempt(launch.kernel), dict[str, None]()
        short = launch.kernel.rpartition("::")[2]
        for use in (one for one in launch.uses if one.buffer in buffers):
            for given in use.parameters:
                members = (name for kernel, name in use.buffer.planned_parameters if kernel == short)
                inside = [name for name in members if name.startswith(f"{given}.")]
                names.update(dict.fromkeys(inside or filter(None, [given])))
        if not (attempt and names):
            return None
        place = f"{attempt.kernel.span.file}:{attempt.kernel.span.line}"
        return f"`#pragma halfconv keep({', '.join(names)})` above {short} at {place}"
