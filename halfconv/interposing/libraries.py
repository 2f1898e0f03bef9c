"""Builds the layer, and the launchers of a converted program."""

from collections.abc import Sequence
from pathlib import Path

from halfconv.diagnostics import Error
from halfconv.emit.host_header import conversions_text
from halfconv.emit.kernel import launcher_name
from halfconv.frontend.program import Kernel
from halfconv.ir.types import FORMATS
from halfconv.programs.compilers import BuildError, shared_library

_HERE = Path(__file__).parent
_FLAGS = "-O1", "-Wl,-z,nodelete", "-Wl,--no-undefined"


def build_layer(folder: Path) -> Path:
    conversions = "\n".join(conversions_text(FORMATS[name]) for name in ("half", "bfloat16"))
    files, flags = sorted((_HERE / "layer").iterdir()), [*_FLAGS, "-fvisibility=hidden"]
    try:
        return shared_library(folder / "layer.so", files, flags, {"conversions.h": conversions})
    except BuildError as error:
        if "CL/cl_icd.h: No such file" not in error.log:
            raise
        advice = "install them, as with `apt install opencl-c-headers`, or name their folder in CPATH"
        raise Error("no-opencl-headers", None, f"g++ does not find OpenCL's headers; {advice}") from None


def launchers_text(header: str, kernels: Sequence[Kernel]) -> str:
    """`header` is the one for an OpenCL host. The layer finds the launchers by their order."""
    lists = ([launcher_name(one), *map(str, range(len(one.parameters)))] for one in kernels)
    adapted = [f"halfconv_adapted<{', '.join(one)}>" for one in lists]
    table = f"decltype(&{adapted[0]}) halfconv_launchers[] = {{{', '.join(adapted)}}};"
    return f'#include "launchers.h"\n{header}\nextern "C" {{\n{table}\n}}\n'


def build_launchers(text: str, target: Path) -> None:
    """The library is built under one name, so that it is cached whichever program it is."""
    built = target.with_name("launchers.so")
    shared_library(built, [_HERE / "launchers.h"], _FLAGS, {"launchers.cpp": text}).rename(target)
