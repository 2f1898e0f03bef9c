"""Makes the CPU device's libcudart from runtime/, and stand-ins for everything that it does not support."""

import ctypes
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from halfconv.files import cuda_root
from halfconv.programs.compilers import output_of, shared_library
from halfconv.programs.toolchain import RUNTIME_MAJOR, host_tool

LIBRARY = f"libcudart.so.{RUNTIME_MAJOR}"
_GPU_LIBRARIES = "cublas|cufft|curand|cusparse|cusolver|cudnn|cutensor|nccl|npp|nvjpeg|nvrtc|nvml"
_LAST_ERROR_CODE = 999


def install(folder: Path) -> Path:
    """It exports every name that NVIDIA's does, so that whatever links to that links to this."""
    real = cuda_root() / "lib" / LIBRARY
    names = _symbols(["--dynamic", "--defined-only", real], "T", folder)
    parts = sorted(Path(__file__).with_name("runtime").glob("*.[ch]*"))
    # One unit compiles in a third of the time that several take.
    texts = {f"{path.name}.part" if path.suffix == ".cpp" else path.name: path.read_text() for path in parts}
    unit = "".join(f'#include "{name}"\n' for name in texts if name.endswith(".part"))
    defined = set(re.findall(r"^API [^(]*?(\w+)\(", "\n".join(texts.values()), re.MULTILINE))
    # Calls take effect in the order they are made, so it is all one which stream is the default.
    twins = {name: name[:-5] for name in names if name.endswith(("_ptds", "_ptsz")) and name[:-5] in defined}
    unit += "".join(f'API void {name}() __attribute__((alias("{twin}")));\n' for name, twin in twins.items())
    texts["runtime.cpp"] = unit
    texts["unsupported.cpp"] = _stand_ins(name for name in names if name not in defined and name not in twins)
    texts["errors.inc"] = _error_table(real)
    texts["exports"] = f"{LIBRARY} {{ global: cuda*; __cuda*; halfconv_*; local: *; }};"
    flags = ["-O1", "-Wl,--version-script={folder}/exports", "-Wl,-Bsymbolic", "-Wl,-z,nodelete"]
    return shared_library(folder / LIBRARY, [], flags, texts)


def is_gpu_library(option: str) -> bool:
    return re.fullmatch(rf"-l(cuda|({_GPU_LIBRARIES})\w*|cudart_static)", option) is not None


def library_stand_ins(objects: Sequence[Path], folder: Path) -> list[Path]:
    """Sources to link in place of cuBLAS and its kind, which would fail to find a GPU without a word."""
    wanted = set(_symbols(["--undefined-only", *objects], "U", folder))
    names = {name for name in wanted if re.match(rf"({_GPU_LIBRARIES})[a-z]?[A-Z]", name)}
    if driver_calls := {name for name in wanted if re.match("cu[A-Z]", name)}:
        declared = set(re.findall(r"\bcu[A-Z][A-Za-z0-9]*", (cuda_root() / "include/cuda.h").read_text()))
        names |= {name for name in driver_calls if name.partition("_")[0] in declared}
    if not names:
        return []
    (folder / "libraries.cpp").write_text(_stand_ins(sorted(names)))
    return [folder / "libraries.cpp"]


def _symbols(arguments: Sequence[str | Path], kind: str, folder: Path) -> list[str]:
    listing = output_of([host_tool("nm"), "--portability", *arguments], folder)
    return re.findall(rf"^(\w+)(?:@\S+)? {kind}\b", listing, re.MULTILINE)


def _stand_ins(names: Iterable[str]) -> str:
    """Weak, so that a program's own function of the same name is the one called."""
    lines = (f'__attribute__((weak)) void {name}() {{ halfconv_unsupported("{name}"); }}\n' for name in names)
    return f'extern "C" {{\nvoid halfconv_unsupported(const char *);\n{"".join(lines)}}}\n'


def _error_table(real: Path) -> str:
    """NVIDIA's own words, which its library gives without a GPU."""
    library = ctypes.CDLL(str(real))
    library.cudaGetErrorName.restype = library.cudaGetErrorString.restype = ctypes.c_char_p
    rows = []
    for code in range(_LAST_ERROR_CODE + 1):
        name, text = library.cudaGetErrorName(code).decode(), library.cudaGetErrorString(code).decode()
        if name.startswith("cuda"):
            rows.append(f"{{{code}, {json.dumps(name)}, {json.dumps(text)}}},\n")
    return "".join(rows)
