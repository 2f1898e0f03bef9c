"""One file's bytes, with its comments and preprocessor directives found."""

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import cached_property

from halfconv.diagnostics import Span
from halfconv.limits import check_file_size

_COMMENT_OR_STRING = re.compile(
    rb"""(?P<comment> //(?:\\\r?\n|[^\r\n])* | /\*.*?\*/ )
       | R"(?P<tag>[^\s()\\]{0,16})\(.*?\)(?P=tag)"
       | "(?:\\\r?\n|\\.|[^"\\\n])*"
       | (?<![0-9a-fA-F])'(?:\\.|[^'\\\n])+'""",
    re.VERBOSE | re.DOTALL,
)
_DIRECTIVE = re.compile(rb"^[ \t]*(\#)[ \t]*(\w*)((?:\\\r?\n|[^\r\n])*)", re.MULTILINE)
BOM = b"\xef\xbb\xbf"


def decode(text: bytes) -> str:
    """Bytes that are not UTF-8, as in a Latin-1 comment, survive the trip back through `encode`."""
    return text.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def identifiers(code: str) -> list[str]:
    return re.findall(r"(?<![\w.])[A-Za-z_]\w*", code)


@dataclass(frozen=True)
class Directive:
    start: int
    end: int
    word: str  # "define", "ifdef", ...
    rest: str  # On one line, without comments.


class Text:
    def __init__(self, name: str, content: bytes) -> None:
        check_file_size(name, len(content))
        self.name, self.content = name, content
        found = [match.span() for match in _COMMENT_OR_STRING.finditer(content) if match["comment"]]
        self.comments: list[tuple[int, int]] = found
        code = bytearray(content)
        for start, end in [*found, (0, len(BOM) * content.startswith(BOM))]:
            code[start:end] = b" " * (end - start)
        self.code = bytes(code)  # Comments are blank, and offsets are unchanged.

    @cached_property
    def directives(self) -> list[Directive]:
        strings = [
            match.span() for match in _COMMENT_OR_STRING.finditer(self.code) if match["tag"] is not None
        ]
        return [
            Directive(match.start(1), match.end(), decode(match[2]), _one_line(match[3]))
            for match in _DIRECTIVE.finditer(self.code)
            if not any(start < match.start(1) < end for start, end in strings)
        ]

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer(rb"\n", self.content))]

    @property
    def newline(self) -> str:
        return "\r\n" if self.content.count(b"\r\n") * 2 > self.content.count(b"\n") else "\n"

    def span(self, offset: int) -> Span:
        line = bisect_right(self._line_starts, offset)
        return Span(self.name, line, offset - self._line_starts[line - 1] + 1)

    def offset(self, span: Span) -> int:
        return self._line_starts[span.line - 1] + span.column - 1

    def with_linkage(self, start: int) -> int:
        """Where a declaration starts, if an `extern "C"` of its own is counted in."""
        prefix = re.search(rb'extern\s*"C"\s*\Z', self.code[max(start - 200, 0) : start])
        return start - len(prefix[0]) if prefix else start

    def snippet(self, start: int, end: int) -> str:
        """The code between two offsets, on one line."""
        return _one_line(self.code[start:end])

    def comments_in(self, start: int, end: int) -> list[tuple[int, int]]:
        return self.comments[bisect_left(self.comments, (start,)) : bisect_left(self.comments, (end,))]

    def directives_in(self, start: int, end: int) -> list[Directive]:
        first, last = (bisect_left(self.directives, at, key=lambda one: one.start) for at in (start, end))
        return self.directives[first:last]


def _one_line(code: bytes) -> str:
    return " ".join(re.sub(r"\\\r?\n", "", decode(code)).split())
