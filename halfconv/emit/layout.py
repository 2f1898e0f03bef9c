"""Breaks long lines of C, and of comments."""

import re
import textwrap
from itertools import accumulate, pairwise

LINE_LENGTH = 110
MARK = "halfconv:"  # Opens the comment above each generated kernel and struct.
_TOKENS = re.compile(
    r"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|<<<|>>>(?=\()|"""
    r"""<\w[\w :*]*, \w+>|[()\[\]{}]|[,;] | (?:\|\||&&|[-+?:*/]) """
)
_RANK = {"; ": 0, ", ": 1, " ? ": 2, " : ": 2, " || ": 3, " && ": 4, " + ": 5, " - ": 5, " * ": 6, " / ": 6}
_DEPTH = {"(": 1, ")": -1, "{": 1, "}": -1, "[": 9, "]": -9}  # A subscript is the last place to break.
_DEPTH |= {"<<<": 2, ">>>": -2}
_CONTINUATION = "    "


def comment(text: str) -> str:
    return "\n".join(textwrap.wrap(text, LINE_LENGTH, initial_indent="// ", subsequent_indent="// "))


def bracketed(code: str) -> str:
    """The arguments that `code` opens with, if any."""
    depths = accumulate({"(": 1, ")": -1}.get(character, 0) for character in code)
    return (
        code[: next(end for end, depth in enumerate(depths, 1) if not depth)] if code.startswith("(") else ""
    )


def wrapped(line: str) -> list[str]:
    """Breaks after the loosest operators first, and indents what follows."""
    text = line.lstrip()
    margin = line[: len(line) - len(text)]
    room = max(LINE_LENGTH - len(margin.expandtabs(4)), 50)
    lines = [""]
    for piece in _pieces(text, room - len(_CONTINUATION)) if len(text) > room else [text]:
        if lines[-1] and len(lines[-1] + piece.rstrip()) > room:
            lines.append(_CONTINUATION)
        lines[-1] += piece
    return [margin + line.rstrip() for line in lines]


def _pieces(text: str, room: int) -> list[str]:
    depth, breaks = 0, []
    for match in _TOKENS.finditer(text) if len(text) > room else ():
        depth += _DEPTH.get(match[0], 0)
        if match[0] in _RANK and match.end() < len(text):
            breaks.append(((depth, _RANK[match[0]]), match.end()))
    if not breaks:
        return [text]
    loosest = min(rank for rank, _ in breaks)
    ends = [0, *(end for rank, end in breaks if rank == loosest), len(text)]
    return [piece for start, end in pairwise(ends) for piece in _pieces(text[start:end], room)]
