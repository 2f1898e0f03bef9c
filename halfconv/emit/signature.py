"""An entry's parameters as they are declared, with the members of each struct put together again."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from halfconv.emit.records import Variant
from halfconv.frontend.program import Kernel, Program
from halfconv.ir.nodes import Function, Symbol
from halfconv.ir.types import Opaque, Type
from halfconv.plan import Plan


def variants_of(kernel: Kernel, plan: Plan) -> dict[Symbol, Variant]:
    """For each struct parameter."""
    return {
        symbol: Variant(
            record, frozenset(path for path in record.buffers if f"{symbol.name}.{path}" in plan.narrowed)
        )
        for symbol, record in kernel.records.items()
    }


class Signature:
    def __init__(self, program: Program, kernel: Kernel, plan: Plan) -> None:
        self.program, self.kernel, self.variants = program, kernel, variants_of(kernel, plan)

    def parameters(self, entry: Function, on_device: bool = False) -> tuple[Symbol, ...]:
        """Only a kernel may say `__grid_constant__`."""
        separate = (symbol for symbol in entry.parameters if "." not in symbol.name)
        declared = [
            self._struct(symbol, on_device) if symbol in self.variants else next(separate)
            for symbol in self.kernel.parameters
        ]
        return (*declared, *separate)

    def _struct(self, symbol: Symbol, on_device: bool) -> Symbol:
        name = self.variants[symbol].name
        cursor = self.kernel.cursor.arguments[self.kernel.parameters.index(symbol)]
        is_authors = not self.variants[symbol].narrowed and re.fullmatch(r"[\w: ]+", cursor.type_spelling)
        spelling = cursor.type_spelling if is_authors else self._from_kernel(name)
        code = self.program.text_of(cursor.place.file).snippet(cursor.place.start, cursor.place.end)
        words = " ".join([code, *(macro.body for macro in self.program.macros.used_by(code))])
        attribute = "__grid_constant__ " * (on_device and symbol.const and "__grid_constant__" in words)
        return replace(symbol, type=Opaque(name), spelling=attribute + spelling)

    def _from_kernel(self, qualified: str) -> str:
        """The kernel's namespace may have a struct of its own by that name."""
        scope = self.kernel.scope
        return qualified.removeprefix(scope) if qualified.startswith(scope) else f"::{qualified}"

    def early_types(self, entry: Function, spell: Callable[[Type], str]) -> Iterator[str]:
        """For a prototype, which may stand above the definition of a struct beside the kernel."""
        for original, symbol in zip(self.kernel.parameters, self.parameters(entry), strict=True):
            variant = self.variants.get(original)
            name = variant.name.rpartition("::")[2] if variant else ""
            if variant and variant.narrowed and variant.name == self.kernel.scope + name:
                yield f"{variant.record.head.split()[0]} {name}"
            else:
                yield self._from_kernel(variant.name) if variant else spell(symbol.type)
