"""Which components each swizzle of a function names.

Libclang does not say, and the source may have it inside a macro. So they are read from the function as
clang prints it, where they stand in the order of the tree.
"""

import re
from collections.abc import Iterator

from halfconv.frontend.clang import Cursor
from halfconv.frontend.lowering import refusal

_SWIZZLE = r"[xyzw]+|[rgba]+|[sS][\da-fA-F]+|lo|hi|even|odd"
_TOKEN = re.compile(
    rf""" "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])+' | (?<![\w.])\d(?:[eE][+-]|[\w.])*
        | (?<=[\w)\]}}]) (?:\.|->) ({_SWIZZLE}) \b""",
    re.VERBOSE,
)


def swizzles_in(function: Cursor) -> dict[int, str]:
    """By the `node` of each. Raises Unsupported unless the tree and the text have the same ones."""
    known: dict[Cursor, dict[int, str]] = function.memo("swizzles")
    if function not in known:
        known[function] = _paired(function)
    return known[function]


def _paired(function: Cursor) -> dict[int, str]:
    found = list(_accesses(function.children[-1]))
    names = [token[1] for token in _TOKEN.finditer(function.printed) if token[1]]
    pairs = list(zip(found, names, strict=False))
    if len(found) != len(names) or any(
        one.kind != "SWIZZLE_EXPR" and one.name != name for one, name in pairs
    ):
        raise refusal(function, "a swizzle in a type, or of a whole literal within a macro")
    return {one.node: name for one, name in pairs}


def positions_of(swizzle: str, length: int) -> list[int]:
    """The halves of a vector of three are those of a vector of four."""
    every = list(range(length + length % 2))
    middle = len(every) // 2
    halves = {"lo": every[:middle], "hi": every[middle:], "even": every[::2], "odd": every[1::2]}
    if swizzle in halves:
        return halves[swizzle]
    if swizzle[0] in "sS":
        return [int(digit, 16) for digit in swizzle[1:]]
    return ["xyzwrgba".index(letter) % 4 for letter in swizzle]


def _accesses(body: Cursor) -> Iterator[Cursor]:
    """Swizzles, and members of structs that look like them, each after those in its operand."""
    pending = [(body, False)]
    while pending:
        cursor, is_finished = pending.pop()
        if not is_finished:
            pending += [(cursor, True), *((child, False) for child in reversed(cursor.children))]
        elif cursor.kind == "SWIZZLE_EXPR" or (
            cursor.kind == "MEMBER_REF_EXPR" and re.fullmatch(_SWIZZLE, cursor.name)
        ):
            yield cursor
