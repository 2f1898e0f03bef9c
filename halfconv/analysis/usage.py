"""The part that each integer, coordinate and integer buffer plays in a kernel's accesses."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Literal

from halfconv.analysis.accesses import Access, element_bytes, trace
from halfconv.analysis.buffers import Buffers
from halfconv.analysis.conditions import Operation
from halfconv.analysis.polynomial import Atom, Polynomial, constant_value
from halfconv.analysis.relations import Dim3, Setting, is_fixed_at_launch
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function, Symbol
from halfconv.ir.traverse import contains, find, module_variables, reads, walk
from halfconv.ir.types import Scalar, bits_of, count_of, element_of, is_integer, vector_of

# `i < bound`, `i * row`, `i / divisor`, `x[i + offset]` and `i > margin`; `(TILE - inset) * i`,
# `size / parts`, `1 << shift`, `for (i = threadIdx.x; ...; i += block)`, and `if (position < size)`.
Role = Literal["bound", "row", "divisor", "offset", "margin", "inset", "parts", "block", "shift", "position"]

LARGEST_TILE = 4096
SHARE = 32  # Elements in each of the parts that a size is divided into.
_BUILT_IN = re.compile(r"((un)?signed|char|short|int|long| )+")
LONG_ROW = 256


class Usage:
    def __init__(self, function: Function) -> None:
        found = trace(function)
        distinct = {(one.buffer, one.writes, one.index, one.conditions): one for one in found.accesses}
        self.function, self.assertions = function, found.assertions
        self.accesses = [one for one in distinct.values() if one.buffer.space != "shared"]
        self.shared = [one for one in distinct.values() if one.buffer.space == "shared"]
        self.uses_warps = contains(function.body, ir.Collective)
        is_foreign = any(one.effects == "any" for one in find(function.body, ir.Foreign))
        self.cooperates = (
            bool(self.shared) or self.uses_warps or is_foreign or contains(function.body, ir.Barrier)
        )
        self.integers = [s for s in (*function.parameters, *module_variables(function)) if is_integer(s.type)]
        coordinates = find(function.body, ir.Coordinate)
        self._coordinates = {(node.name, node.axis.replace(ir.ALL_AXES, "x")) for node in coordinates}
        self._indices = [access.index for access in self.accesses]
        tests = (test for access in distinct.values() for test in access.conditions)
        self._tests = list(dict.fromkeys(leaf.value for test in tests for leaf in test.leaves))
        self.polynomials = self._indices + self._tests
        asserted = [leaf.value for test in self.assertions for leaf in test.leaves]
        atoms = {atom for value in self.polynomials + asserted for atom in value.all_atoms}
        self._operations: list[Operation] = [
            atom.detail for atom in sorted(atoms) if atom.kind == "operation"
        ]

    def reads(self, coordinate: str, axis: str) -> bool:
        """Warp operations tell threads apart, even where nothing else does."""
        is_implied = self.uses_warps and (coordinate, axis) == ("threadIdx", "x")
        return is_implied or (coordinate, axis) in self._coordinates

    @property
    def axes(self) -> list[str]:
        return [axis for axis in "xyz" if self.reads("threadIdx", axis) or self.reads("blockIdx", axis)]

    @property
    def loops(self) -> int:
        return max((len(access.counters) for access in self.accesses), default=0)

    @property
    def dimensions(self) -> int:
        """The power to which the work grows with the sizes, were every loop as long as one."""
        return self._power(self.loops)

    @property
    def growth(self) -> int:
        """The same without the loops of a fixed length, unless that is as long as a row."""
        tests = (test.substituted(constant_value) for test in self._tests)
        ends = (test for test in tests if all(factor < 0 for atoms, factor in test.terms if atoms))
        short = (test for test in ends if all(atoms or 0 < end < LONG_ROW for atoms, end in test.terms))
        fixed = {atom for test in short if len(test.all_atoms) == 1 for atom in test.all_atoms}
        return self._power(max((len(set(one.counters) - fixed) for one in self.accesses), default=0))

    def _power(self, loops: int) -> int:
        grid_strides = sum(self.reads("gridDim", axis) for axis in "xyz")
        tested, indexed = _degree(self._tests), _degree(self._indices)
        # In `row < B * T` and `x[row * C + i]`, no one term shows all three.
        degree = max(tested, indexed, min(tested + indexed, 3) if self.cooperates else 0)
        return max(len(self.axes) + max(loops - grid_strides, 0), degree, 1 + self._has_long_rows)

    @property
    def _has_long_rows(self) -> bool:
        """Whether a constant row length multiplies the size of a buffer, as in `a[i * 2048 + j]`."""
        terms = (term for index in self._indices for term in index.substituted(constant_value).terms)
        rows = [factors for factors, length in terms if abs(length) >= LONG_ROW]
        rows = [factors for factors in rows if Atom("gridDim.x") not in factors]
        return any(atom.kind == "counter" or "threadIdx" in atom.name for factors in rows for atom in factors)

    @cached_property
    def roles(self) -> dict[str, set[Role]]:
        roles: dict[str, set[Role]] = defaultdict(set)

        def note(atoms: Iterable[Atom], role: Role) -> None:
            for atom in atoms:
                roles[atom.name].add(role)
                if atom.kind == "operation" and atom.detail.op in ("/", ">>") and is_fixed_at_launch(atom):
                    note(atom.detail.operands[0].atoms, role)  # `n / 4` plays the part that `n` would.

        operations = self._operations
        for operation in operations:
            if operation.op in ("/", "%"):
                note(operation.operands[1].all_atoms, "divisor")
            if operation.op in ("<<", ">>"):
                note(operation.operands[1].atoms, "shift")
            if _divides_a_size(operation):
                note(operation.operands[1].atoms, "parts")
        for index in self._indices + [operation.operands[0] for operation in operations]:
            for monomial, _ in index.terms:
                note(monomial, "offset" if all(map(is_fixed_at_launch, monomial)) else "row")
        terms = [term for index in self._indices for term in index.terms]
        added = {atom for atoms, factor in terms if factor > 0 for atom in atoms}
        note({atom for atoms, _ in terms for atom in atoms} - added, "inset")
        for test in self._tests:
            rising = [atom for monomial, sign in test.terms if sign > 0 for atom in monomial]
            falling = [atom for monomial, sign in test.terms if sign < 0 for atom in monomial]
            note(falling, "margin")
            are_two_parameters = [[atom.kind for atom in side] for side in (rising, falling)] == [
                ["parameter"]
            ] * 2
            if not all(map(is_fixed_at_launch, falling)):
                note(rising, "bound")
            elif are_two_parameters and roles[falling[0].name] & {"offset", "row"}:
                note(falling, "position")
                note(rising, "bound")
            if (
                self.cooperates
                and (Atom("threadIdx.x"),) in dict(test.terms)
                and Atom("blockIdx.x") not in test.atoms
            ):
                steps = (m for m, _ in test.terms if sorted(a.kind for a in m) == ["counter", "parameter"])
                note((atom for step in steps for atom in step), "block")
        return roles

    @cached_property
    def pinned(self) -> dict[str, int]:
        """The values that assertions such as `assert(blockDim.x == 256)` demand."""
        values = (test.value.substituted(constant_value) for test in self.assertions if test.op == "=")
        return {
            atom.name: -value.offset * slope
            for value in values
            if len(value.atoms) == 1
            for atom in value.atoms
            if (slope := dict(value.terms).get((atom,))) in (1, -1)
        }

    def is_guarded(self, axis: str) -> bool:
        """Whether a test compares the block's index with a parameter."""
        tests = (test.atoms for test in self._tests if Atom(f"blockIdx.{axis}") in test.atoms)
        return any(atom.kind == "parameter" for atoms in tests for atom in atoms)

    def breaks_assertion(self, setting: Setting) -> bool:
        return any(setting.holds(test) is False for test in self.assertions)

    @cached_property
    def pitches(self) -> dict[str, int]:
        """The parameters that are a row's length in bytes, each with the size of the largest element."""
        rows = (set(atoms) for one in self._operations if one.of_bytes for atoms, _ in one.operands[0].terms)
        factors = [{atom.name for atom in atoms if atom.kind == "parameter"} for atoms in rows]
        names = {name for found in factors if len(found) == 1 for name in found}
        sizes = (element_bytes(one.node.base.type) * vector_length(one) for one in self.accesses)
        return dict.fromkeys(names, max(sizes, default=1))

    @cached_property
    def handles(self) -> list[str]:
        """The wide integers that only foreign code looks at, such as texture objects."""
        handed = reads(
            one
            for call in find(self.function.body, ir.Foreign)
            for one in call.arguments
            if isinstance(one, ir.Read)
        )
        return [
            one.name
            for one in self.integers
            if one in handed and bits_of(one.type) == 64 and not self.roles[one.name]
        ]

    @cached_property
    def enumerations(self) -> dict[str, list[int]]:
        """For each parameter of an enumerated type, the values that it is compared with."""
        tests = [one for one in find(self.function.body, ir.Binary) if one.op in ("==", "!=")]
        found = {}
        for symbol in self.integers:
            if isinstance(symbol.type, Scalar) and not _BUILT_IN.fullmatch(symbol.type.name):
                literals = find([test for test in tests if reads(test) == {symbol}], ir.Literal)
                values = sorted({int(literal.value) for literal in literals})
                found[symbol.name] = (
                    values
                    if len(values) > 1
                    else sorted({0, *(filter(None, values) if any(values) else [1])})
                )
        return found

    def granules(self, block: Dim3) -> dict[str, int]:
        """What each size must be a multiple of, if the tiles that walk it are all to be whole."""
        setting, found = Setting(block), defaultdict[str, int](lambda: 1)

        def fixed(value: Polynomial) -> Polynomial:
            return value.substituted(constant_value).substituted(setting.value_of)

        def note(value: Polynomial, granule: int) -> None:
            for atom in value.all_atoms:
                if atom.kind == "parameter" and 0 < math.lcm(found[atom.name], granule) <= LARGEST_TILE:
                    found[atom.name] = math.lcm(found[atom.name], granule)

        for value in map(fixed, self.polynomials):
            for atoms, factor in value.terms:
                if sum(atom.kind == "counter" or "blockIdx" in atom.name for atom in atoms) == 1:
                    note(value, abs(factor))
        for operation in self._operations:
            size, divisor = map(fixed, operation.operands)
            if _divides_a_size(operation):
                note(size, 2 * SHARE)
            elif operation.op in ("/", "%", ">>") and all(map(is_fixed_at_launch, size.atoms)):
                by = divisor.constant or 1
                note(size, 1 << min(abs(by), 20) if operation.op == ">>" else abs(by))
        return {name: granule for name, granule in found.items() if granule > 1}

    def jump(self, axis: str, block: Dim3) -> int:
        """How many rows or elements one block covers."""
        setting, position, jumps = Setting(block), Atom(f"blockIdx.{axis}"), [1]
        for access in self.accesses:
            inner = (one.detail.operands[0] for one in access.index.all_atoms if one.kind == "operation")
            for value, scale in ((access.index, vector_length(access)), *((one, 1) for one in inner)):
                slope = with_unit_parameters(value.substituted(setting.value_of)).slope(position)
                jumps.append(abs((slope or Polynomial()).constant or 0) // scale)
        return max(jump for jump in jumps if jump <= LARGEST_TILE)

    def tile(self, axis: str) -> int | None:
        """The block size that the code assumes, as in `blockIdx.x * TILE`, or `k += TILE` in a loop."""
        values = list(map(with_unit_parameters, self.polynomials))
        counters = sorted({atom for value in values for atom in value.atoms if atom.kind == "counter"})
        for outer in (*counters, Atom(f"blockIdx.{axis}")):
            for value in self.polynomials:
                slopes = [value.slope(atom) or Polynomial() for atom in (outer, Atom(f"threadIdx.{axis}"))]
                sizes = [{atom for atom in one.atoms if atom.kind == "parameter"} for one in slopes]
                if outer.kind == "counter" and sizes[0] != sizes[1]:  # The loop runs along another axis.
                    continue
                jump, step = (with_unit_parameters(slope).constant for slope in slopes)
                if jump and step and 1 < jump // step <= 1024:
                    return jump // step
        return None

    def holds_indices(self, buffer: Symbol) -> bool:
        return any(atom.detail is buffer for index in self._indices for atom in index.all_atoms)

    def holds_bits(self, buffer: Symbol) -> bool:
        """Whether its words are shifted down or mixed, as packed pixels and random bits are."""
        body, buffers, holders = self.function.body, Buffers(self.function), {buffer}

        def is_word(value: ir.Expr) -> bool:
            if isinstance(value, ir.Load):
                return bool(buffers.of(value.base) & holders)
            is_read = isinstance(value, ir.Read) and value.symbol in holders
            return is_read or (
                isinstance(value, ir.Convert) and is_integer(value.type) and is_word(value.operand)
            )

        for node in walk(body):
            if isinstance(node, ir.Declare | ir.Assign | ir.Store) and node.value and is_word(node.value):
                holders |= buffers.of(node.base) if isinstance(node, ir.Store) else {node.symbol}
        mixed = (one for one in find(body, ir.Binary) if one.op in ("^", ">>"))
        steers = any(atom.detail is buffer for value in self.polynomials for atom in value.all_atoms)
        return not steers and any(
            is_word(one.left) or (one.op == "^" and is_word(one.right)) for one in mixed
        )

    def holds_loop_bounds(self, buffer: Symbol) -> bool:
        looped = (test for test in self._tests if any(atom.kind == "counter" for atom in test.atoms))
        return any(atom.detail is buffer for test in looped for atom in test.atoms)


def with_unit_parameters(value: Polynomial) -> Polynomial:
    """With 1 for each parameter, so that a row counts as one element."""

    def value_of(atom: Atom) -> int | None:
        return {"constant": atom.detail, "parameter": 1}.get(atom.kind)

    return value.substituted(value_of)


def vector_length(access: Access) -> int:
    """Of the vector that it takes one element of."""
    base = access.node.base
    return (
        count_of(element_of(base.base.type)) if isinstance(base, ir.Row) and vector_of(base.base.type) else 1
    )


def _degree(values: Iterable[Polynomial]) -> int:
    monomials = (monomial for value in values for monomial, _ in value.terms)
    return max((sum(atom.kind == "parameter" for atom in factors) for factors in monomials), default=0)


def _divides_a_size(operation: Operation) -> bool:
    kinds = [{atom.kind for atom in operand.atoms} for operand in operation.operands]
    return (
        operation.op in ("/", "%")
        and kinds == [{"parameter"}, {"parameter"}]
        and not operation.operands[0].atoms & operation.operands[1].atoms
    )
