"""Reads each buffer's size, range, transfers and uses, and each kernel's launches, from a recorded run."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from halfconv.analysis.launches import Launched
from halfconv.analysis.relations import Dim3, Setting
from halfconv.analysis.typical import typical_launch
from halfconv.attempt import Attempt
from halfconv.check import measure
from halfconv.check.kernels import Kernels
from halfconv.check.runs import Run
from halfconv.check.trace import Buffer, Download, Launch, Scan, Trace
from halfconv.choices import Format
from halfconv.host.buffers import Buffer as Planned
from halfconv.ir.types import Scalar, is_integer
from halfconv.tune.groups import Group, joined
from halfconv.tune.quality import Results

_EARLIER = 64  # So many of a buffer's downloads are judged besides its last.


def groups_in(traces: Sequence[Trace], planned: Sequence[Planned]) -> list[Group]:
    """`planned` are all that the source has, on whichever path."""
    buffers = [(trace, one) for trace in traces for one in trace.buffers if one.planned_name and one.floating]
    at = {buffer: position for position, (_, buffer) in enumerate(buffers)}
    copies = (one for trace in traces for one in trace.transfers if one.direction == "device")
    ties = [(at[one.source], at[one.target]) for one in copies if one.source in at and one.target in at]
    first: dict[object, int] = {}  # One line may allocate many, and does so in each run.
    ties += [(first.setdefault((one.planned_name, one.frames), at[one]), at[one]) for one in at]
    groups = [_group(*pair) for pair in buffers]
    taken = {use.buffer for trace in traces for launch in trace.launches for use in launch.uses}
    used = {(one.planned_name, frozenset(one.planned_parameters)) for one in taken}
    for one in (
        one for one in planned if one.parameters and (one.name, frozenset(one.parameters)) not in used
    ):
        original: Format = "double" if one.original == "double" else "float"
        groups.append(Group((one.name,), _paths(one.parameters), original, 0, None, unused=(one.name,)))
    return joined(groups, ties)


def _paths(parameters: Sequence[tuple[str, str]]) -> tuple[str, ...]:
    return tuple(f"{kernel}.{name}" for kernel, name in parameters)


def _group(trace: Trace, buffer: Buffer) -> Group:
    seen = measure.joined(_scans(trace, buffer))
    return Group(
        (buffer.planned_name,),
        _paths(buffer.planned_parameters),
        "double" if buffer.is_planned_double else "float",
        buffer.size,
        None if seen.low is None or seen.high is None else (seen.low, seen.high),
        tuple(one.size for one in trace.transfers if one.direction == "upload" and one.target is buffer),
        tuple(one.size for one in trace.transfers if one.direction == "download" and one.source is buffer),
    )


def _scans(trace: Trace, buffer: Buffer) -> Iterator[Scan]:
    for use in (use for launch in trace.launches for use in launch.uses if use.buffer is buffer):
        yield from filter(None, (use.scan_before, use.scan_after))
    yield from (one.scan for one in trace.downloads if one.buffer is buffer)


def launches_in(traces: Sequence[Trace], kernels: Kernels) -> dict[str, list[Setting]]:
    found, guessed = defaultdict[str, list[Setting]](list), dict[int, Setting]()
    for launch in (one for trace in traces for one in trace.launches if not one.error):
        attempt = next((one for one in kernels.attempts(launch.kernel) if one.kernel.function), None)
        if attempt and attempt.kernel.function:
            grid, block = _dim3(launch.grid), _dim3(launch.block)
            if id(attempt) not in guessed:
                guessed[id(attempt)] = typical_launch(
                    attempt.kernel.function, attempt.kernel.hints, Launched((block,))
                )
            values = {**guessed[id(attempt)].values, **_integers(attempt, launch)}
            found[attempt.kernel.name].append(
                replace(guessed[id(attempt)], grid=grid, block=block, values=values)
            )
    return found


def _dim3(sizes: Sequence[int]) -> Dim3:
    return sizes[0], sizes[1], sizes[2]


def _integers(attempt: Attempt, launch: Launch) -> dict[str, int]:
    numbers = [(one.name, one.type) for one in attempt.kernel.parameters if isinstance(one.type, Scalar)]
    sizes = [max(type_.bits // 8, 1) for _, type_ in numbers]
    values, start = {}, 0
    for (name, type_), size in zip(numbers, sizes, strict=True) if sum(sizes) == len(launch.scalars) else ():
        if is_integer(type_):
            values[name] = int.from_bytes(
                launch.scalars[start : start + size], "little", signed=type_.kind == "signed"
            )
        start += size
    return values


def results_of(run: Run, other: Run | None = None, steering: Collection[Buffer] = ()) -> Results:
    """Each buffer's last download, by its name. Earlier ones are `NAME (1)` and so on, where the `other` run
    has them too. Those of a `steering` buffer, such as a residual, are left out."""
    ours, theirs = _downloads(run), _downloads(other) if other else {}
    arrays = {}
    for buffer, downloads in ours.items():
        assert buffer.element is not None
        chosen = {buffer.name: downloads[-1]}
        if len(theirs.get(buffer, ())) == len(downloads) and buffer not in steering:
            for at in range(0, len(downloads) - 1, len(downloads) // _EARLIER + 1):
                if all(one.values and not one.is_sample for one in (downloads[at], theirs[buffer][at])):
                    chosen[f"{buffer.name} ({at + 1})"] = downloads[at]
        for name, content in ((name, one.values.read()) for name, one in chosen.items() if one.values):
            arrays[name] = np.frombuffer(content, buffer.element, len(content) // buffer.element.itemsize)
    return Results(arrays, run.stream("stdout").read_bytes())


def _downloads(run: Run) -> dict[Buffer, list[Download]]:
    found = defaultdict(list)
    for one in (one for one in run.trace.downloads if one.buffer.element is not None):
        found[one.buffer].append(one)
    return found
