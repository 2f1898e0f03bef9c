"""How large an input may be, and how much work one kernel may take. docs/limits.md gives the reasons.

Most limits are counted, so that the output does not depend on the machine. The clocks only back them up.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from halfconv.diagnostics import Error, Span, Unsupported

NAME = "limit-exceeded"
MEGABYTE = 1 << 20

# Past these, the file is refused.
MAX_FILE_BYTES = 4 * MEGABYTE  # Of an input, and of each of the user's headers.
MAX_KERNELS = 500
MAX_ERRORS = 20_000
MAX_TREE_BYTES = 32 * MEGABYTE  # Clang's tree of the user's own code, with macros and templates expanded.
PARSE_BYTES = 512 * MEGABYTE
PARSE_SECONDS = 10

# Past these, the kernel is kept.
MAX_FUNCTION_NODES = 50_000  # Of clang's.
MAX_NESTING = 200  # Statements within statements. Each `else if` is one more.
MAX_DEPTH = 400  # Expressions within expressions.
MAX_CALL_DEPTH = 100
MAX_SIZE = 20_000  # Nodes in a function that must be inlined.
MAX_EXPANSIONS = 5_000  # Calls that are inlined into one function.
MAX_EXPANDED_SIZE = 200_000  # Nodes in a kernel, if every call were inlined.
MAX_STEPS = 60_000_000  # Visits to a node, in reading a kernel or in one attempt at converting it.
STEPS_TO_ANALYSE = 10  # What a visit counts for that does more than pass by.
STEPS_TO_READ = 50  # A node that is fetched from clang.
STEPS_TO_ASK = 500  # A question to isl.
KERNEL_SECONDS = 180

# Past this, the kernel is not packed, since unrolled lanes would multiply its size.
MAX_PACKED_SIZE = 5_000  # Nodes.

# Past these, an analysis answers "unknown".
MAX_ESTIMATED_LOOPS = 8  # Within each other. Each doubles the work of an estimate.
MAX_STRUCTS = 256  # Within one struct, at any depth, for it to be looked into.
MAX_TERMS = 200  # Of an index, as a polynomial.
MAX_OPERATIONS = 400_000  # Of isl's, for one question.

RECURSION_LIMIT = 20_000  # Python's. Enough for the deepest kernel that the limits above let through.

_STEPS_BETWEEN_LOOKS = 2000  # At the clock, which costs as much as several steps.


def refusal(cause: str, advice: str, span: Span) -> Error:
    return Error(NAME, span, f"{cause}; {advice}")


def check_file_size(path: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        cause = f"the file is larger than the {MAX_FILE_BYTES // MEGABYTE} MB that halfconv reads"
        raise refusal(cause, "move the kernels, or its tables, to a file of their own", Span(path))


@dataclass
class _Budget:
    span: Span
    deadline: float
    steps: int = 0
    next_look: int = 0

    def look(self) -> None:
        if self.steps > MAX_STEPS:
            cause = f"{MAX_STEPS:,} steps"
        elif time.thread_time() > self.deadline:
            cause = f"{KERNEL_SECONDS} seconds"
        else:
            self.next_look = self.steps + _STEPS_BETWEEN_LOOKS
            return
        raise Unsupported(f"analysing it takes more than {cause}; split it up", self.span, NAME)


_budget = ContextVar[_Budget | None]("budget", default=None)


@contextmanager
def budget(span: Span) -> Iterator[None]:
    """Within it, `spend` raises Unsupported once too much is spent. It needs no signal, so any thread may."""
    token = _budget.set(_Budget(span, time.thread_time() + KERNEL_SECONDS))
    try:
        yield
    finally:
        _budget.reset(token)


def spend(steps: int) -> None:
    if current := _budget.get():
        current.steps += steps
        if current.steps >= current.next_look:
            current.look()
