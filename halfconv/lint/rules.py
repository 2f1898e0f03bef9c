"""The rules, whose names are stable, and the comments that silence them."""

import re

from halfconv.diagnostics import Diagnostic, Span
from halfconv.frontend.text import Text, decode

RULES = {
    "uncoalesced-access": "Neighbouring threads access global memory far apart.",
    "half-accumulator": "A long sum is kept in 16 bits.",
    "constant-out-of-range": "A constant becomes infinite, zero or another number in half.",
    "half2-branch": "A comparison of two lanes decides one branch.",
    "unguarded-half2-cast": "A pointer to half is cast to half2, with no test of alignment or length.",
    "scalar-half": "An element-wise kernel takes one half at a time.",
}
_SILENCER = re.compile(r"\bNOLINT(NEXTLINE)?\b(?:\(([^)]*)\))?")


def finding(rule: str, span: Span, message: str) -> Diagnostic:
    assert rule in RULES
    return Diagnostic("warning", rule, span, message)


def is_silenced(found: Diagnostic, text: Text) -> bool:
    """By `NOLINT` or `NOLINTNEXTLINE`, as in clang-tidy: alone, or with names in brackets."""
    assert found.span
    for start, end in text.comments:
        for mark in _SILENCER.finditer(decode(text.content[start:end])):
            line = text.span(end - 1).line + 1 if mark[1] else text.span(start).line
            names = {"*"} if mark[2] is None else set(mark[2].replace(",", " ").split())
            if line == found.span.line and names & {"*", found.name}:
                return True
    return False
