"""Puts generated text into the user's file. Everything else stays byte for byte."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from halfconv.emit.edits import Edit, inserting, replacing
from halfconv.emit.helpers import helper_block
from halfconv.emit.homes import home_of, inside
from halfconv.emit.kernel import Emitted
from halfconv.emit.opencl.helpers import opencl_block
from halfconv.emit.target import CUDA
from halfconv.emit.templates import helpers_in
from halfconv.emit.transfers import transfer_block
from halfconv.emit.vectors import vector_block
from halfconv.frontend.clang import Place
from halfconv.frontend.program import Kernel, Program
from halfconv.frontend.text import BOM, Text, encode
from halfconv.frontend.units import Unit
from halfconv.ir.types import Array, Scalar

_REST_OF_LINE = re.compile(rb"[ \t;]*(?=\r?\n|\Z)")


def _has_own_half(program: Program) -> bool:
    return bool({"half", "half2"} & (program.declared_names | program.macros.definitions.keys()))


def _is_opencl(emitted: Sequence[Emitted]) -> bool:
    return any(one.language == "opencl" for one in emitted)


def preamble(program: Program, emitted: Sequence[Emitted], narrow: Scalar, more: Iterable[str] = ()) -> str:
    if _is_opencl(emitted):
        return opencl_block(text for one in emitted for text in one.definitions)
    block = helper_block(set(more).union(*(one.helpers for one in emitted)), narrow, _has_own_half(program))
    block += vector_block(vector for one in emitted for vector in one.vectors)

    # A header that hides its kernels from the host compiler must hide their helpers too.
    is_shared = any(re.search(r"\b__(CUDACC|NVCC)__\b", line.rest) for line in program.text.directives)
    return f"#ifdef __CUDACC__\n{block.rstrip()}\n#endif\n\n" if is_shared else block


def top_edit(
    unit: Unit,
    emitted: Sequence[Emitted],
    transfers: Iterable[str],
    narrow: Scalar,
    vectors: Iterable[Array] = (),
    edits: Iterable[Edit] = (),
) -> Edit:
    """The helpers that a file and its headers need. `vectors` are the narrowed ones that host code names.

    Among `edits` may be the prototypes of launchers that are defined elsewhere.
    """
    assert unit.program
    if _is_opencl(emitted):
        return inserting(unit.file, _top(unit.text), preamble(unit.program, emitted, narrow))
    choosers = {name for edit in edits for name in helpers_in(edit.text)}
    if unit.is_cuda:
        block = preamble(unit.program, emitted, narrow, choosers)
    else:
        block = helper_block(choosers, narrow, _has_own_half(unit.program))
    include = f"#include <{CUDA.formats[narrow].header}>\n"
    copies = transfer_block(transfers, narrow)
    copies = copies if block.startswith("#ifdef") else copies.replace(include, "", 1)
    if unit.is_cuda and not block.startswith("#ifdef"):
        vectors = set(vectors).difference(*(one.vectors for one in emitted))
    return inserting(unit.file, _top(unit.text), block + copies + vector_block(vectors))


def why_needed(
    program: Program, kernel: Kernel, texts: Mapping[str, Text], edits: Sequence[Edit]
) -> str | None:
    """Why the files would not build without the original kernel, once `edits` are made."""
    lines = program.text_of(kernel.place.file).directives_in(kernel.place.start, kernel.place.end)
    if any(line.word in ("define", "undef", "include") for line in lines):
        return "it holds preprocessor definitions"
    if program.macros.invocation_of(kernel.declaration):
        return "a macro defines it"
    name = re.compile(rb'"(?:\\.|[^"\\\n])*"|(\b%s\b)' % re.escape(encode(kernel.name)))
    home = os.path.realpath(kernel.place.file)
    gone = [replace(kernel.place, file=home), *(edit.place for edit in edits)]
    for file, text in texts.items():
        for use in (Place(file, *match.span()) for match in name.finditer(text.code) if match[1]):
            if not any(use in place for place in gone):
                where = f"line {text.span(use.start).line}" + f" of {text.name}" * (file != home)
                return f"{where} still refers to it"
    return None


def kernel_edits(program: Program, kernel: Kernel, added: str, drops_original: bool) -> list[Edit]:
    home = home_of(program, kernel, added)
    text, file = program.text_of(home.after.file), os.path.realpath(home.after.file)
    rest, added = _REST_OF_LINE.match(text.code, home.after.end), inside(home.namespaces, added)
    end, after = (rest.end(), "") if rest else (home.after.end, "\n")
    insertion = inserting(file, end, f"\n\n{added}{after}" + "\n" * (end == len(text.code)))
    if not drops_original:
        return [insertion]
    # Its pragmas would be left above a kernel that they do not describe.
    own = os.path.realpath(kernel.place.file)
    pragmas = [replacing(own, line.start, line.end, "") for line in kernel.pragmas]
    if home.is_displaced:
        return [*pragmas, replacing(own, kernel.place.start, kernel.place.end, ""), insertion]
    return [*pragmas, replacing(file, kernel.place.start, end, added + after)]


def _top(text: Text) -> int:
    """Below the file's opening comment, and above its macros, which could clash with the helpers' names."""
    first = len(text.code) - len(text.code.lstrip())
    gaps = [match.end() for match in re.finditer(rb"\n[ \t]*\r?\n", text.content[:first])]
    outside = [gap for gap in gaps if not any(start < gap < end for start, end in text.comments)]
    if text.code[first : first + 1] == b"#" and not text.code.startswith(b"#pragma halfconv", first):
        line = text.content.rfind(b"\n", 0, first) + 1
        outside += [] if any(start < line < end for start, end in text.comments) else [line]
    return max([*outside, len(BOM) * text.content.startswith(BOM)])
