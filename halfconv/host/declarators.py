"""Gives declarations and casts another innermost type.

const real *x, *y, *z;    ->    const __half *x, *y; const real *z;
"""

import re
from collections.abc import Sequence

from halfconv.emit.edits import Edit, inserting, replacing
from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.text import decode
from halfconv.host.syntax import Uneditable
from halfconv.host.words import Words

_STORAGE = ("static", "extern", "inline", "register", "thread_local", "mutable", "constexpr", "typedef")
_SPECIFIERS = "|".join([*_STORAGE, "const", "volatile", "__host__", "__device__", r"__(?:force|no)?inline_*"])
_ANGLES = r"<(?:[^<>]|<[^<>]*>)*>"
_POINTERS = r"(?:[\s*&]|\b(?:const|volatile|__restrict_*)\b)*"
_TYPE = (
    rf'(?P<before>(?:\s|"C"|template\s*{_ANGLES}|\[\[.*?\]\]|(?:{_SPECIFIERS})\b)*)'
    r"(?P<type>(?:(?:struct|class)\s+)?(?:::)?\w+(?:::\w+)*?)(?P<after>\s+const\b)?"
    rf"(?P<pointers>{_POINTERS})"
)
_HEAD = re.compile(rf"{_TYPE}(?:(?<=[\s*&])(?:\w+::)+)?".encode())
_NEXT = re.compile(rf",\s*(?P<pointers>{_POINTERS})\Z".encode())
_CAST = re.compile(rf"(?:\(|\w+_cast\s*<|new\s){_TYPE}(?=[)>[({{;,])".encode())
_NAME = re.compile(rf"{_TYPE}(?=[({{])".encode())
_SUBSCRIPTS = re.compile(rb"\w*(?:\s*\[[^\]]*\])*")
_UNREADABLE = "halfconv cannot rewrite the way its type is written here"


def retyped(words: Words, declarators: Sequence[tuple[Cursor, str | None]], can_split: bool) -> list[Edit]:
    """Each declarator comes with its new innermost type, or None to keep its own."""
    if not any(type_ for _, type_ in declarators):
        return []
    first = declarators[0][0]
    start = _start_of(words, first)
    code = words.texts[start.file].code
    head = _HEAD.fullmatch(code, start.start, _name_at(words, first, start))
    is_shared_prototype = first.kind == "FUNCTION_DECL" and code[start.end :].lstrip().startswith(b",")
    if head is None or is_shared_prototype or b"&&" in head["pointers"]:
        raise Uneditable(_UNREADABLE)
    if head["type"] == b"auto":
        if len({type_ for _, type_ in declarators}) > 1 or (
            first.kind != "VAR_DECL" and b"->" in _rest(code, head)
        ):
            raise Uneditable(_UNREADABLE)
        return []
    edits, previous = list[Edit](), None
    for position, (cursor, type_) in enumerate(declarators):
        name = _name_at(words, cursor, start)
        lead = _NEXT.search(code, max(start.start, name - 200), name) if position else head
        if lead is None:
            raise Uneditable(_UNREADABLE)
        subscripts = _SUBSCRIPTS.match(code, name)
        layers = lead["pointers"].count(b"*") + (subscripts[0].count(b"[") if subscripts else 0)
        new = _spelled(words, head, cursor, type_, layers) if type_ else None
        if position == 0:
            edits += [_replacing_type(start.file, code, head, new)] if new else []
        elif new != previous or (new and "*" in new):
            if not can_split:
                raise Uneditable(
                    "it is declared beside a variable that stays float, and they cannot be parted"
                )
            opening = " ".join(decode(head["before"] + b"%s" + (head["after"] or b"")).split())
            words_ = opening % (new or decode(head["type"]))
            edits.append(replacing(start.file, lead.start(), lead.start() + 1, ";"))
            gap = "" if lead.start("pointers") > lead.start() + 1 else " "
            edits.append(
                inserting(start.file, lead.start("pointers"), gap + words_ + " " * ("*" not in words_))
            )
        previous = new
    return edits


def recast(words: Words, cursor: Cursor, type_: str) -> list[Edit]:
    at = words.real(cursor.spelled_at)
    if at.file not in words.texts:
        raise Uneditable("its type is written in a library's macro")
    code = words.texts[at.file].code
    head = _CAST.match(code, at.start) or _NAME.match(code, at.start)
    if head is None:
        raise Uneditable(_UNREADABLE)
    layers = head["pointers"].count(b"*") + (cursor.kind == "CXX_NEW_EXPR")
    return [_replacing_type(at.file, code, head, _spelled(words, head, cursor, type_, layers))]


def _rest(code: bytes, head: re.Match[bytes]) -> bytes:
    """Of a function's declaration, before any body."""
    return re.split(rb"[;{]", code[head.end() : head.end() + 2000])[0]


def _start_of(words: Words, first: Cursor) -> Place:
    """In a macro's definition clang gives no extent, so the statement's start is looked for."""
    name = words.real(first.spelled_at)
    macro = words.macro_at(name) if first.kind == "VAR_DECL" else None
    if macro is None:
        return words.real(
            (first.template if first.is_implicit_instantiation and first.template else first).place
        )
    before = re.search(rb"[^;{})\s\\][^;{})]*\Z", words.texts[name.file].code[macro.body_at : name.start])
    return Place(name.file, macro.body_at + before.start() if before else name.start, name.start)


def _name_at(words: Words, declaration: Cursor, start: Place) -> int:
    at, macro = words.real(declaration.spelled_at), words.macro_at(start)
    if not (at in macro.place if macro else (at.file, at.start) == (start.file, declaration.name_offset)):
        raise Uneditable("it is declared by a macro")
    return at.start


def _spelled(words: Words, head: re.Match[bytes], cursor: Cursor, type_: str, written: int) -> str:
    """A typedef, a macro or a template's parameter may bring a `const` or a pointer with it."""
    layers, says_const = cursor.layers, b"const" in head["before"].split() or bool(head["after"])
    hidden = layers.around[written:]
    is_more_than_a_type = words.expansion(decode(head["type"])).intersection(_STORAGE)
    if is_more_than_a_type or written > len(layers.around) or hidden.strip("*") or (hidden and says_const):
        raise Uneditable(_UNREADABLE)
    return "const " * (layers.is_const and not says_const) + f"{type_} {hidden}".rstrip()


def _replacing_type(file: str, code: bytes, head: re.Match[bytes], new: str) -> Edit:
    start, end = head.span("type")
    return replacing(file, start, end + (new.endswith("*") and code[end : end + 1] == b" "), new)
