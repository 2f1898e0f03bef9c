"""The part that each integer, coordinate and integer buffer plays in a kernel's accesses."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Literal

from halfconv.analysis.accesses import Access
from halfconv.analysis.polynomial import Atom, Polynomial, constant_value
from halfconv.analysis.relations import is_fixed_at_launch
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function, Symbol
from halfconv.ir.traverse import find, module_variables
from halfconv.ir.types import is_integer

# `i < bound`, `i * row`, `i / divisor`, `x[i + offset]` and `i > margin`.
Role = Literal["bound", "row", "divisor", "offset", "margin"]

LONG_ROW = 256


class Usage:
    def __init__(self, function: Function, accesses: Sequence[Access]) -> None:
        distinct = {(one.buffer, one.writes, one.index, one.conditions): one for one in accesses}
        self.function, self.accesses = function, list(distinct.values())
        self.integers = [s for s in (*function.parameters, *module_variables(function)) if is_integer(s.type)]
        self._coordinates = {(node.name, node.axis) for node in find(function.body, ir.Coordinate)}
        self._indices = [access.index for access in self.accesses]
        tests = (test for access in self.accesses for test in access.conditions)
        self._tests = list(dict.fromkeys(leaf.value for test in tests for leaf in test.leaves))

    def reads(self, coordinate: str, axis: str) -> bool:
        return (coordinate, axis) in self._coordinates

    @property
    def axes(self) -> list[str]:
        return [axis for axis in "xyz" if self.reads("threadIdx", axis) or self.reads("blockIdx", axis)]

    @property
    def loops(self) -> int:
        return max((len(access.counters) for access in self.accesses), default=0)

    @property
    def dimensions(self) -> int:
        """The power to which the work grows with the sizes."""
        grid_strides = sum(self.reads("gridDim", axis) for axis in "xyz")
        monomials = (monomial for value in self._indices + self._tests for monomial, _ in value.terms)
        degree = max((sum(atom.kind == "parameter" for atom in factors) for factors in monomials), default=0)
        return max(len(self.axes) + max(self.loops - grid_strides, 0), degree, 1 + self._has_long_rows)

    @property
    def _has_long_rows(self) -> bool:
        """Whether a constant row length multiplies the size of a buffer, as in `a[i * 2048 + j]`."""
        terms = (term for index in self._indices for term in index.substituted(constant_value).terms)
        rows = (factors for factors, length in terms if abs(length) >= LONG_ROW)
        return any(atom.kind == "counter" or "threadIdx" in atom.name for factors in rows for atom in factors)

    @cached_property
    def roles(self) -> dict[str, set[Role]]:
        roles: dict[str, set[Role]] = defaultdict(set)

        def note(atoms: Iterable[Atom], role: Role) -> None:
            for atom in atoms:
                roles[atom.name].add(role)

        atoms = {atom for value in self._indices + self._tests for atom in value.all_atoms}
        operations = [atom.detail for atom in atoms if atom.kind == "operation"]
        for operation in operations:
            if operation.op in ("/", "%"):
                note(operation.operands[1].all_atoms, "divisor")
        for index in self._indices + [operation.operands[0] for operation in operations]:
            for monomial, _ in index.terms:
                note(monomial, "offset" if all(map(is_fixed_at_launch, monomial)) else "row")
        for test in self._tests:
            rising = [atom for monomial, sign in test.terms if sign > 0 for atom in monomial]
            falling = [atom for monomial, sign in test.terms if sign < 0 for atom in monomial]
            note(falling, "margin")
            if not all(map(is_fixed_at_launch, falling)):
                note(rising, "bound")
        return roles

    def tile(self, axis: str) -> int | None:
        """The block size that the code assumes, as in `blockIdx.x * TILE`, or `k += TILE` in a loop."""

        def value_of(atom: Atom) -> int | None:
            return {"constant": atom.detail, "parameter": 1}.get(atom.kind)

        values = [value.substituted(value_of) for value in self._indices + self._tests]
        counters = sorted({atom for value in values for atom in value.atoms if atom.kind == "counter"})
        for outer in (*counters, Atom(f"blockIdx.{axis}")):
            for value in values:
                jump = (value.slope(outer) or Polynomial()).constant
                step = (value.slope(Atom(f"threadIdx.{axis}")) or Polynomial()).constant
                if jump and step and 1 < jump // step <= 1024:
                    return jump // step
        return None

    def holds_indices(self, buffer: Symbol) -> bool:
        return any(atom.detail is buffer for index in self._indices for atom in index.all_atoms)

    def holds_loop_bounds(self, buffer: Symbol) -> bool:
        looped = (test for test in self._tests if any(atom.kind == "counter" for atom in test.atoms))
        return any(atom.detail is buffer for test in looped for atom in test.atoms)
