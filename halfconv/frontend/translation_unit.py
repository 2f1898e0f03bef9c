"""Parses one file with libclang."""

import ctypes
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from clang import cindex

from halfconv.diagnostics import Error, Span
from halfconv.files import cache_path, cuda_root, replacing
from halfconv.frontend.clang import OWN_HEADERS, Cursor, Place, bound, span_of
from halfconv.frontend.opencl import dialect
from halfconv.frontend.trial import try_parsing
from halfconv.limits import MAX_ERRORS, check_file_size, refusal
from halfconv.project import LANGUAGES

_RESOURCES = Path(cindex.__file__).parent / "native" / "resource"
_RECORD_MACROS, _INCOMPLETE, _FOR_SERIALISATION, _KEEP_GOING = 0x1, 0x2, 0x10, 0x200
_QUIET = ("-ferror-limit=0", "-Wno-everything", "-fno-spell-checking")
# nvcc accepts these, and clang's tree is whole in spite of them.
_HARMLESS = (
    "invalid % escape in inline assembly",
    "cannot jump from switch statement to this case label",
    "expected a for, while, or do-while loop to follow '#pragma unroll'",
)
LIBRARY = re.compile(r"'(cu(blas|sparse|solver|dnn|fft|rand|tensor)|nccl|npp)\w*\.h' file not found")
_FROM_LIBRARIES = ("cuda_fp16.h", "cuda_bf16.h", "cuComplex.h")  # Programs rely on getting these with one.
_THEIR_NAMES = re.compile(r"(type name|undeclared identifier) '\w*(half|bfloat16|cu\w*Complex)\w*'")
_CONSTRUCTS_SHARED = "initialization is not supported for __shared__ variables"


class _RangeList(ctypes.Structure):
    _fields_ = (("count", ctypes.c_uint), ("ranges", ctypes.POINTER(cindex.SourceRange)))


@dataclass(frozen=True)
class Problem:
    """An error that clang reported."""

    message: str
    span: Span
    place: Place
    is_syntax: bool
    in_system_header: bool
    requested_at: tuple[Place, ...] = ()  # Where its notes point, as to what instantiated a template.


class TranslationUnit:
    """One parsed file. `texts` are used in place of the files of those names."""

    def __init__(
        self,
        path: str,
        texts: dict[str, bytes],
        arch: str,
        arguments: Sequence[str],
        appended: bytes = b"",
        language: str = "cuda",
    ) -> None:
        """`appended` is parsed after the file, for the templates that it instantiates. It has no cursors."""
        self.end = Place(path, len(texts[path]), len(texts[path]))
        check_file_size(path, len(texts[path]))
        texts, self.language = {**texts, path: texts[path] + appended}, language
        if language == "opencl":
            self._parse_opencl(path, texts, arguments)
            return
        self._parse(path, texts, arch, arguments)
        messages = "\n".join(one.spelling for one in self._errors())
        if LIBRARY.search(messages) and _THEIR_NAMES.search(messages):
            arguments = [*arguments, *(word for name in _FROM_LIBRARIES for word in ("-include", name))]
            self._parse(path, texts, arch, arguments)
        if lines := {one.location.line for one in self._errors() if _CONSTRUCTS_SHARED in one.spelling}:
            self._parse(path, texts, arch, [*arguments, *_without_constructors(lines)])

    def _errors(self) -> list[Any]:
        if len(self._raw.diagnostics) > MAX_ERRORS:
            cause = f"clang finds more than {MAX_ERRORS:,} errors in it"
            raise refusal(
                cause,
                f"check that it is {LANGUAGES[self.language]}, and check -I and -D",
                Span(self.end.file),
            )
        errors = [one for one in self._raw.diagnostics if one.severity >= cindex.Diagnostic.Error]
        for error in (one for one in errors if one.spelling.startswith("bracket nesting level exceeded")):
            raise refusal(error.spelling, "move the inner code to a function", span_of(error.location))
        return [one for one in errors if not one.spelling.startswith(_HARMLESS)]

    def _parse(self, path: str, texts: dict[str, bytes], arch: str, arguments: Sequence[str]) -> None:
        # A precompiled header is good only for the dialect that it was parsed in.
        common = [*_arguments(arch), *(word for word in arguments if word.startswith(("-std=", "-f", "-O")))]
        header = cache_path("headers", *common, str(cindex.__file__), (OWN_HEADERS / "prelude.h").read_text())

        def parse(*prelude: str) -> Any:
            flags = [*common, *prelude, *arguments]
            trial = _without_system_headers(flags) if "-include-pch" in prelude else flags
            try_parsing(path, partial(_parsed, path, texts, trial))
            return _parsed(path, texts, flags)

        # Clang refuses a precompiled header that is damaged, outdated or at odds with an option.
        for is_ready in (header.exists, partial(_precompile, common, header)):
            with suppress(cindex.TranslationUnitLoadError):
                if is_ready():
                    self._raw = parse("-include-pch", str(header))
                    return
        try:
            self._raw = parse("-include", "prelude.h")
        except cindex.TranslationUnitLoadError:
            raise Error("bad-option", None, "clang rejects --arch or an --extra-arg") from None

    def _parse_opencl(self, path: str, texts: dict[str, bytes], arguments: Sequence[str]) -> None:
        flags = [*_QUIET, "-isystem", str(_RESOURCES / "include"), *dialect.arguments_for(arguments)]
        parse = partial(_parsed, path, {**texts, dialect.PRELUDE: dialect.prelude_for(texts[path])}, flags)
        try_parsing(path, parse)
        try:
            self._raw = parse()
        except cindex.TranslationUnitLoadError:
            raise Error("bad-option", None, "clang rejects an --extra-arg") from None
        self._raw.is_opencl = True

    @cached_property
    def cursors(self) -> list[Cursor]:
        """Top-level declarations, macros and includes outside system headers."""
        found = (cursor for cursor in Cursor(self._raw.cursor).children if cursor.is_users)
        return [one for one in found if one.place.file != self.end.file or one.place.start <= self.end.start]

    @cached_property
    def problems(self) -> list[Problem]:
        found = []
        for diagnostic in self._errors():
            at = diagnostic.location
            if at.file is None:
                raise Error("bad-option", None, f"{diagnostic.spelling}; check --arch and --extra-arg")
            span = span_of(at)
            is_syntax = diagnostic.category_name in ("Parse Issue", "Lexical or Preprocessor Issue")
            place = Place(span.file, at.offset, at.offset)
            notes = (note.location for note in diagnostic.children if note.location.file)
            causes = tuple(Place(note.file.name, note.offset, note.offset) for note in notes)
            found.append(Problem(diagnostic.spelling, span, place, is_syntax, at.is_in_system_header, causes))
        return found

    @cached_property
    def entered(self) -> dict[tuple[str, int], str]:
        """The header that each `#include` brought in, by file and line; none where a guard stopped it."""
        includes = (entry for entry in self._raw.get_includes() if entry.source is not None)
        return {(entry.source.name, entry.location.line): entry.include.name for entry in includes}

    @cached_property
    def includes(self) -> list[tuple[Place, str]]:
        """Each `#include` in the user's files and the header that it names, guarded or not."""
        lines = (cursor for cursor in self.cursors if cursor.kind == "INCLUSION_DIRECTIVE")
        ask = bound("getIncludedFile", cindex.c_object_p, cindex.Cursor)
        return [(line.place, cindex.File(file).name) for line in lines if (file := ask(line._raw))]

    def inactive(self, file: str) -> list[Place]:
        """The branches of conditionals that the preprocessor skipped."""
        ask = bound("getSkippedRanges", ctypes.POINTER(_RangeList), cindex.TranslationUnit, cindex.File)
        answer = ask(self._raw, self._raw.get_file(file))
        ranges = answer.contents.ranges[: answer.contents.count]
        places = [Place(file, skipped.start.offset, skipped.end.offset) for skipped in ranges]
        bound("disposeSourceRangeList", None, ctypes.POINTER(_RangeList))(answer)
        return places


