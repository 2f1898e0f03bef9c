"""What stands before an OpenCL entry: its attributes, and the checks of the macros that it relies on."""

import re
from collections.abc import Sequence

from halfconv.analysis.relations import Dim3
from halfconv.emit.layout import bracketed, wrapped
from halfconv.emit.opencl.helpers import PREFIX
from halfconv.frontend.program import Kernel, Program

_SIZES = re.compile(r"\b(?:__)?(reqd_work_group_size|work_group_size_hint)(?:__)?\s*")


def opencl_head(program: Program, signature: str, keeps_block: bool, block: Dim3 | None) -> str:
    """`signature` is the original's. `block` is the size that the entry is always launched with, if any."""
    macros = program.macros.used_by(signature)
    texts = [signature, *(one.body for one in macros if not one.takes_arguments)]
    sizes = {
        found[1]: found[1] + bracketed(text[found.end() :])
        for text in texts
        for found in _SIZES.finditer(text)
    }
    attributes = [f"reqd_work_group_size{block}"] if block else list(sizes.values()) * keeps_block
    return "__kernel " + "".join(f"__attribute__(({one}))\n" for one in attributes) + "void "


def opencl_assertions(kernel: Kernel, assumptions: Sequence[str]) -> list[str]:
    """An array's length could not compare floats. An initialiser can, and may not divide by zero."""
    if not assumptions:
        return []
    condition = " && ".join(f"({one})" if len(assumptions) > 1 else one for one in assumptions)
    return [
        f"// If this does not build, convert {kernel.name} again with this build's macros.",
        *wrapped(f"__constant int {PREFIX}macros_of_{kernel.name} = 1 / ({condition});"),
    ]
