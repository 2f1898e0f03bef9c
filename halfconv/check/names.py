"""Gives recorded buffers the names that their author knows them by."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from halfconv.check.frames import Frame
from halfconv.check.measure import DOUBLE, FLOAT
from halfconv.check.trace import Buffer
from halfconv.host.buffers import Buffer as Planned

# The first argument of a call, past any casts, if it is an address: `(void **)&grid.cells`.
_ADDRESS_TAKEN = re.compile(
    r"\((?:\s*\([^()]*\)|\s*\w+_cast<[^()]*>\s*\(|\s*\()*\s*&\s*\(?((?:[\w.\[\]]|->)+)"
)
_ASSIGNED = re.compile(r"((?:[\w.\[\]]|->)+)\s*=\s*(?:\([^()]*\)\s*)?[\w:<>]+\(")


class Names:
    def __init__(self, planned: Sequence[Planned]) -> None:
        self._planned = planned
        self._matches: dict[tuple[Frame, ...], list[Planned]] = {}

    def describe(self, buffer: Buffer) -> None:
        """What its lines alone tell. A launch may yet show that it shares a line with floats, and is none."""
        if candidates := self._candidates(buffer):
            buffer.is_planned_double = all(one.original == "double" for one in candidates)
            buffer.element = DOUBLE if buffer.is_planned_double else FLOAT
            buffer.is_planned_narrow = all(one.reason is None for one in candidates)
            buffer.is_planned_rearranged = any(one.is_rearranged for one in candidates)

    def follow(self, buffers: Sequence[Buffer]) -> None:
        """Tells buffers that have their names what this conversion does with them."""
        for buffer in buffers:
            own = next((one for one in self._candidates(buffer) if one.name == buffer.planned_name), None)
            buffer.format, buffer.exponent = None, own.exponent if own else 0
            buffer.is_planned_narrow, buffer.reason = (
                bool(own and not own.reason),
                own.reason if own else None,
            )

    def assign(self, buffers: Sequence[Buffer]) -> None:
        """Once the runs are over. Several allocations on one line are taken from left to right."""
        calls: dict[tuple[Frame, ...], dict[tuple[int, ...], None]] = defaultdict(dict)
        for buffer in (one for one in buffers if not one.name):
            written = ""
            if buffer.instruction:
                calls[buffer.frames][buffer.instruction] = None
                written = _written_name(buffer.frames, list(calls[buffer.frames]).index(buffer.instruction))
            is_float = buffer.floating is not None
            planned = max(
                self._candidates(buffer) * is_float,
                key=lambda one: (one.name == written, len(buffer.parameters.keys() & one.parameters)),
                default=None,
            )
            passed_as = next((name for _, name in buffer.parameters if name), "")
            place = f"the buffer of line {buffer.frames[0].line}" if buffer.frames else "a buffer"
            buffer.name = planned.name if planned else written or passed_as or place
            if planned:
                buffer.reason, buffer.planned_parameters = planned.reason, planned.parameters
                buffer.planned_name = planned.name
        totals, seen = Counter(buffer.name for buffer in buffers), Counter[str]()
        for buffer in (one for one in buffers if totals[one.name] > 1):
            seen[buffer.name] += 1
            buffer.name += f" #{seen[buffer.name]}"

    def _candidates(self, buffer: Buffer) -> list[Planned]:
        if not buffer.instruction:
            return []
        if buffer.frames not in self._matches:
            found = [one for one in self._planned if _leads_to(one, buffer.frames)]
            longest = max((len(one.calls) for one in found), default=0)
            self._matches[buffer.frames] = [one for one in found if len(one.calls) == longest]
        return self._matches[buffer.frames]


def _leads_to(planned: Planned, frames: tuple[Frame, ...]) -> bool:
    rest = iter(frames)
    return all(
        any(frame.file == call.file and call.first <= frame.line <= call.last for frame in rest)
        for call in planned.calls
    )


def _written_name(frames: tuple[Frame, ...], position: int) -> str:
    """From the text of the call, or of the call to the wrapper around it."""
    name = ""
    for frame in frames[:2]:
        with suppress(OSError, IndexError):
            line = Path(frame.file).read_text(errors="replace").split("\n")[frame.line - 1]
            found = _ADDRESS_TAKEN.findall(line) or (
                _ASSIGNED.findall(line) if frame is not frames[0] else []
            )
            name = found[min(position, len(found) - 1)] if found else name
    return name
