"""Changes to the user's bytes."""

from collections.abc import Iterable
from dataclasses import dataclass

from halfconv.frontend.clang import Place
from halfconv.frontend.text import Text, encode


@dataclass(frozen=True)
class Edit:
    place: Place  # In the file of a real path. An empty one inserts.
    text: str


def replacing(file: str, start: int, end: int, text: str) -> Edit:
    return Edit(Place(file, start, end), text)


def inserting(file: str, at: int, text: str) -> Edit:
    return replacing(file, at, at, text)


def applied(text: Text, edits: Iterable[Edit], start: int = 0, end: int | None = None) -> bytes:
    """The bytes from `start` to `end` as edited. Insertions at one offset keep their order."""
    pieces, position = [], start
    for edit in sorted(edits, key=lambda edit: (edit.place.start, edit.place.end)):
        assert edit.place.start >= position, f"two edits overlap at {text.span(position)}"
        new = edit.text.replace("\r\n", "\n").replace("\n", text.newline)
        pieces += [text.content[position : edit.place.start], encode(new)]
        position = edit.place.end
    return b"".join([*pieces, text.content[position:end]])
