"""Compiles original and converted kernels together, from the text that the user gets."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from halfconv.devices.interface import Address, Argument, Launch, Struct
from halfconv.devices.nvrtc import Compiled, compile_ptx
from halfconv.emit.homes import home_of, inside, namespaces_of
from halfconv.emit.kernel import Emitted
from halfconv.emit.launcher import Launcher, size_key
from halfconv.emit.records import definition, needed
from halfconv.emit.source import preamble
from halfconv.frontend.clang import Cursor
from halfconv.frontend.device_view import device_view
from halfconv.frontend.parameters import leaves
from halfconv.frontend.program import Kernel, Program
from halfconv.ir.nodes import Symbol
from halfconv.ir.traverse import module_variables
from halfconv.ir.types import Scalar
from halfconv.validate.opencl import Built

Module = Compiled | Built


def qualified(kernel: Kernel, name: str) -> str:
    """What `Compiled.names` calls `kernel`, or its entry of that name."""
    signature = f"({', '.join(kernel.types)})" * kernel.is_overloaded
    return kernel.scope + name + kernel.explicit_arguments() + signature


def _name_expression(kernel: Kernel, name: str, types: Sequence[str]) -> str:
    expression = kernel.scope + name + kernel.explicit_arguments()
    is_ambiguous = kernel.is_overloaded or (kernel.template and kernel.template.has_rivals)
    return f"static_cast<void (*)({', '.join(types)})>({expression})" if is_ambiguous else expression


def uninitialised_variables(program: Program, kernel: Kernel) -> list[Symbol]:
    """The `__constant__` and `__device__` variables that the host must fill in."""
    used = module_variables(kernel.function) if kernel.function else []
    return [
        symbol
        for cursor, symbol in program.module_variables.items()
        if symbol in used and not _is_initialised(cursor) and not cursor.type_spelling.startswith("texture<")
    ]


def _is_initialised(variable: Cursor) -> bool:
    """Clang gives a struct with no initialiser a call to its constructor."""
    value = variable.initialiser
    return value is not None and not (value.kind == "CALL_EXPR" and not value.arguments)


@dataclass(frozen=True)
class ModuleSource:
    text: str
    names: Mapping[str, str]  # NVRTC's name expressions, by what `Compiled.names` is to call them.
    options: tuple[str, ...]
    arch: str | None = None  # If the text lacks what the code for newer GPUs needs.

    def compile(self, arch: str) -> Compiled:
        """Raises CompileError."""
        arch = min(arch, self.arch or arch, key=lambda one: int(re.sub(r"\D", "", one)))
        module = compile_ptx(self.text, arch=arch, names=list(self.names.values()), options=self.options)
        return replace(module, names={key: module.names[name] for key, name in self.names.items()})


def module_source(
    program: Program, kernels: Sequence[tuple[Kernel, Emitted | None]], narrow: Scalar
) -> ModuleSource:
    additions = {position: emitted for position, (_, emitted) in enumerate(kernels) if emitted}
    variants = needed(variant for emitted in additions.values() for variant in emitted.records)
    texts = {position: emitted.text for position, emitted in additions.items()}
    displaced = [
        inside(namespaces_of(kernel.cursor), texts.pop(position))
        for position, (kernel, emitted) in enumerate(kernels)
        if emitted and home_of(program, kernel, emitted.text).is_displaced
    ]
    source = device_view(
        program,
        [kernel for kernel, _ in kernels],
        texts,
        preamble(program, list(additions.values()), narrow) if additions else "",
        [
            (one.record, one.name, definition(one, narrow, program.text_of(one.record.place.file)))
            for one in variants
        ],
    )
    names = {}
    for kernel, emitted in kernels:
        for name, types in {kernel.name: kernel.types, **(emitted.types if emitted else {})}.items():
            names[qualified(kernel, name)] = _name_expression(kernel, name, types)
        names |= {f"&{one.name}": f"&{one.name}" for one in uninitialised_variables(program, kernel)}
    differs = any(test.tells_gpus_apart for kernel, _ in kernels for test in program.conditionals(kernel))
    text = "\n".join([source, *displaced])
    return ModuleSource(text, names, program.standard, program.arch if differs else None)


def takes(module: Module, launch: Launch) -> bool:
    """Whether the device allows that entry that block."""
    return not isinstance(module, Built) or module.entries[launch.entry].takes(launch.block)


def grouped(launch: Launch, kernel: Kernel, contents: Mapping[Symbol, bytes] | None = None) -> Launch:
    """Puts the arguments for the members of each struct together. The rest of it is `contents`, or zeros."""
    values, arguments = iter(launch.arguments), list[Argument]()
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


def by_name(launch: Launch, inputs: Sequence[Symbol]) -> dict[str, float]:
    """The arguments as a launcher tests them. Each buffer has an address of its own."""
    pairs = list(zip((symbol.name for symbol in inputs), launch.arguments, strict=True))
    values: dict[str, float] = {name: at.item() for name, at in pairs if isinstance(at, np.generic)}
    pointers = {name: at for name, at in pairs if isinstance(at, Address)}
    values |= {size_key(name): launch.buffers[at.buffer].nbytes - at.offset for name, at in pointers.items()}
    return values | {name: address_of(at) for name, at in pointers.items()}


def address_of(pointer: Address) -> int:
    return ((pointer.buffer + 1) << 48) + pointer.offset


def as_packed(launch: Launch, entry: str, emitted: Emitted, launcher: Launcher | None = None) -> Launch:
    """What the generated launcher makes of a launch of the scalar entry: by default, for its first choice."""
    launcher = launcher or emitted.launcher
    assert launcher
    grid, block, added = launcher.packed(launch.grid, launch.block, by_name(launch, emitted.inputs))
    threads, lowered = launch.grid[0] * launch.block[0], launcher.lowered and launcher.lowered.name
    own = (
        value.dtype.type(min(value.item(), threads))
        if symbol.name == lowered and isinstance(value, np.generic)
        else value
        for symbol, value in zip(emitted.inputs, launch.arguments, strict=True)
    )
    arguments = (*own, *map(np.uint32, added))
    return replace(launch, entry=entry, grid=grid, block=block, arguments=arguments)


def best_entry(launch: Launch, module: Module, kernel: Kernel, emitted: Emitted | None) -> Launch:
    """What the generated launcher would run for that launch of the scalar entry."""
    if not emitted or any(launch.offset) or launch.any_block or not takes(module, launch):
        return launch
    for name, launcher in emitted.choices:
        if launcher.accepts(launch.grid, launch.block, by_name(launch, emitted.inputs)):
            packed = as_packed(launch, module.names[qualified(kernel, name)], emitted, launcher)
            if takes(module, packed):
                return packed
    return launch
