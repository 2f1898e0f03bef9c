"""Writes out the host code that converted programs call at their copies."""

import re
from collections.abc import Iterable
from dataclasses import asdict
from string import Template

from halfconv.emit.helpers import guarded, read_sections
from halfconv.emit.layout import comment
from halfconv.emit.target import CUDA
from halfconv.ir.types import Scalar

_SECTIONS = read_sections("transfers.cuh") | read_sections("layouts.cuh") | read_sections("methods.cuh")


def _with_needs(names: Iterable[str]) -> set[str]:
    return {needed for name in names for needed in (name, *_with_needs(_SECTIONS[name][0]))}


NEEDS_NVCC = frozenset(
    name for name in _SECTIONS if any("__global__" in _SECTIONS[needed][1] for needed in _with_needs([name]))
)


def transfer_name(name: str, narrow: Scalar) -> str:
    return f"halfconv::{name}_{narrow.name}" if "$" in _SECTIONS[name][1] else f"halfconv::{name}"


def transfer_block(used: Iterable[str], narrow: Scalar) -> str:
    names = _with_needs(used)
    if not names:
        return ""
    is_only_sizes = all(name.startswith("narrow_bytes") for name in names)
    copying = [CUDA.formats[narrow].header, "cuda_runtime_api.h", "stdio.h", "string.h"]
    copying += ["pthread.h"] * ("convert_in_threads" in names)
    wide = "floats" + " or doubles" * any("doubles" in name for name in names)
    stored = "float" if any(name.endswith("_as_float") for name in names) else narrow.name
    done = [f"narrowed to {stored}"] * any(
        "$" in _SECTIONS[name][1] or name.startswith("narrow_bytes") or "doubles" in name for name in names
    )
    done += ["rearranged"] * ("layout" in names)
    lines = [
        *(f"#include <{header}>" for header in (["stddef.h"] if is_only_sizes else copying)),
        "",
        comment(
            f"Copies for the device buffers that halfconv {' or '.join(done) or 'converted'}. "
            f"Each takes the original count of bytes, of {wide}, and returns "
            "what the call that it replaces would."
        ),
        "namespace halfconv {",
        *(_transfer(name, narrow) for name in _SECTIONS if name in names),
        "}  // namespace halfconv",
    ]
    return "\n".join([*lines, "", ""])


def for_format(code: str, narrow: Scalar) -> str:
    """Without the lines that are marked for another."""
    return re.sub(r"^@(\w+) (.*\n)", lambda line: line[2] * (line[1] == narrow.name), code, flags=re.M)


def _transfer(name: str, narrow: Scalar) -> str:
    code = _SECTIONS[name][1]
    text = Template(for_format(code, narrow)).substitute(asdict(CUDA.formats[narrow]), format=narrow.name)
    return guarded(name, narrow if "$" in code else None, text.splitlines())
