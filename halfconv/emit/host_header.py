"""The C header that an OpenCL host includes: a launcher for each converted kernel, and the transfers."""

import re
import zlib
from collections.abc import Iterable, Sequence
from functools import cache
from string import Template

from halfconv.emit.helpers import guarded, read_sections
from halfconv.emit.host_launcher import HostLauncher
from halfconv.emit.kernel import Emitted
from halfconv.emit.layout import MARK, comment
from halfconv.emit.transfers import for_format
from halfconv.frontend.program import Kernel
from halfconv.ir.types import DOUBLE, FLOAT, Scalar, Type

OPENING = f"// {MARK} generated for the host."  # Tells a file that may be written over.
_INCLUDES = """\
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef __APPLE__
#include <OpenCL/cl.h>
#else
#include <CL/cl.h>
#endif"""
# A C host may have a `bool` of its own, which <stdbool.h> would break.
_BOOLEANS = {"bool": "cl_bool", "true": "CL_TRUE", "false": "CL_FALSE"}
_SHARED = ("convert_vectors", "report_upload", "report_download")  # With CUDA's transfers.


def header_text(converted: Sequence[tuple[Kernel, Emitted]], stored: Scalar) -> str:
    launchers = [HostLauncher(*one) for one in converted]
    texts = [launcher.text() for launcher in launchers]
    used = [name for name in read_sections("host.h") if f"halfconv_{name}(" in "".join(texts)]
    helpers = [_section(name, stored) for name in _with_needs(used)]
    wides = {wide for launcher in launchers for wide, _ in launcher.narrowed.values()}
    parts = "\n\n".join(filter(None, [_transfers(wides, stored), "\n".join(helpers), *texts]))
    guard = f"HALFCONV_HOST_{zlib.crc32(parts.encode()):08X}"
    purpose = comment(
        "A launcher takes what clEnqueueNDRangeKernel took for the original, with the program in place of "
        "the kernel and the arguments before the events. It picks the fastest entry that suits the launch."
    )
    return f"{OPENING}\n{purpose}\n#ifndef {guard}\n#define {guard}\n\n{_INCLUDES}\n\n{parts}\n\n#endif\n"


def conversions_text(stored: Scalar) -> str:
    """Only what converts floats in the host's memory, and warns of what is lost."""
    return "\n".join(_section(name, stored) for name in _with_needs(["of_floats"]))


def _transfers(wides: set[Type], stored: Scalar) -> str:
    """For the buffers that held one of `wides`."""
    kinds = [wide for wide in (FLOAT, DOUBLE) if wide in wides]
    names = _with_needs([*(f"of_{wide.name}s" for wide in kinds), "transfers"] if kinds else [])
    if stored == FLOAT:
        names = [name for name in names if name not in ("convert_vectors", "convert_values")]
        names = ["copy_values" if name == "report_upload" else name for name in names]
    texts = [_section(name, stored) for name in names if name != "transfers"]
    return "\n".join([*texts, *(_section("transfers", stored, wide) for wide in kinds)])


@cache
def _sections() -> dict[str, tuple[list[str], str]]:
    shared = {name: read_sections("transfers.cuh")[name] for name in _SHARED}
    own = re.compile(rf"\b(?={'|'.join([*_SHARED, 'warn_once', 'infinity_bits'])})")
    in_c = {
        name: (needs, own.sub("halfconv_", re.sub(r"^inline\b", "static inline", code, flags=re.MULTILINE)))
        for name, (needs, code) in shared.items()
    }
    return read_sections("host.h") | in_c


def _with_needs(names: Iterable[str]) -> list[str]:
    """Each after what it needs."""
    sections = _sections()
    return list(dict.fromkeys(one for name in names for one in (*_with_needs(sections[name][0]), name)))


def _section(name: str, stored: Scalar, wide: Scalar = FLOAT) -> str:
    code, ending = _sections()[name][1], "_of_doubles" * (wide == DOUBLE)
    words = {"format": stored.name, "size": stored.bits // 8, "wide": wide.name, "of": ending}
    text = Template(for_format(code, stored)).substitute(words)
    text = re.sub(rf"\b({'|'.join(_BOOLEANS)})\b", lambda word: _BOOLEANS[word[0]], text)
    # The guards differ from those of CUDA's helpers, since one host may have both.
    return guarded(f"host_{name}{ending}", stored if "$" in code else None, text.splitlines())
