"""Writes out the helpers that converted kernels use."""

import re
from collections.abc import Iterable
from dataclasses import asdict
from functools import cache
from importlib.resources import files
from string import Template

from halfconv.emit.layout import wrapped
from halfconv.emit.target import CUDA
from halfconv.ir.types import Scalar

_OPERATIONS = {**CUDA.operations, **CUDA.comparisons}


@cache
def read_sections(file_name: str) -> dict[str, tuple[list[str], str]]:
    """What each section needs, and its code, in the file's order."""
    text = files("halfconv.emit").joinpath(file_name).read_text()
    found = re.findall(r"^//@ (\w+):(.*?)\n(.*?)(?=^//@|\Z)", text, re.MULTILINE | re.DOTALL)
    return {name: (needs.split(), code.strip()) for name, needs, code in found}


@cache
def _sections() -> dict[str, tuple[list[str], str]]:
    """A file may need the sections of those whose names sort before its own."""
    names = sorted(one.name for one in files("halfconv.emit").joinpath("kernel_helpers").iterdir())
    return {
        key: section for name in names for key, section in read_sections(f"kernel_helpers/{name}").items()
    }


def helper_name(name: str, narrow: Scalar) -> str:
    """Operations get a prefix, because C programs define macros called `min`, `max` and `abs`."""
    return f"h{name}" if name in _OPERATIONS else f"to_{narrow.name}" if name == "rounded" else name


def _section_of(name: str) -> str:
    return "comparison" if name in CUDA.comparisons else "operation" if name in CUDA.operations else name


def helper_block(used: Iterable[str], narrow: Scalar, hide_half: bool) -> str:
    """`hide_half` keeps CUDA from declaring `half` and `half2`, for a program that has its own."""
    sections, pending, names = _sections(), list(used), set()
    while pending:
        names.add(name := pending.pop())
        pending += [*sections[_section_of(name)][0], *filter(None, [CUDA.emulated.get((narrow, name))])]
    ordered = sorted(names, key=lambda name: (list(sections).index(_section_of(name)), name))
    lines = ["#define CUDA_NO_HALF"] * hide_half + [f"#include <{CUDA.formats[narrow].header}>"]
    lines += ["#include <mma.h>"] * ("product_tile" in names)
    if ordered:
        lines += [
            "",
            "// Helpers for the kernels that halfconv converted. The guards let converted files share them.",
        ]
        lines += [
            "namespace halfconv {",
            *(_helper(name, narrow) for name in ordered),
            "}  // namespace halfconv",
        ]
    return "\n".join([*lines, "", ""])


def _helper(name: str, narrow: Scalar) -> str:
    code, spelling = _sections()[_section_of(name)][1], CUDA.formats[narrow]
    words = asdict(spelling) | {"format": narrow.name, "name": helper_name(name, narrow)}
    operation = CUDA.operation(name, narrow) if name in _OPERATIONS else None
    if operation:
        operands = ("first", "second", "third")[: operation.arity]
        words["intrinsic"] = operation.pair
        words["parameters"] = ", ".join(f"pack<{spelling.scalar}, Width> {operand}" for operand in operands)
        words["arguments"] = ", ".join(f"pairs({operand})[pair]" for operand in operands)
    lines = Template(code).substitute(words).splitlines()
    body = (part for line in lines for part in (wrapped(line) if operation else [line]))
    return guarded(name, narrow if "$" in code else None, body)


def guarded(name: str, narrow: Scalar | None, lines: Iterable[str]) -> str:
    """`narrow` is None for a helper that is the same in every format."""
    guard = (f"HALFCONV_{name}_{narrow.name}" if narrow else f"HALFCONV_{name}").upper()
    return "\n".join([f"#ifndef {guard}", f"#define {guard}", *lines, "#endif"])
