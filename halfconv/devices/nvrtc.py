"""CUDA C++ to PTX or a cubin, with the NVRTC in NVIDIA's wheels. Needs no toolkit and no GPU."""

import ctypes
import functools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halfconv.devices import cache
from halfconv.devices.interface import CompileError as CompileError
from halfconv.devices.interface import DeviceError
from halfconv.files import cache_path, cuda_root


@dataclass(frozen=True)
class Compiled:
    ptx: str
    names: dict[str, str]  # Each name expression, such as "ns::kernel" or "&table", to its lowered name.

    @property
    def code(self) -> str:
        return self.ptx


def compile_ptx(
    source: str, *, arch: str = "sm_80", names: Sequence[str] = (), options: Sequence[str] = ()
) -> Compiled:
    """Results are cached on disk, so `source` must include nothing but NVIDIA's headers."""
    path = cache_path("ptx", _library_identity(), source, arch, repr((list(names), list(options))))
    if stored := cache.read(path):
        return Compiled(**json.loads(stored))
    # A virtual architecture spares the time that assembling a cubin would take.
    with _compiled(source, _checked(arch).replace("sm_", "compute_"), names, options) as program:
        ptx = _text(_output(program, "PTX"))
        lowered = {name: _text(_call("nvrtcGetLoweredName", program, _bytes(name))) for name in names}
    cache.write(path, json.dumps({"ptx": ptx, "names": lowered}).encode())
    return Compiled(ptx, lowered)


def compile_cubin(
    source: str, *, arch: str = "sm_80", names: Sequence[str] = (), options: Sequence[str] = ()
) -> bytes:
    with _compiled(source, _checked(arch), names, options) as program:
        return _output(program, "CUBIN")


def registers_of(source: str, entry: str, arch: str, names: Sequence[str], options: Sequence[str]) -> int:
    """Those that ptxas allots a thread of the entry with that mangled name."""
    path = cache_path(
        "registers", _library_identity(), source, entry, arch, repr((list(names), list(options)))
    )
    if stored := cache.read(path):
        return int(stored)
    flags = [*options, "--ptxas-options=-v", f"--ptxas-options=--entry={entry}"]
    with _compiled(source, _checked(arch), names, flags) as program:
        found = re.search(r"Used (\d+) registers", _text(_output(program, "ProgramLog")))
    if not found:
        raise DeviceError(f"ptxas does not say how many registers {entry} takes")
    cache.write(path, found[1].encode())
    return int(found[1])


def supported_architectures() -> list[str]:
    """Oldest first."""
    return [f"sm_{number}" for number in sorted(_call("nvrtcGetSupportedArchs"))]


def _checked(arch: str) -> str:
    supported = supported_architectures()
    if re.sub(r"[af]$", "", arch) not in supported:
        raise _unsupported(arch)
    return arch


def _unsupported(arch: str) -> DeviceError:
    return DeviceError(f"NVRTC does not support {arch}; choose from {', '.join(supported_architectures())}")


@contextmanager
def _compiled(source: str, arch: str, names: Sequence[str], options: Sequence[str]) -> Iterator[Any]:
    include = cuda_root() / "include"
    flags = [f"--gpu-architecture={arch}", f"-I{include}", f"-I{include / 'cccl'}", *options]
    flags.append("--device-as-default-execution-space")  # Or it takes a generic lambda for a host function.
    if not any(option.startswith(("-std", "--std")) for option in options):
        flags.append("--std=c++17")
    # NVRTC silently ends the source at either of these bytes, even inside a comment.
    text = _bytes(source).replace(b"\0", b" ").replace(b"\xff", rb"\377")
    program = _call("nvrtcCreateProgram", text, b"source.cu", 0, [], [])
    try:
        for name in names:
            _call("nvrtcAddNameExpression", program, _bytes(name))
        (status,) = _bindings().nvrtcCompileProgram(program, len(flags), [_bytes(flag) for flag in flags])
        if status != 0:
            log = _text(_output(program, "ProgramLog"))
            if re.search(r"invalid .*(--gpu-architecture|--nv_arch)", log):
                raise _unsupported(arch.replace("compute_", "sm_"))
            raise CompileError(log or status.name)
        yield program
    finally:
        _bindings().nvrtcDestroyProgram(program)


def _output(program: Any, kind: str) -> bytes:
    content = bytes(_call(f"nvrtcGet{kind}Size", program) + 1)  # Never the shared empty or one-byte object.
    _call(f"nvrtcGet{kind}", program, content)
    return content[:-1]


def _call(function: str, *arguments: object) -> Any:
    status, *results = getattr(_bindings(), function)(*arguments)
    if status != 0:
        raise DeviceError(f"{function} failed with {status.name}")
    return results[0] if results else None


@functools.cache
def _bindings() -> Any:
    """Loads the wheel's libraries first: the bindings then use them, not those of a system toolkit."""
    try:
        for library in [*_library().parent.glob("libnvrtc-builtins.so.*"), _library()]:
            ctypes.CDLL(str(library))
        from cuda.bindings import nvrtc
    except (OSError, ImportError) as error:
        raise _missing(error) from error
    return nvrtc


def _library() -> Path:
    return cuda_root() / "lib" / "libnvrtc.so.13"


def _library_identity() -> str:
    try:
        status = _library().stat()
    except (OSError, ImportError) as error:
        raise _missing(error) from error
    return f"{_library()} {status.st_size} {status.st_mtime_ns}"


def _missing(error: Exception) -> DeviceError:
    return DeviceError(f"cannot load NVRTC ({error}); reinstall halfconv")


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _text(content: bytes) -> str:
    return content.rstrip(b"\0").decode(errors="replace")
