"""A kernel as the rest of halfconv knows it."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from halfconv.diagnostics import Unsupported
from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.hints import Hints
from halfconv.frontend.records import Record
from halfconv.frontend.templates import Template, bracketed
from halfconv.frontend.text import Directive
from halfconv.ir.nodes import Function, Symbol
from halfconv.ir.types import Pointer, Type, innermost


@dataclass
class Kernel:
    """A kernel, or those instantiations of a kernel template that one converted text serves."""

    cursor: Cursor  # The definition that is lowered. For a template, that is one instantiation.
    parameters: tuple[Symbol, ...]  # As declared.
    place: Place  # With any `extern "C"` or `template <...>` of its own.
    records: dict[Symbol, Record]  # For the parameters that are plain structs.
    inputs: tuple[Symbol, ...]  # The parameters, with the members of those structs in their place.
    template: Template | None = None
    function: Function | None = None
    refusal: Unsupported | None = None  # Why there is no `function`.
    hints: Hints = field(default_factory=Hints)
    pragmas: list[Directive] = field(default_factory=list)
    is_overloaded: bool = False  # Another function, or another template, has its name.
    has_namesakes: bool = False  # One of those is a kernel.
    has_siblings: bool = False  # Another `Kernel` stands for other instantiations of its template.
    rearranged: str = ""  # The layouts, in words, if `function` is re-indexed for them.

    def __post_init__(self) -> None:
        # Asked once, because validation runs in threads and libclang is not safe there.
        self.name, self.span = self.cursor.name, self.cursor.span
        self.scope = self.cursor.qualified_name.removesuffix(self.name)  # Such as "outer::inner::".
        self.declaration = as_written(self.cursor)  # The one of `Program.declarations`.
        self.types = self.cursor.parameter_types

    @property
    def cursors(self) -> list[Cursor]:
        """Every definition that it stands for: what a launch refers to is one of these."""
        return list(self.template.instances) if self.template else [self.cursor]

    def explicit_arguments(self, instance: Cursor | None = None) -> str:
        """What follows the name of an entry or of the launcher, for one of `cursors`: `<float, 16>` or ""."""
        if self.template is None or not self.template.arguments:
            return ""
        return bracketed(self.template.instances[instance] if instance else self.template.arguments)

    @property
    def label(self) -> str:
        """Its name, with what tells it from the other kernels of that name."""
        arguments = self.explicit_arguments() * self.has_siblings
        return self.name + arguments + f"({', '.join(self.types)})" * self.has_namesakes

    @property
    def home(self) -> tuple[str, int, str]:
        """The same for all the kernels of one template, in every file that includes it."""
        place = self.template.cursor.place if self.template else self.place
        return os.path.realpath(place.file), place.start, self.name

    def has_buffer_of(self, elements: Collection[Type]) -> bool:
        return any(isinstance(one.type, Pointer) and innermost(one.type) in elements for one in self.inputs)


def as_written(definition: Cursor) -> Cursor:
    return (definition.template if definition.is_implicit_instantiation else None) or definition


def tell_apart(kernels: Sequence[Kernel]) -> None:
    """Leaves no instantiation of a template to two kernels. They may come from several programs."""
    families = defaultdict(list)
    for kernel in kernels:
        if kernel.template:
            families[kernel.home].append((kernel, kernel.template))
    for family in families.values():
        for position, (kernel, template) in enumerate(family):
            kernel.has_siblings = len(family) > 1
            template.has_rivals = sum(bool(one.function) for one, _ in family) > 1
            template.leave_to([earlier for _, earlier in family[:position]])
