"""Marks the buffers that a launcher can show to be apart.

k(float *a, float *y, int n)        ->        k(float *restrict a, float *restrict y, int n)
                                              if a[0 .. n * n) and y[0 .. n) share no byte
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import combinations

from halfconv.analysis.accesses import Access, trace
from halfconv.analysis.bounds import Bounds, Unbounded
from halfconv.analysis.buffers import Buffers, holds_pointers
from halfconv.analysis.polynomial import Atom, Polynomial
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Symbol, binary, read
from halfconv.ir.traverse import copied, find, rewrite_body, substitution
from halfconv.ir.types import VOID, innermost
from halfconv.passes.memory.geometry import WIDE, Declined, Extent, wide
from halfconv.passes.memory.positions import Positions, is_huge


class Reach:
    """A kernel's accesses by position, and their bounds as a launcher works them out."""

    def __init__(self, positions: Positions) -> None:
        self.positions, function = positions, positions.function
        self.at = {axis: Atom(symbol.name, "parameter") for axis, symbol in positions.at.items()}
        counts = {self.at[axis]: Atom(one.name, "parameter") for axis, one in positions.threads.items()}
        self.bounds = Bounds(counts)
        own = len(function.parameters) - len(positions.arguments)
        values = (*(wide(read(one)) for one in function.parameters[:own]), *positions.arguments)
        self._values = {one.name: value for one, value in zip(function.parameters, values, strict=True)}
        self._added = {one.name for one in function.parameters[own:]}
        constants = {one.name: wide(one) for one in find(function.body, ir.Literal) if one.name}
        if clashes := sorted(constants.keys() & self._values.keys()):  # Atoms with one name are one quantity.
            raise Declined(f"{clashes[0]} names both a parameter and a constant")
        self._values |= constants
        self._huge = {one.name for one in function.parameters if is_huge(one.type)}
        self._signs: dict[Expr, None] = {}

    @cached_property
    def every_access(self) -> list[Access]:
        function = self.positions.function
        return trace(
            replace(function, parameters=(*function.parameters, *self.positions.at.values()))
        ).accesses

    @property
    def accesses(self) -> list[Access]:
        return [access for access in self.every_access if access.buffer.space != "local"]

    @property
    def tests(self) -> tuple[Expr, ...]:
        """What the bounds found so far rest on, each after those that it needs."""
        atoms = sorted(self.bounds.positive, key=lambda atom: len(atom.inputs))
        unsure = (atom for atom in atoms if atom.name not in self._added)
        positive = [binary(">", self.expression(Polynomial.of(atom)), wide(0)) for atom in unsure]
        return (*self._signs, *positive)

    def greatest(self, values: Iterable[tuple[Polynomial, Access]], sign: int = 1) -> Expr:
        """Of each value where its access happens; with a sign of -1, the least. Raises Unbounded."""
        direction = Polynomial.of(sign)
        ends = [
            end
            for value, access in values
            for end in self.bounds.greatest(value * direction, access.conditions, access.counters)
        ]
        if len(ends := self.bounds.undominated(ends)) > 3:
            raise Unbounded
        options = (self.expression(end * direction) for end in ends)
        return reduce(lambda a, b: ir.Select(binary("<>"[sign > 0], a, b), a, b, type=WIDE), options)

    def extent(self, buffer: Symbol) -> Extent:
        """Raises Unbounded."""
        own = [access for access in self.accesses if access.buffer is buffer]
        if not own or holds_pointers(buffer.type) or innermost(buffer.type) == VOID:
            raise Unbounded
        first = self.greatest(((access.index, access) for access in own), -1)
        return Extent(
            buffer, first, self.greatest((one.index + Polynomial.of(one.reach), one) for one in own)
        )

    def expression(self, value: Polynomial) -> Expr:
        result: Expr | None = None
        for monomial, coefficient in sorted(value.terms, key=lambda term: (term[1] < 0, -len(term[0]))):
            scale = coefficient if result is None else abs(coefficient)
            factors = [*map(self._factor, monomial), *[wide(scale)] * (scale != 1 or not monomial)]
            term = reduce(lambda a, b: binary("*", a, b), factors)
            result = term if result is None else binary("+" if coefficient > 0 else "-", result, term)
        return result or wide(0)

    def _factor(self, atom: Atom) -> Expr:
        if atom.kind == "operation":
            return binary(atom.detail.op, *map(self.expression, atom.detail.operands))
        if atom.name not in self._values:
            raise Unbounded
        if atom.name in self._huge and atom not in self.bounds.positive:  # SIZE_MAX would be taken for -1.
            self._signs[binary(">=", copied(self._values[atom.name]), wide(0))] = None
        return copied(self._values[atom.name])


@dataclass(frozen=True)
class Restricted:
    function: Function
    tests: tuple[Expr, ...]
    apart: tuple[tuple[Extent, Extent], ...]


def restricted(function: Function, positions: Positions) -> Restricted:
    """`positions` are those of `function`."""
    buffers, reach = Buffers(function), Reach(positions)
    touched = {one for one in buffers.read | buffers.written if one.space == "parameter"}
    # A pointer may reach a module's variable, whose address no launcher has.
    touched |= {one for one in buffers.read | buffers.written if one.space == "module" and not one.const}
    ordered = [*(one for one in function.buffers if one in touched), *(touched - set(function.buffers))]
    rivals = [
        pair
        for pair in combinations(ordered, 2)
        if buffers.written.intersection(pair) and not any(one.restrict for one in pair)
    ]
    extents: dict[Symbol, Extent] = {}
    for buffer in function.buffers:
        if any(buffer in pair for pair in rivals) and buffer not in buffers.escaped:
            try:
                extents[buffer] = reach.extent(buffer)
            except Unbounded:
                continue
    blocked = {one for pair in rivals if not extents.keys() >= set(pair) for one in pair}
    marked = {one: replace(one, restrict=True) for one in function.buffers if one in touched - blocked}
    apart = tuple((extents[a], extents[b]) for a, b in rivals if a in marked or b in marked)
    parameters = tuple(marked.get(one, one) for one in function.parameters)
    body = rewrite_body(function.body, substitution(marked))
    return Restricted(
        replace(function, parameters=parameters, body=body), reach.tests if apart else (), apart
    )
