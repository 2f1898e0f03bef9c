"""Indices as polynomials, and the tests by which a launcher settles what a proof needs of them.

A quantity is *fixed* if a launcher knows it: a parameter, a macro, a size of the launch. Each that a proof
uses is tested to be neither negative nor huge. Any other *varies*, from zero to below its extent if it has
one.
"""

from collections.abc import Callable, Mapping
from functools import reduce
from math import prod

from halfconv.analysis.conditions import ONE
from halfconv.analysis.polynomial import Atom, Polynomial, expand
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Symbol, binary, converted, coordinate, number
from halfconv.ir.traverse import copied, find, walk
from halfconv.ir.types import BOOL, Type, bits_of, is_integer
from halfconv.passes.memory.geometry import MOST_THREADS, WIDE, Declined, wide
from halfconv.passes.memory.tiles.forms import is_wide, simplified
from halfconv.passes.memory.tiles.needs import is_unsigned

MOST_FIXED = 1 << 26  # A launcher can multiply two, and a tile's side, in 64 bits.
MOST_IN_BLOCK = 1 << 16
LARGEST_INT = Polynomial.of(MOST_THREADS)
ZERO = Polynomial()


class Quantities:
    def __init__(self, function: Function, pins: Mapping[Expr, int]) -> None:
        """`pins` are constants and sizes of the block that are taken at one value."""
        self._parameters = set(function.parameters)
        self._atoms: dict[Expr, Atom] = {}
        self.exprs: dict[Atom, Expr] = {}
        self._launched: dict[Atom, tuple[Expr, int, int]] = {}  # With its least and greatest value.
        self._limits: dict[Polynomial, int] = {}  # Their sum is not negative. Each follows those it needs.
        self._pins = {self._named(one): value for one, value in pins.items()}
        for literal in find(function.body, ir.Literal):
            if literal.name and is_integer(literal.type):
                self._named(literal)
        self.extents: dict[Atom, Polynomial] = {}
        for axis in "xyz":
            threads, blocks = coordinate("blockDim", axis), coordinate("gridDim", axis)
            for one, count in (
                (coordinate("threadIdx", axis), threads),
                (coordinate("blockIdx", axis), blocks),
            ):
                self._named(count)
                self.extents[self._named(one)] = self.form(count)

    def _named(self, expr: Expr) -> Atom:
        (atom,) = expand(expr, self._leaf).atoms
        if getattr(self.exprs.setdefault(atom, expr), "value", None) != getattr(expr, "value", None):
            raise Declined(f"{atom.name} names two constants")
        return atom

    def _leaf(self, expr: Expr) -> Polynomial:
        atom = self._atoms.setdefault(expr, Atom(f"#{len(self._atoms):04}"))
        self.exprs.setdefault(atom, expr)
        return Polynomial.of(atom)

    def form(self, expr: Expr) -> Polynomial:
        """It equals `expr` in its low 32 bits."""
        return expand(expr, self._leaf).substituted(self._pins.get)

    def whole_form(self, expr: Expr) -> Polynomial:
        """The same where `expr` is widened, so that an unsigned part of it must not be below zero."""
        widened = [one.operand for one in find(expr, ir.Convert) if bits_of(one.type) > 32]
        for part in (*widened, expr):
            if is_unsigned(part) and any(scale < 0 for _, scale in self.form(part).terms):
                self.require(self.least(self.form(part)))
        return self.form(expr)

    def atom(self, expr: Expr) -> Atom:
        (atom,) = self.form(expr).atoms
        return atom

    def variable(self, symbol: Symbol, extent: Polynomial) -> None:
        self.extents[self.atom(ir.read(symbol))] = extent

    def is_fixed(self, form: Polynomial) -> bool:
        return all(self._is_fixed(node) for atom in form.atoms for node in walk(self.exprs[atom]))

    def _is_fixed(self, node: ir.Node) -> bool:
        if isinstance(node, ir.Read):
            return node.symbol in self._parameters and is_integer(node.type)
        if isinstance(node, ir.Coordinate):
            return node.name in ("blockDim", "gridDim")
        return not isinstance(node, ir.Load | ir.Foreign)

    def varying(self, form: Polynomial) -> list[Atom]:
        return [atom for atom in sorted(form.atoms) if not self.is_fixed(Polynomial.of(atom))]

    def gap(self, test: Expr) -> Polynomial | None:
        """What is not negative just where `test` holds, once `check_sides` has passed it."""
        if not isinstance(test, ir.Binary) or test.op not in ("<", "<=", ">", ">=") or not is_wide(test.left):
            return None
        small, large = (test.left, test.right) if "<" in test.op else (test.right, test.left)
        return self.form(large) - self.form(small) - (ZERO if "=" in test.op else ONE)

    def check_sides(self, test: Expr) -> None:
        assert isinstance(test, ir.Binary)
        for side in (test.left, test.right):
            form = self.whole_form(side)
            self.require(self.least(form) + (ZERO if is_unsigned(side) else LARGEST_INT))
            self.require(LARGEST_INT - self.greatest(form))

    def greatest(self, form: Polynomial) -> Polynomial:
        total = ZERO
        for monomial, scale in form.terms:
            term = Polynomial.of(scale)
            for atom in monomial:
                if self.is_fixed(Polynomial.of(atom)):
                    self._launch(atom)
                    term *= Polynomial.of(atom)
                elif atom in self.extents:
                    term *= self.extents[atom] - ONE if scale > 0 else ZERO
                else:
                    raise Declined("an index into its tiles, or a bound, cannot be told beforehand")
            total += term
        return total

    def least(self, form: Polynomial) -> Polynomial:
        return -self.greatest(-form)

    def require(self, form: Polynomial) -> None:
        """Has the launcher test that it is not negative."""
        least, greatest = self._range(form)
        if greatest < 0:
            raise Declined("no launch lets its tiles be read as plain copies")
        if least < 0:
            self._limit(form)

    def _limit(self, form: Polynomial) -> None:
        rest = form - Polynomial.of(form.offset)
        self._limits[rest] = min(self._limits.get(rest, form.offset), form.offset)

    def _range(self, form: Polynomial) -> tuple[int, int]:
        ends = [
            sorted(scale * prod(self._launch(atom)[1:][end] for atom in monomial) for end in (0, 1))
            for monomial, scale in form.terms
        ]
        least, greatest = sum(low for low, _ in ends), sum(high for _, high in ends)
        if max(-least, greatest) >= 1 << 63:
            raise Declined("a launcher could not work out the bounds of its tiles")
        return least, greatest

    def _launch(self, atom: Atom) -> tuple[Expr, int, int]:
        if atom not in self._launched:
            expr, form = self.exprs[atom], Polynomial.of(atom)
            if not self.is_fixed(form):
                raise Declined("an index into its tiles, or a bound, cannot be told beforehand")
            if isinstance(expr, ir.Coordinate) and expr.name == "blockDim":
                self._launched[atom] = wide(expr), 1, MOST_IN_BLOCK
            elif isinstance(expr, ir.Read | ir.Literal | ir.Coordinate):
                least = int(isinstance(expr, ir.Coordinate))
                self._launched[atom] = wide(expr), least, MOST_FIXED
                self._limit(Polynomial.of(MOST_FIXED) - form)
                if not least:
                    self._limit(form)
            else:
                self._launched[atom] = self._operation(expr)
        return self._launched[atom]

    def _operation(self, expr: Expr) -> tuple[Expr, int, int]:
        def part(operand: Expr, least: int = 0) -> tuple[Expr, int]:
            form = self.whole_form(operand)
            self.require(form - Polynomial.of(least))
            self.require(LARGEST_INT - form)
            return self.at_launcher(form), min(self._range(form)[1], MOST_THREADS)

        def holds(test: Expr) -> Expr:
            match test:
                case ir.Binary(op, left, right) if op in ir.COMPARISONS and is_wide(left):
                    return binary(op, part(left)[0], part(right)[0])
                case ir.Convert(operand) if is_wide(operand):
                    return binary("!=", part(operand)[0], wide(0))
            raise Declined("a launcher cannot count its rounds")

        match expr:
            case ir.Binary("/" | "%" | ">>" as op, left, right) if is_wide(expr):
                if op == ">>" and self.form(right).constant not in range(31):
                    raise Declined("a launcher cannot count its rounds")
                (dividend, most), (divisor, _) = part(left), part(right, least=1)
                return binary(op, dividend, divisor), 0, most
            case ir.Select(test, chosen, other):
                (first, most), (second, other_most) = part(chosen), part(other)
                return ir.Select(holds(test), first, second, type=WIDE), 0, max(most, other_most)
            case ir.Convert(test) if test.type == BOOL:
                return ir.Select(holds(test), wide(1), wide(0), type=WIDE), 0, 1
        raise Declined("a launcher cannot count its rounds")

    def at_launcher(self, form: Polynomial) -> Expr:
        return spelt(form, WIDE, lambda atom: self._launch(atom)[0])

    def spelt(self, form: Polynomial, type_: Type) -> Expr:
        return spelt(form, type_, self.exprs.__getitem__)

    @property
    def tests(self) -> tuple[Expr, ...]:
        found = [
            binary("==", wide(copied(self.exprs[atom])), wide(value)) for atom, value in self._pins.items()
        ]
        paired = set[Polynomial]()
        for rest, offset in self._limits.items():
            form = rest + Polynomial.of(offset)
            large = Polynomial(tuple(term for term in form.terms if term[1] > 0))
            sides = self.at_launcher(large - form), self.at_launcher(large)
            if self._limits.get(-rest) == -offset:
                found += [binary("==", *sides)] * (rest not in paired)
                paired.add(-rest)
            else:
                found.append(binary("<=", *sides))
        return tuple(found)


def spelt(form: Polynomial, type_: Type, expr_of: Callable[[Atom], Expr]) -> Expr:
    total: Expr = number(0, type_)
    for monomial, scale in sorted(form.terms, key=lambda term: (term[1] < 0, -len(term[0]))):
        factors = [*(converted(copied(expr_of(atom)), type_) for atom in monomial), number(abs(scale), type_)]
        total = binary("+" if scale > 0 else "-", total, reduce(lambda a, b: binary("*", a, b), factors))
    return simplified(total)


def quotient(dividend: Polynomial, divisor: Polynomial) -> Polynomial | None:
    """Of two single terms, if it leaves nothing over."""
    ((atoms, scale),), ((factors, size),) = dividend.terms, divisor.terms
    rest = list(atoms)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return None if scale % size else Polynomial.summing([(tuple(rest), scale // size)])


def terms_of(form: Polynomial) -> list[Polynomial]:
    return [Polynomial((term,)) for term in form.terms]
