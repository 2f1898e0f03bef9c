"""Plain structs: those that can be taken apart into their members, and written again with other types."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby, pairwise

from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.extent import has_too_many_structs
from halfconv.frontend.shapes import shape_for
from halfconv.frontend.text import Text, decode
from halfconv.frontend.typemap import is_nameable
from halfconv.ir.types import FLOAT, Array, Opaque, Pointer, Scalar, Type, bits_of, innermost, is_floating

_BRACKETS = rb"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_ATTRIBUTE = re.compile(rb"\b(?:alignas|__align__|__attribute__)\s*%s|\[\[.*?\]\]" % _BRACKETS, re.DOTALL)

_BUILT_IN = re.compile(r"((un)?signed|bool|char|short|int|long|float|double| )+")

_text = lru_cache(maxsize=8)(Text)


@dataclass(frozen=True)
class Member:
    name: str
    type: Type
    offset: int  # In bytes.
    record: "Record | None"  # If it is a plain struct or a CUDA vector, or an array of them.

    @property
    def buffers(self) -> tuple[str, ...]:
        if self.record:
            return tuple(f"{self.name}.{path}" for path in self.record.buffers)
        type_ = self.type
        while isinstance(type_, Array):
            type_ = type_.element
        return (self.name,) if isinstance(type_, Pointer) and innermost(type_) == FLOAT else ()


@dataclass(frozen=True)
class Declaration:
    """One statement of a struct that declares a buffer, such as `const real *x, *y;`."""

    start: int
    end: int  # At its `;`.
    specifier: str  # "const real"
    around: tuple[str, str]  # What stands before and after the type that a variant replaces.
    declarators: tuple[tuple[Member, str], ...]  # "*x" and "*y"


@dataclass(frozen=True)
class Record:
    name: str  # Qualified.
    place: Place  # The definition through its `;`, in the file of that real path.
    members: tuple[Member, ...]
    size: int
    head: str = ""  # The keyword and any attributes.
    body: tuple[int, int] = (0, 0)  # From `{` through `}` and any attributes.
    declarations: tuple[Declaration, ...] = ()
    stem: str = ""  # What names its variants, if they are written from its members and not from its text.

    @cached_property
    def buffers(self) -> tuple[str, ...]:
        """The paths of the members that lead to floats through a pointer."""
        return tuple(path for member in self.members for path in member.buffers)


class _NotPlain(Exception):
    pass


def plain_record(declaration: Cursor) -> Record | None:
    """None unless it is the user's own aggregate, made of data members alone."""
    if declaration.kind not in ("STRUCT_DECL", "CLASS_DECL"):
        return None
    definition = declaration.referenced or declaration
    if not definition.is_users or not definition.is_definition or definition.is_invalid:
        return None
    if definition.is_instantiation or definition.is_out_of_line or not definition.name.isidentifier():
        return None
    if any(scope.kind != "NAMESPACE" for scope in definition.scopes) or has_too_many_structs(definition):
        return None
    try:
        return _read(definition)
    except _NotPlain:
        return None


def record_of(value: Cursor) -> Record | None:
    """The struct that is the type of a declaration or an expression."""
    struct = value.struct
    if struct is None:
        return None
    return plain_record(struct) or _fixed_record(struct)


def _fixed_record(struct: Cursor) -> Record | None:
    """One that cannot be written again, and need not be: its members are public, and none is a buffer."""
    shape, type_ = shape_for(struct), struct.type
    if shape is None or shape.has_own_copy or not isinstance(type_, Opaque) or not is_nameable(type_.name):
        return None
    if not all(field.is_named and not field.is_bound for field in shape.fields):
        return None
    members = (Member(one.name, one.type, one.offset, record_of(one.cursor)) for one in shape.fields)
    record = Record(type_.name, Place("", 0, 0), tuple(members), struct.size)
    holds_reals = (
        isinstance(one.type, Pointer) and is_floating(innermost(one.type)) for one in record.members
    )
    return None if record.buffers or any(holds_reals) else record


def described_record(value: Cursor) -> Record | None:
    """A class with functions or template arguments. Its variants have its data members, and no more."""
    struct = value.struct
    shape = shape_for(struct) if struct else None
    if struct is None or shape is None or shape.has_own_copy or not isinstance(struct.type, Opaque):
        return None
    written = struct.template or struct.referenced or struct
    if not is_nameable(struct.type.name) or any(scope.kind != "NAMESPACE" for scope in written.scopes):
        return None
    if not written.is_users or not all(field.is_named and not field.is_bound for field in shape.fields):
        return None
    end, alignment, members = 0, 1, []
    for field in shape.fields:
        size = _size_if_built_in(field.type)
        if size is None or field.offset != end + -end % size:
            return None
        end, alignment = field.offset + field.cursor.size, max(alignment, size)
        members.append(Member(field.name, field.type, field.offset, None))
    at, code = written.place, _text(written.place.file, written.file_content).code
    closing = re.compile(rb"\s*;").match(code, at.end)
    if closing is None or code[at.end - 1 : at.end] != b"}" or struct.size != end + -end % alignment:
        return None
    scope = written.qualified_name.removesuffix(written.name)
    stem = scope + re.sub(r"\W+", "_", struct.type.name.removeprefix(scope).replace("*", "p")).strip("_")
    place = Place(os.path.realpath(at.file), at.start, closing.end())
    record = Record(struct.type.name, place, tuple(members), struct.size, "struct", stem=stem)
    return record if record.buffers else None


