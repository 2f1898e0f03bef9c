"""What reading the host code finds: cells, and the places whose text depends on their formats."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from halfconv.diagnostics import Span
from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.program import Kernel
from halfconv.host.cells import Cell, Reason
from halfconv.host.shapes import RECORDS, Shape, Shapes, Struct
from halfconv.host.words import Words
from halfconv.ir.types import DOUBLE, innermost

Mark = Literal[
    "float",  # It has floating-point elements,
    "single",  # of this precision
    "double",  # or of this.
    "other type",  # It is cast to or from anything else,
    "other data",  # or to or from a pointer to something other than bytes.
    "host",  # Where the pointer may come from.
    "managed",
    "unknown",
    "stepped",  # A pointer to the pointer is moved or subscripted.
]
Direction = Literal["upload", "download", "device", "host", "inferred", "computed"]


@dataclass(eq=False)
class Routine:
    """A host function."""

    definition: Cursor
    place: Place  # Its text, which the instantiations of a template share.
    prototypes: list[Cursor]
    is_copyable: bool  # Whether callers with other formats can be given a copy under another name.
    is_generic: bool  # Whether its text is a template's, which is never changed.
    instances: list["Instance"] = field(default_factory=list)
    is_called_from_afar: bool = False  # It is a template's instance, and a caller has only its prototype.
    is_shared: bool = False  # Files that are not converted define it too, so its text is never changed.
    outermost: "Instance | None" = None  # The one that has no caller of its own.


@dataclass(eq=False)
class Instance:
    """A function as one call sees it. A wrapper is read anew for each, so that its buffers stay apart."""

    routine: Routine
    depth: int
    parameters: list[Cell | None] = field(default_factory=list)
    result: Cell | None = None
    callers: list["Call"] = field(default_factory=list)
    is_exposed: bool = False  # Code that is not followed may call it.
    is_entry: bool = False  # It is main, or another file is likely to call it.


@dataclass(eq=False)
class Site:
    instance: Instance | None
    cursor: Cursor
    in_loop: bool

    def is_reached(self, passed: tuple["Site", ...] = ()) -> bool:
        """Not so in a function that nothing calls."""
        if self.instance is None or self.instance.is_entry:
            return True
        return self not in passed and any(call.is_reached((*passed, self)) for call in self.instance.callers)

    def repeats(self, passed: tuple["Site", ...] = ()) -> bool:
        callers = self.instance.callers if self.instance else []
        if self in passed or self.in_loop or len(callers) > 1:
            return True
        return any(call.repeats((*passed, self)) for call in callers)

    def calls(self) -> Iterator["Site"]:
        """Itself and the calls that lead to it, for as long as there is one way."""
        site: Site | None = self
        passed = set[Site]()
        while site and site not in passed:
            yield site
            passed.add(site)
            site = site.instance.callers[0] if site.instance and len(site.instance.callers) == 1 else None


@dataclass(eq=False)
class Declared(Site):
    """Declarators that share the words of their type, as in `float *x, *y, sum;`."""

    declarators: list[tuple[Cursor, Cell | None]]
    can_split: bool
    model: Cursor | None = None  # Has the type that the prototype of a template leaves open.


@dataclass(eq=False)
class TypeNamed(Site):
    """A cast, a `new` or a temporary."""

    cell: Cell | None


@dataclass(eq=False)
class Measured(Site):
    """A `sizeof`, with the cell of the buffer if it measures an element."""

    cell: Cell | None


@dataclass(eq=False)
class Sized(Site):
    """A call with a count of the buffer's bytes as its argument at `position`."""

    cell: Cell
    position: int


@dataclass(eq=False)
class Allocation(Sized):
    pass


@dataclass(frozen=True)
class End:
    """One side of a copy."""

    cell: Cell
    cursor: Cursor
    element: str  # "float", "void" or "other", as written.


@dataclass(eq=False)
class Copy(Site):
    to: End | None  # None for a `__device__` or `__constant__` variable.
    source: End | None
    direction: Direction

    @property
    def ends(self) -> list[End]:
        return [end for end in (self.to, self.source) if end]


@dataclass(eq=False)
class Launch(Site):
    kernel: str  # Its key.
    arguments: list[Cell | None]


@dataclass(eq=False)
class Tuning(Site):
    """A call that sets something for a kernel, which its converted entries need too."""

    kernel: str
    reference: Cursor  # The expression that names the kernel.
    helper: Literal["set_attribute", "set_cache_config"]


@dataclass(eq=False)
class DeviceChosen(Site):
    number: int | float | None


@dataclass(eq=False)
class Call(Site):
    callee: Instance


@dataclass(frozen=True)
class Variable:
    cell: Cell
    declaration: Cursor
    instance: Instance | None  # That of a local.


