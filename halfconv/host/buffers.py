"""The device buffers of a program as its author knows them, and what is to be said about them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from halfconv.diagnostics import Diagnostic, Span, listed
from halfconv.frontend.clang import Cursor
from halfconv.host.cells import Cell, Reason
from halfconv.host.expressions import name_in
from halfconv.host.facts import Allocation, Facts, Launch, Site
from halfconv.host.formats import Formats
from halfconv.passes.memory.changes import Change

if TYPE_CHECKING:
    from halfconv.analysis.cost import Cost

_MOST_ALIKE = 3


@dataclass(frozen=True)
class Lines:
    file: str  # A real path.
    first: int
    last: int


@dataclass(frozen=True)
class Decision:
    """What became of a layout. Costs are summed over the program's launches and copies."""

    layout: str
    change: Change
    rearranging: "Cost | None" = None


@dataclass(frozen=True)
class Buffer:
    """One allocation of floats, as one chain of calls reaches it."""

    name: str
    original: str  # "float" or "double".
    format: str
    reason: str | None  # Why it stays as it is.
    span: Span
    calls: tuple[Lines, ...]  # The allocation, then the calls that lead to it.
    parameters: tuple[tuple[str, str], ...]  # Each kernel that it is passed to, and as what.
    decision: Decision | None = None  # None if no access suggests another layout.
    exponent: int = 0  # It holds its values over 2 to this power.

    @property
    def is_rearranged(self) -> bool:
        return bool(self.decision and self.decision.change.made)


class Names:
    """A buffer goes by its name in the outermost function that has one, not by a wrapper's parameter."""

    def __init__(self, facts: Facts) -> None:
        self._known: dict[Cell, tuple[int, list[str]]] = {}
        for cell, depth, name in sorted(facts.names, key=lambda entry: entry[1]):
            for path, inner in cell.reachable(name) if name else ():
                least, names = self._known.setdefault(inner, (depth, []))
                names += [path] * (depth == least and path not in names)

    def all_of(self, cell: Cell) -> list[str]:
        return self._known.get(cell.root, (0, []))[1]

    def of(self, cell: Cell, written: Cursor, site: Site) -> str:
        names = self.all_of(cell)
        given = [name_in(written), *(name_in(one) for call in site.calls() for one in call.cursor.arguments)]
        return next((name for name in given if name in names), names[0] if names else given[0] or "a buffer")


def buffers_of(
    facts: Facts, formats: Formats, storage: str, layouts: Mapping[Cell, Decision]
) -> tuple[list[Buffer], list[Diagnostic]]:
    names, buffers = Names(facts), list[Buffer]()
    by_reason: dict[tuple[Reason, str], dict[str, None]] = defaultdict(dict)
    for site in facts.sites:
        if isinstance(site, Allocation) and formats.has(site.cell, "float") and site.is_reached():
            cell, name = site.cell.root, names.of(site.cell, site.cursor.arguments[0], site)
            name = name_in(site.cursor.arguments[0]) if formats.has(cell, "host") else name
            unused = Reason("no converted kernel takes it", site.cursor.span)
            reason = None if formats.is_narrow(cell) else formats.wide.get(cell, unused)
            parameters = (
                (launch.cursor.name, path)
                for launch, cells in formats.bound.items()
                for path in cells
                if cells[path] is cell
            )
            buffers.append(
                Buffer(
                    name,
                    formats.original(cell),
                    formats.original(cell) if reason else storage,
                    reason.text if reason else None,
                    site.cursor.span,
                    tuple(_lines(facts, call.cursor) for call in site.calls()),
                    tuple(dict.fromkeys(parameters)),
                    layouts.get(cell),
                    formats.exponent_of(cell),
                )
            )
            if reason and storage != formats.original(cell):
                by_reason[reason, formats.original(cell)][name] = None
    notes = [
        Diagnostic("note", "buffer-stays-float", reason.span, _staying(list(kept), format_, reason.text))
        for (reason, format_), kept in by_reason.items()
    ]
    return buffers, [*notes, *_unchanged_launches(formats), *_repeated_updates(formats, names, storage)]


def _staying(names: list[str], format_: str, reason: str) -> str:
    if len(names) == 1:
        return f"{names[0]} stays {format_}: {reason}"
    return f"{listed(names)} stay {format_}: {re.sub('^it ', 'each ', reason)}"


def _lines(facts: Facts, call: Cursor) -> Lines:
    """A call in a macro's argument has no extent, so it is taken to run to the end of its statement."""
    place = facts.words.real(call.place)
    text = facts.words.texts[place.file]
    end = place.end if place.end > place.start else max(text.code.find(b";", place.start), place.start)
    return Lines(place.file, text.span(place.start).line, text.span(end).line)


def _unchanged_launches(formats: Formats) -> Iterator[Diagnostic]:
    """A `switch` over block sizes has dozens of launches with one reason, which is given once."""
    said, alike = set[Span](), defaultdict[tuple[str, str], list[Span]](list)
    for launch, cells in formats.bound.items():
        offer, span = formats.offers.get(launch.kernel), launch.cursor.span
        if (
            offer
            and offer.plan
            and launch not in formats.converted
            and span not in said
            and launch.is_reached()
        ):
            said.add(span)
            causes = (formats.wide.get(cells[path]) for path in offer.plan.narrowed if path in cells)
            cause = formats.fixed.get(launch) or next(filter(None, causes), None)
            why = cause.text if cause and launch in formats.fixed else "none of its buffers can be narrowed"
            if cause and cause.span != span and not formats.allocated.intersection(cells.values()):
                why += f" ({cause.text})"
            alike[offer.kernel.name, why].append(span)
    for (name, why), spans in alike.items():
        others = f", as do {len(spans) - 1} more" * (len(spans) > _MOST_ALIKE)
        for span in spans[:1] if others else spans:
            message = f"this launch still runs the original {name}{others}: {why}"
            yield Diagnostic("warning", "launch-unchanged", span, message)


def _repeated_updates(formats: Formats, names: Names, storage: str) -> Iterator[Diagnostic]:
    """A buffer whose new values come from its old ones, launch after launch."""
    uses = Counter(launch.kernel for launch in formats.converted)
    feeds: dict[Cell, set[Cell]] = defaultdict(set)
    writers: dict[Cell, Launch] = {}
    for launch, cells in formats.bound.items():
        planner = formats.offers[launch.kernel].planner if launch in formats.converted else None
        for source, to, _ in (
            planner.flows if planner and (uses[launch.kernel] > 1 or launch.repeats()) else ()
        ):
            if source in cells and to in cells:
                feeds[cells[source]].add(cells[to])
                writers.setdefault(cells[to], launch)
    for copy in formats.copies:
        if copy.to and copy.source and copy.repeats():
            feeds[copy.source.cell.root].add(copy.to.cell.root)
    updated: dict[Span, dict[str, None]] = defaultdict(dict)
    for cell, launch in writers.items():
        reached = set(feeds[cell])
        while more := set().union(*(feeds[one] for one in list(reached))) - reached:
            reached |= more
        if cell in reached and formats.is_narrow(cell):
            updated[launch.cursor.span] |= dict.fromkeys(names.all_of(cell))
    for span, buffers in updated.items():
        message = (
            f"repeated launches update {listed(list(buffers)) or 'a buffer'}, so rounding adds up and a step "
            f"too small for {storage} is lost; run `halfconv check` on the program's own data"
        )
        yield Diagnostic("warning", "repeated-update", span, message)
