"""Reads a file, and hands it to clang as nvcc would see it."""

import os
import re
from collections.abc import Sequence

from halfconv.diagnostics import Error, Span
from halfconv.frontend.text import BOM, encode
from halfconv.frontend.translation_unit import TranslationUnit
from halfconv.limits import MAX_FILE_BYTES

# `-D` options become this header, so that their macros have a place like any other.
DEFINITIONS = "/halfconv/command-line.h"
_SPACED_LAUNCH = re.compile(rb"(?<!operator)<<([ \t]+)<([^;]*?)>>([ \t]*)>(?=\s*\()")
# A build may name its toolkit with -I. Those headers are not the user's, and come after halfconv's own.
_IN_TOOLKIT = "crt/host_defines.h", "cub/cub.cuh", "thrust/version.h"
_AS_NVCC = ("-D__NVCC__", "-D__CUDACC_VER_MAJOR__=13", "-D__CUDACC_VER_MINOR__=0")


def parse(
    path: str,
    content: bytes,
    arch: str,
    include_dirs: Sequence[str],
    defines: Sequence[str],
    extra_args: Sequence[str],
    appended: bytes = b"",
    language: str = "cuda",
) -> tuple[TranslationUnit, bytes]:
    """Also gives the text of the header that stands for the `-D` options."""
    is_cuda = language == "cuda"
    toolkits = [one for one in include_dirs if any(os.path.isfile(f"{one}/{name}") for name in _IN_TOOLKIT)]
    defines = [*defines, *(argument[2:] for argument in extra_args if re.match("-D.", argument))]
    arguments = [*_AS_NVCC * is_cuda, "-include", DEFINITIONS, *(f"-I{folder}" for folder in include_dirs)]
    arguments += [argument for argument in extra_args if not re.match("-D.", argument)]
    arguments += [word for folder in toolkits for word in ("-isystem", folder)]  # This overrides their -I.
    definitions = encode("".join(map(_definition, defines)))
    # Visual Studio writes `<< <grid, block>> >`, which nvcc accepts. Closing the gaps moves no other byte.
    content = _SPACED_LAUNCH.sub(lambda gaps: b"<<<%s%s>>>%s" % gaps.groups(), content)
    texts = {path: content, DEFINITIONS: definitions}
    return TranslationUnit(path, texts, arch, arguments, appended, language), definitions


def read_source(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_FILE_BYTES + 1)  # Enough for the parser to refuse it.
    except OSError as error:
        raise Error("unreadable-input", Span(path), f"cannot read it: {error.strerror}") from None


def check_is_text(path: str, content: bytes) -> None:
    if not content.removeprefix(BOM).strip():
        raise Error("empty-input", Span(path), "the file is empty")
    if b"\0" in content:
        raise Error("binary-input", Span(path), "this is not source text; if it is UTF-16, save it as UTF-8")
    if os.fsencode(path).decode(errors="replace") != path:
        raise Error("unreadable-input", None, f"the file name {path!a} is not UTF-8; rename the file")


def _definition(option: str) -> str:
    name, equals, value = option.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*(\([\w\s,.]*\))?", name) or re.search(r"[\r\n]|\\$", value):
        raise Error("bad-option", None, f"-D {option!r} is not NAME or NAME=VALUE on one line")
    return f"#define {name} {value if equals else 1}\n"
