"""Source text in colour, and two texts side by side."""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import takewhile, zip_longest
from typing import NamedTuple

from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import CudaLexer

_CONTEXT, _LONGEST_INSERTION = 3, 14  # In lines.
_UNCOLOURED = re.compile(r'<span class="[wnpo]">([^<]*)</span>')


class Line(NamedTuple):
    number: int
    html: Markup
    key: str  # Lines match if they differ only in indentation, unless they are bare brackets.


@dataclass(frozen=True)
class Stretch:
    is_changed: bool
    rows: list[tuple[Line | None, Line | None]]
    fold: str = ""  # What stands for it while it is folded away.


def lines_of(text: str, first: int = 1) -> list[Line]:
    lexer = CudaLexer(stripnl=False)
    plain = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n")
    coloured = highlight(text, lexer, HtmlFormatter(nowrap=True))  # Pygments escapes it.
    coloured = _UNCOLOURED.sub(r"\1", coloured).split("\n")
    pairs = enumerate(zip(coloured, plain, strict=False), first)
    return [
        Line(number, Markup(html), line.strip() if line.strip("{} \t") else line)
        for number, (html, line) in pairs
    ]


def side_by_side(before: list[Line], after: list[Line], folds: bool) -> list[Stretch]:
    matcher = SequenceMatcher(None, [one.key for one in before], [one.key for one in after])
    found = []
    for tag, start, end, first, last in matcher.get_opcodes():
        ours, theirs = before[start:end], after[first:last]
        notes = list(takewhile(lambda one: one.key.startswith("//"), theirs)) if tag == "replace" else []
        rows = list(zip_longest([*[None] * len(notes), *ours], theirs))
        if folds and tag == "equal" and len(rows) > 3 * _CONTEXT:
            middle = rows[_CONTEXT:-_CONTEXT]
            found += [
                Stretch(False, rows[:_CONTEXT]),
                Stretch(False, middle, f"{len(middle)} lines unchanged"),
            ]
            found.append(Stretch(False, rows[-_CONTEXT:]))
        else:
            is_long = folds and tag == "insert" and len(rows) > _LONGEST_INSERTION
            found.append(Stretch(tag != "equal", rows, f"{len(rows)} lines added" * is_long))
    return found
