"""Source text in colour, and two texts side by side."""

from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import NamedTuple

from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import CudaLexer

_CONTEXT, _LONGEST_INSERTION = 3, 14  # In lines.


class Line(NamedTuple):
    number: int
    html: Markup
    words: tuple[str, ...]


@dataclass(frozen=True)
class Stretch:
    is_changed: bool
    rows: list[tuple[Line | None, Line | None]]
    fold: str = ""  # What stands for it while it is folded away.


def lines_of(text: str, first: int = 1) -> list[Line]:
    lexer = CudaLexer(stripnl=False)
    plain = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n")
    coloured = highlight(text, lexer, HtmlFormatter(nowrap=True)).split("\n")  # Pygments escapes it.
    pairs = enumerate(zip(coloured, plain, strict=False), first)
    return [Line(number, Markup(html), tuple(line.split())) for number, (html, line) in pairs]


def side_by_side(before: list[Line], after: list[Line], folds: bool) -> list[Stretch]:
    matcher = SequenceMatcher(None, [one.words for one in before], [one.words for one in after])
    found = []
    for tag, start, end, first, last in matcher.get_opcodes():
        rows = list(zip_longest(before[start:end], after[first:last]))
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
