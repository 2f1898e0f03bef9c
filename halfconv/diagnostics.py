"""What halfconv has to say about a place in the user's source."""

import traceback
from ctypes import ArgumentError
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True, order=True)
class Span:
    file: str
    line: int = 1
    column: int = 1

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


@dataclass(frozen=True)
class Diagnostic:
    """`name` is stable from release to release; `message` gives the cause and then what to try."""

    severity: Severity
    name: str
    span: Span | None
    message: str

    def __str__(self) -> str:
        return f"{self.span or 'halfconv'}: {self.severity}: {self.message} [{self.name}]"


class Error(Exception):
    """The input cannot be used at all."""

    def __init__(self, name: str, span: Span | None, message: str) -> None:
        self.diagnostic = Diagnostic("error", name, span, message)
        super().__init__(str(self.diagnostic))


class Unsupported(Exception):
    """One kernel is beyond halfconv. It is kept, and its neighbours go on."""

    def __init__(self, reason: str, span: Span | None, name: str = "unsupported") -> None:
        super().__init__(reason)
        self.reason, self.span, self.name = reason, span, name


def as_refusal(cause: Exception, span: Span) -> Unsupported:
    """Whatever stops one kernel, short of unusable input, must not stop its neighbours."""
    if isinstance(cause, Error):
        raise cause
    if isinstance(cause, Unsupported):
        return cause
    # ctypes wraps what is raised while it converts an argument, and keeps only the text.
    if isinstance(cause, RecursionError) or (
        isinstance(cause, ArgumentError) and "RecursionError" in str(cause)
    ):
        return Unsupported("it is nested too deeply", span)
    frame = traceback.extract_tb(cause.__traceback__)[-1]
    where = f"{Path(frame.filename).name}:{frame.lineno}"
    return Unsupported(f"halfconv has a bug ({cause!r} at {where}); please report it", span, "internal-error")


def listed(names: list[str]) -> str:
    """`a`, `a and b`, `a, b and c`."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
