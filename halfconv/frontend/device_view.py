"""Cuts a program down to what NVRTC needs for some of its kernels.

NVRTC rejects host functions and has no C library. The view keeps the user's own text, so that what is
validated is what was written: every directive, and the declarations that the kernels depend on. The
user's headers are pasted in, and system headers give way to a short prelude.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files

from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.program import DEFINITIONS, Kernel, Program
from halfconv.frontend.records import Record, plain_record
from halfconv.frontend.text import Directive, Text, decode
from halfconv.frontend.view_contents import FUNCTIONS, Contents

_CONDITIONALS = ("if", "ifdef", "ifndef", "elif", "elifdef", "elifndef", "else", "endif")
_FOR_THE_DEVICE = ("CUDADEVICE_ATTR", "CUDAGLOBAL_ATTR", "CUDACONSTANT_ATTR")
_CLASSES = (
    "STRUCT_DECL",
    "CLASS_DECL",
    "UNION_DECL",
    "CLASS_TEMPLATE",
    "CLASS_TEMPLATE_PARTIAL_SPECIALIZATION",
)


def device_view(
    program: Program,
    kernels: Sequence[Kernel],
    additions: Mapping[int, str],
    preamble: str = "",
    structs: Sequence[tuple[Record, str, str]] = (),
) -> str:
    """`additions` is text to put after some of the kernels, by their position in `kernels`.

    `structs` has the name and the definition of each struct to put after a record.
    """
    contents = Contents(program, [kernel.cursor for kernel in kernels])
    after: dict[Cursor, str] = {}
    for position, text in additions.items():  # Several kernels may come from one template.
        declaration = kernels[position].declaration
        after[declaration] = "\n".join(filter(None, [after.get(declaration), text]))
    chosen: dict[str, list[Cursor]] = defaultdict(list)
    for cursor in contents.declarations:
        chosen[cursor.place.file].append(cursor)
    present = {cursor.qualified_name for cursors in chosen.values() for cursor in cursors}
    ends = {}
    for cursor in (cursor for cursors in chosen.values() for cursor in cursors if cursor.is_definition):
        if record := plain_record(cursor):
            ends[cursor] = record.body[1]  # Clang's extent leaves out an attribute after the brace.
            # Arguments are laid out by clang's offsets, and NVRTC ignores some attributes.
            layout = f'static_assert(sizeof({cursor.name}) == {record.size}, "its layout is not clang\'s");'
            added = (text for original, name, text in structs if original == record and name not in present)
            after[cursor] = "\n".join([layout, *added])
        real = os.path.realpath(cursor.place.file)
        for record, name, text in structs:
            is_here = record.stem and (record.place.file, record.place.start) == (real, cursor.place.start)
            if is_here and name not in present:
                after[cursor] = "\n".join([after.get(cursor, ""), text])
    prelude = files("halfconv.frontend").joinpath("include/nvrtc_prelude.h").read_text()
    view = _View(contents, chosen, after, ends)
    text = "\n".join([*view.lines(DEFINITIONS), preamble, *view.lines(program.path), ""])
    text = "\n".join([*contents.library_lines(text, prelude), text])
    has_library = re.search(r'(?m)^#include [<"](cuda/|cub/|cooperative_groups|cuda_pipeline|cuda_awb)', text)
    return "\n".join([*["#define HALFCONV_LIBRARY_INTEGERS"] * bool(has_library), prelude, text])


class _View:
    def __init__(
        self,
        contents: Contents,
        chosen: dict[str, list[Cursor]],
        after: dict[Cursor, str],
        ends: dict[Cursor, int],
    ) -> None:
        self.contents, self.chosen, self.after, self.ends = contents, chosen, after, ends
        self.program = contents.program
        self.users_files = {cursor.place.file for cursor in self.program.unit.cursors}

    def lines(self, file: str, inside: tuple[str, ...] = ()) -> Iterator[str]:
        text, position = self.program.text_of(file), 0
        for start, end, cursors in [*self.extents(file), (len(text.code), len(text.code), [])]:
            for line in text.directives_in(position, start):
                yield from self.directive(text, line, inside)
            if cursors:
                yield from self.declaration(text, start, end, cursors)
            position = end

    def extents(self, file: str) -> list[tuple[int, int, list[Cursor]]]:
        """Declarations overlap in `float a, b;` and `typedef struct {...} s;`."""
        merged: list[tuple[int, int, list[Cursor]]] = []
        for cursor in sorted(self.chosen[file], key=lambda cursor: cursor.place.start):
            start, end, cursors = cursor.place.start, self.ends.get(cursor, cursor.place.end), [cursor]
            if merged and start < merged[-1][1]:
                start, previous_end, earlier = merged.pop()
                end, cursors = max(end, previous_end), [*earlier, cursor]
            merged.append((start, end, cursors))
        return merged

    def declaration(self, text: Text, start: int, end: int, cursors: list[Cursor]) -> Iterator[str]:
        namespaces = [scope for scope in cursors[0].scopes if scope.kind == "NAMESPACE"]
        if cursors[0].kind == "USING_DIRECTIVE":
            used = (part.referenced for part in cursors[0].children[-1:])
            yield from (
                f"namespace {one.qualified_name} {{}}" for one in used if one and one.kind == "NAMESPACE"
            )
        yield "".join(
            f"{'inline ' * scope.is_inline}namespace {scope.name if scope.name.isidentifier() else ''} {{"
            for scope in namespaces
        )
        yield f"#line {text.span(start).line} {json.dumps(text.name)}"
        content = bytearray(text.content[start:end])
        edits = {edit for cursor in cursors for edit in self.edits(cursor, text)}
        edits |= {edit for cursor in cursors for edit in _unqualified(cursor, text)}
        for first, last, replacement in sorted(edits, reverse=True):
            content[first - start : last - start] = replacement
        yield decode(bytes(content)) + ";"
        yield from (self.after[cursor] for cursor in cursors if cursor in self.after)
        yield "}" * len(namespaces)

    def edits(self, cursor: Cursor, text: Text) -> Iterator[tuple[int, int, bytes]]:
        """Drops host functions, and makes constants of what nvcc takes for constants."""
        at = cursor.place
        head = text.code[at.start : cursor.name_offset]
        if cursor.kind in _CLASSES:
            for member in cursor.children:
                yield from self.edits(member, text)
        elif (
            b"constexpr" in head
            or any(child.kind in _FOR_THE_DEVICE for child in cursor.children)
            or any(scope.is_closure for scope in cursor.scopes)
        ):
            return
        elif cursor.kind == "VAR_DECL" and cursor.holds_const and isinstance(cursor.constant, float):
            if re.match(rb"(static\s+)?const\b", head):  # Or NVRTC lets no other initialiser use it.
                yield at.start, at.start, b"constexpr "
        elif cursor.kind in FUNCTIONS and not cursor.is_defaulted:
            is_in_macro = cursor.spelled_at != Place(text.name, cursor.name_offset, cursor.name_offset)
            if not is_in_macro and not text.directives_in(at.start, at.end):
                yield at.start, at.end, b"\n" * text.content.count(b"\n", at.start, at.end)

    def directive(self, text: Text, line: Directive, inside: tuple[str, ...]) -> Iterator[str]:
        is_layout = line.word == "pragma" and re.match(r"pack\b", line.rest)
        if is_layout or line.word in ("define", "undef", *_CONDITIONALS):
            yield f"#{line.word} {line.rest}"
        elif line.word == "include":
            header = self.program.unit.entered.get((text.name, text.span(line.start).line))
            if header in self.users_files and header not in inside:
                yield from self.lines(header, (*inside, text.name))
            elif self.contents.takes_header(line.rest[1:-1]):
                yield f"#include {line.rest}"
            elif line.rest in ("<assert.h>", "<cassert>"):  # NVRTC defined its own before it saw NDEBUG.
                yield "#ifdef NDEBUG\n#undef assert\n#define assert(...) ((void)0)\n#endif"


def _unqualified(cursor: Cursor, text: Text) -> Iterator[tuple[int, int, bytes]]:
    """A function that is defined outside its namespace is put inside it."""
    scopes, end = cursor.scopes, cursor.name_offset
    if cursor.kind in FUNCTIONS and scopes and all(scope.kind == "NAMESPACE" for scope in scopes):
        names = "|".join(re.escape(scope.name) for scope in scopes).encode()
        qualifier = re.compile(rb"(::\s*)?(\b(%s)\s*::\s*)+\Z" % names)
        if found := qualifier.search(text.code, cursor.place.start, end):
            yield found.start(), end, b" "
