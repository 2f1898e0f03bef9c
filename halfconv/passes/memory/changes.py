"""What the memory optimiser did or declined, for `analyze` and the report."""

from dataclasses import dataclass

from halfconv.analysis.cost import Cost
from halfconv.diagnostics import Span


@dataclass(frozen=True)
class Change:
    kind: str  # A mapping's name, "grouped", "registers", "read-only" or "layout".
    made: bool
    text: str  # What it does. If it is declined, why, in words that follow "because".
    before: Cost | None = None  # Both at one launch. None for a change that is not legal.
    after: Cost | None = None
    span: Span | None = None
