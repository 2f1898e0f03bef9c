"""What validation found. Importing this loads no numerical library."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from halfconv.validate.compare import Comparison


@dataclass(frozen=True)
class Timing:
    """Of one launch on generated inputs, which are often too small to show what a real one would."""

    original_seconds: float
    converted_seconds: float
    entry: str
    threads: int  # Of the original.
    bytes: int  # In the original's buffers.


@dataclass(frozen=True)
class Verdict:
    status: Literal["passed", "failed", "skipped"]
    device: str | None = None
    reason: str | None = None
    blames: Literal["packing", "fallback", "precision", "everything"] = "everything"
    buffers: tuple["Comparison", ...] = ()  # The worst run of each.
    wrong: tuple[str, ...] = ()  # The names of those that failed.
    crossings: int = 0  # Elements that were judged on rounded inputs, because they lie at a threshold.
    device_name: str | None = None
    lacks_device: bool = False  # Then `reason` says how to get one.
    untested: tuple[str, ...] = ()  # Each part of the conversion that this device cannot run, and why.
    timing: Timing | None = None

    @property
    def error(self) -> float | None:
        return max((buffer.relative_l2 for buffer in self.buffers), default=None)
