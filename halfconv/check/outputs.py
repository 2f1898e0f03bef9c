"""Compares the streams and files that two runs wrote."""

import filecmp
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from halfconv.check.lines import SOURCE
from halfconv.check.measure import error_of_floats_in
from halfconv.check.printed import Change, compare_text
from halfconv.check.runs import Run

_STREAMS = ("stdout", "stderr")
_MOST_COMPARED = 32 << 20  # Of one stream or file.
_OWN_WARNING = "halfconv: warning: "  # The copy helpers' line, whose matter the comparison covers.
_FOLDERS = re.compile(rf"(?<![\w.+@/-])(?:[\w.+@-]*/)+(?=[\w.+@-]+{SOURCE})")


@dataclass(frozen=True)
class Output:
    name: str  # "stdout", "stderr" or a file's path.
    changes: list[Change]

    @property
    def fails(self) -> bool:
        return any(change.fails for change in self.changes)


def compare_outputs(
    original: Run, other: Run, tolerance: float, in_step: bool, again: Run | None
) -> list[Output]:
    """`again` is a second run of the original."""
    outputs, repeated = [], _written(again) if again else {}
    for name, theirs in _written(other).items():
        ours = original.stream(name) if name in _STREAMS else Path(name)
        if ours.is_file() != theirs.is_file():
            reason = f"only the {'original' if ours.is_file() else 'converted program'} writes it"
            outputs.append(Output(name, [Change(None, None, reason, True)]))
        elif ours.is_file():
            control = _text(_start(repeated[name]), again) if again and name in repeated else ""
            outputs.append(
                Output(name, list(_changes(ours, theirs, original, other, tolerance, in_step, control)))
            )
    return outputs


def _written(run: Run) -> dict[str, Path]:
    return {name: run.stream(name) for name in _STREAMS} | run.files()


def tail(run: Run, lines: int = 5) -> list[str]:
    """The last that a run said, for when it fails."""
    found = []
    for path in map(run.stream, _STREAMS):
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - 4096, 0))
            found += file.read().decode(errors="replace").strip().splitlines()[-lines:]
    return found


def _changes(
    ours: Path, theirs: Path, original: Run, other: Run, tolerance: float, in_step: bool, again: str
) -> Iterator[Change]:
    if filecmp.cmp(ours, theirs, shallow=False):
        return
    before, after = _start(ours), _start(theirs)
    sizes = ours.stat().st_size, theirs.stat().st_size
    if b"\0" not in before and b"\0" not in after:
        yield from compare_text(_text(before, original), _text(after, other), tolerance, in_step, again)
    elif sizes[0] == sizes[1] and (error := error_of_floats_in(before, after)) is not None:
        reason = f"read as floats, it is off by {error:.1e}" if error > tolerance else "within the tolerance"
        yield Change(None, None, reason, error > tolerance)
    else:
        yield Change(None, None, f"binary, and different ({sizes[0]} and {sizes[1]} bytes)", False)
    if max(sizes) > _MOST_COMPARED:
        yield Change(None, None, f"only its first {_MOST_COMPARED >> 20} MB are compared", False)


def _start(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(_MOST_COMPARED)


def _text(content: bytes, run: Run) -> str:
    """Without the folders of the program and of its sources, which argv[0] and __FILE__ give away."""
    text, program = content.decode(errors="replace"), run.executable
    paths = (path for source in program.sources for path in (source, os.path.abspath(source)))
    if re.search(SOURCE, text):
        for folder in sorted(set(map(os.path.dirname, paths)) - {""}, key=len, reverse=True):
            text = re.sub(rf"(?<![\w.+@/-]){re.escape(folder)}/(?=[^\n:]*{SOURCE})", "", text)
        text = _FOLDERS.sub("", text)
    text = text.replace(str(program.path), program.path.name).replace(str(program.path.parent), "")
    return "".join(line.partition(_OWN_WARNING)[0] for line in text.splitlines(keepends=True))
