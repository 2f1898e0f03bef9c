"""Writes out the helpers that converted OpenCL kernels use."""

from collections.abc import Iterable
from string import Template

from halfconv.emit.helpers import read_sections
from halfconv.emit.layout import wrapped
from halfconv.emit.vectors import members_text
from halfconv.ir.types import Array, Scalar, is_narrow

PREFIX = "halfconv_"


class Helpers:
    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}  # By name, each after those that it needs.

    def use(self, section: str, *endings: object, **words: object) -> str:
        """The name of one instance, which `endings` tell from the others."""
        name = PREFIX + section
        for ending in filter(None, map(str, endings)):
            name += ending if ending.isdigit() and not name[-1].isdigit() else f"_{ending}"
        if name not in self.definitions:
            code = Template(read_sections("opencl/helpers.cl")[section][1]).substitute(words, name=name)
            self._define(name, code)
        return name

    def vector(self, array: Array) -> str:
        """The struct that stands for a narrowed vector in memory."""
        assert array.vector and isinstance(array.element, Scalar)
        name = array.vector.name.replace("::", "_")
        size = array.vector.alignment * array.element.bits // 8
        alignment = f" __attribute__((aligned({size})))" * (array.vector.alignment > 1)
        element = "ushort" if is_narrow(array.element) else array.element.name
        self._define(name, f"typedef struct {members_text(array.vector.members, element)}{alignment} {name};")
        return name

    def _define(self, name: str, code: str) -> None:
        # Two structs of the user's may differ only in case.
        guard = f"HALFCONV_HAS_{name.removeprefix(PREFIX)}"
        lines = (part for line in code.splitlines() for part in ([line] if "//" in line else wrapped(line)))
        self.definitions[name] = "\n".join([f"#ifndef {guard}", f"#define {guard}", *lines, "#endif"])


def opencl_block(definitions: Iterable[str]) -> str:
    heading = "// Helpers for the kernels that halfconv converted. The guards let converted files share them."
    distinct = list(dict.fromkeys(definitions))
    return "\n".join([heading, *distinct, "", ""]) if distinct else ""
