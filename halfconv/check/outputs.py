"""Compares the streams and files that two runs wrote."""

import filecmp
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from halfconv.check.printed import Change, compare_text
from halfconv.check.runs import Run

_MOST_TEXT = 32 << 20  # Of one stream or file.
_OWN_WARNING = "halfconv: warning: "  # The copy helpers' line, whose matter the comparison covers.


@dataclass(frozen=True)
class Output:
    name: str  # "stdout", "stderr" or a file's path.
    changes: list[Change]

    @property
    def fails(self) -> bool:
        return any(change.fails for change in self.changes)


def compare_outputs(original: Run, other: Run, tolerance: float, in_step: bool) -> list[Output]:
    places = {name: (original.stream(name), other.stream(name)) for name in ("stdout", "stderr")}
    places |= {path: (Path(path), version) for path, version in other.files().items()}
    return [
        Output(name, list(_changes(*paths, original, other, tolerance, in_step)))
        for name, paths in places.items()
        if any(path.is_file() for path in paths)
    ]


def tail(run: Run, lines: int = 5) -> list[str]:
    """The last that a run said, for when it fails."""
    found = []
    for path in map(run.stream, ("stdout", "stderr")):
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - 4096, 0))
            found += file.read().decode(errors="replace").strip().splitlines()[-lines:]
    return found


def _changes(
    ours: Path, theirs: Path, original: Run, other: Run, tolerance: float, in_step: bool
) -> Iterator[Change]:
    if not (ours.is_file() and theirs.is_file()):
        yield Change(
            None, None, f"only the {'original' if ours.is_file() else 'converted program'} writes it", True
        )
    elif not filecmp.cmp(ours, theirs, shallow=False):
        before, after = _text(ours, original), _text(theirs, other)
        if before is None or after is None:
            sizes = ours.stat().st_size, theirs.stat().st_size
            yield Change(None, None, f"binary, and different ({sizes[0]} and {sizes[1]} bytes)", False)
            return
        yield from compare_text(before, after, tolerance, in_step)
        if max(ours.stat().st_size, theirs.stat().st_size) > _MOST_TEXT:
            yield Change(None, None, f"only its first {_MOST_TEXT >> 20} MB of text are compared", False)


def _text(path: Path, run: Run) -> str | None:
    with path.open("rb") as file:
        content = file.read(_MOST_TEXT)
    if b"\0" in content:
        return None
    text = content.decode(errors="replace").replace(str(run.executable.path), run.executable.path.name)
    text = text.replace(str(run.executable.path.parent), "")
    return "".join(line.partition(_OWN_WARNING)[0] for line in text.splitlines(keepends=True))