@dataclass
class Facts:
    words: Words
    ambiguous: set[str]  # The identities that several files have a definition for.
    bases: set[str]  # Those of the structs that others derive from.
    with_doubles: bool
    sites: list[Site] = field(default_factory=list)
    escapes: list[tuple[Cell, Reason]] = field(default_factory=list)
    marks: list[tuple[Cell, Mark]] = field(default_factory=list)
    offsets: list[tuple[Cell, Span]] = field(
        default_factory=list
    )  # Where a pointer leaves its buffer's start.
    names: list[tuple[Cell, int, str]] = field(default_factory=list)  # With the depth of calls.
    variables: list[Variable] = field(default_factory=list)
    objects: list[tuple[Cell, Struct]] = field(default_factory=list)  # Of plain structs.
    member_addresses: list[tuple[Cell, Cell, Span]] = field(default_factory=list)  # With the object's cell.
    made_holders: list[tuple[Cell, Cell, Span]] = field(default_factory=list)  # Cast from a call's `void *`.
    forward: list[tuple[Struct, Cursor]] = field(default_factory=list)  # Declarations with no members.
    frozen: set[Struct] = field(default_factory=set)  # Plain structs whose definitions must not change.
    shared: dict[str, Cell] = field(default_factory=dict)  # Of globals and of other classes, by key.
    kernels: dict[str, tuple[Kernel, Cursor]] = field(default_factory=dict)  # By the key of each `cursors`.
    templates: dict[tuple[str, str], list[Cursor]] = field(default_factory=dict)  # Declarations, by unit.
    # These four are about kernels, by key.
    unchangeable: dict[str, Reason] = field(default_factory=dict)  # Their launches must keep the original.
    resident: dict[str, Span] = field(default_factory=dict)  # It asks how many blocks can run at once.
    pointed_to: set[str] = field(default_factory=set)
    tuned_by_pointer: Span | None = None
    capture: Span | None = None  # Where it records a stream into a graph.

    device_code: list[Place] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.shapes = Shapes(self.key, self.bases, self.with_doubles)

    def key(self, declaration: Cursor) -> str:
        """One for each thing. Clang's identity is the same for two files' statics, and for two mains."""
        identity = declaration.identity
        if (
            declaration.is_internal
            and not declaration.has("CUDAGLOBAL_ATTR")
            and declaration.kind not in RECORDS
        ):
            return f"{identity} in {declaration.unit}"
        definition = declaration.referenced or declaration
        is_ambiguous = declaration.is_internal or (identity in self.ambiguous and definition.is_definition)
        return f"{identity} at {self.words.real(definition.place).file}" if is_ambiguous else identity

    def kernel_key(self, kernel: Cursor) -> str:
        """Instantiations share one if they share a converted text."""
        key = self.key(kernel)
        return self.key_of(self.kernels[key][0]) if key in self.kernels else key

    def key_of(self, kernel: Kernel) -> str:
        return self.key(next(iter(kernel.cursors), kernel.cursor))

    def prototype_seen(self, reference: Cursor) -> Cursor | None:
        """The declaration by which an expression knows a kernel, unless that is the definition."""
        seen = reference.declaration
        if seen and seen.template:
            first, *later = self.templates.get((seen.unit, seen.template.identity), [seen.template])
            at = reference.place
            is_above = any(
                one.is_definition and one.place.file == at.file and one.place.end <= at.start for one in later
            )
            seen = None if is_above else first
        return seen if seen and not seen.is_definition else None

    def escape(self, cell: Cell | None, text: str, span: Span) -> None:
        if cell:
            self.escapes.append((cell, Reason(text, span)))

    def class_cell(self, struct: Struct) -> Cell:
        key = self.key(struct.definition)
        if key not in self.shared:
            cell = self.shared[key] = Cell()
            for base in struct.bases:
                cell.member(f"<{base.definition.identity}>").join(self.class_cell(base))
            self._link_members(cell, struct, ())
        return self.shared[key]

    def fresh(self, struct: Struct | None = None, above: tuple[Struct, ...] = ()) -> Cell:
        if struct and not struct.plain:
            return self.class_cell(struct)
        cell = Cell()
        if struct and struct not in above:
            self.objects.append((cell, struct))
            self._link_members(cell, struct, (*above, struct))
        return cell

    def _link_members(self, cell: Cell, struct: Struct, above: tuple[Struct, ...]) -> None:
        for name, shape in struct.fields.items():
            cell.member(name).join(self.fresh(shape.struct, above))
            self.mark_elements(cell.member(name), shape)

    def mark_elements(self, cell: Cell, shape: Shape) -> None:
        if shape.element:
            self.marks.append((cell, "float"))
            self.marks.append((cell, "double" if innermost(shape.element) == DOUBLE else "single"))

    def is_device_code(self, place: Place) -> bool:
        return any(place in function for function in self.device_code)
