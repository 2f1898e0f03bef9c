"""What the memory optimiser did or declined, for `analyze` and the report."""

from dataclasses import dataclass, field

from halfconv.analysis.cost import Cost
from halfconv.diagnostics import Span


@dataclass(frozen=True)
class Change:
    kind: str  # A mapping's name, "grouped", "registers", "read-only", "constant" or "layout".
    made: bool
    text: str  # What it does. If it is declined, why, in words that follow "because".
    before: Cost | None = None  # Both at one launch. None for a change that is not legal.
    after: Cost | None = None
    span: Span | None = None


@dataclass
class Offers:
    """What one pass did to each buffer, and where, before anyone has asked what it costs."""

    made: dict[str, Span | None] = field(default_factory=dict)
    refused: dict[str, tuple[Span | None, str]] = field(default_factory=dict)

    def note(self, buffer: str, span: Span | None, refusal: str = "") -> None:
        if refusal:
            self.refused.setdefault(buffer, (span, refusal))
        else:
            self.made.setdefault(buffer, span)
