"""The Python interface."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from halfconv.conversion import Conversion, convert_sources
from halfconv.diagnostics import Diagnostic
from halfconv.frontend.text import decode, encode
from halfconv.plan import Options
from halfconv.plan_file import check_fresh, read_plan
from halfconv.project import sources_of
from halfconv.report import report_of

if TYPE_CHECKING:
    from halfconv.loaded import LoadedKernel


@dataclass(frozen=True)
class Result:
    source: str
    report: dict[str, Any]
    diagnostics: list[Diagnostic]
    _conversion: Conversion = field(repr=False, compare=False)

    @property
    def header(self) -> str | None:
        """For OpenCL, the C header with the host's launchers and transfers, if any kernel was converted."""
        return self._conversion.host_header(self._conversion.units[0])


def convert(
    source: str,
    language: str = "cuda",
    *,
    path: str | os.PathLike[str] | None = None,
    storage: str = "half",
    arith: str = "auto",
    pack: str = "auto",
    device: str = "auto",
    tolerance: float = 1e-2,
    check: bool = True,
    replace: bool = False,
    arch: str | None = None,
    kernels: Iterable[str] = (),
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    defines: Mapping[str, object] | Iterable[str] = (),
    extra_args: Iterable[str] = (),
    narrow_double: bool = False,
    memory: str = "auto",
    fast_math: bool = False,
    gpu: str | os.PathLike[str] | None = None,
    plan: str | os.PathLike[str] | None = None,
) -> Result:
    """Converts the kernels in `source`. The keywords are those of the command line.

    `path` names the source in diagnostics, and is where its includes and `halfconv.toml` are looked for.
    Raises `halfconv.Error` if the source or the options are unusable.
    """
    if not isinstance(source, str):
        raise TypeError(f"source is the kernel's text as a str, not {type(source).__name__}")
    if isinstance(defines, Mapping):
        defines = [f"{name}={value}" for name, value in defines.items()]
    names, folders, macros, extra = map(_strings, (kernels, include_dirs, defines, extra_args))
    settings = storage, arith, pack, device, tolerance, check, replace, arch
    later = narrow_double, memory, language, fast_math, None if gpu is None else os.fspath(gpu)
    options = Options(*settings, names, folders, macros, extra, *later)
    if path is None:
        path = "source.cu" if language == "cuda" else "source.cl"
    sources = sources_of([os.fspath(path)], options)
    tuned = None if plan is None else read_plan(os.fspath(plan))
    options = tuned.applied_to(options) if tuned else options
    conversion = convert_sources(sources, options, {os.fspath(path): encode(source)})
    if tuned and plan is not None:
        check_fresh(tuned, os.fspath(plan), sources, conversion.units)
    return Result(decode(conversion.one_file()), report_of(conversion), conversion.diagnostics, conversion)


def load(result: Result, name: str, device: str = "auto") -> "LoadedKernel":
    """Compiles one kernel, to be called as `kernel(grid, block, arguments)` with the original's geometry.

    Float arrays are converted on the way in, and those that the kernel writes are updated in place.
    A CuPy or PyTorch array on a GPU is not copied if it is in the kernel's format already.
    A kernel that was kept runs as it is. `shared_mem=` gives the bytes of dynamic shared memory.
    """
    from halfconv.loaded import LoadedKernel

    return LoadedKernel(result._conversion, name, device)


def _strings(values: Iterable[str | os.PathLike[str]]) -> tuple[str, ...]:
    return tuple(map(str, [values] if isinstance(values, str | os.PathLike) else values))
