"""Compiles original and converted kernels together, from the text that the user gets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from halfconv.devices.interface import Launch
from halfconv.devices.nvrtc import compile_ptx
from halfconv.emit.kernel import Emitted
from halfconv.emit.launcher import Launcher
from halfconv.emit.source import preamble
from halfconv.frontend.device_view import device_view
from halfconv.frontend.program import Kernel, Program
from halfconv.ir.nodes import Symbol
from halfconv.ir.traverse import module_variables
from halfconv.ir.types import Scalar


@dataclass(frozen=True)
class Module:
    ptx: str
    names: dict[str, str]  # From C++ names to mangled ones.


def qualified(kernel: Kernel, name: str) -> str:
    """The full name of a function that stands beside `kernel`."""
    return kernel.cursor.qualified_name.removesuffix(kernel.name) + name


def uninitialised_variables(program: Program, kernel: Kernel) -> list[Symbol]:
    """The `__constant__` and `__device__` variables that the host must fill in."""
    used = module_variables(kernel.function) if kernel.function else []
    return [
        symbol
        for cursor, symbol in program.module_variables.items()
        if symbol in used and not cursor.initialiser
    ]


def compile_module(
    program: Program, kernels: Sequence[tuple[Kernel, Emitted | None]], narrow: Scalar, arch: str
) -> Module:
    """Raises CompileError."""
    additions = {position: emitted for position, (_, emitted) in enumerate(kernels) if emitted}
    source = device_view(
        program,
        [kernel for kernel, _ in kernels],
        {position: emitted.text for position, emitted in additions.items()},
        preamble(program, list(additions.values()), narrow) if additions else "",
    )
    names = []
    for kernel, emitted in kernels:
        entries = [kernel.name, *((emitted.scalar_name, emitted.packed_name) if emitted else ())]
        names += [qualified(kernel, entry) for entry in entries if entry]
        names += [f"&{symbol.name}" for symbol in uninitialised_variables(program, kernel)]
    compiled = compile_ptx(source, arch=arch, names=list(dict.fromkeys(names)))
    return Module(compiled.ptx, compiled.names)


def as_packed(launch: Launch, entry: str, launcher: Launcher) -> Launch:
    """What the generated launcher makes of a launch of the scalar entry."""
    threads = np.uint32(launch.grid[0] * launch.block[0])
    return replace(
        launch, entry=entry, grid=launcher.packed_grid(launch.grid), arguments=(*launch.arguments, threads)
    )
