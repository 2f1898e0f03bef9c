"""Puts generated text into the user's file. Everything else stays byte for byte."""

import re
from collections.abc import Sequence

from halfconv.emit.helpers import helper_block
from halfconv.emit.kernel import Emitted
from halfconv.frontend.program import Kernel, Program
from halfconv.frontend.text import BOM, Text, encode
from halfconv.ir.types import Scalar

_REST_OF_LINE = re.compile(rb"[ \t;]*(?=\r?\n|\Z)")


def preamble(program: Program, emitted: Sequence[Emitted], narrow: Scalar) -> str:
    names = program.declared_names | program.macros.definitions.keys()
    block = helper_block(
        {name for one in emitted for name in one.helpers}, narrow, bool({"half", "half2"} & names)
    )

    # A header that hides its kernels from the host compiler must hide their helpers too.
    is_shared = any(re.search(r"\b__(CUDACC|NVCC)__\b", line.rest) for line in program.text.directives)
    return f"#ifdef __CUDACC__\n{block.rstrip()}\n#endif\n\n" if is_shared else block


def why_needed(program: Program, kernel: Kernel) -> str | None:
    """Why the file would not build without the original kernel."""
    text, place = program.text, kernel.place
    if any(
        line.word in ("define", "undef", "include") for line in text.directives_in(place.start, place.end)
    ):
        return "it holds preprocessor definitions"
    if program.macros.invocation_of(kernel.cursor):
        return "a macro defines it"
    name = re.compile(rb'"(?:\\.|[^"\\\n])*"|(\b%s\b)' % re.escape(encode(kernel.name)))
    uses = (match.start() for match in name.finditer(text.code) if match[1])
    use = next((offset for offset in uses if not place.start <= offset < place.end), None)
    return None if use is None else f"line {text.span(use).line} still refers to it"


def edited(
    program: Program, converted: Sequence[tuple[Kernel, Emitted]], dropped: Sequence[Kernel], narrow: Scalar
) -> bytes:
    text = program.text
    if not converted:
        return text.content
    top = _top(text)
    edits = [(top, top, preamble(program, [emitted for _, emitted in converted], narrow))]
    for kernel, emitted in converted:
        rest = _REST_OF_LINE.match(text.code, kernel.place.end)
        end, after = (rest.end(), "") if rest else (kernel.place.end, "\n")
        if any(kernel is other for other in dropped):
            # Its pragmas would be left above a kernel that they do not describe.
            edits += [(line.start, line.end, "") for line in kernel.pragmas]
            edits.append((kernel.place.start, end, emitted.text + after))
        else:
            edits.append((end, end, f"\n\n{emitted.text}{after}" + "\n" * (end == len(text.code))))
    pieces, position = [], 0
    for start, end, new in sorted(edits, key=lambda edit: edit[0]):
        pieces += [text.content[position:start], encode(new.replace("\n", text.newline))]
        position = end
    return b"".join([*pieces, text.content[position:]])


def _top(text: Text) -> int:
    """Below the file's opening comment, and above its macros, which could clash with the helpers' names."""
    first = len(text.code) - len(text.code.lstrip())
    gaps = [match.end() for match in re.finditer(rb"\n[ \t]*\r?\n", text.content[:first])]
    outside = [gap for gap in gaps if not any(start < gap < end for start, end in text.comments)]
    if text.code[first : first + 1] == b"#" and not text.code.startswith(b"#pragma halfconv", first):
        line = text.content.rfind(b"\n", 0, first) + 1
        outside += [] if any(start < line < end for start, end in text.comments) else [line]
    return max([*outside, len(BOM) * text.content.startswith(BOM)])
