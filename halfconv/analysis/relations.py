"""Accesses as isl relations, from block, thread and loop indices to elements.

isl takes no product of two unknowns, and `row * n + column` is one. With `n` fixed by a launch, the
relation is to the flat index. With `n` symbolic, the index is delinearised into `[row, column]`, on
the assumption that a column stays within its row.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import islpy as isl

from halfconv.analysis.accesses import Access
from halfconv.analysis.conditions import Condition, Operation
from halfconv.analysis.polynomial import Atom, Monomial, Polynomial
from halfconv.limits import MAX_OPERATIONS, STEPS_TO_ASK, spend

SECTOR_BYTES, WARP = 32, 32
TYPICAL_BLOCK = (32, 4, 2)  # For questions that are asked before any launch is known.
THREAD = [Atom(f"{name}.{axis}", "coordinate") for name in ("blockIdx", "threadIdx") for axis in "xyz"]
_ISL_WORDS = {"and", "or", "not", "mod", "min", "max", "floor", "ceil", "exists", "true", "false", "rat"}

Dim3 = tuple[int, int, int]


class TooHard(Exception):
    """isl ran out of its budget."""


@dataclass(frozen=True)
class Setting:
    """What is fixed. With no grid, the grid, parameters and macros stay symbolic."""

    block: Dim3
    grid: Dim3 | None = None
    values: Mapping[str, int] = field(default_factory=dict)
    contents: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # The range of integer buffers.

    def value_of(self, atom: Atom) -> int | None:
        name, _, axis = atom.name.partition(".")
        if atom.kind == "coordinate":
            extents = {"blockDim": self.block, "gridDim": self.grid}.get(name)
            return extents["xyz".index(axis)] if extents else None
        if atom.kind == "operation" and atom.detail.op in ("/", "%", ">>", "&", "<<"):
            a, b = (operand.substituted(self.value_of).constant for operand in atom.detail.operands)
            if atom.detail.op == "<<":
                return a << b if a is not None and b is not None and 0 <= b < 31 else None
            if a is not None and b is not None and a >= 0 and b > 0:
                return int({"/": a // b, "%": a % b, ">>": a >> b, "&": a & b}[atom.detail.op])
        if atom.kind == "operation" and atom.detail.op == "choice" and self.grid:
            sides = zip(atom.detail.conditions, atom.detail.operands, strict=True)
            chosen = (side for test, side in sides if self.holds(test))
            return next((side.substituted(self.value_of).constant for side in chosen), None)
        if atom.kind == "constant" and self.grid:
            return int(atom.detail)
        return self.values.get(atom.name) if atom.kind == "parameter" else None

    def holds(self, condition: Condition) -> bool | None:
        """None if that depends on more than the launch."""
        if condition.parts:
            truths, decisive = [self.holds(part) for part in condition.parts], condition.op == "or"
            return decisive if decisive in truths else None if None in truths else not decisive
        value = condition.value.substituted(self.value_of).constant
        if value is None or condition.op == "unknown":
            return None
        return value == 0 if condition.op == "=" else value >= 0


def is_fixed_at_launch(atom: Atom) -> bool:
    if atom.kind == "operation":
        return all(map(is_fixed_at_launch, atom.inputs))
    return atom.kind in ("parameter", "constant") or (atom.kind == "coordinate" and "Dim" in atom.name)


class Relations:
    def __init__(self, accesses: Sequence[Access], setting: Setting) -> None:
        self.accesses, self.setting = accesses, setting
        self._maps: dict[Access, Any] = {}
        self._footprints: dict[object, tuple[float, float] | None] = {}
        self._extents: dict[object, list[int | None]] = {}
        self._names: dict[Monomial, str] = {}
        self._context = isl.Context()
        self._context.set_on_error(isl.on_error.CONTINUE)
        self._context.set_max_operations(MAX_OPERATIONS)

    def ask(self, question: Any, *arguments: Any) -> Any:
        spend(STEPS_TO_ASK)
        self._context.reset_operations()
        try:
            return question(*arguments)
        except isl.Error as error:
            raise TooHard from error

    def of(self, access: Access) -> Any:
        """`[blockIdx, threadIdx, iterations] -> buffer[subscripts]`."""
        if access not in self._maps:
            text = _Writer(self, access).text()
            self._maps[access] = self.ask(isl.Map, text, self._context)
        return self._maps[access]

    def name(self, monomial: Monomial) -> str:
        """An identifier that isl accepts, and that reads like the source."""
        if monomial not in self._names:
            name = re.sub(r"\W+", "_", "_".join(atom.name.partition("#")[0] for atom in monomial), flags=re.A)
            name = name.strip("_") if name.strip("_")[:1].isalpha() else f"v{name}"
            while name in self._names.values() or name.lower() in _ISL_WORDS:
                name += "_"
            self._names[monomial] = name
        return self._names[monomial]

    @cached_property
    def row_lengths(self) -> dict[str, list[Monomial]]:
        """For each buffer, the symbolic factors of its subscripts, outermost first."""
        factors: dict[str, set[Monomial]] = {}
        for access in self.accesses:
            found = factors.setdefault(access.buffer.name, {()})
            for monomial, _ in access.index.substituted(self.setting.value_of).terms:
                fixed = tuple(filter(is_fixed_at_launch, monomial))
                found |= {fixed} if fixed != monomial and not self.setting.grid else set()
        return {name: sorted(found, key=lambda m: (-len(m), m)) for name, found in factors.items()}

    def footprint(self, access: Access) -> tuple[float, float] | None:
        """The least and greatest flat index, which may be infinite; None if the access never happens."""
        index = access.index.substituted(self.setting.value_of)
        # In unrolled code, many accesses differ only by a constant.
        key = index - Polynomial.of(index.offset), access.conditions
        if key not in self._footprints:
            cells = self.ask(self.of(access).range)
            if self.ask(cells.is_empty):
                self._footprints[key] = None
            else:
                ends = self.ask(cells.dim_min_val, 0), self.ask(cells.dim_max_val, 0)
                low, high = (end.to_python() - index.offset if end.is_int() else None for end in ends)
                self._footprints[key] = -math.inf if low is None else low, math.inf if high is None else high
        span = self._footprints[key]
        return span and (span[0] + index.offset, span[1] + index.offset + access.reach - 1)

    def extents(self, access: Access) -> list[int | None]:
        """How many values each block, thread and loop index takes, for an access that happens."""
        if access.conditions not in self._extents:
            domain = self.ask(self.of(access).domain)
            ends = (self.ask(domain.dim_max_val, position) for position in range(domain.dim(_SET)))
            self._extents[access.conditions] = [end.to_python() + 1 if end.is_int() else None for end in ends]
        return self._extents[access.conditions]

    def is_revisited(self, store: Access, load: Access) -> bool:
        """Whether a thread may load, in a later iteration, an element that it stored."""
        shared = sum(a == b for a, b in zip(store.counters, load.counters, strict=False))
        try:
            return self._is_carried(_same_thread(self._meetings(store, load)), shared)
        except (TooHard, isl.Error):
            return True

    def is_handed_on(self, store: Access, load: Access, loops: int, across_blocks: bool) -> bool:
        """Whether any thread may load what another stored, in a later iteration of the outermost `loops`."""
        try:
            pairs = self._meetings(store, load)
            for position in range(0 if across_blocks else 3):
                pairs = pairs.equate(_IN, position, _OUT, position)
            return self._is_carried(pairs, loops)
        except (TooHard, isl.Error):
            return True

    def _is_carried(self, pairs: Any, loops: int) -> bool:
        for level in range(len(THREAD), len(THREAD) + loops):
            if not self.ask(pairs.order_lt(_IN, level, _OUT, level).is_empty):
                return True
            pairs = pairs.equate(_IN, level, _OUT, level)
        return False

    def is_shared(self, store: Access, other: Access, within: int | None = None) -> bool:
        """Whether two threads meet at an element; given `within`, two that are so near in one block."""
        try:
            pairs = self._meetings(store, other)
            if within:
                near = " and ".join(f"d{k} = 0" for k in (0, 1, 2, 4, 5))
                steps = isl.Set(
                    f"{{ [d0, d1, d2, d3, d4, d5] : {near} and -{within} < d3 < {within} }}", self._context
                )
            for side, access in ((_IN, store), (_OUT, other)):
                pairs = pairs.project_out(side, len(THREAD), len(access.counters))
            if within:
                pairs = pairs.intersect(steps.translation())
            return not self.ask(pairs.is_subset, _same_thread(pairs))
        except (TooHard, isl.Error):
            return False

    def _meetings(self, first: Access, second: Access) -> Any:
        return self.ask(self.of(first).apply_range, self.of(second).reverse())

    def sectors_per_warp(self, access: Access, element_bytes: int) -> int | None:
        """For the first warp and iteration, in a block away from the grid's edge where there is one."""
        try:
            relation = self.of(access)
            active = relation.domain()
            inner = active.lower_bound_val(_SET, 0, isl.Val.one(self._context))
            first = self.ask((active if self.ask(inner.is_empty) else inner).lexmin)
            if first.is_empty() or not self.ask(relation.is_single_valued):
                return None
            at = [first.dim_min_val(k).to_python() for k in range(first.dim(_SET))]
            x, y, _ = self.setting.block
            names = [f"d{k}" for k in range(len(at))]
            start = (at[3] + x * (at[4] + y * at[5])) // WARP * WARP
            fixed = [f"d{k} = {value}" for k, value in enumerate(at) if k not in (3, 4, 5)]
            lanes = f"{start} <= d3 + {x}d4 + {x * y}d5 < {start + WARP}"
            warp = isl.Set(f"{{ [{', '.join(names)}] : {' and '.join([*fixed, lanes])} }}", self._context)
            sector = isl.Map(f"{{ [e] -> [floor({element_bytes}e / {SECTOR_BYTES})] }}", self._context)
            return int(self.ask(warp.apply(relation).reset_tuple_id().apply(sector).count_val).to_python())
        except (TooHard, isl.Error):
            return None


