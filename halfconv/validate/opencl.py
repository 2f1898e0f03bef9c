"""Builds original and converted OpenCL kernels together, from the text that the user gets."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from halfconv.devices.interface import CompileError, Device, Entry, OpenClSource
from halfconv.emit.edits import Edit, inserting
from halfconv.emit.kernel import Emitted
from halfconv.emit.records import definitions
from halfconv.emit.source import kernel_edits, top_edit
from halfconv.emit.tree import pasted
from halfconv.frontend.program import DEFINITIONS, Kernel, Program
from halfconv.frontend.text import BOM, decode
from halfconv.frontend.units import Unit
from halfconv.ir.types import Scalar
from halfconv.project import Source

EXTENSION = "cl_khr_fp16"


@dataclass(frozen=True)
class Built:
    code: OpenClSource
    entries: Mapping[str, Entry]
    original: OpenClSource  # It is quicker to build.
    without_half: "Built | None" = None  # As a device that lacks the extension has it, if that differs.

    @property
    def names(self) -> dict[str, str]:
        return {name: name for name in self.entries}


@dataclass(frozen=True)
class ProgramSource:
    code: OpenClSource
    original: OpenClSource

    def build(self, device: Device, every_branch: bool = False) -> Built:
        """Raises CompileError or DeviceError."""
        built = Built(self.code, device.build(self.code), self.original)
        has_branches = self.code.text.count(EXTENSION) > self.original.text.count(EXTENSION)
        if not (every_branch and has_branches and device.has_half):
            return built
        hidden, original = (
            replace(one, text=f"#undef {EXTENSION}\n{one.text}") for one in (self.code, self.original)
        )
        if EXTENSION in self.original.text:
            try:
                device.build(original)
            except CompileError:  # The author's own code needs it.
                return built
        return replace(built, without_half=Built(hidden, device.build(hidden), self.original))


def program_source(
    program: Program, kernels: Sequence[tuple[Kernel, Emitted | None]], narrow: Scalar
) -> ProgramSource:
    source = program.source
    unit = Unit(program.text, program.unit, source.include_dirs, program)
    converted = [(kernel, emitted) for kernel, emitted in kernels if emitted]
    variants = {one for _, emitted in converted for one in emitted.records}
    edits = [top_edit(unit, [emitted for _, emitted in converted], (), narrow)] if converted else []
    edits += [Edit(*found) for found in definitions(variants, narrow, unit.texts.__getitem__)]
    edits += [
        one for kernel, emitted in converted for one in kernel_edits(program, kernel, emitted.text, False)
    ]
    return ProgramSource(_standalone(unit, source, edits), _standalone(unit, source, []))


def _standalone(unit: Unit, source: Source, edits: Sequence[Edit]) -> OpenClSource:
    """Macros and headers go into the text, because runtimes differ in how they split and quote options."""
    assert unit.program
    every_file = [inserting(file, len(text.content), "") for file, text in unit.texts.items()]
    content = pasted(unit, [*edits, *every_file]).removeprefix(BOM)
    forced = [
        name
        for flag, name in zip(source.extra_args, source.extra_args[1:], strict=False)
        if flag == "-include"
    ]
    lines = [decode(unit.program.text_of(DEFINITIONS).content)]
    lines += [f'#include "{os.path.abspath(name) if os.path.exists(name) else name}"' for name in forced]
    text = "\n".join([*lines, "#line 1", decode(content)])
    options = [flag for flag in source.extra_args if re.fullmatch(r"-cl-[\w=.+-]+", flag)]
    if re.search(r"#\s*include", text):  # In a branch that only the device takes.
        folders = map(os.path.abspath, (os.path.dirname(source.path), *source.include_dirs))
        options += [f"-I{folder}" for folder in folders if not re.search(r"""[\s"']""", folder)]
    return OpenClSource(text, tuple(options))
