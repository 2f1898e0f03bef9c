"""Sizes that a kernel and its launcher work out alike, and the tests that make them so."""

from functools import reduce

from halfconv.analysis.polynomial import Atom, Polynomial, local_form
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, binary, converted, number
from halfconv.ir.traverse import copied, find
from halfconv.ir.types import INT, Type, is_integer
from halfconv.passes.memory.geometry import MOST_THREADS, WIDE, Declined, wide
from halfconv.passes.memory.positions import Positions
from halfconv.passes.memory.tiles.forms import is_wide, plain_value, simplified, unconverted


class Sizes:
    def __init__(self, positions: Positions) -> None:
        parameters = positions.function.parameters
        own = len(parameters) - len(positions.arguments)
        self._values = {one: wide(ir.read(one)) for one in parameters[:own] if is_integer(one.type)}
        self._values |= dict(zip(parameters[own:], positions.arguments, strict=True))
        self.tests: dict[ir.Binary, None] = {}  # Each after those that it needs.

    @property
    def needed(self) -> list[Expr]:
        """The tests, less any lower limit that an earlier one implies."""
        least: dict[Expr, int] = {}
        found: list[Expr] = []
        for test in self.tests:
            if test.op == ">=" and (limit := plain_value(test.right)) is not None:
                if least.get(test.left, limit - 1) >= limit:
                    continue
                least[test.left] = limit
            found.append(test)
        return found

    def require(self, left: Expr, op: str, right: Expr | int) -> None:
        if left != right or op in ("<", ">"):
            self.tests[binary(op, copied(left), copied(wide(right)))] = None

    def within(self, size: Expr, least: int, most: int = MOST_THREADS) -> Expr:
        """The launcher's form of `size`, which it holds to those limits. Raises Declined."""
        exact = self.exact(size)
        self.require(exact, ">=", least)
        leaf = unconverted(exact)
        if not (most == MOST_THREADS and leaf.type == INT):
            self.require(exact, "<=", most)
        return exact

    def exact(self, size: Expr) -> Expr:
        """With no overflow, so it agrees with the kernel wherever the result fits an int. Raises Declined."""
        match size:
            case ir.Read(symbol) if symbol in self._values:
                return copied(self._values[symbol])
            case ir.Literal(int(value), None) if not size.assumes and not size.macro:
                return wide(value)
            case ir.Literal() if is_integer(size.type):
                return wide(copied(size))
            case ir.Convert(operand) if is_wide(size) and is_integer(operand.type):
                return self.exact(operand)
            case ir.Unary("-", operand) if is_wide(size):
                return ir.Unary("-", self.exact(operand), type=WIDE)
            case ir.Binary("+" | "-" | "*" as op, left, right) if is_wide(size):
                return simplified(binary(op, self.exact(left), self.exact(right)))
            case ir.Binary("/" | "%" as op, left, right) if is_wide(size):
                return binary(op, self.within(left, 0), self.within(right, 1))
        raise Declined("a launcher cannot tell the sizes of its matrices")


def spelt(form: Polynomial, source: Expr, type_: Type = INT) -> Expr:
    """`form` is made of the atoms of `source`."""
    leaves: dict[Atom, Expr] = {}
    for node in find(source, Expr):
        if is_integer(node.type) and len(atoms := (own := local_form(node)).atoms) == 1:
            (atom,) = atoms
            if own == Polynomial.of(atom):
                leaves[atom] = node  # The innermost comes last.
    total: Expr = number(0, type_)
    for monomial, coefficient in sorted(form.terms, key=lambda term: (term[1] < 0, -len(term[0]))):
        ordered = sorted(monomial, key=list(leaves).index)
        factors = [
            number(abs(coefficient), type_),
            *(converted(copied(leaves[one]), type_) for one in ordered),
        ]
        total = binary(
            "+" if coefficient > 0 else "-", total, reduce(lambda a, b: binary("*", a, b), factors)
        )
    return simplified(total)


def quotient(dividend: Expr, divisor: Expr) -> Expr | None:
    """If one is a multiple of the other by its very form, as `m * n * 2` is of `n`."""
    whole, part = local_form(dividend), local_form(divisor)
    if whole == part:
        return number(1, dividend.type)
    if len(part.terms) != 1:
        return None
    ((atoms, scale),) = part.terms
    terms = []
    for monomial, coefficient in whole.terms:
        if coefficient % scale or any(monomial.count(atom) < atoms.count(atom) for atom in atoms):
            return None
        rest = list(monomial)
        for atom in atoms:
            rest.remove(atom)
        terms.append((tuple(rest), coefficient // scale))
    return spelt(Polynomial.summing(terms), dividend, dividend.type)
