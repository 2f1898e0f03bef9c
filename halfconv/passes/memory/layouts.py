"""Where a buffer's elements lie on the device, if that is not where the author put them.

Element `j` of row `i` goes to `(i / height * pitch + j) * height + i % height`. With a height of 32, that
transposes each panel of 32 rows, and so turns an array of structs into arrays of 32 of each member. With a
height of 1, a pitch beyond the row's length pads it. Neither needs the number of rows, and each gives every
flat index a place of its own whatever the length is: a poor choice of length is slow, and never wrong.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from halfconv.analysis.accesses import Access
from halfconv.analysis.polynomial import Atom, Polynomial, constant_value
from halfconv.analysis.relations import is_fixed_at_launch
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function
from halfconv.ir.traverse import assigned, find
from halfconv.ir.types import INT, bits_of, is_enumeration

Kind = Literal["panels", "padded"]
PANEL_ROWS = ir.WARP
PITCH_MULTIPLE = 16  # Elements. They fill whole sectors in every format.
Length = ir.Literal | ir.Read  # Of a row: a constant, or a parameter that the kernel does not change.


@dataclass(frozen=True)
class Layout:
    """As one kernel knows it."""

    kind: Kind
    length: Length

    def places(self, arguments: Mapping[str, float]) -> "Places":
        length = self.length
        return Places.of(
            self.kind, int(arguments[length.symbol.name] if isinstance(length, ir.Read) else length.value)
        )

    def __str__(self) -> str:
        length = self.length
        return described(
            self.kind, length.symbol.name if isinstance(length, ir.Read) else length.name or str(length.value)
        )


def described(kind: Kind, length: str) -> str:
    if kind == "panels":
        return f"rows of {length} transposed in panels of {PANEL_ROWS}"
    return f"rows of {length} padded to a multiple of {PITCH_MULTIPLE}"


@dataclass(frozen=True)
class Places:
    """A layout at run time, as `halfconv::layout` has it in generated code."""

    length: int
    height: int
    pitch: int

    @staticmethod
    def of(kind: Kind, length: int) -> "Places":
        length = max(length, 1)
        if kind == "panels":
            return Places(length, PANEL_ROWS, length)
        return Places(length, 1, -(-length // PITCH_MULTIPLE) * PITCH_MULTIPLE)

    @property
    def is_worthwhile(self) -> bool:
        """Whether it moves anything, and pads no row that is shorter than a warp."""
        return self.length > 1 if self.height > 1 else ir.WARP < self.length < self.pitch

    def __getitem__(self, index: Any) -> Any:
        """Of one flat index, or of an array of them."""
        row, column = divmod(index, self.length)
        return (row // self.height * self.pitch + column) * self.height + row % self.height

    def room(self, count: int) -> int:
        """The elements that the first `count` are spread over."""
        return -(-count // (self.height * self.length)) * self.height * self.pitch


def suggested(function: Function, accesses: Iterable[Access]) -> Iterator[tuple[Layout, Access]]:
    """The layouts under which an access might touch fewer sectors."""
    for access in accesses:
        stride = access.lane_stride
        if stride is None or not stride.terms or not all(map(is_fixed_at_launch, stride.atoms)):
            continue
        if stride.constant not in (1, -1):
            if length := _length(function, stride):
                yield Layout("panels", length), access
            continue
        for atom in sorted(access.index.atoms):
            is_row = atom.kind != "coordinate" or not atom.name.endswith(".x") or atom.name == "blockIdx.x"
            step = access.index.slope(atom) if is_row and not is_fixed_at_launch(atom) else None
            length = _length(function, step) if step else None
            if length and (
                isinstance(length, ir.Read) or Places.of("padded", int(length.value)).is_worthwhile
            ):
                yield Layout("padded", length), access


def _length(function: Function, step: Polynomial) -> Length | None:
    """Of the rows, if `step` leads from one to the next."""
    match step.terms:
        case [([Atom(name, "parameter")], 1 | -1)]:
            symbol = next((one for one in function.parameters if one.name == name), None)  # Or a module's.
            if symbol is None or symbol in assigned(function.body) or is_enumeration(symbol.type):
                return None
            return ir.read(symbol) if bits_of(symbol.type) >= 32 else None
        case [([Atom(name, "constant")], 1 | -1)]:
            named = next((one for one in find(function.body, ir.Literal) if one.name == name), None)
            if not (named and is_enumeration(named.type)):
                return named if named and 1 < named.value <= INT.limits[1] else None
    value = abs(step.substituted(constant_value).constant or 0)
    return ir.number(value) if 1 < value <= INT.limits[1] else None