def _parsed(path: str, texts: dict[str, bytes], flags: list[str]) -> Any:
    index = cindex.Index.create(excludeDecls=True)
    return index.parse(path, flags, list(texts.items()), options=_RECORD_MACROS | _KEEP_GOING)


def own_folders() -> list[Path]:
    return [_RESOURCES, cuda_root(), OWN_HEADERS]


def _arguments(arch: str) -> list[str]:
    cuda = cuda_root() / "include"
    folders = [_RESOURCES / "include" / "cuda_wrappers", cuda, cuda / "cccl", OWN_HEADERS]
    return [
        *("-x", "cuda", "-std=c++17", "--cuda-device-only", f"--cuda-gpu-arch={arch}"),
        *("-nocudainc", "-nocudalib", f"--cuda-path={os.devnull}", "--cuda-feature=+ptx80"),
        *("-Xclang", "-target-sdk-version=12.0", "-resource-dir", str(_RESOURCES)),
        *_QUIET,
        # Unless `-isystem` is a word of its own, the bindings add a second C++ library beside the host's.
        *(word for folder in folders for word in ("-isystem", str(folder))),
    ]


def _without_constructors(lines: set[int]) -> list[str]:
    """nvcc skips the constructor of a shared variable, where clang drops each statement that names it."""
    definitions = (f"-DHALFCONV_CONSTRUCTED_{line}=HALFCONV_MARKED" for line in sorted(lines))
    return [*definitions, "-include", str(OWN_HEADERS / "constructed_shared.h")]


def _without_system_headers(arguments: list[str]) -> list[str]:
    pairs = zip(["", *arguments], arguments, strict=False)
    return [*(os.devnull if option == "-isystem" else word for option, word in pairs), "-nostdinc"]


def _precompile(arguments: list[str], header: Path) -> bool:
    """Saves the CUDA headers parsed, which takes most of the time off each later parse."""
    options = _INCOMPLETE | _FOR_SERIALISATION
    flags = [*arguments, "-fpch-instantiate-templates"]  # Or each later parse instantiates them again.
    unit = cindex.Index.create().parse(str(OWN_HEADERS / "prelude.h"), flags, options=options)
    for diagnostic in unit.diagnostics:
        if "file not found" in diagnostic.spelling:
            advice = "install the C and C++ library headers (the g++ package)"
            raise Error("missing-system-headers", None, f"CUDA's headers: {diagnostic.spelling}; {advice}")
    try:
        header.parent.mkdir(parents=True, exist_ok=True)
        with replacing(header) as temporary:
            unit.save(str(temporary))
    except (OSError, cindex.TranslationUnitSaveError):
        return False
    return True
