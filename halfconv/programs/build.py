"""Builds a program with nvcc. It is always linked to a shared libcudart: NVIDIA's, or the CPU device's."""

import argparse
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from halfconv.diagnostics import Error, Span
from halfconv.files import cuda_root
from halfconv.plan import DEFAULT_ARCH
from halfconv.programs import replacement
from halfconv.programs.compilers import BuildError, output_of, run_tools, shared_library
from halfconv.programs.process import Executable
from halfconv.programs.toolchain import Nvcc, find_gpu, find_nvcc, host_tool, resolve_device
from halfconv.programs.words import Aliases, definitions
from halfconv.project import Source

__all__ = ["BuildError", "Executable", "build", "resolve_device", "shared_library"]

# nvcc does not optimise host code unless asked, so programs that it builds get away with these two.
_OPTIMISED = ("-O2", "-Xcompiler=-fno-strict-aliasing,-ffp-contract=off")
_LACKS_RETURN = re.compile(r"-Wreturn-type|missing return statement")
_LINKER_INPUT = re.compile(r"[^-].*\.(o|a|so(\.\d+)*)")


@dataclass(frozen=True)
class _Flags:
    """The user's nvcc arguments, with those that the build has a say in set apart."""

    common: tuple[str, ...]
    compile_only: tuple[str, ...]
    link_only: tuple[str, ...]
    architectures: tuple[str, ...]
    relocatable: bool
    sets_optimisation: bool


def build(
    sources: Sequence[Source],
    folder: Path,
    device: str,
    *,
    arch: str | None = None,
    compile_flags: Sequence[str] = (),
    link_flags: Sequence[str] = (),
) -> Executable:
    """`device` comes from `resolve_device`, and `folder` from `process.scratch` or is inside one.

    All that is made stays in `folder`, where the program must stay too. Raises BuildError.
    """
    for source in sources:
        _check_readable(source.path)
    nvcc = find_nvcc(device)
    host_tool("g++")
    folder.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix="build-", dir=folder.absolute()))
    flags = [_parsed([*source.nvcc_args, *source.extra_args, *compile_flags]) for source in sources]
    target = _target(device, arch, [word for one in flags for word in one.architectures])
    objects = _compile(nvcc, sources, flags, target, work)
    path = work / "bin" / re.sub(r"[^\w-]", "_", Path(sources[0].path).stem)
    path.parent.mkdir()
    command: list[str | Path] = [nvcc.path, *target, "-o", path, *objects]
    if not any(one.relocatable for one in flags):
        command.append("--no-device-link")
    given = [word for words in dict.fromkeys(one.link_only + one.common for one in flags) for word in words]
    if device == "cpu":
        command += replacement.library_stand_ins(objects, work)
        given = [word for word in given if not replacement.is_gpu_library(word)]
    ((linked, log),) = run_tools([[*command, *_runtime(nvcc, device, work), *given, *link_flags]], work)
    if not linked:
        raise BuildError("nvcc cannot link the program", None, log)
    return Executable(path, device, tuple(source.path for source in sources))


def _check_readable(path: str) -> None:
    try:
        Path(path).open("rb").close()
    except OSError as error:
        raise Error("unreadable-input", Span(path), f"cannot read it: {error.strerror}") from None