_IN, _OUT, _SET = isl.dim_type.in_, isl.dim_type.out, isl.dim_type.set


def _same_thread(pairs: Any) -> Any:
    for position in range(len(THREAD)):
        pairs = pairs.equate(_IN, position, _OUT, position)
    return pairs


class _Writer:
    """Writes one access in isl's notation."""

    def __init__(self, relations: Relations, access: Access) -> None:
        self.relations, self.access, self.setting = relations, access, relations.setting
        self.dimensions = [(atom,) for atom in (*THREAD, *access.counters)]
        self.parameters: dict[str, None] = {}
        self.hidden: dict[str, None] = {}  # Quantities that exist, within any constraints known.
        self.constraints: list[str] = []

    def text(self) -> str:
        for atom in THREAD:
            extent = atom.name.replace("blockIdx", "gridDim").replace("threadIdx", "blockDim")
            limit = self.affine(Polynomial.of(Atom(extent, "coordinate")))
            self.constraints.append(f"0 <= {self.relations.name((atom,))} < {limit}")
        tests = [self.condition(condition) for condition in self.access.conditions]
        subscripts = [self.affine(subscript) for subscript in self.subscripts()]
        outputs = [self.relations.name((Atom(f"e{k}#"),)) for k in range(len(subscripts))]
        equations = (f"{output} = {subscript}" for output, subscript in zip(outputs, subscripts, strict=True))
        body = " and ".join([*self.constraints, *tests, *equations])
        body = f"exists ({', '.join(self.hidden)} : {body})" if self.hidden else body
        inputs = ", ".join(map(self.relations.name, self.dimensions))
        buffer = self.relations.name((Atom(f"{self.access.buffer.name}#"),))
        return (
            f"[{', '.join(self.parameters)}] -> {{ [{inputs}] -> {buffer}[{', '.join(outputs)}] : {body} }}"
        )

    def subscripts(self) -> Iterable[Polynomial]:
        rest = list(self.access.index.substituted(self.setting.value_of).terms)
        for length in self.relations.row_lengths[self.access.buffer.name]:
            quotients = [(_divided(monomial, length), coefficient) for monomial, coefficient in rest]
            rest = [term for term, (quotient, _) in zip(rest, quotients, strict=True) if quotient is None]
            yield Polynomial.summing((q, coefficient) for q, coefficient in quotients if q is not None)

    def affine(self, value: Polynomial) -> str:
        terms = value.substituted(self.setting.value_of).terms
        return (
            " + ".join(f"{c}*{self.quantity(m)}" if m else str(c) for m, c in terms).replace("+ -", "- ")
            or "0"
        )

    def quantity(self, monomial: Monomial) -> str:
        name = self.relations.name(monomial)
        if monomial in self.dimensions or name in self.hidden:
            return name
        if not self.setting.grid and all(map(is_fixed_at_launch, monomial)):
            self.parameters[name] = None
            return name
        self.hidden[name] = None
        atom = monomial[0]
        if len(monomial) == 1 and atom.kind == "operation":
            self.constraints.append(self.operation(name, atom.detail))
        elif len(monomial) == 1 and atom.kind == "data" and atom.detail.name in self.setting.contents:
            low, high = self.setting.contents[atom.detail.name]
            self.constraints.append(f"{low} <= {name} <= {high}")
        return name

    def operation(self, name: str, operation: Operation) -> str:
        a, b = map(self.affine, operation.operands)
        if operation.op == "choice":
            first, second = map(self.condition, operation.conditions)
            return f"(({first} and {name} = {a}) or ({second} and {name} = {b}))"
        if operation.op == "<<":
            return "0 = 0"
        right = operation.operands[1].substituted(self.setting.value_of).constant
        if operation.op == "%" and not _is_bounded(operation.operands[0], self.setting):
            return f"0 <= {name} < {b}"
        if right is None or right <= 0:
            return f"0 <= {name} < {b}" if operation.op == "%" else "0 = 0"
        if operation.op == "&":
            is_low_bits = right & (right + 1) == 0
            return f"{name} = ({a}) mod {right + 1}" if is_low_bits else f"0 <= {name} <= {right}"
        if operation.op == ">>":
            return f"{name} = floor(({a}) / {1 << min(right, 64)})"
        # C rounds quotients towards zero.
        ends = [f"{rounding}(({a}) / {right})" for rounding in ("floor", "ceil")]
        up, down = ends if operation.op == "/" else (f"{a} - {right}*{end}" for end in ends)
        if _is_natural(operation.operands[0], self.setting):  # Each choice doubles isl's work.
            return f"{name} = {up}"
        return f"(({a} >= 0 and {name} = {up}) or ({a} < 0 and {name} = {down}))"

    def condition(self, condition: Condition) -> str:
        if (truth := self.setting.holds(condition)) is not None:
            return "0 = 0" if truth else "0 = 1"
        if condition.parts:
            return "(" + f" {condition.op} ".join(map(self.condition, condition.parts)) + ")"
        return "0 = 0" if condition.op == "unknown" else f"{self.affine(condition.value)} {condition.op} 0"


def _is_natural(value: Polynomial, setting: Setting) -> bool:
    """Whether its form alone keeps it from being negative."""

    def is_natural(atom: Atom) -> bool:
        if atom.kind == "operation" and atom.detail.op in ("/", "%", ">>"):
            return all(_is_natural(operand, setting) for operand in atom.detail.operands)
        return atom.kind in ("coordinate", "counter")

    terms = value.substituted(setting.value_of).terms
    return all(factor > 0 and all(map(is_natural, atoms)) for atoms, factor in terms)


def _is_bounded(value: Polynomial, setting: Setting) -> bool:
    terms = value.substituted(setting.value_of).terms
    return all(len(m) <= 1 for m, _ in terms) and not any(a.kind == "unknown" for a in value.all_atoms)


def _divided(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in divisor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)
