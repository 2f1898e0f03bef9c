"""What validation found. Importing this loads no numerical library."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from halfconv.validate.compare import Comparison


@dataclass(frozen=True)
class Verdict:
    status: Literal["passed", "failed", "skipped"]
    device: str | None = None
    reason: str | None = None
    blames: Literal["packing", "precision", "everything"] = "everything"
    buffers: tuple["Comparison", ...] = ()  # The worst run of each.
    wrong: tuple[str, ...] = ()  # The names of those that failed.
    crossings: int = 0  # Elements that were judged on rounded inputs, because they lie at a threshold.

    @property
    def error(self) -> float | None:
        return max((buffer.relative_l2 for buffer in self.buffers), default=None)