def _parsed(words: Sequence[str]) -> _Flags:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--gpu-architecture", dest="architectures", action="append", default=[])
    parser.add_argument("--gpu-code", dest="codes", action="append", default=[])
    parser.add_argument("--generate-code", dest="pairs", action="append", default=[])
    parser.add_argument("--cudart")
    parser.add_argument("--x", dest="language")
    long_names = {"-arch": "--gpu-architecture", "-code": "--gpu-code", "-gencode": "--generate-code"}
    long_names |= {"-cudart": "--cudart", "-x": "--x"}
    spelled = [re.sub(r"^[^=]+", lambda name: long_names.get(name[0], name[0]), word) for word in words]
    try:
        found, rest = parser.parse_known_args(spelled)
    except argparse.ArgumentError as error:
        raise Error("bad-option", None, f"among nvcc's arguments, {error}") from None
    architectures = [f"-arch={value}" for value in found.architectures]
    architectures += [f"-code={value}" for value in found.codes]
    architectures += [f"-gencode={value}" for value in found.pairs]
    return _Flags(
        common=tuple(word for word in rest if not _LINKER_INPUT.fullmatch(word)),
        compile_only=("-x", found.language) if found.language else (),
        link_only=tuple(word for word in rest if _LINKER_INPUT.fullmatch(word)),
        architectures=tuple(architectures),
        relocatable=bool(re.search(r"(-rdc|--relocatable-device-code)[= ]true|(^| )-dc\b", " ".join(rest))),
        sets_optimisation=any(re.match(r"-O\d?$|--optimize", word) for word in rest),
    )


def _target(device: str, arch: str | None, given: Sequence[str]) -> list[str]:
    """The CPU device reads PTX, and only if that is not compressed."""
    if device == "cpu":
        named = re.findall(r"(?:sm|compute)_(\d+)", arch or " ".join(given))
        number = max((int(one) for one in named if int(one) >= 75), default=int(DEFAULT_ARCH[3:]))
        return [f"-gencode=arch=compute_{number},code=compute_{number}", "--no-compress"]
    gpu = find_gpu()
    if arch or not given:
        return [f"-arch={arch or (f'sm_{gpu.capability}' if gpu else DEFAULT_ARCH)}"]
    return list(dict.fromkeys(given))


def _compile(
    nvcc: Nvcc, sources: Sequence[Source], flags: Sequence[_Flags], target: Sequence[str], work: Path
) -> list[Path]:
    aliases = Aliases(work)
    objects = [
        work / f"{n}-{re.sub(r'[^A-Za-z0-9]', '_', Path(s.path).name)}.o" for n, s in enumerate(sources)
    ]
    plain, optimised = [], []
    for source, given, made in zip(sources, flags, objects, strict=True):
        command: list[str | Path] = [nvcc.path, *target, "-c", "-o", made]
        command += aliases.source(source.path, work / f"{made.stem}{Path(source.path).suffix}")
        command += [f"-I{aliases.of(folder)}" for folder in source.include_dirs if folder]
        command += [*definitions(source.defines, made.with_suffix(".h")), *given.compile_only, *given.common]
        plain.append(command)
        optimised.append(command if given.sets_optimisation else [*command, *_OPTIMISED])
    for source, command, (compiled, log) in zip(sources, plain, run_tools(optimised, work), strict=True):
        if compiled and _LACKS_RETURN.search(log):  # Such a function crashes once optimised.
            ((compiled, log),) = run_tools([command], work)
        if not compiled:
            raise BuildError("nvcc cannot compile this file", source.path, aliases.restored(log))
    return objects


def _runtime(nvcc: Nvcc, device: str, work: Path) -> list[str]:
    """Options that link to libcudart. Being an RPATH, the folder comes before LD_LIBRARY_PATH."""
    name = replacement.LIBRARY
    if device == "cpu":
        replacement.install(work)
    elif nvcc.is_wheel:
        (work / name).symlink_to(cuda_root() / "lib" / name)
    else:
        plan = output_of([nvcc.path, "--dryrun", "-o", work / "unused", work / "unused.o"], work)
        folders = dict.fromkeys(re.findall(r'-L"?([^"\s]+)', plan))
        paths = [f"-Xlinker=-rpath,{folder}" for folder in folders if Path(folder).name != "stubs"]
        return ["-cudart=shared", *paths]
    (work / "libcudart.so").symlink_to(name)  # The wheel has no such name, and keeps no lib64.
    if nvcc.is_wheel:
        (work / "libcudadevrt.a").symlink_to(cuda_root() / "lib/libcudadevrt.a")
    return ["-cudart=shared", f"-L{work}", f"-Xlinker=--disable-new-dtags,-rpath,{work}"]
