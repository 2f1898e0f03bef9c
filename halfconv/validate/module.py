"""Compiles original and converted kernels together, from the text that the user gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from halfconv.devices.interface import Address, Launch, Struct
from halfconv.devices.nvrtc import Compiled, compile_ptx
from halfconv.emit.kernel import Emitted
from halfconv.emit.launcher import Launcher
from halfconv.emit.records import definition, needed
from halfconv.emit.source import preamble
from halfconv.frontend.device_view import device_view
from halfconv.frontend.members import leaves
from halfconv.frontend.program import Kernel, Program
from halfconv.ir.nodes import Symbol
from halfconv.ir.traverse import module_variables
from halfconv.ir.types import Scalar


def qualified(kernel: Kernel, name: str) -> str:
    """The full name of a function that stands beside `kernel`."""
    return kernel.scope + name


def uninitialised_variables(program: Program, kernel: Kernel) -> list[Symbol]:
    """The `__constant__` and `__device__` variables that the host must fill in."""
    used = module_variables(kernel.function) if kernel.function else []
    return [
        symbol
        for cursor, symbol in program.module_variables.items()
        if symbol in used and not cursor.initialiser
    ]


@dataclass(frozen=True)
class ModuleSource:
    text: str
    names: tuple[str, ...]
    options: tuple[str, ...]

    def compile(self, arch: str) -> Compiled:
        """Raises CompileError."""
        return compile_ptx(self.text, arch=arch, names=self.names, options=self.options)


def module_source(
    program: Program, kernels: Sequence[tuple[Kernel, Emitted | None]], narrow: Scalar
) -> ModuleSource:
    additions = {position: emitted for position, (_, emitted) in enumerate(kernels) if emitted}
    variants = needed(variant for emitted in additions.values() for variant in emitted.records)
    source = device_view(
        program,
        [kernel for kernel, _ in kernels],
        {position: emitted.text for position, emitted in additions.items()},
        preamble(program, list(additions.values()), narrow) if additions else "",
        [
            (one.record, one.name, definition(one, narrow, program.text_of(one.record.place.file)))
            for one in variants
        ],
    )
    names = []
    for kernel, emitted in kernels:
        entries = [kernel.name, *((emitted.scalar_name, emitted.packed_name) if emitted else ())]
        names += [qualified(kernel, entry) for entry in entries if entry]
        names += [f"&{symbol.name}" for symbol in uninitialised_variables(program, kernel)]
    return ModuleSource(source, tuple(dict.fromkeys(names)), program.standard)


def grouped(launch: Launch, kernel: Kernel, contents: Mapping[Symbol, bytes] | None = None) -> Launch:
    """Puts the arguments for the members of each struct together. The rest of it is `contents`, or zeros."""
    values, arguments = iter(launch.arguments), list[np.generic | Address | Struct]()
    for parameter in kernel.parameters:
        record = kernel.records.get(parameter)
        if record is None:
            arguments.append(next(values))
            continue
        content, addresses = bytearray((contents or {}).get(parameter) or record.size), []
        for leaf in leaves(record) if parameter.name else ():
            value = next(values)
            if isinstance(value, Address):
                addresses.append((leaf.offset, value))
            else:
                data = np.asarray(value).tobytes()
                content[leaf.offset : leaf.offset + len(data)] = data
        arguments.append(Struct(bytes(content), tuple(addresses)))
    return replace(launch, arguments=(*arguments, *values))


def as_packed(launch: Launch, entry: str, launcher: Launcher) -> Launch:
    """What the generated launcher makes of a launch of the scalar entry."""
    grid, block, added = launcher.packed(launch.grid, launch.block)
    arguments = (*launch.arguments, *map(np.uint32, added))
    return replace(launch, entry=entry, grid=grid, block=block, arguments=arguments)
