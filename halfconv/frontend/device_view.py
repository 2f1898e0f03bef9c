"""Cuts a program down to what NVRTC needs for some of its kernels.

NVRTC rejects host functions and has no C library. The view keeps the user's own text, so that what is
validated is what was written: every directive, and the declarations that the kernels depend on. The
user's headers are pasted in, and system headers give way to a short prelude.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files

from halfconv.frontend.clang import Cursor
from halfconv.frontend.program import DEFINITIONS, Kernel, Program
from halfconv.frontend.records import Record, plain_record
from halfconv.frontend.text import Directive, Text, decode

_HEADERS_FOR_NVRTC = re.compile(r'[<"](cuda_(fp16|bf16)\.h|math_constants\.h|cuda/std/.*)[>"]')
_CONDITIONALS = ("if", "ifdef", "ifndef", "elif", "elifdef", "elifndef", "else", "endif")
_ALWAYS = ("USING_DIRECTIVE",)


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
    needed = set().union(*(program.dependencies(kernel.cursor) for kernel in kernels))
    names = {cursor.name for cursor in needed if cursor.kind in ("FUNCTION_DECL", "FUNCTION_TEMPLATE")}
    places = defaultdict(list)
    for cursor in needed:
        places[cursor.place.file].append(cursor.place)
    after = {kernels[position].cursor: text for position, text in additions.items()}
    chosen: dict[str, list[Cursor]] = defaultdict(list)
    for cursor in program.declarations:
        is_prototype = cursor.name in names and not cursor.is_definition and cursor.has("CUDADEVICE_ATTR")
        holds_needed = cursor in needed or any(place in cursor.place for place in places[cursor.place.file])
        if holds_needed or is_prototype or cursor.kind in _ALWAYS:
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
    prelude = files("halfconv.frontend").joinpath("include/nvrtc_prelude.h").read_text()
    view = _View(program, chosen, after, ends)
    return "\n".join([prelude, *view.lines(DEFINITIONS), preamble, *view.lines(program.path), ""])


class _View:
    def __init__(
        self,
        program: Program,
        chosen: dict[str, list[Cursor]],
        after: dict[Cursor, str],
        ends: dict[Cursor, int],
    ) -> None:
        self.program, self.chosen, self.after, self.ends = program, chosen, after, ends
        self.users_files = {cursor.place.file for cursor in program.unit.cursors}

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
        if cursors[0].kind in _ALWAYS:
            yield "".join(f"namespace {part.name} {{}}" for part in cursors[0].children[:1])
        yield "".join(
            f"namespace {scope.name if scope.name.isidentifier() else ''} {{" for scope in namespaces
        )
        yield f"#line {text.span(start).line} {json.dumps(text.name)}"
        yield decode(text.content[start:end]) + ";"
        yield from (self.after[cursor] for cursor in cursors if cursor in self.after)
        yield "}" * len(namespaces)

    def directive(self, text: Text, line: Directive, inside: tuple[str, ...]) -> Iterator[str]:
        is_layout = line.word == "pragma" and re.match(r"pack\b", line.rest)
        if is_layout or line.word in ("define", "undef", *_CONDITIONALS):
            yield f"#{line.word} {line.rest}"
        elif line.word == "include":
            header = self.program.unit.entered.get((text.name, text.span(line.start).line))
            if header in self.users_files and header not in inside:
                yield from self.lines(header, (*inside, text.name))
            elif _HEADERS_FOR_NVRTC.fullmatch(line.rest):
                yield f"#include {line.rest}"
            elif line.rest in ("<assert.h>", "<cassert>"):  # NVRTC defined its own before it saw NDEBUG.
                yield "#ifdef NDEBUG\n#undef assert\n#define assert(...) ((void)0)\n#endif"
