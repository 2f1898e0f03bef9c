"""Lays two traces side by side: launch by launch while they do the same, and after that by their results."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from halfconv.check.measure import Difference, difference, joined
from halfconv.check.store import Blob
from halfconv.check.trace import Buffer, Download, Launch, Scan, Step, Trace, Use
from halfconv.check.updates import Ledger, Stall, Updates

_ROUNDING = 1e-2  # More than any 16-bit format changes an input by.


@dataclass(frozen=True)
class Fault:
    """A buffer that is wrong at a launch. That matters only if it reaches a result."""

    kind: Literal["overflow", "error"]
    launch: Launch
    buffer: Buffer
    is_input: bool  # It was wrong as the host left it.
    overflowed: int
    sample: Difference
    original: Scan | None


@dataclass
class Result:
    """All that is known of one buffer."""

    seen: Scan = field(default_factory=lambda: Scan(0))  # In the original.
    overflowed: int = 0  # The most at any one time, as is `flushed`.
    flushed: int = 0
    launch_error: float | None = None  # At the last launch that was sampled.
    updates: list[Updates] = field(default_factory=list)
    downloads: int = 0  # That were compared.
    sampled: int = 0
    skipped: int = 0
    compared: int = 0  # Finite elements, since the first converted launch.
    already_non_finite: Difference | None = None  # The download that has most such.
    is_progress: bool = False
    error: float | None = None  # Of the worst download, which the next two describe.
    download: Download | None = None
    difference: Difference | None = None
    mismatch: str | None = None  # How the runs disagree on what is downloaded at all.


class Comparison:
    def __init__(self, original: Trace, other: Trace, tolerance: float) -> None:
        self.original, self.other, self.tolerance = original, other, tolerance
        self.results: dict[Buffer, Result] = defaultdict(Result)
        self.faults: dict[tuple[Buffer, str], Fault] = {}  # The first of each kind, in order.
        self.changed_input: tuple[Launch, Buffer | None] | None = None  # None stands for a scalar argument.
        self.parting: tuple[Step | None, Step | None] | None = None
        self._peaks: dict[Buffer, float] = defaultdict(float)
        self._has_downloaded = False
        self._contested = _contested(original.launches)
        converted = (one.number for one in other.launches if one.entry != one.kernel and not one.error)
        self.first_converted = next(converted, None)

        ledger, pairs = Ledger(), []
        for ours, theirs in _side_by_side(original.steps, other.steps):
            if isinstance(ours, Launch) and isinstance(theirs, Launch) and ours.kernel == theirs.kernel:
                self._launches(ours, theirs, ledger)
            elif isinstance(ours, Download) and isinstance(theirs, Download) and ours.buffer is theirs.buffer:
                self._has_downloaded = True
                pairs.append((ours, theirs))
            else:
                self.parting = ours, theirs
                break
        for buffer, by_kernel in ledger.updates.items():
            self.results[buffer].updates += by_kernel.values()
        self._note_ranges()
        self._all_downloads(pairs)
        self._computed = ledger.computed

    @property
    def wrong(self) -> list[Buffer]:
        return [
            buffer
            for buffer, result in self.results.items()
            if result.mismatch or (result.error or 0) > self.tolerance
        ]

    def stalls(self, with_erased: bool = False) -> list[Stall]:
        """A single lost step counts only if it is all that the device does to a result."""
        found = []
        for buffer, result in self.results.items():
            is_all = result.downloads and buffer not in self._computed and len(result.updates) == 1
            for updates in result.updates:
                stall = updates.stall() or (updates.erased if with_erased else None)
                found += [stall] if stall and (stall.is_repeated or is_all) else []
        return sorted(found, key=lambda stall: stall.launch.number)

    def _note_ranges(self) -> None:
        scans: dict[Buffer, list[Scan]] = defaultdict(list)
        for launch in self.original.launches:
            for use in launch.uses:
                # An output's range starts with what is first written to it.
                is_blank = use.may_write and use.scan_before == Scan(0, 0, 0)
                scans[use.buffer] += filter(None, [None if is_blank else use.scan_before, use.scan_after])
        for download in self.original.downloads:
            scans[download.buffer].append(download.scan)
        for buffer, found in scans.items():
            self.results[buffer].seen = joined(found)

    def _launches(self, ours: Launch, theirs: Launch, ledger: Ledger) -> None:
        if ours.scalars != theirs.scalars[: len(ours.scalars)] and not self._has_downloaded:
            self.changed_input = self.changed_input or (ours, None)
        counterparts = {use.buffer: use for use in theirs.uses if use.buffer not in self._contested}
        pairs = [(use, counterparts[use.buffer]) for use in ours.uses if use.buffer in counterparts]
        for our, their in pairs:
            if our.is_fresh:
                self._look(ours, our, True, (our.before, their.before), (our.scan_before, their.scan_before))
        for our, their in pairs:
            if our.may_write:
                self._look(ours, our, False, (our.after, their.after), (our.scan_after, their.scan_after))
        ledger.add(ours, pairs)

    def _look(
        self,
        launch: Launch,
        use: Use,
        is_input: bool,
        samples: tuple[Blob | None, Blob | None],
        scans: tuple[Scan | None, Scan | None],
    ) -> None:
        buffer, result, found = use.buffer, self.results[use.buffer], Difference()
        if samples[0] and samples[1] and samples[0].size == samples[1].size:
            found = difference(samples[0].read(), samples[1].read(), buffer.element)
            result.launch_error = found.relative_l2 if found.compared else None
        scanned = scans[1].non_finite - scans[0].non_finite if scans[0] and scans[1] else 0
        overflowed = max(scanned, found.overflowed)
        result.overflowed = max(result.overflowed, overflowed)
        result.flushed = max(result.flushed, found.flushed)
        if is_input and found.relative_l2 > _ROUNDING and not overflowed:
            self.changed_input = self.changed_input or (launch, buffer)
        if overflowed or found.relative_l2 > self.tolerance:
            fault = Fault(
                "overflow" if overflowed else "error", launch, buffer, is_input, overflowed, found, scans[0]
            )
            self.faults.setdefault((buffer, fault.kind), fault)

    def _all_downloads(self, in_step: list[tuple[Download, Download]]) -> None:
        ours, theirs = _by_buffer(self.original.downloads), _by_buffer(self.other.downloads)
        paired = _by_buffer([download for download, _ in in_step])
        largest = max((download.size for download in self.original.downloads), default=0)
        for buffer, wanted in ours.items():
            result, got, count = self.results[buffer], theirs[buffer], len(paired[buffer])
            # A residual or a flag, which steers a loop. It shrinks to where half's rounding is all of it.
            is_repeated = max(len(wanted), len(got)) >= 3
            result.is_progress = is_repeated and max(download.size for download in wanted) * 16 <= largest
            if self.parting and result.is_progress:
                pairs = list(zip(wanted, got, strict=False))[: max(count - 1, 0)]
            elif len(wanted) == len(got):
                pairs = list(zip(wanted, got, strict=True))
            elif got:
                pairs = [*zip(wanted[:count], got[:count], strict=True), (wanted[-1], got[-1])]
            else:
                pairs, result.mismatch, result.download = [], "is never downloaded", wanted[0]
            result.skipped = max(len(wanted) - len(pairs), 0)
            probed = _probed(wanted)  # A signal that is read value by value passes through zero.
            for pair in pairs:
                self._downloads(*pair, result, probed * _is_probe(pair[0]))

    def _downloads(self, ours: Download, theirs: Download, result: Result, least_norm: float) -> None:
        buffer, found = ours.buffer, Difference()
        if ours.ranges != theirs.ranges:
            result.mismatch = f"is downloaded as {_extent(theirs)}, not {_extent(ours)}"
            result.download = ours
            return
        if not (ours.values and theirs.values):
            result.skipped += 1
        elif ours.is_sample or theirs.is_sample:
            result.sampled += 1
            want, got = (
                values.read() if one.is_sample else values.sample()
                for one, values in ((ours, ours.values), (theirs, theirs.values))
            )
            found.add(want, got, buffer.element)
        else:
            for want, got in zip(ours.values.chunks(), theirs.values.chunks(), strict=False):
                found.add(want, got, buffer.element)
        if ours.scan != Scan(0):  # Otherwise its type was not known yet.
            found.overflowed = max(found.overflowed, theirs.scan.non_finite - ours.scan.non_finite)
        if not (found.elements or found.overflowed):
            return
        found.norm_squared = max(found.norm_squared, least_norm)
        if result.is_progress:
            found.norm_squared = self._peaks[buffer] = max(self._peaks[buffer], found.norm_squared)
        result.downloads += 1
        result.compared += found.compared * (theirs.launches_before >= (self.first_converted or math.inf))
        result.overflowed = max(result.overflowed, found.overflowed)
        result.flushed = max(result.flushed, found.flushed)
        most = result.already_non_finite
        if found.already_non_finite > (most.already_non_finite if most else 0):
            result.already_non_finite = found
        if found.compared + found.overflowed and (result.error is None or found.relative_l2 > result.error):
            result.error, result.download, result.difference = found.relative_l2, ours, found


def _side_by_side(ours: list[Step], theirs: list[Step]) -> Iterator[tuple[Step | None, Step | None]]:
    """Each host thread keeps its own order, but they take turns by chance."""
    waiting: dict[int, deque[Step]] = defaultdict(deque)
    for step in theirs:
        waiting[step.thread].append(step)
    for step in ours:
        yield step, waiting[step.thread].popleft() if waiting[step.thread] else None
    yield from ((None, steps[0]) for steps in waiting.values() if steps)


def _contested(launches: list[Launch]) -> set[Buffer]:
    """What a launch finds in a buffer that several host threads work on depends on their turns."""
    threads = defaultdict(set)
    for launch in launches:
        for use in launch.uses:
            threads[use.buffer].add(launch.thread)
    return {buffer for buffer, users in threads.items() if len(users) > 1}


def _probed(downloads: list[Download]) -> float:
    """The mean square of a series of single values from a buffer, or 0 if there is none."""
    scans = [one.scan for one in downloads if _is_probe(one)]
    squares = [(one.low or 0) ** 2 / 2 + (one.high or 0) ** 2 / 2 for one in scans]
    return sum(squares) / len(squares) if len(squares) >= 3 else 0.0


def _is_probe(download: Download) -> bool:
    return download.size <= 8 and download.size * 16 <= download.buffer.size


def _by_buffer(downloads: list[Download]) -> dict[Buffer, list[Download]]:
    grouped = defaultdict(list)
    for download in sorted(downloads, key=lambda one: one.thread):
        grouped[download.buffer].append(download)
    return grouped


def _extent(download: Download) -> str:
    return f"{download.size} bytes from byte {download.ranges[0][0]}"
