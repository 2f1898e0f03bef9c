"""Integer polynomials, the form that index arithmetic takes when row lengths are symbolic."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from halfconv.ir import nodes as ir
from halfconv.ir.traverse import reads, walk
from halfconv.ir.types import bits_of, is_integer
from halfconv.limits import MAX_TERMS


@dataclass(frozen=True, order=True)
class Atom:
    """A quantity that is not taken apart. Atoms with one name are one quantity."""

    name: str
    kind: Literal["parameter", "constant", "coordinate", "counter", "data", "operation", "unknown"] = field(
        default="unknown", compare=False
    )
    detail: Any = field(default=None, compare=False, repr=False)  # Its value, buffer or operation.
    inputs: frozenset["Atom"] = field(default=frozenset(), compare=False, repr=False)  # At any depth.


Monomial = tuple[Atom, ...]


def constant_value(atom: Atom) -> int | None:
    """A named constant's value in this build."""
    return int(atom.detail) if atom.kind == "constant" else None


@dataclass(frozen=True)
class Polynomial:
    terms: tuple[tuple[Monomial, int], ...] = ()

    @staticmethod
    def of(value: "int | Atom") -> "Polynomial":
        return Polynomial.summing([((value,), 1) if isinstance(value, Atom) else ((), value)])

    @staticmethod
    def summing(terms: Iterable[tuple[Monomial, int]]) -> "Polynomial":
        total: Counter[Monomial] = Counter()
        for monomial, coefficient in terms:
            total[tuple(sorted(monomial))] += coefficient
        return Polynomial(tuple(sorted(term for term in total.items() if term[1])))

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial.summing(self.terms + other.terms)

    def __neg__(self) -> "Polynomial":
        return Polynomial(tuple((monomial, -coefficient) for monomial, coefficient in self.terms))

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + -other

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial.summing((m + n, a * b) for m, a in self.terms for n, b in other.terms)

    @property
    def constant(self) -> int | None:
        """Its value, if it has no atoms."""
        return None if self.atoms else self.offset

    @property
    def offset(self) -> int:
        return dict(self.terms).get((), 0)

    @property
    def atoms(self) -> set[Atom]:
        return {atom for monomial, _ in self.terms for atom in monomial}

    @property
    def all_atoms(self) -> frozenset[Atom]:
        return frozenset(self.atoms).union(*(atom.inputs for atom in self.atoms))

    def substituted(self, value_of: Callable[[Atom], int | None]) -> "Polynomial":
        terms = []
        for monomial, coefficient in self.terms:
            values = [value_of(atom) for atom in monomial]
            for value in values:
                coefficient *= 1 if value is None else value
            terms.append((tuple(a for a, v in zip(monomial, values, strict=True) if v is None), coefficient))
        return Polynomial.summing(terms)

    def slope(self, atom: Atom) -> "Polynomial | None":
        """How much it grows when `atom` grows by one; None unless that is the same everywhere."""
        if any(atom in other.inputs for other in self.atoms) or any(m.count(atom) > 1 for m, _ in self.terms):
            return None
        return Polynomial.summing((tuple(a for a in m if a != atom), c) for m, c in self.terms if atom in m)

    def text(self, name_of: Callable[[Atom], str] = lambda atom: atom.name) -> str:
        parts = []
        for monomial, coefficient in sorted(self.terms, key=lambda term: -len(term[0])):
            factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial)
            parts.append(("- " if coefficient < 0 else "+ ") + "*".join([*factors, *map(name_of, monomial)]))
        return re.sub(r"^- ", "-", " ".join(parts).removeprefix("+ ")) or "0"


def expand(expr: ir.Expr, leaf: Callable[[ir.Expr], Polynomial], offsets: bool = False) -> Polynomial:
    """Multiplies out sums and products; `leaf` stands for everything else. Wrap-around is not modelled."""
    match expr:
        case ir.Literal(int(value), None):
            return Polynomial.of(value)
        case ir.Literal(int(value), str(name)):
            return Polynomial.of(Atom(name, "constant", value))
        case ir.Coordinate(name, axis) if axis != ir.ALL_AXES:
            own = Polynomial.of(Atom(f"{name}.{axis}", "coordinate"))
            return (
                own + Polynomial.of(Atom(f"offset.{axis}", "coordinate"))
                if offsets and expr.has_offset
                else own
            )
        case ir.Convert(operand) if (
            is_integer(operand.type) and is_integer(expr.type) and bits_of(expr.type) >= 32
        ):
            return expand(operand, leaf, offsets)
        case ir.Unary("-", operand):
            return -expand(operand, leaf, offsets)
        case ir.Binary("+" | "-" as op, left, right) if is_integer(left.type):
            return expand(left, leaf, offsets) + (
                expand(right, leaf, offsets) if op == "+" else -expand(right, leaf, offsets)
            )
        case ir.Binary("*", left, right) | ir.Call(_, (left, right), "mul") if not _is_hash(right):
            a, b = expand(left, leaf, offsets), expand(right, leaf, offsets)
            if len(a.terms) * len(b.terms) <= MAX_TERMS:
                return a * b
        case ir.Binary("<<", left, right) if (places := expand(right, leaf, offsets).constant) in range(32):
            return expand(left, leaf, offsets) * Polynomial.of(1 << (places or 0))
    return leaf(expr)


def _is_hash(factor: ir.Expr) -> bool:
    """A multiplier this large is there to make the product wrap."""
    return isinstance(factor, ir.Literal) and bits_of(factor.type) == 32 and factor.value > 1 << 28


def local_form(expr: ir.Expr, offsets: bool = False) -> Polynomial:
    """`expr` over the variables that it reads, for comparing indices at one point in a function."""

    def leaf(inner: ir.Expr) -> Polynomial:
        if isinstance(inner, ir.Read):
            return Polynomial.of(variable_atom(inner.symbol))
        symbols = [id(node.symbol) for node in walk(inner) if isinstance(node, ir.Read)]
        return Polynomial.of(Atom(f"{inner!r}{symbols}", inputs=frozenset(map(variable_atom, reads(inner)))))

    return expand(expr, leaf, offsets)


def launched_form(expr: ir.Expr) -> Polynomial:
    """The same under any launch: OpenCL's offset moves `get_global_id`, and not a group's start."""
    return local_form(expr, offsets=True)


def variable_atom(symbol: ir.Symbol) -> Atom:
    return Atom(f"{symbol.name}#{id(symbol)}")