def _size_if_built_in(type_: Type) -> int | None:
    """Of a number or a pointer to numbers, whose type needs no declaration."""
    number = type_.element if isinstance(type_, Pointer) else type_
    if not isinstance(number, Scalar) or not _BUILT_IN.fullmatch(number.name):
        return None
    return bits_of(type_) // 8


def _require(holds: object) -> None:
    if not holds:
        raise _NotPlain


def _read(definition: Cursor) -> Record:
    at, children = definition.place, definition.children
    text = _text(at.file, definition.file_content)
    code = text.code
    for child in children:
        is_mention = child.kind in ("STRUCT_DECL", "CLASS_DECL") and not child.is_definition
        _require(child.kind in ("FIELD_DECL", "CXX_ACCESS_SPEC_DECL") or "ATTR" in child.kind or is_mention)
    opening = code.find(b"{", at.start, at.end)
    head = decode(code[at.start : opening])
    _require(opening > 0 and re.match(r"(struct|class)\b", head) and code[at.end - 1 : at.end] == b"}")
    _require(not any(line.word in ("include", "undef") for line in text.directives_in(at.start, at.end)))
    _require(not text.directives_in(at.start, opening))

    closing = max([at.end, *(child.place.end for child in children if "ATTR" in child.kind)])
    rest = re.compile(rb"([\s)]*\))?([^;#]*);").match(code, closing)
    if rest is None or _ATTRIBUTE.search(rest[2]):  # That attribute would be a typedef's.
        raise _NotPlain
    is_tagged = definition.name_offset > at.start
    head = re.sub(rf"\b{definition.name}(\s+final)?\s*$", "", head) if is_tagged else head
    _require(not is_tagged or len(head) < opening - at.start)

    fields = [child for child in children if child.kind == "FIELD_DECL"]
    members = {field: _member(field) for field in fields}
    groups = (list(group) for _, group in groupby(fields, key=lambda field: field.place.start))
    declarations = [
        _declaration(text, group, [members[field] for field in group])
        for group in groups
        if any(members[field].buffers for field in group)
    ]
    typedef = re.search(rb"\btypedef\s+$", code[max(at.start - 80, 0) : at.start])
    place = Place(os.path.realpath(at.file), at.start - (len(typedef[0]) if typedef else 0), rest.end())
    return Record(
        definition.qualified_name,
        place,
        tuple(members.values()),
        definition.size,
        " ".join(head.split()),
        (opening, rest.start(2)),
        tuple(declarations),
    )


def _member(field: Cursor) -> Member:
    offset = field.field_offset
    if offset is None or field.is_invalid or field.is_reference or field.size <= 0:
        raise _NotPlain
    member = Member(field.name, field.type, offset, record_of(field))
    # A default that names a member, or a buffer's default that names a type, would not suit a variant.
    for inner in (inner for part in field.expressions for inner in part.walk()):
        names_floats = innermost(inner.type) == FLOAT and isinstance(inner.type, Pointer | Array)
        is_named = inner.kind in ("DECL_REF_EXPR", "CALL_EXPR", "CXX_NEW_EXPR") or "CAST" in inner.kind
        _require(inner.kind != "MEMBER_REF_EXPR")
        _require(not (member.buffers and is_named and (names_floats or inner.struct)))
    return member


def _declaration(text: Text, fields: list[Cursor], members: list[Member]) -> Declaration:
    code, start, names = text.code, fields[0].place.start, [field.name_offset for field in fields]
    end = code.find(b";", fields[-1].place.end)
    _require(end > 0 and not text.directives_in(start, end))
    _require(all(code.startswith(field.name.encode(), field.name_offset) for field in fields))
    bare = _ATTRIBUTE.sub(lambda match: b" " * len(match[0]), code[start:end])
    first = re.search(rb"[*(]|\Z", bare[: names[0] - start])
    assert first
    commas = [start + bare.rindex(b",", 0, name - start) for name in names[1:]]
    cuts = pairwise([start + first.start() - 1, *commas, end])
    declarators = [text.snippet(before + 1, after) for before, after in cuts]
    specifier = text.snippet(start, start + first.start())
    for field, declarator in zip(fields, declarators, strict=True):
        stars = declarator.partition(field.name)[0].count("*") + field.resolved_spelling.count("*")
        _require(stars >= sum(1 for _ in _pointers(field.type)))  # A macro could hide one.
    around = _around(specifier, fields[0])
    return Declaration(start, end, specifier, around, tuple(zip(members, declarators, strict=True)))


def _pointers(type_: Type) -> Iterator[Pointer]:
    while isinstance(type_, Pointer | Array):
        if isinstance(type_, Pointer):
            yield type_
        type_ = type_.element


def _around(specifier: str, field: Cursor) -> tuple[str, str]:
    """A typedef or a macro may stand for the type, and bring a `const` or a pointer with it."""
    resolved = re.fullmatch(r"(const )?(?:\(anonymous namespace\)|[\w:])+([\w *]*)", field.resolved_spelling)
    word = re.split(r"\W", field.type_spelling)[-1]
    written = re.search(rf"((struct|class) )?(:: ?)?(\w+ ?:: ?)*\b{word}\b", specifier) if word else None
    written = written or re.search(r"(?:^|(?<=^const ))\w+(?=( const)?$)", specifier)
    if not resolved or not written:
        raise _NotPlain
    before, after = specifier[: written.start()], specifier[written.end() :]
    before, after = (re.sub(r"\bconst\b ?", "", part) for part in (before, after))
    return before + (resolved[1] or ""), (resolved[2] + after).rstrip()
